// fprop with few input channels, on mma.sync. A block keeps all filters in shared memory, and takes one tile of
// TILE_H × TILE_W outputs after another. It loads the tile's patch of x, in any layout, with each pixel padded to whole
// words, and picks its fragments out of the patch word by word. With PREFETCH, the next patch waits in registers.
#define COMPILED_SHAPES 1
#include "constants.cuh"
#include "../include/destination.cuh"
#include "../include/overlap.cuh"
#include "../include/sm80.cuh"

constexpr int THREADS = 32 * WARPS, TILE_H = WARPS * BANDS * 16 / TILE_W;
constexpr int PER_WORD = 4 / sizeof(Fed), WORDS = ceil_div(CHANNELS, PER_WORD);  // of a pixel
constexpr int PATCH_PIXELS = PATCH_D * PATCH_H * PATCH_W;
constexpr int FILTER_PITCH = SLICES * 32 + 16;

struct Shape {
  Strides x;
  Product product;
  Axis window[3];
};

struct Operands {
  const In* x;
  const Fed* filters;
  const i64* x_offset;
  Outputs outputs;
};

struct TileRows {
  Place first;

  INLINE Place operator()(const Product&, int row) const {
    return {first.n, {first.at[0], first.at[1] + row / TILE_W, first.at[2] + row % TILE_W}};
  }
};

INLINE int patch_bytes(int d, int h, int w) { return ((d * PATCH_H + h) * PATCH_W + w) * WORDS * 4; }

// The filters, and for each word of a filter the bytes from a window's first word to the one that it multiplies.
INLINE void load_constants(const Shape& shape, const Fed* filters, char* memory) {
  for (int i = threadIdx.x; i < TILES_N * TILE_N * SLICES * 2; i += THREADS) {
    const int filter = i / (SLICES * 2);
    copy_async(shared_address(memory) + filter * FILTER_PITCH + i % (SLICES * 2) * 16,
               reinterpret_cast<const char*>(filters) + 16 * i, filter < shape.product.columns.value);
  }
  for (int word = threadIdx.x; word < SLICES * 8; word += THREADS) {
    const Place tap = tap_place(shape.window, word / WORDS);
    const int bytes = patch_bytes(tap.at[0], tap.at[1] * shape.window[1].step, tap.at[2] * shape.window[2].step);
    reinterpret_cast<int*>(memory + REACHES_AT)[word / 8 * 8 + word % 4 * 2 + word / 4 % 2] = tap.n ? 0 : bytes + word % WORDS * 4;
  }
  commit_copies();
}

// A thread's pixels of a patch, from `first` on, whose loads are all in flight together.
struct Pixels {
  static constexpr int COUNT = PREFETCH ? ceil_div(PATCH_PIXELS, THREADS) : ceil_div(36, CHANNELS);
  static constexpr int AT_A_TIME = WORDS % 2 ? PER_WORD : 2 * PER_WORD;  // channels in one store

  In values[COUNT][CHANNELS];

  INLINE void read(const Shape& shape, const In* x, const Place& start, int first) {
    x += shape.x.of(start);
#pragma unroll
    for (int i = 0; i < COUNT && i * THREADS < PATCH_PIXELS; i++) {
      const u32 pixel = first + i * THREADS;
      const Place place{0, {int(pixel / (PATCH_W * PATCH_H)) * shape.window[0].step, int(pixel / PATCH_W % PATCH_H), int(pixel % PATCH_W)}};
      bool exists = pixel < PATCH_PIXELS && start.n < shape.product.n;
#pragma unroll
      for (int a = 0; a < 3; a++) exists &= u32(start.at[a] + place.at[a]) < shape.window[a].size;
#pragma unroll
      for (int c = 0; c < CHANNELS; c++) values[i][c] = exists ? x[shape.x.of(place) + c * shape.x.channel] : In{};
    }
  }

  INLINE void write(char* patch, int first) const {
#pragma unroll
    for (int i = 0; i < COUNT && i * THREADS < PATCH_PIXELS; i++) {
      if (first + i * THREADS >= PATCH_PIXELS) break;
#pragma unroll
      for (int c = 0; c < CHANNELS; c += AT_A_TIME) {
        Vector<Fed, AT_A_TIME> words = {};
#pragma unroll
        for (int e = 0; e < AT_A_TIME && c + e < CHANNELS; e++) words.at[e] = convert<Fed>(values[i][c + e]);
        *reinterpret_cast<decltype(words)*>(patch + (first + i * THREADS) * WORDS * 4 + c * sizeof(Fed)) = words;
      }
    }
  }
};

INLINE Place first_output(const Product& p, u32 tile) {
  const u32 plane = tile / (TILES_W * TILES_H), depth = p.axes[0].rows.value;
  return {int(plane / depth), {int(plane % depth), int(tile / TILES_W % TILES_H * TILE_H), int(tile % TILES_W * TILE_W)}};
}

INLINE void multiply(const Shape& shape, const char* memory, int column, Sum (&sums)[BANDS][TILE_N / 2]) {
  const int lane = threadIdx.x % 32, top = threadIdx.x / 32 * BANDS * 16;
  const auto window_of = [&](int row) { return patch_bytes(0, row / TILE_W * shape.window[1].stride, row % TILE_W * shape.window[2].stride); };
  const char* mine = memory + PATCH_AT + window_of(top + lane / 4);
  const u32 filters = shared_address(memory) + (column + lane % 8 + lane / 16 * 8) * FILTER_PITCH + lane / 8 % 2 * 16;
#pragma unroll(SLICES <= 16 ? SLICES : 4)
  for (int slice = 0; slice < SLICES; slice++) {
    const Pair<int> reach = reinterpret_cast<const Pair<int>*>(memory + REACHES_AT)[slice * 4 + lane % 4];
    u32 a[BANDS][4];
#pragma unroll
    for (int i = 0; i < BANDS * 4; i++)
      a[i / 4][i % 4] = *reinterpret_cast<const u32*>(mine + (i % 4 < 2 ? reach.first : reach.second) + window_of(i / 4 * 16 + i % 2 * 8));
#pragma unroll
    for (int i = 0; i < TILE_N / 16; i++) {
      u32 b[4];
      load_matrices(b, filters + i * 16 * FILTER_PITCH + slice * 32);
#pragma unroll
      for (int j = 0; j < 2 * BANDS; j++) mma<Fed>(&sums[j % BANDS][8 * i + j / BANDS * 4], a[j % BANDS], b[j / BANDS * 2], b[j / BANDS * 2 + 1]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) stem_fprop(const __grid_constant__ Operands operands) {
  extern __shared__ __align__(128) char memory[];
  constexpr Shape shape = SHAPE;
  const Product& p = shape.product;
  const int warp = threadIdx.x / 32;
  wait_for_last_kernel();
  const In* x = moved(operands.x, operands.x_offset);
  load_constants(shape, operands.filters, memory);
  Pixels pixels;
  const auto read = [&](u32 tile, int from) { pixels.read(shape, x, corner(shape.window, first_output(p, tile)), from); };
  if (PREFETCH) read(blockIdx.x, threadIdx.x);

  for (u32 tile = blockIdx.x; tile < TILES; tile += gridDim.x) {
    const Place first = first_output(p, tile);
    if (PREFETCH) pixels.write(memory + PATCH_AT, threadIdx.x);
#pragma unroll 1
    for (int from = threadIdx.x; !PREFETCH && from < PATCH_PIXELS; from += Pixels::COUNT * THREADS)
      read(tile, from), pixels.write(memory + PATCH_AT, from);
    wait_for_copies<0>();
    __syncthreads();
    if (PREFETCH) read(tile + gridDim.x, threadIdx.x);
#pragma unroll 1
    for (int column = 0; column < TILES_N * TILE_N; column += TILE_N) {
      Sum sums[BANDS][TILE_N / 2] = {};
      multiply(shape, memory, column, sums);
      if (column == (TILES_N - 1) * TILE_N) __syncthreads();  // the patch is free
      const Destination<TILE_N, TileRows> to(p, operands.outputs, operands.outputs.offset, {first}, 0, 0, column);
      to.store_through<BANDS>(memory + STAGING_AT + warp * SLOT_COLUMNS * COLUMN_PITCH<16 * BANDS>, warp * BANDS * 16, sums);
    }
  }
}
