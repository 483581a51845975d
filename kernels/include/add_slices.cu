// Adds up slices of sums in a fixed order. A block takes `across` neighbouring sums, and its threads share the slices.
#include "epilogue.cuh"
#include "overlap.cuh"

constexpr int THREADS = 256, AT_ONCE = 8;

struct Operands {
  const float* workspace;
  Out* dw;
  u32 count;
  int slices, across;
  int filters;  // that come fastest in a slice; 1 if it is laid out as dw is
};

extern "C" __global__ void __launch_bounds__(THREADS) add_slices(const Operands operands) {
  extern __shared__ char memory[];
  float* totals = reinterpret_cast<float*>(memory);
  const int across = operands.across, down = THREADS / across;
  const u32 index = blockIdx.x * across + threadIdx.x % across;
  wait_for_last_kernel();
  float total = 0;
  for (int first = threadIdx.x / across; first < operands.slices && index < operands.count; first += AT_ONCE * down) {
    float read[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      read[i] = first + i * down < operands.slices ? operands.workspace[i64(first + i * down) * operands.count + index] : 0;
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++) total += read[i];
  }
  totals[threadIdx.x] = total;
  __syncthreads();
  if (threadIdx.x >= across || index >= operands.count) return;
#pragma unroll 8
  for (int i = 1; i < down; i++) total += totals[i * across + threadIdx.x];
  operands.dw[index % operands.filters * (operands.count / operands.filters) + index / operands.filters] = narrow<Out>(total);
}
