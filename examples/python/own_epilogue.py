"""Applies a device function to the result, converts it to uint8, and stores it in channels 32 to 63 of a tensor."""

import cupy as cp
import numpy as np

import convprof

x = cp.random.randint(-2, 3, (2, 16, 16, 32)).astype("float16").transpose(0, 3, 1, 2)
w = cp.random.randint(-2, 3, (32, 3, 3, 32)).astype("float16").transpose(0, 3, 1, 2)
wide = cp.full((2, 16, 16, 96), 7, "uint8").transpose(0, 3, 1, 2)
functions = {"sawtooth": ("__device__ float sawtooth(float x, float period) { return fmodf(x, period); }", np.fmod)}
fused = {"epilogue": "4 * user.sawtooth(acc, scalar.period) + 128", "functions": functions, "out_dtype": "uint8"}
convprof.conv(x, w, padding=1, **fused, scalars={"period": 37.5}, out=wide[:, 32:64])

sums, expected = convprof.conv(x.get(), w.get(), padding=1), np.full(wide.shape, 7)
expected[:, 32:64] = (4 * np.fmod(sums, 37.5) + 128).round().clip(0, 255)
cp.testing.assert_array_equal(wide, expected)
print("ok")
