"""One build takes sizes, filters, strides and padding that are known only at run time, from sm_70 on."""

import cupy as cp

import convprof

for size, taps, stride, padding in ((16, 3, 1, 1), (23, 5, 2, 0), (40, 1, 3, 2)):
    x = cp.random.randint(-2, 3, (2, size, size, 32)).astype("float16").transpose(0, 3, 1, 2)
    w = cp.random.randint(-2, 3, (64, taps, taps, 32)).astype("float16").transpose(0, 3, 1, 2)
    y = convprof.conv(x, w, stride=stride, padding=padding, dynamic="all")
    cp.testing.assert_array_equal(y, convprof.conv(x.get(), w.get(), stride=stride, padding=padding))
print("ok")
