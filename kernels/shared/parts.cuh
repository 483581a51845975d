// Stores wgrad's result, [group, filter, column]. Under split-K, each block of a tile writes its partial accumulators
// to its own part of the workspace. `Parts` in split_k.py explains the terms.
#pragma once
#include "../include/epilogue.cuh"
#include "filters.cuh"
#include "vectors.cuh"

struct Parts {
  FIELDS(Parts)

  INLINE i64 total_steps() const { return i64(tiles.value) * steps.value; }
  INLINE i64 first_step(int block) const { return block * total_steps() / blocks.value; }
  INLINE int block_of(i64 step) const { return ((step + 1) * blocks.value - 1) / total_steps(); }
  INLINE Range blocks_of(int tile) const {
    const int each = tiles.divide(blocks.value);
    if (each * tiles.value == blocks.value) return {tile * each, each};
    const int first = block_of(i64(tile) * steps.value);
    return {first, block_of(i64(tile + 1) * steps.value - 1) + 1 - first};
  }
  // In the workspace, a line of 128 bytes holds 4 filters × 8 columns, which suits both its writers and its readers.
  INLINE int part_size() const { return filters.groups * lines_down.value * lines_across.value * 32; }

  // These give the element at an index of a part, and the tile that computes it.
  struct Element { int group, filter, column; };
  INLINE Element element_at(int index) const {
    int group = index / 32;
    const int column = lines_across.peel(group) * 8 + index % 8, filter = lines_down.peel(group) * 4 + index % 32 / 8;
    return {group, filter, column};
  }
  INLINE int tile_of(const Element& at) const {
    return (at.group * tiles_down.value + tile_rows.divide(at.filter)) * tiles_across.value +
           tile_columns.divide(at.column);
  }

  // Stores totals in dw, for COUNT neighbouring columns from `column + ahead` on. They lie in the chunk of `column`, so
  // that calls which differ only in `ahead` share the work of finding it.
  template <int COUNT>
  INLINE void finish(Out* dw, int group, int filter, int column, int ahead, const Sum* values) const {
    const int within = chunk.peel(column), inner = inner_taps.peel(column);
    const int element = chunks.peel(column) * chunk.value + within, tap = column * inner_taps.value + inner;
    const auto store_at = [&](int ahead, auto results) {
      const i64 first = filters.offset(group, 0, filter, tap, element + (filters.fold ? ahead : 0));
      const bool exists =
          filter < filters.columns.value && first >= 0 && (filters.fold || element + ahead < filters.channels);
      store_global(dw + first + (filters.fold ? 0 : ahead * filters.strides.channel), results, exists);
    };
    Vector<Out, COUNT> results;
#pragma unroll
    for (int i = 0; i < COUNT; i++) results.at[i] = narrow<Out>(values[i]);
    if constexpr (sizeof(results) <= 16)
      if (filters.strides.channel == 1 && filters.channels % COUNT == 0) return store_at(ahead, results);
#pragma unroll
    for (int i = 0; i < COUNT; i++) store_at(ahead + i, results.at[i]);
  }

  // Stores a warp's accumulators for 16 filters, from the fragment layout of the tensor cores. Each TOGETHER columns
  // lie in one chunk. `skipped` may name the upper (0) or the lower (1) half of each fragment.
  template <int COLUMNS, u32 TOGETHER = 2> INLINE void store(Sum* workspace, Out* dw, int part, int group,
                                                             int first_filter, int first_column, const Sum* values,
                                                             int skipped = -1) const {
    static_assert(COLUMNS % TOGETHER == 0 && COLUMNS % 8 == 0, "a fragment has 8 columns");
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int half = 0; half < 2; half++) {
      if (half == skipped) continue;
      const int filter = first_filter + half * 8 + lane / 4;
      const int line = (group * lines_down.value + filter / 4) * lines_across.value + first_column / 8;
      Sum* first = workspace + i64(part) * part_size() + line * 32 + filter % 4 * 8 + lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < COLUMNS / 8; i++) {
        const Sum* two = values + i * 4 + half * 2;
        const int column = first_column + i * 8 / TOGETHER * TOGETHER, ahead = i * 8 % TOGETHER;
        if (!COMPILED_SHAPES || most > 1) {
          if (filter < filters.columns.value && first_column / 8 + i < lines_across.value)
            *reinterpret_cast<Pair<Sum>*>(first + i * 32) = {two[0], two[1]};
        } else if (sizeof(Out) > 2 || TOGETHER % 16) {
          const u32 pair = ahead + lane % 4 * 2;
          finish<2>(dw, group, filter, column + pair / TOGETHER * TOGETHER, pair % TOGETHER, two);
        } else if (i % 2 == 0) {
          // L2 is slow to take parts of sectors, so lanes trade pairs, and each stores four outputs of one fragment.
          const int odd = lane % 2;
          const Sum a = __shfl_xor_sync(~0u, odd ? two[0] : two[4], 1),
                    b = __shfl_xor_sync(~0u, odd ? two[1] : two[5], 1);
          const Sum four[4] = {odd ? a : two[0], odd ? b : two[1], odd ? two[4] : a, odd ? two[5] : b};
          finish<4>(dw, group, filter, column, ahead + odd * 8 + lane % 4 / 2 * 4, four);
        }
      }
    }
  }

  // Does the same where the fragments' rows are 16 columns of the result, and their columns are its filters.
  template <int FILTERS> INLINE void store_transposed(Sum* workspace, Out* dw, int part, int group, int first_filter,
                                                      int first_column, const Sum* values, int skipped) const {
    const int lane = threadIdx.x % 32;
    const int line =
        (group * lines_down.value + first_filter / 4 + lane % 4 / 2) * lines_across.value + first_column / 8;
    Sum* first = workspace + i64(part) * part_size() + line * 32 + lane % 2 * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < FILTERS / 2; i++) {
      const int half = i / 2 % 2, filter = first_filter + i / 4 * 8 + lane % 4 * 2 + i % 2;
      if (half == skipped || filter >= filters.columns.value || first_column / 8 + half >= lines_across.value) continue;
      if (most == 1) finish<1>(dw, group, filter, first_column + half * 8, lane / 4, values + i);
      else first[(i / 4 * 2 * lines_across.value + half) * 32 + i % 2 * 8] = values[i];
    }
  }
};
