"""Applies an expression to the result, converts it to int8, and stores it into channels 32 to 63 of a wider tensor."""

import cupy as cp
import numpy as np

import convprof

x = cp.random.randint(-2, 3, (2, 16, 16, 32)).astype("float16").transpose(0, 3, 1, 2)
w = cp.random.randint(-2, 3, (32, 3, 3, 32)).astype("float16").transpose(0, 3, 1, 2)
wide = cp.full((2, 16, 16, 96), 7, "int8").transpose(0, 3, 1, 2)
convprof.conv(x, w, padding=1, epilogue="where(acc > 0, 4 * acc, acc / 2)", out_dtype="int8", out=wide[:, 32:64])

sums, expected = convprof.conv(x.get(), w.get(), padding=1), np.full(wide.shape, 7)
expected[:, 32:64] = np.where(sums > 0, 4 * sums, sums / 2).round().clip(-128, 127)
cp.testing.assert_array_equal(wide, expected)
print("ok")
