// The split-K reducer, for the two ways in which wgrad kernels lay out their parts. constants.cuh has RUN.
#include "constants.cuh"
#include "parts.cuh"
#include "split_k.cuh"

struct Slices { FIELDS(Slices) };

struct Gradient { FIELDS(Gradient) };

extern "C" __global__ void __launch_bounds__(REDUCER_THREADS)
    reduce_tiles(const Reduction reduction, const Parts parts, const Gradient gradient) {
  const auto parts_at = [&](int index) {
    const Parts::Element at = parts.element_at(index);
    return at.filter < parts.filters.columns.value ? parts.blocks_of(parts.tile_of(at)).count : 0;
  };
  reduce_split_k<4>(reduction, parts_at, [&](int index, const Sum* totals) {
    const Parts::Element at = parts.element_at(index);
    parts.finish<4>(gradient.dw, at.group, at.filter, at.column, 0, totals);
  });
}

extern "C" __global__ void __launch_bounds__(REDUCER_THREADS)
    reduce_slices(const Reduction reduction, const Slices slices, const Gradient gradient) {
  reduce_split_k<RUN>(
      reduction, [&](int) { return slices.count; },
      [&](int index, const Sum* totals) {
#pragma unroll
        for (int i = 0; i < RUN; i++) {
          int element = index + i;
          const int filter = slices.filters.peel(element);
          gradient.dw[filter * slices.filter_size + element] = narrow<Out>(totals[i]);
        }
      });
}
