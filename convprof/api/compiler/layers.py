"""Finds the convolutions of a graph, states each with what it can fuse as a problem, and replaces it by a kernel."""

import operator
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from convprof.api.arrays import dtype_named, packed_strides
from convprof.api.compiler.epilogues import Epilogue, longest_epilogue, widening
from convprof.api.compiler.graphs import aten, converted, emit, math_type, value, varying_axes
from convprof.api.compiler.inputs import Input, smallest_input
from convprof.api.compiler.norms import Norm, norm_after
from convprof.api.compiler.operator import LAYER, LAYER_WITH_STATISTICS, Choice
from convprof.api.geometry import Geometry, geometry_of, problem_of
from convprof.api.torch_library import allows_tf32
from convprof.backends.pytorch import InductorHooks, has_channels_last_strides
from convprof.errors import MismatchError
from convprof.problems.importers.findings import fields_of
from convprof.problems.problem import Axes, Problem, span_of
from convprof.store.case import Config

_FORWARD, _BACKWARD = aten.convolution.default, aten.convolution_backward.default
_GRADIENTS = ("dgrad", "wgrad")  # in the order of convolution_backward's results
_READ_MEMORY = (_FORWARD, _BACKWARD, "output")  # Inductor fuses nothing into these


class Pass(NamedTuple):
    """One result of a convolution operator."""

    op: str
    call: Any
    result: Node

    @property
    def name(self) -> str:
        """The path of the module that made the call, or else the node's name."""
        modules = self.call.meta.get("nn_module_stack") or self.call.meta.get("fwd_nn_module_stack") or {}
        path = next((path for path, _ in reversed(modules.values())), "")
        return ".".join(word for word in re.findall(r"\w+", path)[2:] if word != "_modules") or str(self.call.name)


def passes_of(graph: Graph) -> Iterator[Pass]:
    for node in graph.nodes:
        if node.target is _FORWARD:
            yield Pass("fprop", node, node)
        elif node.target is _BACKWARD:
            picks = [user for user in node.users if user.target is operator.getitem and user.args[1] < len(_GRADIENTS)]
            yield from (Pass(_GRADIENTS[pick.args[1]], node, pick) for pick in picks if value(pick) is not None)


@dataclass(frozen=True)
class Layer:
    """Its problems have the shape of the call that is being compiled."""

    plain: Problem  # what Inductor would leave to PyTorch
    fused: Problem
    source: Input
    other: Node  # the filter, or in wgrad the output's gradient
    bias: Node | None
    epilogue: Epilogue
    norm: Norm | None = None
    sized_like: Node | None = None  # in a dgrad, whose other tensors do not show the size of its result

    def saved_bytes(self, fed: Collection[Node | None]) -> int:
        """The memory traffic that Inductor then no longer needs. `fed` has the tensors that other layers will read.

        An epilogue saves no pass if Inductor could have fused it into the operators that follow.
        """
        last, outputs = self.epilogue.nodes[-1], prod(self.plain.shape("w" if self.plain.op == "wgrad" else "y"))
        inputs, smallest = (prod((each.n, each.c, *each.size)) for each in (self.plain, self.fused))
        is_stored = last in fed or any(user.target in _READ_MEMORY for user in last.users)
        is_a_pass = is_stored and bool(self.bias or len(self.epilogue.nodes) > 1)
        saved = (2 * is_a_pass + bool(self.epilogue.residual) + bool(self.norm)) * outputs
        saved += 0 if self.sized_like else inputs - smallest
        if self.fused.channels_last != self.plain.channels_last:  # the caller's own tensors then need a copy
            saved -= 2 * smallest * (self.source.node.op == "placeholder")
            saved -= 2 * outputs * any(user.op == "output" for user in last.users)
        return int(saved * value(self.other).element_size())

    def replace_by(self, kernel: str, config: Config, replaced: dict[Node, Node], hooks: InductorHooks) -> None:
        """`replaced` has the new node for each that an earlier layer has replaced."""
        last, choice = self.epilogue.nodes[-1], Choice(self.fused, kernel, config)

        def now(node: Any) -> Any:
            return replaced.get(node, node)

        with last.graph.inserting_before(last):
            per_channel = tuple((target, now(operand)) for target, operand in self.epilogue.per_channel)
            scale, bias = replace(self.epilogue, per_channel=per_channel).emit_scale_and_bias(now(self.bias))
            other = self._emit_filter(now(self.other), scale)
            tensors = now(self.source.node), other, bias, now(self.epilogue.residual)
            axes = range(2, 2 + self.fused.rank) if self.sized_like else ()
            size = [emit(aten.sym_size.int, now(self.sized_like), axis) for axis in axes]
            node = result = emit(LAYER_WITH_STATISTICS if self.norm else LAYER, *tensors, size, choice.text)
            if self.norm:
                result, sums = (emit(operator.getitem, node, index) for index in range(2))
                self.norm.replace_by(sums, hooks)
        # Inductor has the producers write these strides, which spares the operator a copy.
        wanted = [each and _dense(value(each), self.fused.channels_last) for each in tensors]
        node.meta["eager_input_vals"] = (*wanted, [*map(value, size)], choice.text), {}
        last.replace_all_uses_with(result)
        replaced[last] = result

    def _emit_filter(self, given: Node, scale: Node | None) -> Node:
        if not scale and not self.source.upsampling:
            return given
        dtype = value(given).dtype
        w = converted(given, math_type(dtype))
        if scale:
            shape = [1] * value(w).dim()
            shape[self.plain.transposed] = -1
            w = emit(aten.mul.Tensor, w, emit(aten.reshape.default, scale, shape))
        return converted(self.source.emit_filter(w) if self.source.upsampling else w, dtype)


def _dense(like: Any, channels_last: bool) -> Any:
    return like.new_empty_strided(like.shape, packed_strides(tuple(like.shape), channels_last))


def layer_of(
    found: Pass, taken: set[Node], prefers_channels_last: bool, is_inference: bool, hooks: InductorHooks
) -> Layer:
    """Raises MismatchError, with the reason, if no problem states it. `taken` has the nodes of other epilogues."""
    if found.op == "fprop":
        dy, (x, w, bias, *steps) = None, found.call.args
    else:
        bias, (dy, x, w, _, *steps, _) = None, found.call.args
    if any(varying_axes(w)) or set(found.call.all_input_nodes) - {x, w, bias, dy}:
        raise MismatchError("its filter, stride or padding is dynamic")
    x_like, w_like = value(x), value(w)
    if None in hooks.example_shape(x_like):
        raise MismatchError("its shape depends on data")
    if not x_like.is_floating_point() or {value(each).dtype for each in (w, bias, dy) if each} != {x_like.dtype}:
        raise MismatchError("its tensors are not of one floating-point type")
    stride, pad, dilation, transposed, output_pad, groups = steps
    filter_shape = hooks.example_shape(w_like)
    geometry = geometry_of(filter_shape, stride, pad, dilation, groups, transposed, output_pad if transposed else 0)
    is_last = has_channels_last_strides(x_like) or has_channels_last_strides(w_like)
    is_last = is_last or (prefers_channels_last and x_like.dim() == 4)
    is_tf32 = x_like.dtype is torch.float32 and x_like.is_cuda and allows_tf32()
    any_batch, _, *any_size = varying_axes(x)
    varying = "+".join(["n"] * any_batch + ["size"] * any(any_size)) or None

    def shape(node: Node) -> Axes:
        return hooks.example_shape(value(node))

    def stated(source: Input, op: str = "fprop", features: Mapping[str, str | None] | None = None) -> Problem:
        """With no `features`, the problem is PyTorch's."""
        dtype, shapes = "tf32" if is_tf32 else dtype_named(x_like.dtype), (shape(source.node), source.filter_shape)
        fields = () if features is None else fields_of({**features, "dynamic": varying})
        channels_last = is_last or (features is not None and is_inference and _needs_channels_last(found.call))
        return problem_of(*shapes, source.geometry, dtype, channels_last, op, fields)

    given, alone = Input(x, geometry, filter_shape), Epilogue((found.result,))
    if found.op == "wgrad":
        widened = widening(found.result)
        fused = stated(given, "wgrad", {"out_dtype": "fp32"} if widened else {})
        return Layer(stated(given, "wgrad"), fused, given, dy, None, widened or alone)
    if found.op == "dgrad":
        forward, given = given, Input(dy, _adjoint(given, shape(x), shape(dy)), filter_shape)
        if any(any_size) and max(geometry.stride) > 1 and not transposed:  # its output padding would vary
            dgrad = stated(forward, "dgrad", {})
            return Layer(stated(given), dgrad, given, w, None, alone, sized_like=x)
    plain = stated(given)
    if plain.shape("y") != shape(found.result):
        raise MismatchError("its output padding is not below its stride")
    source = smallest_input(given, hooks)
    epilogue = longest_epilogue(found.result, taken, may_scale=groups == 1 or not plain.transposed)
    norm = None if varying else norm_after(epilogue.nodes[-1])
    features = {"epilogue.expr": epilogue.expr(bias is not None), "statistics": norm.statistics if norm else None}
    return Layer(plain, stated(source, "fprop", features), source, w, bias, epilogue, norm)


def _needs_channels_last(call: Any) -> bool:
    """Inductor chooses a layout only for 2D layers. Tensor cores would need a copy of any other dense layer's input."""
    x, *_, groups = call.args
    return bool(call.target is _FORWARD and value(x).is_cuda and value(x).dim() != 4 and groups == 1)


def lay_out_filters(graph: Graph) -> None:
    """For a graph that is about to be frozen. Its constants are then in the layout that the kernels will read."""
    for call in filter(_needs_channels_last, graph.find_nodes(op="call_function", target=_FORWARD)):
        w, axes = call.args[1], range(2, value(call).dim())
        with graph.inserting_before(call):
            moved = emit(aten.permute.default, w, [0, *axes, 1])
            dense = emit(aten.clone.default, moved, memory_format=torch.contiguous_format)
            call.update_arg(1, emit(aten.permute.default, dense, [0, axes[-1], *(axis - 1 for axis in axes)]))


def _adjoint(forward: Input, x_shape: Axes, dy_shape: Axes) -> Geometry:
    """A dgrad is the fprop of the transposed layer. Stated so, it can have an epilogue."""
    geometry = forward.geometry
    spans = map(span_of, forward.filter_shape[2:], geometry.dilation)
    axes = zip(x_shape[2:], dy_shape[2:], geometry.stride, spans, geometry.pad, strict=True)
    unreached = [size - (out - 1) * stride - span + sum(pad) for size, out, stride, span, pad in axes]
    output_pad = tuple(0 if geometry.transposed else each for each in unreached)
    return replace(geometry, transposed=not geometry.transposed, output_pad=output_pad)


def drop_replaced(graph: Graph) -> None:
    """Removes the dead nodes, and has convolution_backward compute only the gradients that are still its own."""
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=_BACKWARD):
        if all(user.target is operator.getitem for user in node.users):
            used = {user.args[1] for user in node.users}
            node.update_arg(len(node.args) - 1, [wanted and at in used for at, wanted in enumerate(node.args[-1])])
            node.meta["val"] = _BACKWARD(*torch.fx.map_arg(node.args, value))
