// Channels-last 2D fprop with one thread for each output. The shape arrives as macros.

#include <cuda_fp16.h>

extern "C" __global__ void conv(const __half* x, const __half* w, __half* y) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= BATCH * OUT_H * OUT_W * OUT_CHANNELS) return;
  const int k = index % OUT_CHANNELS, pixel = index / OUT_CHANNELS;
  const int column = pixel % OUT_W, row = pixel / OUT_W % OUT_H, image = pixel / (OUT_W * OUT_H);

  float sum = 0;  // a sum kept in fp16 would be reported as imprecise
  for (int r = 0; r < FILTER_H; ++r) {
    for (int s = 0; s < FILTER_W; ++s) {
      const int in_row = row * STRIDE_H + r - PAD_H, in_column = column * STRIDE_W + s - PAD_W;
      if (in_row < 0 || in_row >= IN_H || in_column < 0 || in_column >= IN_W) continue;
      const __half* inputs = x + ((image * IN_H + in_row) * IN_W + in_column) * IN_CHANNELS;
      const __half* weights = w + ((k * FILTER_H + r) * FILTER_W + s) * IN_CHANNELS;
      for (int c = 0; c < IN_CHANNELS; ++c) sum += __half2float(inputs[c]) * __half2float(weights[c]);
    }
  }
  y[index] = __float2half(sum);
}
