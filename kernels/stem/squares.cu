// fprop with few input channels, on wgmma, for 16-bit types and channels last.
//
// A block is one warpgroup. It computes 64 filters for tiles of BANDS squares of 8 × 8 pixels, as patch.cuh describes.
// Pixels are padded so that the windows of neighbouring outputs start 16 bytes apart. A chunk of 16 bytes from each of
// eight windows is then a core matrix of wgmma, so the patch is a square's operand with no im2col. The other operand is
// the filters, in registers, so a warp's accumulators are 16 filters × 64 pixels.
//
// A row of a filter may end inside a chunk. Those tails read a second patch, in which the pixels past the end are zero.
// A tail has TAIL pixels.
#include "patch.cuh"
#include "../shared/sm90.cuh"
#include "../shared/vectors.cuh"
#include "wgmma.cuh"

constexpr int PER_CHUNK = 4 / WORDS;  // pixels
constexpr int SQUARE_BYTES = 4 * SLOT_BYTES;

static_assert(WARPS == 4 && TILE_N == 64 && TILE_H % 8 == 0, "one warpgroup multiplies 64 filters by whole squares");
SHAPE_ASSERT(sizeof(Fed) == 2 && sizeof(Out) == 2 && SHAPE.gemm.run == 8, "it stores 16-bit outputs, 8 at a time");
static_assert(PREFETCH && !USES_RESIDUAL, "it always prefetches the patch, and never loads a residual");
SHAPE_ASSERT(4 == SHAPE.window[2].stride * WORDS && PATCH_W % PER_CHUNK == 0, "windows must start at whole chunks");
static_assert(PATCH_BYTES <= TAILS_AT && (TAIL ? 2 : 1) * TAILS_AT <= STAGING_AT &&
                  STAGING_AT + 2 * SQUARE_BYTES <= NEXT_TILE_AT,
              "buffers in shared memory overlap");

using Filters = u32[SLICES][4];
using SquareDestination = Destination<TILE_N, BoxRows<8>>;

// The first tap of a chunk. Tails come last, so that a later chunk never lies before an earlier one in shared memory.
struct Chunk {
  int d, h, w;
  bool is_tail, exists;

  INLINE Chunk(const Axis (&window)[3], int index) {
    const int taps = window[2].taps.value, whole = taps / PER_CHUNK, rows = window[0].taps.value * window[1].taps.value;
    exists = index < rows * ceil_div(taps, PER_CHUNK);
    if (!exists) index--;
    is_tail = index >= rows * whole;
    const int row = is_tail ? index - rows * whole : index / max(whole, 1);
    d = row / window[1].taps.value, h = row % window[1].taps.value,
    w = (is_tail ? whole : index - row * whole) * PER_CHUNK;
  }
  INLINE int bytes(const Axis (&window)[3]) const { return is_tail * TAILS_AT + patch_bytes(d, h * window[1].step, w); }
};

// Loads this thread's fragments of the filters `first` and `first` + 8.
INLINE void load_filters(const Shape& shape, const Fed* from, int first, Filters& filters) {
  const int word = threadIdx.x % 4, taps = shape.window[2].taps.value;
#pragma unroll
  for (int i = 0; i < SLICES * 4; i++) {
    const Chunk chunk(shape.window, i / 2);
    const int filter = first + i % 2 * 8, tap = (chunk.d * shape.window[1].taps.value + chunk.h) * taps + chunk.w;
    const bool exists = chunk.exists && chunk.w + word / WORDS < taps && filter < shape.gemm.columns.value;
    filters[i / 4][i % 4] =
        exists ? reinterpret_cast<const u32*>(from + filter * shape.gemm.width)[tap * WORDS + word] : 0;
  }
}

INLINE Place moved_to_square(Place first, int square) {
  first.at[1] += square / (TILE_W / 8) * 8, first.at[2] += square % (TILE_W / 8) * 8;
  return first;
}

INLINE void start_multiplying(const Shape& shape, u32 patch, int square, const Filters& filters, Sum (&acc)[32]) {
  const Place at = moved_to_square({}, square);
  const int down = patch_bytes(0, shape.window[1].stride, 0);
  const u64 first = blocks_descriptor(patch, 0, down) + (at.at[1] * down / 16 + at.at[2]);
  wgmma_fence();
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    const int one = Chunk(shape.window, 2 * slice).bytes(shape.window),
              other = Chunk(shape.window, 2 * slice + 1).bytes(shape.window);
    wgmma(acc, filters[slice], first + blocks_descriptor(one, other - one, 0), slice > 0);
  }
  wgmma_commit();
}

// Applies the epilogue, and transposes a square into four slots of 16 pixels.
INLINE void stage(const Sum (&acc)[32], const Math (&biases)[2], char* slots) {
  const int lane = threadIdx.x % 32;
  const u32 mine = shared_address(
      SquareDestination::in_slot(slots, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 16 + lane / 8 % 2 * 8));
#pragma unroll
  for (int slot = 0; slot < 4; slot++) {
    u32 pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const Sum* two = acc + 8 * slot + 2 * i;
      pairs[i] = pack<Out, ENDS_IN_RELU>(before_relu(two[0], biases[i % 2], 0), before_relu(two[1], biases[i % 2], 0));
    }
    store_matrices<true>(mine + slot * SLOT_BYTES, pairs);
  }
}

// This is not `Destination::copy_rows`, in which one warp copies one slot: here the whole block copies all four, and
// reads them all before it stores any.
INLINE void copy_out(const SquareDestination& to, char* slots) {
  const int row = threadIdx.x / 8, column = threadIdx.x % 8 * 8;
  Vector<u32, 4> runs[4];
#pragma unroll
  for (int slot = 0; slot < 4; slot++)
    runs[slot] = *reinterpret_cast<Vector<u32, 4>*>(SquareDestination::in_slot(slots + slot * SLOT_BYTES, row, column));
#pragma unroll
  for (int slot = 0; slot < 4; slot++) {
    const i64 pixel = to.pixel(to.p.out, 16 * slot + row);
    if (pixel >= 0 && to.has(column)) store_global(to.out() + pixel + to.channel(column), runs[slot]);
  }
}

// A patch is many short pieces of x, which DRAM serves badly. So each tile also prefetches an equal, contiguous share
// of x into L2, a little before the tiles that need it.
INLINE void prefetch_share(const Shape& shape, const In* x, u32 tile) {
  const i64 size = shape.x.n * shape.gemm.n * sizeof(In) / 16 * 16, share = PREFETCHED_BYTES;
  const i64 first = (tile + GRID / TILES_N / 2) * share;
  if (first < size) prefetch_bytes(reinterpret_cast<const char*>(x) + first, min(share, size - first));
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    stem_fprop(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char memory[];
  SHAPE_CONSTANT Shape shape = SHAPE;
  const GemmShape& p = shape.gemm;
  const int column = blockIdx.x % TILES_N * TILE_N, filter = column + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  if (TAIL)
    for (int i = threadIdx.x; i < TAILS_AT / 4; i += THREADS) reinterpret_cast<u32*>(memory + TAILS_AT)[i] = 0;
  __syncthreads();
  wait_for_last_kernel();
  const In* x = moved(pointers.x, pointers.x_offset);
  PatchLoader pixels;
  const auto read = [&](u32 tile) { pixels.read(shape, x, corner(shape.window, first_output(p, tile)), threadIdx.x); };
  TileIterator<TILES_N> tiles(pointers.counters, memory);
  read(tiles.tile);
  Filters filters;
  load_filters(shape, pointers.filters, filter, filters);
  Math biases[2] = {};
#pragma unroll
  for (int half = 0; half < 2; half++)
    if (USES_BIAS && filter + 8 * half < p.columns.value)
      biases[half] = widen(pointers.outputs.bias[filter + 8 * half]);
  SquareDestination to(p, pointers.outputs, pointers.outputs.offset, {}, 0, 0, column);
  const auto write = [&] {
    pixels.write(memory, threadIdx.x);
    if (threadIdx.x % PER_CHUNK < TAIL) pixels.write(memory + TAILS_AT, threadIdx.x);
    fence_async_proxy();
  };
  write();

  for (; tiles.tile < TILES; tiles.advance()) {
    tiles.fetch();
    if (X_IS_DENSE && threadIdx.x == 32 && column == 0) prefetch_share(shape, x, tiles.next);
    read(tiles.next);
    __syncthreads();
    Sum acc[32];
    start_multiplying(shape, shared_address(memory), 0, filters, acc);
#pragma unroll
    for (int square = 0; square < BANDS; square++) {
      char* slots = memory + STAGING_AT + square % 2 * SQUARE_BYTES;
      wgmma_wait<0>();
      pin_all(acc);
      stage(acc, biases, slots);
      if (square + 1 < BANDS) start_multiplying(shape, shared_address(memory), square + 1, filters, acc);
      else tiles.publish();
      __syncthreads();
      if (square + 1 == BANDS) write();  // ahead of the stores, for which its fence would wait
      to.rows.first = moved_to_square(first_output(p, tiles.tile), square);
      copy_out(to, slots);
    }
  }
}
