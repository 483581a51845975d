// Adds up the parts of a wgrad in a fixed order. `lanes` threads of a warp share four neighbouring sums.
#include "overlap.cuh"
#include "parts.cuh"

constexpr int AT_ONCE = 8;  // loads in flight

struct Operands {
  const Sum* workspace;
  Out* dw;
};

extern "C" __global__ void __launch_bounds__(256) add_parts(const Parts parts, const Operands operands, const int lanes) {
  const int across = 32 / lanes, lane = threadIdx.x % 32, warp = blockIdx.x * 8 + threadIdx.x / 32;
  const int index = (warp * across + lane % across) * 4;
  int group = index / 32;
  const int column = parts.lines_across.peel(group) * 8 + index % 8, filter = parts.lines_down.peel(group) * 4 + index % 32 / 8;
  const int tile_row = group * parts.tiles_down.value + parts.tile_rows.divide(filter);
  const bool exists = index < parts.sums() && filter < parts.filters.columns.value;
  const int count = exists ? parts.blocks_of(tile_row * parts.tiles_across.value + parts.tile_columns.divide(column)).count : 0;

  wait_for_last_kernel();
  Sum total[4] = {};
  for (int first = lane / across; first < count; first += AT_ONCE * lanes) {
    Vector<Sum, 4> read[AT_ONCE] = {};
#pragma unroll
    for (int i = 0, part = first; i < AT_ONCE; i++, part += lanes)
      if (part < count) read[i] = *reinterpret_cast<const Vector<Sum, 4>*>(operands.workspace + i64(part) * parts.sums() + index);
#pragma unroll
    for (int i = 0; i < 4 * AT_ONCE; i++) total[i % 4] += read[i / 4].at[i % 4];
  }
  for (int distance = across; distance < 32; distance *= 2)
#pragma unroll
    for (int i = 0; i < 4; i++) total[i] += __shfl_xor_sync(~0u, total[i], distance);
  if (exists && lane < across) parts.finish<4>(operands.dw, group, filter, column, total);
}
