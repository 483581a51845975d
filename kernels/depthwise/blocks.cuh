// How all the depthwise kernels divide their work, and their epilogue.
//
// A tile is TILE_IMAGES images × SLAB channels × D.tile × H.tile × W.tile outputs, and a slab is the channels of one
// tile. The source is the tensor that the filter slides over: x, or dy for dgrad. A tile's patch is the part of the
// source that it reads, halo included. A constant that ends in _AT is an offset into shared memory, in bytes.
//
// With a dynamic size, an axis such as H has 0 for its `size`, `out` and `tiles`. H_SIZE and H_OUT always hold them.
//
// blocks.py generates constants.cuh, and defines the fields of each struct that has FIELDS.
#pragma once
#define COMPILED_SHAPES 1
#include "../shared/box.cuh"
#include "../include/epilogue.cuh"
#include "../include/overlap.cuh"

struct ConvAxis {
  FIELDS(ConvAxis)

  __device__ constexpr int patch_start(int first) const { return first * stride / divisor + lead; }
  // Whether the outputs are known to be a multiple of `count`.
  __device__ constexpr bool fills(int count) const { return !varies && out % count == 0; }
};

#include "constants.cuh"

struct Pointers { FIELDS(Pointers) };

constexpr int TAPS = D.taps * H.taps * W.taps;

constexpr int LOADING_REGISTERS = 40;  // for load_box, before there are accumulators; a thread has at least 64

constexpr bool IS_PLAIN = sizeof(In) == 2 && MULTIPLIER == 1 && H.stride * H.divisor * W.stride * W.divisor == 1;
constexpr bool SUITS_TENSOR_CORES = IS_PLAIN && D.taps == 1 && D.tile == 1;
static_assert(D.tiles * D.tile >= D.out && H.tiles * H.tile >= H.out && W.tiles * W.tile >= W.out,
              "the tiles must cover the output");

// The bytes of shared memory from the first element of a box to the end of its last.
template <class Of, class T> __device__ constexpr int box_bytes() {
  constexpr Box box = Of::box();
  int last = 0;
  for (int i = 0; i < 5; i++) last += (box.sides[i].extent - 1) * box.sides[i].pitch;
  return (last + 1) * sizeof(T);
}

// Each of the SLABS slabs has TILES tiles. `first_output` gives the first output of one of them.
//
// Blocks with neighbouring indices run at the same time, so they take tiles that are neighbours in global memory.
#if DYNAMIC_SHAPES
INLINE Start first_output(u32 slab, int tile) {
  const int w = W_TILES.peel(tile), h = H_TILES.peel(tile), d = D_TILES.peel(tile);
  return {{tile * TILE_IMAGES, int(slab) * SLAB, d * D.tile, h * H.tile, w * W.tile}};
}

INLINE Start block_first_output() {
  int rest = blockIdx.x, slab = CHANNELS_LAST ? SLABS_DIVISOR.peel(rest) : 0;
  const int w = W_TILES.peel(rest), h = H_TILES.peel(rest), d = D_TILES.peel(rest);
  if (!CHANNELS_LAST) slab = SLABS_DIVISOR.peel(rest);
  return {{rest * TILE_IMAGES, slab * SLAB, d * D.tile, h * H.tile, w * W.tile}};
}
#else
INLINE Start first_output(u32 slab, u32 tile) {
  const int w = tile % W.tiles, h = tile / W.tiles % H.tiles, d = tile / (W.tiles * H.tiles) % D.tiles;
  return {
      {int(tile / (W.tiles * H.tiles * D.tiles)) * TILE_IMAGES, int(slab) * SLAB, d * D.tile, h * H.tile, w * W.tile}};
}

INLINE Start block_first_output() {
  constexpr u32 IN_IMAGE = D.tiles * H.tiles * W.tiles;
  if (CHANNELS_LAST) return first_output(blockIdx.x % SLABS, blockIdx.x / SLABS);
  return first_output(blockIdx.x / IN_IMAGE % SLABS, blockIdx.x / IN_IMAGE / SLABS * IN_IMAGE + blockIdx.x % IN_IMAGE);
}
#endif

INLINE Start patch_start(const Start& first) {
  constexpr ConvAxis d = D, h = H, w = W;
  return {
      {first.at[0], first.at[1], d.patch_start(first.at[2]), h.patch_start(first.at[3]), w.patch_start(first.at[4])}};
}

INLINE Start operator+(Start a, const Start& b) {
#pragma unroll
  for (int i = 0; i < 5; i++) a.at[i] += b.at[i];
  return a;
}

INLINE i64 offset_of(const Strides& strides, const Start& at) {
  return strides.of({at.at[0], {at.at[2], at.at[3], at.at[4]}}) + at.at[1] * strides.channel;
}

INLINE bool is_output(const Start& at) {
  return at.at[0] < IMAGES && at.at[1] < CHANNELS && at.at[2] < D_OUT && at.at[3] < H_OUT && at.at[4] < W_OUT;
}

INLINE Math bias_of(const Pointers& pointers, int channel) {
  return USES_BIAS && channel < CHANNELS ? Math(widen(pointers.bias[channel])) : 0;
}

// Loads the residuals of COUNT channels of a pixel, from a channel that is a multiple of COUNT.
template <int COUNT> INLINE void load_residuals(Math* to, const Pointers& pointers, const Start& at) {
  constexpr int BYTES = COUNT * sizeof(Out);
  if constexpr (!USES_RESIDUAL) return;
  if constexpr (BYTES <= 16 && (CHANNELS_LAST || COUNT == 1))
    if (CHANNELS % COUNT == 0) {
      u32 words[ceil_div(BYTES, 4)];
      load_if<BYTES>(words, is_output(at), pointers.residual + offset_of(RESIDUAL_STRIDES, at));
      Vector<Out, COUNT> run;
      memcpy(&run, words, BYTES);
#pragma unroll
      for (int i = 0; i < COUNT; i++) to[i] = widen(run.at[i]);
      return;
    }
  if constexpr (COUNT > 1)
#pragma unroll
    for (int i = 0; i < COUNT; i++) load_residuals<1>(to + i, pointers, at + Start{{0, i}});
}

template <int COUNT> INLINE Vector<Out, COUNT> apply_epilogue(const float (&acc)[COUNT], const Math (&biases)[COUNT],
                                                              const Math (&residuals)[COUNT]) {
  Vector<Out, COUNT> results;
#if __CUDA_ARCH__ >= 800
  if constexpr (sizeof(Out) == 2 && COUNT % 2 == 0) {
    u32 pairs[COUNT / 2];
#pragma unroll
    for (int i = 0; i < COUNT; i += 2)
      pairs[i / 2] = pack<Out, ENDS_IN_RELU>(before_relu(acc[i], biases[i], residuals[i]),
                                             before_relu(acc[i + 1], biases[i + 1], residuals[i + 1]));
    memcpy(&results, pairs, sizeof pairs);
    return results;
  }
#endif
#pragma unroll
  for (int i = 0; i < COUNT; i++) results.at[i] = finish(acc[i], biases[i], residuals[i]);
  return results;
}
