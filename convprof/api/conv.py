"""A convolution on the caller's own tensors, in one call."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from convprof.api.arrays import is_torch, library_of, stream_for
from convprof.api.calls import (
    checked_tensors,
    lacks_batch,
    needs_gradient,
    result_of,
    run_forward,
    shape_of,
    statement_of,
    views_of,
    with_batch,
)
from convprof.api.dispatch import AnyPath, Kernels, chooser_for, pins_of
from convprof.api.fusion import DynamicArgument, EpilogueArgument, ScalarsArgument
from convprof.api.geometry import Geometry, Padding, PerAxis, geometry_of
from convprof.errors import MismatchError
from convprof.problems.functions import FunctionsArgument

_Tensor = TypeVar("_Tensor")


def conv(
    input: _Tensor,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    *,
    epilogue: EpilogueArgument = None,
    functions: FunctionsArgument = None,
    scalars: ScalarsArgument = None,
    residual: Any = None,
    out_dtype: Any = None,
    filter_scale: Any = None,
    out: _Tensor | None = None,
    input_offset: Any = None,
    out_offset: Any = None,
    dynamic: DynamicArgument = None,
    table: AnyPath | None = None,
    kernels: Kernels = (),
    config: Mapping[str, object] | None = None,
    stream: Any = None,
) -> _Tensor:
    """PyTorch's conv1d, conv2d or conv3d, by the winner in `table`, or else the first choice of a kernel.

    Tensors are indexed [n, c, *size] and [k, c/groups, *filter], with the layout in their strides. The result has
    the layout of `input`. `epilogue` is an activation, which follows the bias and the residual, or an expression of
    acc, bias and residual. `functions` has the code of those that it calls as user.NAME, and `scalars` the numbers
    that it reads as scalar.NAME. An offset is one int64 on the device, and moves its tensor by so many bytes. Calls
    that differ only in what `dynamic` names, such as ("n", "size"), share one build.

    `kernels` holds your own kernels, as `--kernel` takes them, and `config` pins keys of the config. On a GPU the work
    is queued on `stream`, or else on the current stream of the input's library.
    """
    geometry = geometry_of(shape_of(weight), stride, padding, dilation, groups)
    options = _Options(
        epilogue, functions, residual, out_dtype, filter_scale, out, input_offset, out_offset, config, scalars, dynamic
    )
    return _convolve(input, weight, bias, geometry, options, table, kernels, stream)


def conv_transpose(
    input: _Tensor,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: Padding = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
    *,
    epilogue: EpilogueArgument = None,
    functions: FunctionsArgument = None,
    scalars: ScalarsArgument = None,
    residual: Any = None,
    out_dtype: Any = None,
    out: _Tensor | None = None,
    input_offset: Any = None,
    out_offset: Any = None,
    dynamic: DynamicArgument = None,
    table: AnyPath | None = None,
    kernels: Kernels = (),
    config: Mapping[str, object] | None = None,
    stream: Any = None,
) -> _Tensor:
    """PyTorch's conv_transpose1d, 2d or 3d, with `weight` indexed [c, k/groups, *filter]. Otherwise as `conv`."""
    geometry = geometry_of(shape_of(weight), stride, padding, dilation, groups, True, output_padding)
    options = _Options(
        epilogue, functions, residual, out_dtype, None, out, input_offset, out_offset, config, scalars, dynamic
    )
    return _convolve(input, weight, bias, geometry, options, table, kernels, stream)


class _Options(NamedTuple):
    """The keywords that PyTorch's operator does not have. Each is None unless it was given."""

    epilogue: EpilogueArgument
    functions: FunctionsArgument
    residual: Any
    out_dtype: Any
    filter_scale: Any
    out: Any
    input_offset: Any
    out_offset: Any
    config: Mapping[str, object] | None
    scalars: ScalarsArgument
    dynamic: DynamicArgument


def _convolve(
    input: _Tensor,
    weight: Any,
    bias: Any,
    geometry: Geometry,
    options: _Options,
    table: AnyPath | None,
    kernels: Kernels,
    stream: Any,
) -> _Tensor:
    is_plain = all(each is None for each in options)
    if is_plain and is_torch(input) and is_torch(weight) and (bias is None or is_torch(bias)):
        from convprof.api.torch_op import convolve

        if stream is None:
            return cast(_Tensor, convolve(input, weight, bias, geometry, table, kernels))
        library = library_of("input", input)
        with library.on_stream(stream_for(library, stream)):
            return cast(_Tensor, convolve(input, weight, bias, geometry, table, kernels))
    run: Callable[..., Any] = _run_once
    if is_torch(input):
        from convprof.api.torch_library import untraced

        run = untraced(run)
    return cast(_Tensor, run(input, weight, bias, geometry, options, table, kernels, stream))


def _run_once(
    input: Any,
    weight: Any,
    bias: Any,
    geometry: Geometry,
    options: _Options,
    table: AnyPath | None,
    kernels: Kernels,
    stream: Any,
) -> Any:
    if needs_gradient(input, weight, bias, *options):
        given = [f"no {name}=" for name, value in options._asdict().items() if value is not None] or ["no out="]
        raise MismatchError(
            f"a tensor requires a gradient, but gradients are recorded only with {', '.join(given)}, "
            "and PyTorch tensors alone; use torch.no_grad()"
        )
    library = library_of("input", input)
    handle = stream_for(library, stream)
    with library.on_stream(handle):
        others = {name: getattr(options, name) for name in ("residual", "filter_scale", "input_offset", "out_offset")}
        tensors = views_of(x=input, w=weight, bias=bias, **others)
        unbatched = lacks_batch(tensors)
        tensors = with_batch(tensors, options.out, unbatched)
        statement = statement_of(
            tensors, geometry, None, options.epilogue, options.out_dtype, options.functions, options.dynamic
        )
        problems = statement.forward_problems(tensors, may_copy_input=True)
        case = chooser_for(table, kernels).case(problems, library, pins_of(options.config))
        y = run_forward(
            case, library, checked_tensors(case, tensors, handle, may_copy=True), None, handle, options.scalars
        )
    return result_of(y, options.out, unbatched)
