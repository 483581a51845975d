// wgrad with narrow groups. For each tap, it multiplies dy, as [filters] × [pixels], by x, as [pixels] × [channels].
//
// A tap column is the TAPS_H taps at one depth and width of the filter. A warp takes 16 filters, one of PAIRS pairs of
// vectors of channels, and WARP_TAPS tap columns. The warps that have the same tap columns are a team, and the tap
// columns of a block's TEAMS teams are a chunk. A block takes one slab and one chunk, for every SPLITS-th tile
// (split-K), and writes its partial result to the workspace. The mainloop is a cp.async pipeline of STAGES stages.
#include "tiles.cuh"

constexpr int TEAMS = WARPS / (SLAB / 16 * PAIRS);
constexpr int CHUNKS = ceil_div(TAPS_D * TAPS_W, (TEAMS * WARP_TAPS));
static_assert(SLAB % 16 == 0 && WARPS == SLAB / 16 * PAIRS * TEAMS, "the warps must form whole teams");
static_assert(STAGES >= 2, "one stage is loaded while another is read");
static_assert(IN_BYTES * TILE_IMAGES * PATCH_STRIDES.n <= GRADIENT_AT, "the patch must end before the tile of dy");
static_assert(GRADIENT_AT + IN_BYTES * TILE_IMAGES * GRADIENT_STRIDES.n <= STAGE_BYTES,
              "dy must end before the next stage");
static_assert(GRADIENT_AT % 16 == 0 && STAGE_BYTES % 16 == 0, "cp.async and ldmatrix need aligned regions");
static_assert(STAGES * STAGE_BYTES + IN_BYTES * SLAB <= SHARED_BYTES,
              "the stages and the zeros must fit in shared memory");
static_assert(!IN_PAIRS || GROUP_CHANNELS % 2 == 0, "a pair of channels must lie in one group");

struct WgradPointers { FIELDS(WgradPointers) };

// A lane gives ldmatrix the address of one subtile. ldmatrix cannot transpose a wide type, so there a lane reads its
// own four subtiles.
constexpr int LANE_SUBTILES = IS_WIDE ? 4 : 1;

INLINE int own_subtile(int index) { return threadIdx.x % 4 * 2 + index % 2 + index / 2 * 8; }

// Reads 16 channels of 16 subtiles, transposed: as the rows of an A operand, or as the columns of two B operands.
template <bool AS_ROWS> INLINE void read(Fragment& to, const u32 (&addresses)[LANE_SUBTILES], int offset) {
  if constexpr (IS_WIDE) {
#pragma unroll
    for (int i = 0; i < LANE_SUBTILES; i++) {
      const int half = AS_ROWS ? i / 2 : i % 2, bytes = offset + (AS_ROWS ? i % 2 : i / 2) * VECTOR_BYTES;
      to.set(i, load_shared(addresses[2 * half] + bytes), load_shared(addresses[2 * half + 1] + bytes));
    }
  } else {
    load_matrices<true>(to.at[0], addresses[0] + offset);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    grouped_wgrad(const __grid_constant__ WgradPointers pointers) {
  extern __shared__ __align__(128) char smem[];
  constexpr GemmShape p = GEMM;
  constexpr Filters f = FILTERS;
  const int slab = blockIdx.x % SLABS * SLAB, chunk = blockIdx.x / SLABS % CHUNKS,
            split = blockIdx.x / (SLABS * CHUNKS);
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const int filter = warp % (SLAB / 16) * 16, vector = first_vector(slab + filter) + warp / (SLAB / 16) % PAIRS * 2;
  const int first_tap = (chunk * TEAMS + warp / (SLAB / 16 * PAIRS)) * WARP_TAPS;
  int tap_offsets[WARP_TAPS];
#pragma unroll
  for (int i = 0; i < WARP_TAPS; i++) {
    const u32 tap = min(first_tap + i, TAPS_D * TAPS_W - 1);
    tap_offsets[i] = tap_bytes(p, tap / TAPS_W, tap % TAPS_W) +
                     VECTOR_BYTES * (vector - first_vector(slab) + (IS_WIDE ? 0 : lane / 16));
  }
  // Subtiles past the end of the tile read this row of zeros as their dy.
  for (int i = threadIdx.x; i < SLAB * IN_BYTES / 4; i += THREADS)
    reinterpret_cast<u32*>(smem + STAGES * STAGE_BYTES)[i] = 0;

  wait_for_last_kernel();
  const In *x = moved(pointers.x, pointers.x_offset), *dy = moved(pointers.dy, pointers.dy_offset);
  float acc[WARP_TAPS][TAPS_H][8] = {};
#pragma unroll 1
  for (int step = 1 - STAGES; split + step * SPLITS < TILES; step++) {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    if (const int ahead = step + STAGES - 1; split + ahead * SPLITS < TILES) {
      const Place first = first_pixel_of_tile<TILES_H, TILES_W, TILE_IMAGES, TILE_H, TILE_W>(p, split + ahead * SPLITS);
      char* stage = smem + ahead % STAGES * STAGE_BYTES;
      load_pixels<Patch>(x, stage, corner(p.axes, first), 8 * first_vector(slab));
      load_pixels<Gradient>(dy, stage + GRADIENT_AT, first, slab);
    }
    commit_copies();
    if (step < 0) continue;
    const u32 stage = shared_address(smem) + step % STAGES * STAGE_BYTES,
              zeros = shared_address(smem) + STAGES * STAGE_BYTES;
#pragma unroll 1
    for (int first = 0; first < SUBTILES; first += 16) {
      Fragment a[STRIP], b;
#pragma unroll
      for (int height = 0; height < STRIP; height++) {
        u32 pixels[LANE_SUBTILES];
#pragma unroll
        for (int j = 0; j < LANE_SUBTILES; j++) {
          const int subtile = IS_WIDE ? first + own_subtile(j) : first + lane % 8 + lane / 16 * 8;
          const u32 top = stage + GRADIENT_AT + IN_BYTES * int(GRADIENT_STRIDES.of(subtile_top(subtile)));
          pixels[j] = (subtile < SUBTILES ? top + IN_BYTES * height * int(GRADIENT_STRIDES.axis[1]) : zeros) +
                      IN_BYTES * filter;
        }
        read<true>(a[height], pixels, IS_WIDE ? lane / 4 * IN_BYTES : lane / 8 % 2 * 16);
      }
      u32 windows[LANE_SUBTILES];
#pragma unroll
      for (int j = 0; j < LANE_SUBTILES; j++)
        windows[j] = stage + (IS_WIDE ? window_bytes(p, first + own_subtile(j)) + lane / 4 * IN_BYTES
                                      : window_bytes(p, first + lane % 16));
#pragma unroll
      for (int i = 0; i < WARP_TAPS; i++)
        for_each_patch_row([&](int down) { read<false>(b, windows, tap_offsets[i] + down); },
                           [&](int height, int r) {
                             multiply(acc[i][r], a[height], columns_of(b, 0));
                             multiply(acc[i][r] + 4, a[height], columns_of(b, 1));
                           });
    }
  }

  let_next_kernel_start();
  float* partial = pointers.partials + i64(split) * f.groups * f.group_stride;
#pragma unroll
  for (int j = 0; j < 8; j += IN_PAIRS ? 2 : 1) {
    const u32 column = slab + filter + j / 2 % 2 * 8 + lane / 4, group = column / GROUP_COLUMNS;
    const u32 channel = (vector + j / 4) * 8 + lane % 4 * 2 + j % 2 - group * GROUP_CHANNELS;
    if (group >= f.groups || channel >= GROUP_CHANNELS) continue;
    float* first = partial + i64(column) * f.strides.n + channel * f.strides.channel;
#pragma unroll
    for (int i = 0; i < WARP_TAPS * TAPS_H; i++) {
      const u32 tap = first_tap + i / TAPS_H;
      if (tap >= TAPS_D * TAPS_W) break;
      float* to = first + f.strides.of({0, {int(tap / TAPS_W), i % TAPS_H, int(tap % TAPS_W)}});
      const float* eight = acc[i / TAPS_H][i % TAPS_H];
      if (IN_PAIRS) *reinterpret_cast<Pair<float>*>(to) = {eight[j], eight[j | 1]};
      else *to = eight[j];
    }
  }
}
