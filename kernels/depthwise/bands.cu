// Depthwise fprop and dgrad with banded matrices. A block computes one tile, and a warp takes 16 rows of one channel at
// a time, across the tile's width. Shared memory holds a row of zeros, the patch, the output tile and the filter rows.
#include "bands.cuh"

// Each filter row is stored with zeros around it, so that element k - n + 7 is the banded matrix's entry (k, n).
constexpr int FILTER_PITCH = 8 * BAND + 8;
static_assert(OUT_AT + box_bytes<OutBox, Out>() + sizeof(Out) * MOST_SKEW <= FILTERS_AT,
              "the tile must end before the filters");
static_assert(FILTERS_AT + 2 * SLAB * H.taps * FILTER_PITCH <= SHARED_BYTES,
              "the filter rows must fit in shared memory");

INLINE void stage_filter_rows(const In* filters, int first_filter, In* rows) {
  constexpr int COUNT = SLAB * H.taps * FILTER_PITCH;
  const auto read = [&](u32 i) {
    const u32 reach = i % FILTER_PITCH - 7 - SHIFT;
    const int filter = first_filter + i / (FILTER_PITCH * H.taps),
              tap = i / FILTER_PITCH % H.taps * W.taps + reach / W.dilation;
    const bool exists = filter < CHANNELS && reach <= (W.taps - 1) * W.dilation && reach % W.dilation == 0;
    return load_if<In, 1>(exists, filters + i64(filter) * TAPS + (FLIPPED ? TAPS - 1 - tap : tap)).at[0];
  };
  in_batches<COUNT, THREADS, 12>(read, [&](int i, In value) { rows[i] = value; });
}

INLINE void mainloop(char* smem, int channel, int top, float (&acc)[FRAGMENTS][4]) {
  const int lane = threadIdx.x % 32;
  const u16* weights =
      reinterpret_cast<u16*>(smem + FILTERS_AT) + channel * H.taps * FILTER_PITCH + lane % 4 * 2 - lane / 4 + 7;
#pragma unroll(H.taps <= 9 ? H.taps : 2)
  for (int r = 0; r < H.taps; r++, weights += FILTER_PITCH) {
    u32 band[BAND], inputs[END_FRAGMENT - FIRST_FRAGMENT + 1][2];
#pragma unroll
    for (int i = 0; i < BAND; i++) band[i] = weights[8 * i] | u32(weights[8 * i + 1]) << 16;
    load_fragments<END_FRAGMENT - FIRST_FRAGMENT, false>(
        inputs, shared_address(smem) + source_row(channel, top + lane % 16, r));
#pragma unroll
    for (int pair = 0; pair < BAND; pair += 2)
#pragma unroll
      for (int j = 0; j < FRAGMENTS; j++) {
        const int i = pair + (j < FIRST_FRAGMENT ? FIRST_FRAGMENT - j : 0);
        if (i >= BAND || !is_loaded(j + i)) continue;
        const u32 *low = inputs[j + i - FIRST_FRAGMENT], *high = inputs[j + i + 1 - FIRST_FRAGMENT];
        if (i + 1 < BAND && is_loaded(j + i + 1))
          mma<In>(acc[j], {low[0], low[1], high[0], high[1]}, band[i], band[i + 1]);
        else mma_half<In>(acc[j], low[0], low[1], band[i]);
      }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    depthwise_bands(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  const Start block = block_first_output();
  const int lane = threadIdx.x % 32;
  Out* staged = reinterpret_cast<Out*>(smem + OUT_AT);
  clear_zeros(smem);
  wait_for_last_kernel();
  load_planes<SourceBox>(moved(pointers.source, pointers.source_offset), reinterpret_cast<In*>(smem + SOURCE_AT),
                         patch_start(block));
  stage_filter_rows(pointers.other, block.at[1], reinterpret_cast<In*>(smem + FILTERS_AT));
  finish_loads();

#pragma unroll 1
  for (u32 task = threadIdx.x / 32; task < SLAB * ROW_GROUPS; task += WARPS) {
    const int channel = task / ROW_GROUPS, top = task % ROW_GROUPS * 16;
    const Math bias = bias_of(pointers, block.at[1] + channel);
    float acc[FRAGMENTS][4] = {};
    mainloop(smem, channel, top, acc);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const u32 row = top + 8 * half + lane / 4;
      if (row >= TILE_ROWS) continue;
      const Start thread{{int(row / H.tile), channel, 0, int(row % H.tile), lane % 4 * 2}};
#pragma unroll
      for (int j = 0; j < FRAGMENTS; j++) {
        Math residuals[2] = {};
#pragma unroll
        for (int i = 0; i < 2; i++)
          load_residuals<1>(residuals + i, pointers, block + thread + Start{{0, 0, 0, 0, 8 * j + i}});
        store_whole(staged + offset_of(OUT_STRIDES, thread) + skew(channel) + 8 * j,
                    apply_epilogue<2>({acc[j][2 * half], acc[j][2 * half + 1]}, {bias, bias}, residuals));
      }
    }
  }
  __syncthreads();
  store_planes<OutBox>(moved(pointers.out, pointers.out_offset), staged, block);
}
