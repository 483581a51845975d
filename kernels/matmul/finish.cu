// Does what cuBLAS could not: adds up the PARTS products of each output, applies the epilogue, and rounds. A block
// computes 256 / SHARES neighbouring outputs, and SHARES threads divide the parts of each.
#include "epilogue.cuh"

struct Pointers {
  const Sum* sums;
  Out* out;
  const Bias* bias;
  const Out* residual;
};

constexpr int WIDTH = 256 / SHARES;

extern "C" __global__ void __launch_bounds__(256) finish_products(const Pointers pointers) {
  const unsigned long long index = blockIdx.x * (unsigned long long)WIDTH + threadIdx.x % WIDTH;
  const int share = threadIdx.x / WIDTH;
  Sum sum = 0;
  if (index < OUTPUTS)
    for (unsigned long long part = share; part < PARTS; part += SHARES) sum += pointers.sums[part * OUTPUTS + index];
  if constexpr (SHARES > 1) {
    __shared__ Sum sums[256];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (share == 0)
      for (int other = 1; other < SHARES; ++other) sum += sums[other * WIDTH + threadIdx.x];
  }
  if (share > 0 || index >= OUTPUTS) return;
  const Math bias = USES_BIAS ? widen(pointers.bias[index / CHANNEL_STRIDE % CHANNELS]) : 0;
  const Math residual = USES_RESIDUAL ? widen(pointers.residual[index]) : 0;
  pointers.out[index] = finish(sum, bias, residual);
}
