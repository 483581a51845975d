// What the two kernels of the `bands` method share. They treat a filter row as a banded (Toeplitz) matrix, which maps a
// row of inputs to a row of outputs on tensor cores.
//
// In either layout, shared memory holds each channel as a plane, whose rows are cut into fragments of 8 columns. Output
// fragment j reads input fragments j to j + BAND - 1. Only those from FIRST_FRAGMENT to END_FRAGMENT are loaded, as the
// rest are padding. The 16 rows of an mma continue from one image into the next.
#pragma once
#include "blocks.cuh"

constexpr int WARPS = THREADS / 32, FRAGMENTS = W.tile / 8;
constexpr int TILE_ROWS = TILE_IMAGES * H.tile, ROW_GROUPS = ceil_div(TILE_ROWS, 16);
constexpr int SHIFT = W.origin - (W.lead - 8 * FIRST_FRAGMENT);  // the first tap's column within the band
constexpr int MOST_SKEW = CHANNELS_LAST ? (SLAB - 1) / 8 * SKEW : 0;
static_assert(SUITS_TENSOR_CORES, "bands needs 16-bit inputs, a flat filter, unit strides and no channel multiplier");
static_assert(THREADS % 32 == 0 && W.tile % 8 == 0, "mma needs whole warps and whole fragments");
static_assert(SHIFT >= 0 && SHIFT + (W.taps - 1) * W.dilation + 8 <= 8 * BAND, "the band must cover a filter row");
static_assert(SOURCE_AT >= 16 * FRAGMENTS && SOURCE_AT >= 16 * (END_FRAGMENT - FIRST_FRAGMENT),
              "the zeros must fill a row");
static_assert(SOURCE_AT + box_bytes<SourceBox, In>() + 2 * MOST_SKEW <= OUT_AT, "the patch must end before the tile");
static_assert(SOURCE_AT % 16 == 0 &&
                  (SOURCE_STRIDES.n | SOURCE_STRIDES.channel | SOURCE_STRIDES.axis[1] | SKEW) % 8 == 0,
              "ldmatrix needs rows that are aligned to 16 bytes");

// Shared memory starts with a row of zeros, which is read in place of the padding.
INLINE void clear_zeros(char* smem) {
  for (int i = threadIdx.x; i < SOURCE_AT / 4; i += THREADS) reinterpret_cast<u32*>(smem)[i] = 0;
}

// Planes are offset from each other, so that threads that transpose different channels have no bank conflicts.
INLINE int skew(u32 channel) { return CHANNELS_LAST ? channel / 8 * SKEW : 0; }

// Two neighbouring pixels of a channels-last box, which a thread transposes together.
template <class Of> struct PixelPair {
  static constexpr int RUN = Of::box().run, ACROSS = Of::box().count(4), PAIRS = Of::box().count(3) / 2;
  static constexpr int COUNT = Of::box().count(0, 5) / 2, PLANE = Of::box().sides[4].pitch;
  Spot spots[2];
  int shared;

  INLINE PixelPair(const Start& start, u32 index) {
    PLACED_BOX;
    const Spot row = Spot{0, 0, true}.moved_by<0, 3>(box, start, index / (ACROSS * PAIRS));
    const Spot channel = row.moved_by<4, 5>(box, start, index % ACROSS);
    spots[0] = channel.moved_by<3, 4>(box, start, index / ACROSS % PAIRS * 2);
    spots[1] = channel.moved_by<3, 4>(box, start, index / ACROSS % PAIRS * 2 + 1);
    shared = spots[0].shared + skew(index % ACROSS * RUN);
  }
};

template <class Of> INLINE void load_planes(const In* tensor, In* planes, const Start& start) {
  if constexpr (CHANNELS_LAST) {
    tensor = corner_of<Of>(tensor, start);
    using Run = Vector<In, PixelPair<Of>::RUN>;
    in_batches<PixelPair<Of>::COUNT, THREADS, 6>(
        [&](int index) {
          const PixelPair<Of> pixels(start, index);
          const auto read = [&](const Spot& spot) {
            return load_if<In, PixelPair<Of>::RUN>(spot.exists, tensor + spot.global);
          };
          return Pair<Run>{read(pixels.spots[0]), read(pixels.spots[1])};
        },
        [&](int index, const Pair<Run>& runs) {
#pragma unroll
          for (int i = 0; i < PixelPair<Of>::RUN; i++)
            store_whole<In, 2>(planes + PixelPair<Of>(start, index).shared + i * PixelPair<Of>::PLANE,
                               {runs.first.at[i], runs.second.at[i]});
        });
  } else {
    load_box<Of, THREADS>(tensor, planes, start);
  }
}

template <class Of> INLINE void store_planes(Out* tensor, const Out* planes, const Start& start) {
  if constexpr (CHANNELS_LAST) {
    tensor = corner_of<Of>(tensor, start);
#pragma unroll 2
    for (int index = threadIdx.x; index < PixelPair<Of>::COUNT; index += THREADS) {
      const PixelPair<Of> pixels(start, index);
      Vector<Out, PixelPair<Of>::RUN> runs[2];
#pragma unroll
      for (int i = 0; i < PixelPair<Of>::RUN; i++) {
        const Vector<Out, 2> pair = load_if<Out, 2>(true, planes + pixels.shared + i * PixelPair<Of>::PLANE);
        runs[0].at[i] = pair.at[0], runs[1].at[i] = pair.at[1];
      }
#pragma unroll
      for (int i = 0; i < 2; i++)
        if (pixels.spots[i].exists) store_global(tensor + pixels.spots[i].global, runs[i]);
    }
  } else {
    store_box<Of, THREADS>(tensor, planes, start);
  }
}

// The offset in bytes of the input row that filter row r reads for a row of the tile. Padding gives the row of zeros.
INLINE int source_row(int channel, u32 row, int r) {
  constexpr Strides strides = SOURCE_STRIDES;
  const int y = row % H.tile + r * H.dilation + H.origin - H.lead;
  const bool exists = row < TILE_ROWS && (H.tiles != 1 || u32(y) < H.size);
  return exists ? SOURCE_AT + 2 * int(channel * strides.channel + skew(channel) + row / H.tile * strides.n +
                                      y * strides.axis[1])
                : 0;
}

__device__ constexpr bool is_loaded(int fragment) { return fragment >= FIRST_FRAGMENT && fragment < END_FRAGMENT; }

// Loads COUNT fragments of 16 rows. Each of the first 16 lanes gives the address of a row, and the others repeat them.
template <int COUNT, bool TRANSPOSED> INLINE void load_fragments(u32 (&fragments)[COUNT + 1][2], u32 row) {
#pragma unroll
  for (int i = 0; i < COUNT; i += 2) {
    u32 four[4];
    load_matrices<TRANSPOSED>(four, row + 16 * (i + (i + 1 < COUNT ? threadIdx.x % 32 / 16 : 0)));
#pragma unroll
    for (int j = 0; j < 4; j++) fragments[i + j / 2][j % 2] = four[j];
  }
}
