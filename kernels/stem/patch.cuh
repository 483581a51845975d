// What both of stem's kernels share. A persistent block computes one tile of TILE_H × TILE_W outputs after another. It
// loads the tile's patch of x from any layout into shared memory, in the tensor cores' type `Fed`, with each pixel
// padded to WORDS 32-bit words. With PREFETCH, the next patch waits in registers. plan.py generates constants.cuh.
#pragma once
#define COMPILED_SHAPES 1
#include "constants.cuh"
#include "../shared/tile_scheduler.cuh"
#include "../shared/destination.cuh"
#include "../include/overlap.cuh"
#include "../shared/sm80.cuh"

constexpr int THREADS = 32 * WARPS, TILE_H = WARPS * BANDS * 16 / TILE_W;
constexpr int PER_WORD = 4 / sizeof(Fed);
constexpr int PATCH_PIXELS = PATCH_D * PATCH_H * PATCH_W, PATCH_BYTES = PATCH_PIXELS * WORDS * 4;

static_assert(TILE_W % 8 == 0 && WARPS * BANDS * 16 % TILE_W == 0, "the warps must cover whole rows of the tile");
static_assert(CHANNELS <= WORDS * PER_WORD, "a pixel's channels overflow its words");
static_assert(NEXT_TILE_AT + 4 <= SHARED_BYTES, "the next tile's index lies outside shared memory");

struct Shape { FIELDS(Shape) };

struct Pointers { FIELDS(Pointers) };

template <int WIDTH> struct BoxRows {
  Place first;

  INLINE Place operator()(const GemmShape&, int row) const {
    return {first.n, {first.at[0], first.at[1] + row / WIDTH, first.at[2] + row % WIDTH}};
  }
};

INLINE int patch_bytes(int d, int h, int w) { return ((d * PATCH_H + h) * PATCH_W + w) * WORDS * 4; }

template <class T> INLINE Fed fed(T value) {
  if constexpr (is_same<T, tf32>) return convert<Fed>(__uint_as_float(round_to_tf32(value)));
  else return convert<Fed>(value);
}

// Holds a thread's pixels of a patch, from `first` on, so that their loads are all in flight together. It is not
// `load_box` of ../shared/box.cuh, which can neither convert and pad pixels nor keep them in registers across a tile.
struct PatchLoader {
  static constexpr int COUNT = PREFETCH ? ceil_div(PATCH_PIXELS, THREADS) : ceil_div(36, CHANNELS);
  static constexpr int AT_A_TIME = PER_WORD * (WORDS % 2 ? 1 : WORDS % 4 ? 2 : 4);  // channels in one store

  In values[COUNT][CHANNELS];

  INLINE void read(const Shape& shape, const In* x, const Place& start, int first) {
    x += shape.x.of(start);
#pragma unroll
    for (int i = 0; i < COUNT && i * THREADS < PATCH_PIXELS; i++) {
      const u32 pixel = first + i * THREADS;
      const Place place{0,
                        {int(pixel / (PATCH_W * PATCH_H)) * shape.window[0].step, int(pixel / PATCH_W % PATCH_H),
                         int(pixel % PATCH_W)}};
      bool exists = pixel < PATCH_PIXELS && start.n < shape.gemm.n;
#pragma unroll
      for (int a = 0; a < 3; a++) exists &= u32(start.at[a] + place.at[a]) < shape.window[a].size;
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) values[i][c] = exists ? x[shape.x.of(place) + c * shape.x.channel] : In{};
    }
  }

  INLINE void write(char* patch, int first) const {
#pragma unroll
    for (int i = 0; i < COUNT && i * THREADS < PATCH_PIXELS; i++) {
      if (first + i * THREADS >= PATCH_PIXELS) break;
#pragma unroll
      for (int c = 0; c < WORDS * PER_WORD; c += AT_A_TIME) {
        Vector<Fed, AT_A_TIME> words = {};
#pragma unroll
        for (int e = 0; e < AT_A_TIME && c + e < CHANNELS; e++) words.at[e] = fed(values[i][c + e]);
        *reinterpret_cast<decltype(words)*>(patch + (first + i * THREADS) * WORDS * 4 + c * sizeof(Fed)) = words;
      }
    }
  }
};

INLINE Place first_output(const GemmShape& p, u32 tile) {
#if DYNAMIC_SHAPES
  int rest = tile;
  const int w = TILES_W_DIVISOR.peel(rest), h = TILES_H_DIVISOR.peel(rest), d = p.axes[0].rows.peel(rest);
  return {rest, {d, h * TILE_H, w * TILE_W}};
#else
  return first_pixel_of_tile<TILES_H_DIVISOR.value, TILES_W_DIVISOR.value, 1, TILE_H, TILE_W>(p, tile);
#endif
}

// Holds a block's tile and its next one. The blocks form SETS sets, and each set goes through all tiles.
template <int SETS> struct TileIterator {
  TileScheduler<2, SETS> scheduler;
  int* shared_next;
  u32 tile = blockIdx.x / SETS, next = (blockIdx.x + GRID) / SETS;
  u32 ticket = 0;

  INLINE TileIterator(u32* counters, char* memory)
      : scheduler{counters}, shared_next(reinterpret_cast<int*>(memory + NEXT_TILE_AT)) {}
  INLINE bool is_fetching() const { return DYNAMIC && threadIdx.x == 0 && next < TILES; }

  // Call these in this order for each tile, with a __syncthreads before `publish` and another after it.
  INLINE void fetch() {
    if (is_fetching()) ticket = scheduler.take_ticket();
  }
  INLINE void publish() const {
    if (is_fetching()) *shared_next = scheduler.tile_for(ticket) / SETS;
  }
  INLINE void advance() { tile = next, next = DYNAMIC ? *shared_next : next + GRID / SETS; }
};
