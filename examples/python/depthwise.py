"""Depthwise on fp32 tensors with channels first, on the caller's stream, with a filter size from the command line."""

import sys

import cupy as cp

import convprof

taps = int(sys.argv[1]) if len(sys.argv) > 1 else 5
x = cp.random.randint(-2, 3, (2, 32, 16, 16)).astype("float32")
w = cp.random.randint(-2, 3, (32, 1, taps, taps)).astype("float32")
stream = cp.cuda.Stream()
y = convprof.conv(x, w, padding="same", groups=32, dynamic="all", stream=stream)
stream.synchronize()
cp.testing.assert_array_equal(y, convprof.conv(x.get(), w.get(), padding="same", groups=32))
print("ok")
