// With SUMS, each consumer warp adds up the outputs that it stages, and their squares. A block then keeps to the same
// columns, so the sums stay in registers from tile to tile. A warp's sums are one part for ../shared/statistics.py.
#pragma once
#include "schedule.cuh"
#include "../shared/destination.cuh"

static_assert(!SUMS || (sizeof(Out) == 2 && SPLIT == 1 && !DYNAMIC && !SWAPPED), "only staged rows are summed");
SHAPE_ASSERT(!SUMS || GRID % (TILES_N * GEMM.groups) == 0, "a block would leave its sums' columns");
SHAPE_ASSERT(!SUMS || STATISTICS_SETS == 1 || GEMM.rows % (STATISTICS_SETS * TILE_M) == 0,
             "a tile would span two images");

struct ColumnSums {
  static constexpr int RUNS = ceil_div(TILE_N, SLOT_COLUMNS);

  float sums[RUNS][2][2] = {};  // by power, and by which of the lane's two neighbouring columns
  int set = 0;                  // the image, unless the sums are of the batch

  // `slot` holds the 16 rows from `row`, in the columns from `first`. Some rows may belong to no output.
  template <class To> INLINE void add(const To& to, int row, int first, char* slot) {
    const u32 exists = __ballot_sync(~0u, to.pixel(to.p.out, row + to.lane % 16) >= 0);
    float (&mine)[2][2] = sums[first / SLOT_COLUMNS];
#pragma unroll
    for (int r = 0; r < 16; r++) {
      const u32 read = *reinterpret_cast<const u32*>(To::in_slot(slot, r, 2 * to.lane));
      const u32 both = exists >> r & 1 ? read : 0;
      const auto [left, right] = widen_pair<float, Out>(&both);
      mine[0][0] += left, mine[1][0] += left * left;
      mine[0][1] += right, mine[1][1] += right * right;
    }
  }

  // Writes the sums of every set before `next`. They are zeros for a set in which this warp had no tile.
  INLINE void finish_sets(const GemmShape& p, Role me, float* parts, int next) {
    const Tile tile = tile_of(p, blockIdx.x, 0);
    const int part = (blockIdx.x / (TILES_N * p.groups) * CONSUMERS + me.index) * 4 + me.warp;
    const int channels = p.groups * p.columns.value, first = tile.group * p.columns.value + tile.column;
#pragma unroll 1
    for (; set < next; set++) {
      float* to = parts + 2 * (i64(part) * STATISTICS_SETS + set) * channels + first;
#pragma unroll
      for (int i = 0; i < 4 * RUNS; i++) {
        const int power = i / 2 % 2, column = i / 4 * SLOT_COLUMNS + 2 * me.lane + i % 2;
        float& sum = sums[i / 4][power][i % 2];
        if (column < TILE_N && tile.column + column < p.columns.value) to[power * channels + column] = sum;
        sum = 0;
      }
    }
  }
};
