// The mainloop on CUDA cores. A thread takes VECTOR channels of ROWS × COLUMNS outputs, and a chunk of CHUNK_H ×
// CHUNK_W taps at a time. It loads and converts each input once per chunk, and skips those that are known to be
// padding.
//
// With STAGED, the patch is in shared memory. An axis that one tile covers is kept there without its padding, so loads
// check their bounds on it. Without STAGED, threads read global memory and check every axis.
#pragma once
#include "blocks.cuh"

constexpr int THREADS_W = W.tile / COLUMNS, THREADS_H = H.tile / ROWS, THREADS_C = SLAB / VECTOR;
constexpr int CHUNKS_H = ceil_div(H.taps, CHUNK_H), CHUNKS_W = ceil_div(W.taps, CHUNK_W);
static_assert(H.tile % ROWS == 0 && W.tile % COLUMNS == 0 && SLAB % VECTOR == 0, "threads must divide the tile");
static_assert(THREADS == TILE_IMAGES * THREADS_C * D.tile * THREADS_H * THREADS_W, "threads must cover the tile once");
static_assert(CHANNELS_LAST ? SOURCE_RUN * OUT_RUN == 1 : VECTOR == 1, "vectors must lie along the innermost axis");
SHAPE_ASSERT(CHANNELS % VECTOR == 0 && COLUMNS % OUT_RUN == 0 && (W.out % OUT_RUN == 0 || (STAGES_OUT && W.tiles > 1)),
             "vectors must be whole");
static_assert(SOURCE_RUN * VECTOR * sizeof(In) <= 16, "a load takes at most 16 bytes");
static_assert(MULTIPLIER == 1 || (VECTOR == 1 && !STAGED),
              "a channel multiplier needs scalar loads from global memory");
static_assert((ROWS % H.divisor == 0 || ROWS * CHUNK_H == 1) && (COLUMNS % W.divisor == 0 || COLUMNS * CHUNK_W == 1),
              "an irregular axis must have one output and one tap");
#if STAGED
static_assert(box_bytes<SourceBox, In>() <= OUT_AT, "the patch must end before the output tile");
static_assert(OUT_AT % 16 == 0 && STAGE_BYTES % 16 == 0, "cp.async needs aligned regions");
#endif

__device__ constexpr int floor_div(int a, int b) { return (a - (a % b + b) % b) / b; }

// One axis of a thread's work, with `count` outputs and `chunk` taps.
struct ThreadAxis {
  ConvAxis axis;
  int count, chunk;

  // In a strided dgrad only some taps reach a given output. On a regular axis, which ones is known at compile time. On
  // an irregular one, a thread has one output and one tap, and tests them at run time.
  __device__ constexpr bool is_regular() const { return count % axis.divisor == 0; }
  __device__ constexpr int shift() const { return axis.origin - axis.lead * axis.divisor; }
  __device__ constexpr int position(int output, int tap) const {
    return is_regular() ? output * axis.stride + tap * axis.dilation + shift() : 0;
  }
  __device__ constexpr bool reaches(int output, int tap) const { return position(output, tap) % axis.divisor == 0; }
  // The position of the input for an output and a tap, counted from `base`.
  __device__ constexpr int offset(int output, int tap) const { return floor_div(position(output, tap), axis.divisor); }
  __device__ constexpr int first() const { return offset(0, 0); }
  __device__ constexpr int last() const { return offset(count - 1, chunk - 1); }

  INLINE bool base(int output, int tap, int& at) const {
    const int position = output * axis.stride + tap * axis.dilation + (is_regular() ? 0 : shift());
    at = is_regular() ? u32(position) / axis.divisor : position / axis.divisor;
    return is_regular() || at * axis.divisor == position;
  }
  __device__ constexpr int last_base() const {
    return ((axis.tile * axis.tiles - count) * axis.stride + (axis.taps - 1) / chunk * chunk * axis.dilation) /
           axis.divisor;
  }
  __device__ constexpr bool checks_bounds() const { return !STAGED || axis.tiles == 1; }
  __device__ constexpr bool is_padding(int offset) const {
    return !axis.varies && checks_bounds() && is_regular() && (offset + last_base() < 0 || offset >= axis.size);
  }
  INLINE bool exists(int base, int offset, int size) const {
    const bool is_safe = !axis.varies && is_regular() && offset >= 0 && offset + last_base() < axis.size;
    return !checks_bounds() || is_safe || u32(base + offset) < size;
  }
};

// This counts from the block's first output.
INLINE Start thread_first_output() {
  u32 rest = threadIdx.x;
  const auto take = [&](int count) {
    const int digit = rest % count;
    return rest /= count, digit;
  };
  Start thread;
  if (CHANNELS_LAST) thread.at[1] = take(THREADS_C) * VECTOR;
  thread.at[4] = take(THREADS_W) * COLUMNS, thread.at[3] = take(THREADS_H) * ROWS, thread.at[2] = take(D.tile);
  if (!CHANNELS_LAST) thread.at[1] = take(THREADS_C);
  thread.at[0] = TILE_IMAGES > 1 ? rest : 0;
  return thread;
}

// Loads one vector, which is RUN neighbours in a row if channels come first, and otherwise VECTOR channels.
template <int RUN> INLINE void load_vector(float (*to)[VECTOR], bool exists, const In* first, i64 offset) {
  Vector<In, RUN * VECTOR> run;
  if constexpr (STAGED) {
    u32 words[4];
    load_shared_if<sizeof run>(words, exists, shared_address(first) + int(offset * sizeof(In)));
    memcpy(&run, words, sizeof run);
  } else {
    run = load_if<In, RUN * VECTOR>(exists, first + offset);
  }
#pragma unroll
  for (int i = 0; i < RUN * VECTOR; i++) to[i / VECTOR][i % VECTOR] = widen(run.at[i]);
}

// Calls `product(input, row, column, r, s)` for each output and each tap that reaches it, in the chunk that starts at
// tap (t, top, left). `source` points to the thread's image and channel, and `output` has the same origin.
template <class Product>
INLINE void for_each_product(const In* source, const Start& output, int t, int top, int left, Product product) {
  constexpr ThreadAxis d{D, 1, 1}, h{H, ROWS, CHUNK_H}, w{W, COLUMNS, CHUNK_W};
  SHAPE_CONSTANT Strides strides = SOURCE_STRIDES;
  constexpr int FIRST = floor_div(w.first(), SOURCE_RUN) * SOURCE_RUN, RUNS = (w.last() - FIRST) / SOURCE_RUN + 1;
  Place base{};
  if (!d.base(output.at[2], t, base.at[0]) || !h.base(output.at[3], top, base.at[1]) ||
      !w.base(output.at[4], left, base.at[2]))
    return;
  if (!d.exists(base.at[0], d.first(), D_SIZE)) return;
  source += strides.of(base) + d.first() * strides.axis[0];
#pragma unroll
  for (int y = h.first(); y <= h.last(); y++) {
    if (h.is_padding(y)) continue;
    float line[RUNS * SOURCE_RUN][VECTOR];
#pragma unroll
    for (int x = FIRST; x <= w.last(); x += SOURCE_RUN)
      load_vector<SOURCE_RUN>(line + x - FIRST, h.exists(base.at[1], y, H_SIZE) && w.exists(base.at[2], x, W_SIZE),
                              source, y * strides.axis[1] + x * strides.axis[2]);
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      const int reach = y * H.divisor - h.position(row, 0), r = reach / H.dilation;
      if (reach < 0 || reach % H.dilation || r >= CHUNK_H) continue;
#pragma unroll
      for (int s = 0; s < CHUNK_W; s++)
#pragma unroll
        for (int column = 0; column < COLUMNS; column++)
          if (w.reaches(column, s) && !w.is_padding(w.offset(column, s)))
            product(line[w.offset(column, s) - FIRST], row, column, r, s);
    }
  }
}
