// What both of grouped's kernels share. A tile is TILE_IMAGES × TILE_H × TILE_W rows of the product, at one depth. Its
// patch of the source lies in shared memory, channels last, for the groups of one slab of columns.
//
// Tensor cores take channels in blocks of 8. A run of columns meets the blocks that hold its groups' channels, and
// pairs of a column and a channel from different groups count as zero. constants.cuh is generated.
#pragma once
#define COMPILED_SHAPES 1
#include "../include/box.cuh"
#include "../include/epilogue.cuh"
#include "../include/filters.cuh"
#include "../include/overlap.cuh"
#include "constants.cuh"

constexpr int THREADS = 32 * WARPS, TILE_PIXELS = TILE_IMAGES * TILE_H * TILE_W;

INLINE int first_block(u32 column) { return column / GROUP_COLUMNS * GROUP_CHANNELS / 8; }

INLINE Place first_row(const Product& p, u32 tile) {
  const u32 plane = tile / (TILES_W * TILES_H), depth = p.axes[0].rows.value;
  return {int(plane / depth * TILE_IMAGES), {int(plane % depth), int(tile / TILES_W % TILES_H * TILE_H), int(tile % TILES_W * TILE_W)}};
}

INLINE Place in_tile(u32 pixel) { return {int(pixel / (TILE_H * TILE_W)), {0, int(pixel / TILE_W % TILE_H), int(pixel % TILE_W)}}; }

INLINE Start start_of(const Place& place, int channel) { return {{place.n, channel, place.at[0], place.at[1], place.at[2]}}; }

// Bytes into the patch: to the first tap of a pixel of the tile, and from there to another tap.
INLINE int window_bytes(const Product& p, u32 pixel) {
  Place place = in_tile(pixel < TILE_PIXELS ? pixel : 0);
  place.at[1] *= p.axes[1].stride, place.at[2] *= p.axes[2].stride;
  return 2 * int(PATCH_STRIDES.of(place));
}
INLINE int tap_bytes(const Product& p, int tap) {
  Place place = tap_place(p.axes, tap < p.taps ? tap : 0);
#pragma unroll
  for (int a = 0; a < 3; a++) place.at[a] *= p.axes[a].step;
  return 2 * int(PATCH_STRIDES.of(place));
}
