// Depthwise convolution on tensor cores. A filter's row is a banded matrix, which takes a row of inputs to a row of
// outputs. Whatever the layout, shared memory holds each channel as a plane, in blocks of 8 columns. Output block j
// reads input blocks j to j + BAND - 1, of which those from FIRST_BLOCK to END_BLOCK are held; the rest are padding.
// The 16 rows of an instruction run on from one image into the next.
#pragma once
#include "blocks.cuh"

constexpr int WARPS = THREADS / 32, BLOCKS = W.tile / 8;
constexpr int TILE_ROWS = TILE_IMAGES * H.tile, ROW_GROUPS = ceil_div(TILE_ROWS, 16);
constexpr int SHIFT = W.origin - (W.lead - 8 * FIRST_BLOCK);  // of the first tap within the band

// Shared memory starts with a row of zeros.
INLINE void clear_zeros(char* memory) {
  for (int i = threadIdx.x; i < SOURCE_AT / 4; i += THREADS) reinterpret_cast<u32*>(memory)[i] = 0;
}

// The bytes to where block FIRST_BLOCK lies, in the input that filter row r gives a row of the tile. 0 for padding.
INLINE int source_row(int channel, u32 row, int r) {
  constexpr Strides strides = SOURCE_STRIDES;
  const int y = row % H.tile + r * H.dilation + H.origin - H.lead;
  const bool exists = row < TILE_ROWS && (H.tiles > 1 || u32(y) < H.size);
  return exists ? SOURCE_AT + 2 * int(channel * strides.channel + row / H.tile * strides.n + y * strides.axis[1]) : 0;
}

__device__ constexpr bool is_held(int block) { return block >= FIRST_BLOCK && block < END_BLOCK; }

// 16 rows of COUNT blocks, from `row`, where each of the first 16 lanes has a row and the others repeat them.
template <int COUNT, bool TRANSPOSED> INLINE void read_blocks(u32 (&blocks)[COUNT + 1][2], u32 row) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) {
    u32 four[4];
    load_matrices<TRANSPOSED>(four, row + 16 * (i + (i + 1 < COUNT ? threadIdx.x % 32 / 16 : 0)));
#pragma unroll
    for (int j = 0; j < 4; j++) blocks[i + j / 2][j % 2] = four[j];
  }
}
