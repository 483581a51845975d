// Prepares the filters for loops.cu, as [tap, filter] in fp32, with the taps in the order of its loops.
#include "constants.cuh"
#include "../shared/gemm.cuh"

struct Weights { FIELDS(Weights) };

extern "C" __global__ void depthwise_weights(const Weights w) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x, taps = w.taps[0] * w.taps[1] * w.taps[2];
  if (index >= w.count * taps) return;
  int rest = index / w.count, tap = 0;
#pragma unroll
  for (int a = 2; a >= 0; a--) tap += rest % w.taps[a] * w.tap_strides[a], rest /= w.taps[a];
  w.weights[index] = widen(w.filters[index % w.count * taps + (w.flipped ? taps - 1 - tap : tap)]);
}
