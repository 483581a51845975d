// fprop and dgrad with narrow groups. A block computes one tile for one slab and phase. A warp takes BANDS × 16 pixels
// and the whole slab, in units of RUNS × 8 columns that each meet BLOCKS blocks of every tap.
#include "tiles.cuh"
#include "../include/destination.cuh"

constexpr int UNITS = SLAB / (8 * RUNS), SLICES = ceil_div(TAPS * BLOCKS, 2);  // an instruction sums two blocks
constexpr int SLAB_FRAGMENTS = UNITS * SLICES * RUNS * 32;                     // [unit, slice, run, lane]

struct Operands {
  const In *source, *filters;
  const i64* source_offset;
  Outputs outputs;
};

struct TileRows {
  Place first;

  INLINE Place operator()(const Product& p, int row) const {
    const Place place = in_tile(row);
    return {row < TILE_PIXELS ? first.n + place.n : p.n, {first.at[0], first.at[1] + place.at[1], first.at[2] + place.at[2]}};
  }
};

// Lays the filters out as fragments, for each phase and slab.
extern "C" __global__ void grouped_filters(const In* filters, In* fragments) {
  constexpr Filters f = FILTERS;
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x, lane = index / 4 % 32, run = index / 128 % RUNS;
  const u32 half = index / (128 * RUNS) % SLICES * 2 + index / 2 % 2, unit = index / (128 * RUNS * SLICES);
  const int first = unit % (SLABS * UNITS) * 8 * RUNS, column = first + 8 * run + lane / 4, group = column / GROUP_COLUMNS;
  const u32 channel = (first_block(first) + half % BLOCKS) * 8 + lane % 4 * 2 + index % 2 - group * GROUP_CHANNELS;
  const bool meets = group < f.groups && channel < GROUP_CHANNELS;
  const i64 offset = meets ? f.offset(group, unit / (SLABS * UNITS), column % GROUP_COLUMNS, half / BLOCKS, channel) : -1;
  fragments[index] = offset < 0 ? In{} : filters[offset];
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) grouped_gather(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(128) char memory[];
  constexpr Product p = PRODUCT;
  const int slab = blockIdx.x % SLABS, phase = blockIdx.x / SLABS % p.phases, column = slab * SLAB;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const Place first = first_row(p, blockIdx.x / SLABS / p.phases);

  wait_for_last_kernel();
  load_box<Patch, THREADS>(moved(operands.source, operands.source_offset), reinterpret_cast<In*>(memory),
                           start_of(corner(p.axes, first), 8 * first_block(column)));
  for (int i = threadIdx.x; i < SLAB_FRAGMENTS / 2; i += THREADS)
    copy_async(shared_address(memory) + FILTERS_AT + 16 * i, operands.filters + (phase * SLABS + slab) * SLAB_FRAGMENTS * 4 + 8 * i, true);
  const Destination<SLAB, TileRows> to(p, operands.outputs, operands.outputs.offset, {first}, 0, phase, column);
  u32 windows[BANDS];
#pragma unroll
  for (int band = 0; band < BANDS; band++) windows[band] = shared_address(memory) + window_bytes(p, (warp * BANDS + band) * 16 + lane % 16);
  finish_loads();

  Sum sums[BANDS][SLAB / 2] = {};
#pragma unroll(SLICES <= 18 ? SLICES : 2)
  for (u32 slice = 0; slice < SLICES; slice++) {
    const auto bytes = [&](u32 half) { return tap_bytes(p, half / BLOCKS) + half % BLOCKS * 16; };
    const int reach = lane < 16 ? bytes(2 * slice) : bytes(2 * slice + 1);
#pragma unroll
    for (int unit = 0; unit < UNITS; unit++) {
      const int blocks = IS_EVEN ? first_block(8 * RUNS * unit) : first_block(column + 8 * RUNS * unit) - first_block(column);
      u32 a[BANDS][4];
#pragma unroll
      for (int band = 0; band < BANDS; band++) load_matrices(a[band], windows[band] + reach + 16 * blocks);
#pragma unroll
      for (int run = 0; run < RUNS; run++) {
        const Pair<u32> b = reinterpret_cast<Pair<u32>*>(memory + FILTERS_AT)[((unit * SLICES + slice) * RUNS + run) * 32 + lane];
#pragma unroll
        for (int band = 0; band < BANDS; band++) mma<In>(&sums[band][4 * (unit * RUNS + run)], a[band], b.first, b.second);
      }
    }
  }
  __syncthreads();
  to.store_through<BANDS>(memory + warp * SLOT_COLUMNS * COLUMN_PITCH<16 * BANDS>, warp * BANDS * 16, sums);
}
