"""The built-in silu as a user's function, for `--functions`, to measure what such a function costs."""

import numpy as np
from numpy.typing import NDArray

CUDA = "__device__ float silu(float x) { return x * __fdividef(1, 1 + expf(-x)); }"


def silu(x: NDArray[np.float64]) -> NDArray[np.float64]:
    return x / (1 + np.exp(-x))
