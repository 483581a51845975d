"""Transforms the filters once, keeps them on the GPU, and convolves many inputs."""

import cupy as cp

import convprof

w = cp.random.randint(-2, 3, (32, 32, 3, 3)).astype("float16")
inputs = cp.random.randint(-2, 3, (4, 2, 32, 16, 16)).astype("float16")
plan = convprof.ConvPlan(inputs[0], w, padding=1)
for x in inputs:
    cp.testing.assert_array_equal(plan(x), convprof.conv(x.get(), w.get(), padding=1))  # NumPy arrays run on the CPU
print("ok")
