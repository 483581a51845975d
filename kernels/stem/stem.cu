// fprop with few input channels, on mma.sync.
//
// A block computes tiles of TILE_H × TILE_W pixels, as patch.cuh describes, and keeps all filters in shared memory.
// Each warp takes BANDS bands of 16 pixels, and TILE_N filters at a time. It gathers its im2col fragments from the
// patch word by word, in SLICES slices of 32 bytes.
#include "patch.cuh"

constexpr int FILTER_PITCH = SLICES * 32 + 16;

static_assert(TILE_N % 16 == 0, "ldmatrix loads 16 filters at a time");
static_assert(BANDS * 16 % TILE_W == 0 || TILE_W % (BANDS * 16) == 0, "a warp takes whole rows or a part of one");
static_assert(TILES_N * TILE_N * FILTER_PITCH <= TAP_OFFSETS_AT && TAP_OFFSETS_AT + SLICES * 32 <= PATCH_AT &&
                  PATCH_AT + PATCH_BYTES <= STAGING_AT &&
                  STAGING_AT + WARPS * SLOT_COLUMNS * COLUMN_PITCH<16 * BANDS> <= NEXT_TILE_AT,
              "buffers in shared memory overlap");

// Loads the filters, and tabulates for each of their words the offset within a window of the word that it multiplies.
INLINE void load_constants(const Shape& shape, const Fed* filters, char* memory) {
  for (int i = threadIdx.x; i < TILES_N * TILE_N * SLICES * 2; i += THREADS) {
    const int filter = i / (SLICES * 2);
    copy_async(shared_address(memory) + filter * FILTER_PITCH + i % (SLICES * 2) * 16,
               reinterpret_cast<const char*>(filters) + 16 * i, filter < shape.gemm.columns.value);
  }
  for (int word = threadIdx.x; word < SLICES * 8; word += THREADS) {
    const Place tap = tap_place(shape.window, word / WORDS);
    const int bytes = patch_bytes(tap.at[0], tap.at[1] * shape.window[1].step, tap.at[2] * shape.window[2].step);
    reinterpret_cast<int*>(memory + TAP_OFFSETS_AT)[word / 8 * 8 + word % 4 * 2 + word / 4 % 2] =
        tap.n ? 0 : bytes + word % WORDS * 4;
  }
  commit_copies();
}

INLINE void multiply(const Shape& shape, const char* memory, int column, Sum (&acc)[BANDS][TILE_N / 2]) {
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * BANDS * 16;
  const auto window_of = [&](int row) {
    return patch_bytes(0, row / TILE_W * shape.window[1].stride, row % TILE_W * shape.window[2].stride);
  };
  const char* mine = memory + PATCH_AT + window_of(top + lane / 4);
  const u32 filters = shared_address(memory) + (column + lane % 8 + lane / 16 * 8) * FILTER_PITCH + lane / 8 % 2 * 16;
#pragma unroll(SLICES <= 16 ? SLICES : 4)
  for (int slice = 0; slice < SLICES; slice++) {
    const Pair<int> offsets = reinterpret_cast<const Pair<int>*>(memory + TAP_OFFSETS_AT)[slice * 4 + lane % 4];
    u32 a[BANDS][4];
#pragma unroll
    for (int i = 0; i < BANDS * 4; i++)
      a[i / 4][i % 4] = *reinterpret_cast<const u32*>(mine + (i % 4 < 2 ? offsets.first : offsets.second) +
                                                      window_of(i / 4 * 16 + i % 2 * 8));
#pragma unroll
    for (int i = 0; i < TILE_N / 16; i++) {
      u32 b[4];
      load_matrices(b, filters + i * 16 * FILTER_PITCH + slice * 32);
      round_fragment<Fed>(b);
#pragma unroll
      for (int j = 0; j < 2 * BANDS; j++)
        mma<Fed>(&acc[j % BANDS][8 * i + j / BANDS * 4], a[j % BANDS], b[j / BANDS * 2], b[j / BANDS * 2 + 1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    stem_fprop(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char memory[];
  SHAPE_CONSTANT Shape shape = SHAPE;
  const GemmShape& p = shape.gemm;
  const int warp = threadIdx.x / 32;
  wait_for_last_kernel();
  const In* x = moved(pointers.x, pointers.x_offset);
  load_constants(shape, pointers.filters, memory);
  PatchLoader pixels;
  const auto read = [&](u32 tile, int from) {
    pixels.read(shape, x, corner(shape.window, first_output(p, tile)), from);
  };
  if (PREFETCH) read(blockIdx.x, threadIdx.x);

  for (TileIterator<1> tiles(pointers.counters, memory); tiles.tile < TILES; tiles.advance()) {
    const u32 tile = tiles.tile;
    const Place first = first_output(p, tile);
    if (PREFETCH) pixels.write(memory + PATCH_AT, threadIdx.x);
#pragma unroll 1
    for (int from = threadIdx.x; !PREFETCH && from < PATCH_PIXELS; from += PatchLoader::COUNT * THREADS)
      read(tile, from), pixels.write(memory + PATCH_AT, from);
    wait_for_copies<0>();
    __syncthreads();
    tiles.fetch();
    if (PREFETCH) read(tiles.next, threadIdx.x);
#pragma unroll 1
    for (int column = 0; column < TILES_N * TILE_N; column += TILE_N) {
      Sum acc[BANDS][TILE_N / 2] = {};
      multiply(shape, memory, column, acc);
      if (column == (TILES_N - 1) * TILE_N) tiles.publish(), __syncthreads();  // the patch is free
      const Destination<TILE_N, BoxRows<TILE_W>> to(p, pointers.outputs, pointers.outputs.offset, {first}, 0, 0,
                                                    column);
      to.store_through<BANDS>(memory + STAGING_AT + warp * SLOT_COLUMNS * COLUMN_PITCH<16 * BANDS>, warp * BANDS * 16,
                              acc);
    }
  }
}
