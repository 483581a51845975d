"""One pass on PyTorch tensors, with as little work on the host as its checks allow."""

from typing import Any

from convprof.api.built_case import BuiltCase
from convprof.api.libraries import Library
from convprof.api.passes import CALLED, packed
from convprof.api.places import Gpu
from convprof.api.tensors import hold


class TorchPass:
    """The tensor that the pass writes is not read, and may be None."""

    def __init__(self, case: BuiltCase, library: Library) -> None:
        self._case, self._library = case, library
        self._result = (case.shapes[case.written], case.strides[case.written], case.dtypes[case.written])
        self._packed: dict[str, tuple[Any, ...]] = {}  # all that was seen of the last tensors that needed no copy

    def __call__(self, x: Any, w: Any, y: Any, bias: Any) -> Any:
        case, library, ready = self._case, self._library, self._ready
        stream, result, written = library.current_stream(), library.empty(*self._result), case.written
        x = result if written == "x" else ready("x", x, stream)
        w = result if written == "w" else ready("w", w, stream)
        y = result if written == "y" else ready("y", y, stream)
        bias = None if bias is None else ready("bias", bias, stream)
        case.call(
            library, x.data_ptr(), w.data_ptr(), y.data_ptr(), 0 if bias is None else bias.data_ptr(), None, stream
        )
        return result

    def _ready(self, name: str, tensor: Any, stream: int) -> Any:
        address = tensor.data_ptr()
        seen = (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % Gpu.alignment, tensor.is_neg())
        if seen == self._packed.get(name):
            return tensor
        ready = packed(self._case, name, hold(CALLED[name], tensor), stream).array
        if ready.data_ptr() == address:
            self._packed[name] = seen
        return ready
