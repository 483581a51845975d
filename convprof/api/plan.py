"""A convolution that is chosen, built and prepared once, and then called many times."""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import replace
from threading import RLock
from typing import Any, NamedTuple, TypeVar, cast

from convprof.api.arrays import TensorView, library_of, stream_for
from convprof.api.built_case import BuiltCase
from convprof.api.calls import (
    Statement,
    checked_tensors,
    lacks_batch,
    needs_gradient,
    packed,
    require_fit,
    result_of,
    run_forward,
    shape_of,
    statement_of,
    views_of,
    with_batch,
)
from convprof.api.devices import Gpu
from convprof.api.dispatch import AnyPath, Kernels, chooser_for, pins_of, range_of
from convprof.api.fusion import DynamicArgument, EpilogueArgument, ScalarsArgument, scalar_words
from convprof.api.geometry import Padding, PerAxis, geometry_of
from convprof.errors import MismatchError
from convprof.forks import released_at_fork
from convprof.kernel.contract import Unsupported
from convprof.problems.functions import FunctionsArgument
from convprof.problems.problem import Problem
from convprof.store.case import Config

_Tensor = TypeVar("_Tensor")
_MOST_CASES = 4096  # that a plan remembers


class _Constants(NamedTuple):
    """The plan's own filters, bias and scales, and the prepared buffer of each case that it has run."""

    copies: dict[str, TensorView]
    buffers: dict[Hashable, tuple[BuiltCase, Any]]  # by the preparation of a case, with one such case
    # The addresses for a call on dense tensors.
    w: int = 0
    bias: int = 0
    prepared: int = 0
    extras: tuple[int, ...] = ()


class ConvPlan:
    """A convolution that is chosen, built and prepared once, for inputs of the shape, type and layout of `input`.

    It keeps its own copy of `weight`, `bias` and `filter_scale`: changing them has no effect until `prepare` is called.
    `residual`, like `input`, only shows what the calls will pass. If `dynamic` names "n" or "size", calls may differ in
    those. Plans that differ only in what it names share one build.
    """

    def __init__(
        self,
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        *,
        transposed: bool = False,
        output_padding: PerAxis = 0,
        epilogue: EpilogueArgument = None,
        functions: FunctionsArgument = None,
        residual: Any = None,
        out_dtype: Any = None,
        filter_scale: Any = None,
        dynamic: DynamicArgument = None,
        table: AnyPath | None = None,
        kernels: Kernels = (),
        config: Mapping[str, object] | None = None,
        stream: Any = None,
    ) -> None:
        geometry = geometry_of(shape_of(weight), stride, padding, dilation, groups, transposed, output_padding)
        self._library = library = library_of("input", input)
        with library.on_stream(stream_for(library, stream)):
            tensors = views_of(x=input, w=weight, bias=bias, residual=residual, filter_scale=filter_scale)
            self._unbatched = lacks_batch(tensors)
            tensors = with_batch(tensors, None, self._unbatched)
            self._statement = statement_of(tensors, geometry, None, epilogue, out_dtype, functions, dynamic)
            self._chooser, self._pins = chooser_for(table, kernels), pins_of(config)
            self._case = self._chooser.case((self._statement.problem(),), library, self._pins)
            if residual is not None:
                require_fit(self._case, "residual", tensors["residual"])
        self._cases = {self._case.problem: self._case}  # more come with views, offsets and other shapes
        self._constants, self._preparing = _Constants({}, {}), released_at_fork(RLock())
        self._scalars = self.problem.scalars
        # The signatures of dense tensors that have passed the checks, with their cases.
        self._inputs: dict[Hashable, BuiltCase] = {}
        self._outs: set[tuple[Hashable, BuiltCase]] = set()
        self.prepare(weight, bias, filter_scale=filter_scale, stream=stream)

    @property
    def problem(self) -> Problem:
        return self._case.problem

    @property
    def kernel(self) -> str:
        return self._case.kernel.traits.name

    @property
    def config(self) -> Config:
        return dict(self._case.config)

    @property
    def tuned(self) -> bool:
        """Whether the kernel and config are a table's winner."""
        return self._case.tuned

    def prepare(self, weight: Any, bias: Any = None, *, filter_scale: Any = None, stream: Any = None) -> None:
        """Use these from now on. A plan that was made with a bias or scales keeps those that it has if none are given.

        On a GPU they replace the old ones in place, so graphs that have captured the plan use them too, and this
        waits for its stream. Calls that are still running on other streams must have ended.
        """
        case, library = self._case, self._library
        if bias is not None and not case.problem.uses("bias"):
            raise MismatchError("this plan was made without a bias; make another")
        if filter_scale is not None and not case.problem.filter_scale:
            raise MismatchError("this plan was made without filter_scale; make another")
        handle = stream_for(library, stream)
        with self._preparing, library.on_stream(handle):
            old = self._constants
            in_place_on = case.device if old.copies and isinstance(case.device, Gpu) else None
            given = views_of(w=weight, bias=bias, filter_scale=filter_scale)
            for name, tensor in given.items():
                require_fit(case, name, tensor)
            copies = dict(old.copies)
            for name, tensor in given.items():
                if in_place_on:
                    source = packed(case, name, tensor, handle)
                    in_place_on.copy(copies[name].address, source.address, case.sizes[name], handle)
                else:
                    copies[name] = tensor.packed_copy(case.problem.channels_last, handle)
            buffers = {
                key: (each, self._prepared(each, copies, buffer if in_place_on else None, handle))
                for key, (each, buffer) in (old.buffers or {case.preparation: (case, None)}).items()
            }
            w, own_bias = copies["w"].address, copies["bias"].address if "bias" in copies else 0
            extras = (copies["filter_scale"].address,) if "filter_scale" in copies else ()
            case.device.wait_for(handle)
            # In one assignment, so that a call in another thread sees the old or the new, whole.
            self._constants = _Constants(
                copies, buffers, w, own_bias, library.address(buffers[case.preparation][1]), extras
            )

    def _prepared(self, case: BuiltCase, copies: Mapping[str, TensorView], buffer: Any, stream: int) -> Any:
        """Fills `buffer`, or a new one if it is None."""
        library = self._library
        buffer = library.scratch(case.prepared_bytes + 1) if buffer is None else buffer
        case.prepare(library, {name: each.address for name, each in copies.items()}, library.address(buffer), stream)
        return buffer

    def _statement_for(self, x: TensorView) -> Statement:
        own, dynamic = self._statement.x_shape, self.problem.dynamic
        may_differ = ("n" in dynamic, False, *["size" in dynamic] * (len(own) - 2))
        if len(x.shape) != len(own):
            raise MismatchError(
                f"input has {len(x.shape) - self._unbatched} axes, and must have {len(own) - self._unbatched}"
            )
        wanted = tuple(size if may else fixed for size, fixed, may in zip(x.shape, own, may_differ, strict=True))
        require_fit(self._case, "x", x, shape=wanted)
        return replace(self._statement, x_shape=x.shape)

    def _case_for(self, problem: Problem, stream: int) -> BuiltCase:
        """The first call with each kind of view or offset chooses, builds and prepares a case for it.

        One with a new shape only binds the plan's build to it.
        """
        if case := self._cases.get(problem):
            return case
        if self._case.device.is_capturing(stream):
            raise MismatchError(
                "this plan has not run on such views, offsets or shapes; call it once before the capture"
            )
        with self._preparing, self._library.on_stream(stream):
            case, old = (
                self._resized(problem) or self._chooser.case((problem,), self._library, self._pins),
                self._constants,
            )
            if case.preparation not in old.buffers:
                buffer = self._prepared(case, old.copies, None, stream)
                case.device.wait_for(stream)
                self._constants = old._replace(buffers=old.buffers | {case.preparation: (case, buffer)})
            if len(self._cases) >= _MOST_CASES:
                self._cases, self._inputs, self._outs = {self.problem: self._case}, {}, set()
            return self._cases.setdefault(problem, case)

    def _resized(self, problem: Problem) -> BuiltCase | None:
        if range_of(problem) == range_of(self.problem):
            with suppress(Unsupported):
                return self._case.resized(problem, self._library)
        return None

    def __call__(
        self,
        input: _Tensor,
        out: _Tensor | None = None,
        *,
        residual: Any = None,
        scalars: ScalarsArgument = None,
        input_offset: Any = None,
        out_offset: Any = None,
        stream: Any = None,
    ) -> _Tensor:
        """No tensor is copied, and no gradient is recorded."""
        library = self._library
        is_plain = residual is None and input_offset is None and out_offset is None
        case = self._inputs.get(library.signature(input)) if is_plain else None
        if case and (out is None or (library.signature(out), case) in self._outs):
            x, handle = library.address(input), stream_for(library, stream)
            words = scalar_words(self._scalars, scalars)
            if out is None:
                if not x % case.device.alignment and (stream is None or handle == library.current_stream()):
                    return cast(_Tensor, self._run(case, x, None, handle, words))
            elif stream is None or not case.workspace_bytes or handle == library.current_stream():
                y = library.address(out)
                if not (x | y) % case.device.alignment and not -case.sizes["y"] < y - x < case.sizes["x"]:
                    self._run(case, x, y, handle, words)
                    library.mark_written(out)
                    return out
        others = {"residual": residual, "input_offset": input_offset, "out_offset": out_offset}
        return self._call_with_checks(input, out, others, scalars, stream)

    def _call_with_checks(
        self, input: _Tensor, out: _Tensor | None, others: dict[str, Any], scalars: ScalarsArgument, stream: Any
    ) -> _Tensor:
        if needs_gradient(input, out, others["residual"]):
            raise MismatchError(
                "a tensor requires a gradient, but a plan records no gradients; use convprof.conv, or torch.no_grad()"
            )
        if self.problem.uses("residual") != (others["residual"] is not None):
            advice = "with a residual; pass residual=" if others["residual"] is None else "without a residual"
            raise MismatchError(f"this plan was made {advice}")
        library = library_of("input", input)
        handle = stream_for(library, stream)
        with library.on_stream(handle):
            tensors = with_batch(views_of(x=input, **others), out, self._unbatched)
            (problem,) = self._statement_for(tensors["x"]).forward_problems(tensors, may_copy_input=False)
            case = self._case_for(problem, handle)
            tensors, constants = checked_tensors(case, tensors, handle, may_copy=False), self._constants
            if not problem.view and "residual" not in tensors:
                if (signature := self._library.signature(input)) is not None:
                    self._inputs[signature] = case
                if (signature := self._library.signature(out)) is not None:
                    self._outs.add((signature, case))
            prepared = self._library.address(constants.buffers[case.preparation][1])
            y = run_forward(case, library, tensors | constants.copies, prepared, handle, scalars)
        return result_of(y, out, self._unbatched)

    def _run(self, case: BuiltCase, x: int, y: int | None, stream: int, scalars: list[int]) -> Any:
        """Runs the kernel on these addresses. If `y` is None, it allocates the output and returns it."""
        library, constants, result = self._library, self._constants, None
        if y is None:
            result = case.empty(library, "y")
            y = library.address(result)
        prepared = constants.prepared if case is self._case else library.address(constants.buffers[case.preparation][1])
        case.call(library, x, constants.w, y, constants.bias, prepared, stream, *constants.extras, *scalars)
        return result[0] if self._unbatched and result is not None else result
