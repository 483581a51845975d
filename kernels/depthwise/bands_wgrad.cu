// Depthwise wgrad with banded matrices, and split-K over the tiles of dy. A block takes every SPLITS-th tile of one
// slab, and a warp takes one filter row of one channel at a time. The warp multiplies x, as [the band's columns] ×
// [rows], by each fragment of dy, as [rows] × [8 columns]. A tap's gradient is the sum of one diagonal of the result.
#include "bands.cuh"

constexpr int PAIRS = ceil_div(BAND, 2), SCRATCH_PITCH = 9;
static_assert(OUT_STRIDES.n == H.tile * OUT_STRIDES.axis[1], "the rows of dy must continue from one image to the next");
static_assert(OUT_AT % 16 == 0 && (OUT_STRIDES.channel | OUT_STRIDES.axis[1]) % 8 == 0, "ldmatrix needs aligned rows");
static_assert(OUT_AT + box_bytes<OutBox, In>() + 2 * MOST_SKEW <= FILTERS_AT,
              "the tile of dy must end before the totals");
static_assert(FILTERS_AT + 4 * (SLAB * TAPS + WARPS * 16 * PAIRS * SCRATCH_PITCH) <= SHARED_BYTES,
              "the totals and each warp's scratch must fit in shared memory");

INLINE void mainloop(char* smem, int channel, int r, float (&acc)[PAIRS][4]) {
  constexpr Strides strides = OUT_STRIDES;
#pragma unroll 2
  for (u32 row = threadIdx.x % 16; row < 16 * ROW_GROUPS; row += 16) {
    u32 x[END_FRAGMENT - FIRST_FRAGMENT + 1][2], dy[FRAGMENTS + 1][2];
    const int dy_row =
        row < TILE_ROWS ? OUT_AT + 2 * int(channel * strides.channel + skew(channel) + row * strides.axis[1]) : 0;
    load_fragments<END_FRAGMENT - FIRST_FRAGMENT, true>(x, shared_address(smem) + source_row(channel, row, r));
    load_fragments<FRAGMENTS, true>(dy, shared_address(smem) + dy_row);
    const auto input = [&](int i, int half) { return is_loaded(i) ? x[i - FIRST_FRAGMENT][half] : 0; };
#pragma unroll
    for (int j = 0; j < FRAGMENTS; j++)
#pragma unroll
      for (int pair = 0; pair < PAIRS; pair++) {
        const int i = j + 2 * pair;
        if (is_loaded(i) || is_loaded(i + 1))
          mma<In>(acc[pair], {input(i, 0), input(i + 1, 0), input(i, 1), input(i + 1, 1)}, dy[j][0], dy[j][1]);
      }
  }
}

INLINE void add_diagonals(const float (&acc)[PAIRS][4], float* scratch, float* totals) {
  const int lane = threadIdx.x % 32;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4 * PAIRS; i++)
    scratch[(i / 2 * 8 + lane / 4) * SCRATCH_PITCH + lane % 4 * 2 + i % 2] = acc[i / 4][i % 4];
  __syncwarp();
  for (int s = lane; s < W.taps; s += 32) {
    float total = totals[s];
#pragma unroll
    for (int n = 0; n < 8; n++) total += scratch[(SHIFT + s * W.dilation + n) * SCRATCH_PITCH + n];
    totals[s] = total;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    depthwise_bands_wgrad(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  const u32 slab = blockIdx.x % SLABS, split = blockIdx.x / SLABS, warp = threadIdx.x / 32;
  float *totals = reinterpret_cast<float*>(smem + FILTERS_AT),
        *scratch = totals + SLAB * TAPS + warp * 16 * PAIRS * SCRATCH_PITCH;
  clear_zeros(smem);
  for (int i = threadIdx.x; i < SLAB * TAPS; i += THREADS) totals[i] = 0;
  wait_for_last_kernel();
  const In *x = moved(pointers.source, pointers.source_offset), *dy = moved(pointers.other, pointers.other_offset);

#pragma unroll 1
  for (u32 tile = split; tile < TILES; tile += SPLITS) {
    const Start block = first_output(slab, tile);
    load_planes<SourceBox>(x, reinterpret_cast<In*>(smem + SOURCE_AT), patch_start(block));
    load_planes<OutBox>(dy, reinterpret_cast<In*>(smem + OUT_AT), block);
    finish_loads();
#pragma unroll 1
    for (u32 task = warp; task < SLAB * H.taps; task += WARPS) {
      float acc[PAIRS][4] = {};
      mainloop(smem, task / H.taps, task % H.taps, acc);
      add_diagonals(acc, scratch, totals + task * W.taps);
    }
    __syncthreads();
  }
  let_next_kernel_start();
  for (int i = threadIdx.x; i < min(SLAB, CHANNELS - int(slab) * SLAB) * TAPS; i += THREADS)
    pointers.partials[(i64(split) * CHANNELS + slab * SLAB) * TAPS + i] = totals[i];
}
