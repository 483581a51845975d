// fprop and dgrad with narrow groups. A block takes one slab and one phase of every SPLITS-th tile. A warp takes 16
// subtiles, and TEAMS warps divide the slab. Each cuts its COLUMNS into UNITS units of MMAS_N × 8 columns. A unit uses
// VECTORS vectors of channels at each tap. Shared memory holds the filters and a cp.async pipeline of STAGES patches.
// With one stage a block has one tile, and its epilogue reuses that memory.
#include "tiles.cuh"
#include "../shared/destination.cuh"

constexpr int COLUMNS = SLAB / TEAMS, UNITS = COLUMNS / (8 * MMAS_N), SLAB_UNITS = TEAMS * UNITS;
constexpr int ROW_VECTORS = TAPS_W * VECTORS, K_STEPS = ceil_div(ROW_VECTORS, 2);  // for each filter row
// The filters are pairs of registers, in the order [unit, depth, row, K step, n, part, lane].
constexpr int SLAB_FRAGMENTS = SLAB_UNITS * TAPS_D * TAPS_H * K_STEPS * MMAS_N * PARTS * 32;
// A wide type's steps are so long that, unrolled, they would overflow the instruction cache.
constexpr int LOOPED_STEPS = IS_WIDE ? ROW_VECTORS / 2 : 0;
constexpr int WARP_STAGING_BYTES = SLOT_COLUMNS * COLUMN_PITCH<16>;
static_assert(SLAB % (8 * MMAS_N * TEAMS) == 0, "units must divide the slab");
static_assert(16 * (WARPS / TEAMS) >= SUBTILES, "the warps must cover the tile");
static_assert(!IS_EVEN || (COLUMNS % GROUP_COLUMNS == 0 && COLUMNS / GROUP_COLUMNS * GROUP_CHANNELS % 8 == 0),
              "even warps must hold whole groups and whole vectors");
static_assert(IN_BYTES * TILE_IMAGES * PATCH_STRIDES.n <= PATCH_BYTES && PATCH_BYTES % 16 == 0,
              "patches must be aligned");
static_assert(STAGES > 1 || SPLITS == TILES, "one stage holds one tile");
constexpr int FILTERS_AT = STAGES * PATCH_BYTES, STAGING_AT = STAGES > 1 ? FILTERS_AT + 8 * SLAB_FRAGMENTS : 0;
static_assert(FILTERS_AT + 8 * SLAB_FRAGMENTS <= SHARED_BYTES, "the filters must fit in shared memory");
static_assert(STORES_DIRECTLY || STAGING_AT + WARPS * WARP_STAGING_BYTES <= SHARED_BYTES,
              "the epilogue must fit in shared memory");

struct Pointers { FIELDS(Pointers) };

struct FilterPointers { FIELDS(FilterPointers) };

// Maps a warp's rows of the GEMM to pixels. It has 16 rows, one for each subtile, at each height.
struct TileRows {
  Place first;
  int first_subtile;

  INLINE Place operator()(const GemmShape& p, u32 row) const {
    const int subtile = first_subtile + row % 16;
    const Place top = subtile_top(subtile);
    return {subtile < SUBTILES ? first.n + top.n : p.n,
            {first.at[0], first.at[1] + top.at[1] + int(row / 16), first.at[2] + top.at[2]}};
  }
};

// Gives the weight at an index of [phase, slab, unit, depth, row, K step, n, lane, vector, channel].
INLINE In weight_at(const In* filters, u32 index) {
  constexpr Filters f = FILTERS;
  const u32 lane = index / 4 % 32, n = index / 128 % MMAS_N;
  const u32 vector = index / (128 * MMAS_N) % K_STEPS * 2 + index / 2 % 2,
            row = index / (128 * MMAS_N * K_STEPS) % (TAPS_D * TAPS_H);
  const u32 unit = index / (128 * MMAS_N * K_STEPS * TAPS_D * TAPS_H), tap = row * TAPS_W + vector / VECTORS;
  const int first = unit % (SLABS * SLAB_UNITS) * 8 * MMAS_N, column = first + 8 * n + lane / 4,
            group = column / GROUP_COLUMNS;
  const u32 vector_start = (first_vector(first) + vector % VECTORS) * 8;
  const u32 channel = (IS_WIDE ? vector_start + lane % 4 + index % 2 * 4 : vector_start + lane % 4 * 2 + index % 2) -
                      group * GROUP_CHANNELS;
  const bool exists = vector < ROW_VECTORS && group < f.groups && channel < GROUP_CHANNELS;
  const i64 offset = exists ? f.offset(group, unit / (SLABS * SLAB_UNITS), column % GROUP_COLUMNS, tap, channel) : -1;
  return offset < 0 ? In{} : filters[offset];
}

// Writes the filters as mma fragments. A thread takes one 16-bit weight, or a pair of wide ones.
extern "C" __global__ void grouped_filters(const FilterPointers pointers) {
  const u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if constexpr (IS_WIDE) {
    u32 parts[PARTS];
    // In tf32, each part is a vector.
    const u32 first = IS_TF32 ? index / 2 * 4 + index % 2 : 2 * index, second = first + (IS_TF32 ? 2 : 1);
    parts_of(widen(weight_at(pointers.filters, first)), widen(weight_at(pointers.filters, second)), parts);
#pragma unroll
    for (int part = 0; part < PARTS; part++)
      reinterpret_cast<u32*>(pointers.fragments)[(index / 64 * PARTS + part) * 64 + index % 64] = parts[part];
  } else {
    pointers.fragments[index] = weight_at(pointers.filters, index);
  }
}

// Reads a wide type's vector for 16 subtiles, as one half of a K step. ldmatrix gives a lane two channels that are 4
// apart, and the filters are laid out to match. In tf32 that is the operand of one mma as it stands.
INLINE void read_vector(Fragment& to, int half, u32 address) {
  u32 words[4];
  load_matrices(IS_TF32 ? to.at[half] : words, address + threadIdx.x % 32 / 16 * 16);
  if constexpr (IS_TF32) round_fragment<tf32>(to.at[half]);
  else
#pragma unroll
    for (int i = 0; i < 2; i++) to.set(2 * half + i, __uint_as_float(words[i]), __uint_as_float(words[i + 2]));
}

// `window` is the address of the first tap of the lane's subtile, at the first vector that the warp uses.
INLINE void multiply_tile(Sum (&acc)[STRIP][COLUMNS / 2], u32 window, const Pair<u32>* filters, int column) {
  constexpr GemmShape p = GEMM;
  const int lane = threadIdx.x % 32;
  const auto multiply_step = [&](int d, int k_step, int unit, bool is_half) {
    const auto bytes = [&](int vector) { return tap_bytes(p, d, vector / VECTORS) + vector % VECTORS * VECTOR_BYTES; };
    const int vectors =
        IS_EVEN ? first_vector(8 * MMAS_N * unit) : first_vector(column + 8 * MMAS_N * unit) - first_vector(column);
    const u32 start = window + VECTOR_BYTES * vectors;
    const u32 top = start + (IS_WIDE || lane < 16 || is_half ? bytes(2 * k_step) : bytes(2 * k_step + 1));
    const auto* fragments = filters + ((unit * TAPS_D + d) * TAPS_H * K_STEPS + k_step) * MMAS_N * PARTS * 32;
    Columns b[TAPS_H][MMAS_N];
#pragma unroll
    for (int j = 0; j < TAPS_H * MMAS_N; j++)
#pragma unroll
      for (int part = 0; part < PARTS; part++)
        b[j / MMAS_N][j % MMAS_N].at[part] =
            fragments[((j / MMAS_N * K_STEPS * MMAS_N + j % MMAS_N) * PARTS + part) * 32 + lane];
    Fragment a;
    const auto read = [&](int down) {
      if constexpr (IS_WIDE) {
        read_vector(a, 0, top + down);
        if (!is_half) read_vector(a, 1, start + bytes(2 * k_step + 1) + down);
      } else {
        is_half ? load_two_matrices(a.at[0], top + down) : load_matrices(a.at[0], top + down);
      }
    };
    for_each_patch_row(read, [&](int height, int r) {
#pragma unroll
      for (int n = 0; n < MMAS_N; n++) multiply(&acc[height][4 * (unit * MMAS_N + n)], a, b[r][n], is_half);
    });
  };
#pragma unroll 1
  for (int d = 0; d < TAPS_D; d++) {
#pragma unroll 1
    for (int k_step = 0; k_step < LOOPED_STEPS; k_step++)
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) multiply_step(d, k_step, unit, false);
#pragma unroll
    for (int i = LOOPED_STEPS * UNITS; i < K_STEPS * UNITS; i++)
      multiply_step(d, i / UNITS, i % UNITS, i / UNITS * 2 + 1 == ROW_VECTORS);
  }
}

#if BUILDS(grouped_gather)
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    grouped_gather(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  constexpr GemmShape p = GEMM;
  const int slab = blockIdx.x % SLABS, phase = blockIdx.x / SLABS % p.phases, split = blockIdx.x / SLABS / p.phases;
  const int warp = threadIdx.x / 32, first_subtile = warp / TEAMS * 16, column = slab * SLAB + warp % TEAMS * COLUMNS;
  const auto first_pixel = [&](int step) {
    return first_pixel_of_tile<TILES_H, TILES_W, TILE_IMAGES, TILE_H, TILE_W>(p, split + step * SPLITS);
  };
  const u32 window = shared_address(smem) + window_bytes(p, first_subtile + threadIdx.x % 16) +
                     VECTOR_BYTES * (first_vector(column) - first_vector(slab * SLAB));
  const auto* filters = reinterpret_cast<Pair<u32>*>(smem + FILTERS_AT) + warp % TEAMS * (SLAB_FRAGMENTS / TEAMS);

  wait_for_last_kernel();
  const In* source = moved(pointers.source, pointers.source_offset);
  const auto load = [&](u32 step) {
    if (STAGES == 1 || split + step * SPLITS < TILES)
      load_pixels<Patch>(source, smem + step % STAGES * PATCH_BYTES, corner(p.axes, first_pixel(step)),
                         8 * first_vector(slab * SLAB));
  };
  load(0);
  for (int i = threadIdx.x; i < SLAB_FRAGMENTS / 2; i += THREADS)
    copy_async(shared_address(smem) + FILTERS_AT + 16 * i,
               pointers.filters + (phase * SLABS + slab) * SLAB_FRAGMENTS * (8 / IN_BYTES) + 16 / IN_BYTES * i, true);
  commit_copies();
#pragma unroll 1
  for (int step = 1; step < STAGES - 1; step++) load(step), commit_copies();

#pragma unroll 1
  for (u32 step = 0; step == 0 || (STAGES > 1 && split + step * SPLITS < TILES); step++) {
    const Destination<COLUMNS, TileRows> to(p, pointers.outputs, pointers.outputs.offset,
                                            {first_pixel(step), first_subtile}, 0, phase, column);
    wait_for_copies<(STAGES > 1 ? STAGES - 2 : 0)>();
    __syncthreads();
    if (STAGES > 1) load(step + STAGES - 1), commit_copies();
    Sum acc[STRIP][COLUMNS / 2] = {};
    multiply_tile(acc, window + step % STAGES * PATCH_BYTES, filters, column);
    if (STAGES == 1 && !STORES_DIRECTLY) __syncthreads();
#pragma unroll
    for (int height = 0; height < STRIP; height++)
      if constexpr (STORES_DIRECTLY) to.store_band_directly(16 * height, acc[height]);
      else
        to.store_through<1>(smem + STAGING_AT + warp * WARP_STAGING_BYTES, 16 * height,
                            reinterpret_cast<Sum(&)[1][COLUMNS / 2]>(acc[height]));
  }
}
#endif
