// How both of grouped's kernels divide their work. A tile is TILE_IMAGES × TILE_H × TILE_W pixels at one depth, which
// are rows of the implicit GEMM. A slab is SLAB of its columns. The patch is the part of the source that a tile and a
// slab read, halo included, and lies in shared memory with channels last.
//
// The tile is cut into subtiles that are STRIP pixels tall and one wide. The 16 rows of an mma are the pixels at one
// height in 16 subtiles, so that an input row is loaded once for all the filter rows that use it.
//
// Channels are loaded in vectors of 8. Neighbouring columns use all the vectors that hold their groups' channels, and
// the weight of a column and a channel from different groups is zero.
//
// plans.py defines the fields of each struct that has FIELDS, and tiles.py generates constants.cuh. A constant that
// ends in _AT is an offset into shared memory, in bytes.
#pragma once
#define COMPILED_SHAPES 1
#include "../shared/box.cuh"
#include "../include/epilogue.cuh"
#include "../shared/filters.cuh"
#include "../include/overlap.cuh"
#include "constants.cuh"
#include "fragments.cuh"

constexpr int THREADS = 32 * WARPS, STRIPS = TILE_H / STRIP, SUBTILES = TILE_IMAGES * STRIPS * TILE_W;
constexpr int IN_BYTES = sizeof(In), VECTOR_BYTES = 8 * IN_BYTES;
static_assert(TILE_H % STRIP == 0, "subtiles must divide the tile");
static_assert((PATCH_STRIDES.n | PATCH_STRIDES.axis[0] | PATCH_STRIDES.axis[1] | PATCH_STRIDES.axis[2]) * IN_BYTES %
                      16 ==
                  0,
              "ldmatrix needs pixels that are aligned to 16 bytes");

INLINE int first_vector(u32 column) { return column / GROUP_COLUMNS * GROUP_CHANNELS / 8; }

// Subtiles past the last repeat the first.
INLINE Place subtile_top(u32 subtile) {
  if (subtile >= SUBTILES) subtile = 0;
  return {int(subtile / (STRIPS * TILE_W)), {0, int(subtile / TILE_W % STRIPS * STRIP), int(subtile % TILE_W)}};
}

// Copies a box to shared memory. With GATHER, the tensor may have any layout and alignment: the box counts channels in
// runs of 16 bytes, and a thread reads the channels of a run one by one while its neighbours read the next pixels.
template <class Of> INLINE void load_pixels(const In* tensor, char* shared, const Place& first, int channel) {
  constexpr int RUN = 16 / IN_BYTES;
  const Start start{{first.n, GATHER ? channel / RUN : channel, first.at[0], first.at[1], first.at[2]}};
  In* to = reinterpret_cast<In*>(shared);
  if constexpr (GATHER) {
    constexpr Box box = Of::box();
    constexpr int PIXELS = box.count(2, 5), RUNS = box.count(1);
    constexpr i64 STRIDE = box.sides[1].stride / RUN;
    const auto spot = [&](int index) { return Spot{0, 0, true}.moved_by<0, 5>(box, start, index); };
    tensor = corner_of<Of>(tensor, start);
    const auto read = [&](u32 index) {
      const Spot from = spot(index);
      const int left = Of::CHANNELS - channel - index / PIXELS % RUNS * RUN;
      Vector<In, RUN> run;
#pragma unroll
      for (int i = 0; i < RUN; i++) {
        const bool exists = from.exists && (Of::CHANNELS % RUN == 0 || i < left);
        run.at[i] = load_if<In, 1>(exists, tensor + from.global + i * STRIDE).at[0];
      }
      return run;
    };
    in_batches<box.count(0, 5), THREADS, 48 / RUN>(
        read, [&](int index, const Vector<In, RUN>& run) { store_whole(to + spot(index).shared, run); });
  } else {
    load_box<Of, THREADS>(tensor, to, start);
  }
}

// The offset in bytes from the start of the patch to the first tap of a subtile's top pixel.
INLINE int window_bytes(const GemmShape& p, u32 subtile) {
  Place place = subtile_top(subtile);
  place.at[1] *= p.axes[1].stride, place.at[2] *= p.axes[2].stride;
  return IN_BYTES * int(PATCH_STRIDES.of(place));
}
// The offset from there to the top tap at a depth and a width of the filter.
INLINE int tap_bytes(const GemmShape& p, int d, int w) {
  return IN_BYTES * int(PATCH_STRIDES.of({0, {d * p.axes[0].step, 0, w * p.axes[2].step}}));
}

// For each row of the patch that a subtile needs, calls `read(bytes)`, and then `use(height, r)` for each pixel and
// filter row that it serves.
template <class Read, class Use> INLINE void for_each_patch_row(Read read, Use use) {
  constexpr GemmShape p = GEMM;
  constexpr int STRIDE = p.axes[1].stride, STEP = p.axes[1].step;
#pragma unroll
  for (int y = 0; y <= (STRIP - 1) * STRIDE + (TAPS_H - 1) * STEP; y++) {
    bool is_read = false;
#pragma unroll
    for (int r = 0; r < TAPS_H; r++) {
      const int reach = y - r * STEP;
      if (reach < 0 || reach % STRIDE || reach / STRIDE >= STRIP) continue;
      if (!is_read) read(IN_BYTES * y * int(PATCH_STRIDES.axis[1]));
      is_read = true;
      use(reach / STRIDE, r);
    }
  }
}
