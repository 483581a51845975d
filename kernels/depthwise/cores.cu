// Depthwise fprop and dgrad on CUDA cores. A block computes one tile, and a thread VECTOR × ROWS × COLUMNS outputs of
// it. With STAGED, shared memory holds the patch, then the output tile if STAGES_OUT is set, then the weights in fp32.
#include "window.cuh"

constexpr int PADDED_H = CHUNKS_H * CHUNK_H, PADDED_W = CHUNKS_W * CHUNK_W, PADDED_TAPS = D.taps * PADDED_H * PADDED_W;
constexpr int FILTERS_PER_OUTPUT = FLIPPED ? MULTIPLIER : 1;  // how many filters contribute to one output channel
constexpr int LAST_WEIGHT = (SLAB - 1) * WEIGHT_CHANNEL_PITCH + (PADDED_TAPS - 1) * WEIGHT_TAP_PITCH;
static_assert(!STAGED || WEIGHTS_AT + 4 * LAST_WEIGHT < SHARED_BYTES, "the weights must fit in shared memory");
static_assert(WEIGHTS_AT % 16 == 0 && WEIGHT_TAP_PITCH % VECTOR == 0, "vectors of weights must be aligned");
#if STAGES_OUT
static_assert(OUT_AT + box_bytes<OutBox, Out>() <= WEIGHTS_AT, "the output tile must end before the weights");
#endif

// The filter is padded to whole chunks. A tap in that padding has the index -1.
INLINE int weight_index(int filter, int t, int r, int s) {
  const int tap = (t * H.taps + r) * W.taps + s;
  const bool exists =
      (!STAGED || filter < CHANNELS) && (PADDED_H == H.taps || r < H.taps) && (PADDED_W == W.taps || s < W.taps);
  return exists ? filter * TAPS + (FLIPPED ? TAPS - 1 - tap : tap) : -1;
}

INLINE float weight(const In* filters, int index) {
  const float value = widen(filters[max(index, 0)]);
  return index < 0 ? 0 : value;
}

// Weights are converted to fp32 only as they are stored, so that their loads overlap those of the patch.
INLINE void stage_weights(const In* filters, int first_filter, float* weights) {
  const auto read = [&](u32 i) {
    const int index = weight_index(first_filter + i / PADDED_TAPS, i % PADDED_TAPS / (PADDED_H * PADDED_W),
                                   i / PADDED_W % PADDED_H, i % PADDED_W);
    return load_if<In, 1>(index >= 0, filters + index).at[0];
  };
  in_batches<SLAB * PADDED_TAPS, THREADS, 28>(read, [&](u32 i, In value) {
    weights[i / PADDED_TAPS * WEIGHT_CHANNEL_PITCH + i % PADDED_TAPS * WEIGHT_TAP_PITCH] = widen(value);
  });
}

// The epilogue. `to` is where the thread's first output goes.
INLINE void store(const Pointers& pointers, const Start& first, const float (&acc)[ROWS][COLUMNS][VECTOR], Out* to) {
  SHAPE_CONSTANT Strides strides = OUT_STRIDES;
  constexpr int COUNT = OUT_RUN * VECTOR;
  Math biases[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) biases[i] = bias_of(pointers, first.at[1] + i % VECTOR);
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += OUT_RUN) {
      float run[COUNT];
      Math residuals[COUNT] = {};
#pragma unroll
      for (int i = 0; i < COUNT; i++) {
        run[i] = acc[row][column + i / VECTOR][i % VECTOR];
        if (i % VECTOR == 0)
          load_residuals<VECTOR>(residuals + i, pointers, first + Start{{0, 0, 0, row, column + i / VECTOR}});
      }
      const bool exists =
          (H.fills(ROWS) || first.at[3] + row < H_OUT) && (W.fills(COLUMNS) || first.at[4] + column < W_OUT);
      if (exists)
        store_whole(to + row * strides.axis[1] + column * strides.axis[2], apply_epilogue(run, biases, residuals));
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    depthwise_cores(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  const Start block = block_first_output(), thread = thread_first_output(), first = block + thread,
              from = STAGED ? thread : first;
  float* weights = reinterpret_cast<float*>(smem + WEIGHTS_AT);
  wait_for_last_kernel();
  const In* source = moved(pointers.source, pointers.source_offset);
#if STAGED
  load_box<SourceBox, THREADS, LOADING_REGISTERS>(source, reinterpret_cast<In*>(smem), patch_start(block));
  stage_weights(pointers.other, block.at[1], weights);
  finish_loads();
  source = reinterpret_cast<In*>(smem);
#endif

  Out* out = moved(pointers.out, pointers.out_offset);
  Out* staged = reinterpret_cast<Out*>(smem + OUT_AT);
  if (is_output(first)) {
    float acc[ROWS][COLUMNS][VECTOR] = {};
#pragma unroll 1
    for (u32 i = 0; i < FILTERS_PER_OUTPUT * D.taps * CHUNKS_H * CHUNKS_W; i++) {
      const int left = i % CHUNKS_W * CHUNK_W, top = i / CHUNKS_W % CHUNKS_H * CHUNK_H,
                t = i / (CHUNKS_W * CHUNKS_H) % D.taps;
      const int filter = from.at[1] * FILTERS_PER_OUTPUT + i / (CHUNKS_W * CHUNKS_H * D.taps);
      const float* chunk =
          weights + filter * WEIGHT_CHANNEL_PITCH + ((t * PADDED_H + top) * PADDED_W + left) * WEIGHT_TAP_PITCH;
      const In* image = source + offset_of(SOURCE_STRIDES, {{from.at[0], FLIPPED ? filter : filter / MULTIPLIER}});
      for_each_product(image, from, t, top, left, [&](const float (&input)[VECTOR], int row, int column, int r, int s) {
        Vector<float, VECTOR> w;
        if constexpr (STAGED) w = load_if<float, VECTOR>(true, chunk + (r * PADDED_W + s) * WEIGHT_TAP_PITCH);
#pragma unroll
        for (int v = 0; v < VECTOR; v++)
          acc[row][column][v] +=
              input[v] * (STAGED ? w.at[v] : weight(pointers.other, weight_index(filter + v, t, top + r, left + s)));
      });
    }
    store(pointers, first, acc,
          STAGES_OUT ? staged + offset_of(OUT_STRIDES, thread) : out + offset_of(OUT_STRIDES, first));
  }
#if STAGES_OUT
  __syncthreads();
  store_box<OutBox, THREADS>(out, staged, block);
#endif
}
