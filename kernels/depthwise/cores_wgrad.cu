// Depthwise wgrad on CUDA cores, with split-K over the tiles of dy. A block takes one chunk of taps of one slab, for
// every SPLITS-th tile, and writes its partial result to the workspace. A thread has an accumulator for each tap of the
// chunk and each of its VECTOR channels. With STAGED 2, the next tile is loaded while this one is computed.
#include "window.cuh"

constexpr int CHUNKS = D.taps * CHUNKS_H * CHUNKS_W;
constexpr int PIXEL_THREADS = THREADS / THREADS_C;  // how many threads have the same channels
constexpr int PITCH = PIXEL_THREADS | 1;            // odd, to avoid bank conflicts
static_assert(4 * SLAB * CHUNK_W * PITCH <= SHARED_BYTES, "the block's reduction must fit in shared memory");
#if STAGED
static_assert(OUT_AT + box_bytes<OutBox, In>() <= STAGE_BYTES, "the tile of dy must end before the next stage");
static_assert(STAGED <= 2 && STAGED * STAGE_BYTES <= SHARED_BYTES, "one or two stages must fit in shared memory");
#endif

using Accumulators = float[CHUNK_H][CHUNK_W][VECTOR];

// `from` counts from the elements that `x` and `dy` point to.
INLINE void accumulate(const In* x, const In* dy, const Start& from, int t, int top, int left, Accumulators& acc) {
  SHAPE_CONSTANT Strides strides = OUT_STRIDES;
  float gradient[ROWS][COLUMNS][VECTOR];
  dy += offset_of(strides, from);
#pragma unroll
  for (int row = 0; row < ROWS; row++)
#pragma unroll
    for (int column = 0; column < COLUMNS; column += OUT_RUN) {
      // In shared memory, one of several tiles passes these tests even where it overhangs dy, and has zeros there.
      const bool has_row = H.fills(ROWS) || from.at[3] + row < H_OUT;
      const bool has_column = W.fills(COLUMNS) || from.at[4] + column < W_OUT;
      load_vector<OUT_RUN>(gradient[row] + column, has_row && has_column, dy,
                           row * strides.axis[1] + column * strides.axis[2]);
    }
  x += offset_of(SOURCE_STRIDES, {{from.at[0], from.at[1] / MULTIPLIER}});
  for_each_product(x, from, t, top, left, [&](const float (&input)[VECTOR], int row, int column, int r, int s) {
#pragma unroll
    for (int v = 0; v < VECTOR; v++) acc[r][s][v] += input[v] * gradient[row][column][v];
  });
}

// Reduces the accumulators of the threads that have the same channels, one filter row at a time.
INLINE void store_partial(float* partial, int slab, int channel, int t, int top, int left, const Accumulators& acc,
                          float* shared) {
  constexpr int IN_IMAGE = THREADS_W * THREADS_H * D.tile;
  const int pixel_thread = CHANNELS_LAST ? threadIdx.x / THREADS_C
                                         : threadIdx.x / (IN_IMAGE * THREADS_C) * IN_IMAGE + threadIdx.x % IN_IMAGE;
#pragma unroll
  for (int r = 0; r < CHUNK_H; r++) {
    __syncthreads();
#pragma unroll
    for (int i = 0; i < CHUNK_W * VECTOR; i++)
      shared[(i / VECTOR * SLAB + channel + i % VECTOR) * PITCH + pixel_thread] = acc[r][i / VECTOR][i % VECTOR];
    __syncthreads();
    for (u32 i = threadIdx.x; i < SLAB * CHUNK_W; i += THREADS) {
      float total = 0;
#pragma unroll 8
      for (int j = 0; j < PIXEL_THREADS; j++) total += shared[i * PITCH + j];
      const int filter = slab * SLAB + i % SLAB, s = left + i / SLAB;
      if (filter < CHANNELS && top + r < H.taps && s < W.taps)
        partial[((t * H.taps + top + r) * W.taps + s) * CHANNELS + filter] = total;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    depthwise_cores_wgrad(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  const u32 chunk = blockIdx.x % CHUNKS, slab = blockIdx.x / CHUNKS % SLABS, split = blockIdx.x / (CHUNKS * SLABS);
  const int left = chunk % CHUNKS_W * CHUNK_W, top = chunk / CHUNKS_W % CHUNKS_H * CHUNK_H,
            t = chunk / (CHUNKS_W * CHUNKS_H);
  const Start thread = thread_first_output();
  wait_for_last_kernel();
  const In *x = moved(pointers.source, pointers.source_offset), *dy = moved(pointers.other, pointers.other_offset);
  const auto stage = [&](int step, int at) {
    return reinterpret_cast<In*>(smem + (STAGED == 2 ? step % 2 * STAGE_BYTES : 0) + at);
  };
  const auto load = [&](int step) {
#if STAGED
    if (split + step * SPLITS >= TILES) return;
    const Start block = first_output(slab, split + step * SPLITS);
    load_box<SourceBox, THREADS>(x, stage(step, 0), patch_start(block));
    load_box<OutBox, THREADS>(dy, stage(step, OUT_AT), block);
#endif
  };

  Accumulators acc = {};
#pragma unroll 1
  for (int step = STAGED == 2 ? -1 : 0; int(split) + step * SPLITS < TILES; step++) {
#if STAGED
    if (STAGED == 1) __syncthreads(), load(step);
    finish_loads();
    if (STAGED == 2) load(step + 1);
#endif
    const Start first = first_output(slab, split + step * SPLITS) + thread;
    if (step < 0 || !is_output(first)) continue;
    if (STAGED) accumulate(stage(step, 0), stage(step, OUT_AT), thread, t, top, left, acc);
    else accumulate(x, dy, first, t, top, left, acc);
  }
  let_next_kernel_start();
  store_partial(pointers.partials + i64(split) * CHANNELS * TAPS, slab, thread.at[1], t, top, left, acc,
                reinterpret_cast<float*>(smem));
}
