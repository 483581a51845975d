// Sums each channel of a dense output, and its squares. A block takes a share of one image's pixels, in a slab of
// LANES × RUN channels. LANES neighbouring threads read one pixel, and the others spread over pixels.
#include "constants.cuh"
#include "../include/overlap.cuh"
#include "vectors.cuh"

struct Summed { FIELDS(Summed) };

constexpr int ROWS = THREADS / LANES, SLAB = LANES * RUN, AT_ONCE = 4;  // loads in flight

extern "C" __global__ void __launch_bounds__(THREADS) sum_outputs(const Summed p) {
  __shared__ float by_thread[2][THREADS * RUN];
  const int row = threadIdx.x / LANES, first_channel = blockIdx.x % p.slabs * SLAB;
  const int channel = first_channel + threadIdx.x % LANES * RUN, image = blockIdx.x / p.slabs % p.images;
  const i64 first = blockIdx.x / p.slabs / p.images * p.share, step = CHANNELS_LAST ? p.channels : 1;
  const i64 end = row < ROWS && channel < p.channels ? min(first + p.share, p.pixels) : 0;
  const OUT* from = p.out + image * p.pixels * p.channels + channel * (CHANNELS_LAST ? 1 : p.pixels);

  wait_for_last_kernel();
  float sums[RUN] = {}, squares[RUN] = {};
  for (i64 pixel = first + row; pixel < end; pixel += AT_ONCE * ROWS) {
    Vector<OUT, RUN> read[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; i++)
      read[i] = load_if<OUT, RUN>(pixel + i * ROWS < end, from + (pixel + i * ROWS) * step);
#pragma unroll
    for (int i = 0; i < AT_ONCE * RUN; i++) {
      const float value = widen(read[i / RUN].at[i % RUN]);
      sums[i % RUN] += value, squares[i % RUN] += value * value;
    }
  }
#pragma unroll
  for (int i = 0; i < RUN; i++)
    by_thread[0][threadIdx.x * RUN + i] = sums[i], by_thread[1][threadIdx.x * RUN + i] = squares[i];
  __syncthreads();

  // The parts lie as [share, image], so for the sums of a whole batch, each image is one more part.
  for (int i = threadIdx.x; i < 2 * SLAB; i += THREADS) {
    float total = 0;
#pragma unroll 8
    for (int r = 0; r < ROWS; r++) total += by_thread[i / SLAB][r * SLAB + i % SLAB];
    if (first_channel + i % SLAB < p.channels)
      p.parts[(2 * i64(blockIdx.x / p.slabs) + i / SLAB) * p.channels + first_channel + i % SLAB] = total;
  }
}
