"""Captures one call in a CUDA graph. Each replay writes at the offset that it finds in device memory."""

import cupy as cp

import convprof

with cp.cuda.Stream(non_blocking=True) as stream:
    x = cp.random.randint(-2, 3, (2, 32, 16, 16)).astype("float16")
    w = cp.random.randint(-2, 3, (32, 32, 3, 3)).astype("float16")
    frames, offset = cp.zeros((4, *x.shape), "float16"), cp.zeros(1, "int64")
    plan = convprof.ConvPlan(x, w, padding=1)
    plan(x, frames[0], out_offset=offset)  # the first call compiles, so it comes before the capture

    stream.begin_capture()
    plan(x, frames[0], out_offset=offset)
    graph = stream.end_capture()
    for slot in (1, 3):
        offset.fill(slot * frames[0].nbytes)  # a kernel of yours could write it too
        graph.launch()

    y = convprof.conv(x.get(), w.get(), padding=1)
    cp.testing.assert_array_equal(frames, [y, y, 0 * y, y])
print("ok")
