// What the examples share: a context, device memory, and a plain convolution to check their answers against.
#pragma once
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "net.h"

#define TRY(call)                                               \
  if (CUresult status = (call)) {                               \
    std::fprintf(stderr, "%s: error %d\n", #call, int(status)); \
    std::exit(2);                                               \
  }

// Makes the first GPU current, and gives a new stream. Your program has its own.
inline CUstream start_gpu() {
  CUdevice device;
  CUcontext context;
  CUstream stream;
  TRY(cuInit(0));
  TRY(cuDeviceGet(&device, 0));
  TRY(cuDevicePrimaryCtxRetain(&context, device));
  TRY(cuCtxSetCurrent(context));
  TRY(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  return stream;
}

// These programs are short, and leave it to their exit to free the memory.
inline CUdeviceptr allocate(size_t bytes) {
  CUdeviceptr address = 0;
  if (bytes) TRY(cuMemAlloc(&address, bytes));
  return address;
}

template <class T> CUdeviceptr upload(const std::vector<T>& values) {
  const CUdeviceptr address = allocate(values.size() * sizeof(T));
  TRY(cuMemcpyHtoD(address, values.data(), values.size() * sizeof(T)));
  return address;
}

template <class T> std::vector<T> download(CUdeviceptr address, size_t count) {
  std::vector<T> values(count);
  TRY(cuCtxSynchronize());
  TRY(cuMemcpyDtoH(values.data(), address, count * sizeof(T)));
  return values;
}

// Small whole numbers, whose sums are exact in any order.
inline std::vector<float> random_values(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = float(std::rand() % 5 - 2);
  return values;
}

inline size_t pixels(const net_shape& s) { return size_t(s.n) * s.size[0] * s.size[1]; }
inline size_t weights(const net_shape& s) { return size_t(s.k) * (s.c / s.groups) * s.filter[0] * s.filter[1]; }

inline int out_size(const net_shape& s, int axis) {
  return (s.size[axis] + s.pad_before[axis] + s.pad_after[axis] - s.filter[axis]) / s.stride[axis] + 1;
}
inline size_t outputs(const net_shape& s) { return size_t(s.n) * s.k * out_size(s, 0) * out_size(s, 1); }

// A 2D convolution without dilation.
inline std::vector<float> reference(const net_shape& s, bool channels_last, const std::vector<float>& x,
                                    const std::vector<float>& w) {
  const auto at = [&](const int* size, int channels, int outer, int channel, int row, int column) {
    const int area = size[0] * size[1], place = row * size[1] + column;
    return channels_last ? (outer * area + place) * channels + channel : (outer * channels + channel) * area + place;
  };
  const int out[2] = {out_size(s, 0), out_size(s, 1)}, depth = s.c / s.groups;
  std::vector<float> y(outputs(s));
  for (int pixel = 0; pixel < s.n * out[0] * out[1]; pixel++)
    for (int k = 0; k < s.k; k++)
      for (int term = 0; term < depth * s.filter[0] * s.filter[1]; term++) {
        const int n = pixel / out[1] / out[0], p = pixel / out[1] % out[0], q = pixel % out[1];
        const int c = term % depth, r = term / depth / s.filter[1], t = term / depth % s.filter[1];
        const int row = p * s.stride[0] + r - s.pad_before[0], column = q * s.stride[1] + t - s.pad_before[1];
        if (row >= 0 && row < s.size[0] && column >= 0 && column < s.size[1])
          y[at(out, s.k, n, k, p, q)] +=
              x[at(s.size, s.c, n, k / (s.k / s.groups) * depth + c, row, column)] * w[at(s.filter, depth, k, c, r, t)];
      }
  return y;
}

inline int report(bool is_right) {
  std::puts(is_right ? "ok" : "wrong");
  return !is_right;
}

// Allocates a shape's two buffers in `tensors`, and prepares the filters.
#define PREPARE(problem, stream, kernel, shape, tensors)            \
  size_t workspace_bytes, prepared_bytes;                           \
  TRY(problem##_workspace_bytes(kernel, &shape, &workspace_bytes)); \
  TRY(problem##_prepared_bytes(kernel, &shape, &prepared_bytes));   \
  tensors.workspace = allocate(workspace_bytes);                    \
  tensors.prepared = allocate(prepared_bytes);                      \
  TRY(problem##_prepare(stream, kernel, &shape, &tensors))

// Loads a problem's kernel, and does that for the exported shape.
#define SET_UP(problem, stream, kernel, tensors) \
  problem##_kernel* kernel;                      \
  TRY(problem##_load(&kernel));                  \
  PREPARE(problem, stream, kernel, problem##_shape, tensors)
