// Any op as an implicit GEMM on CUDA cores. operands.cuh says what its rows, columns and K are.
//
// A block computes TILE_M × TILE_N outputs, and a thread THREAD_M × THREAD_N of them, in squares of VECTOR × VECTOR.
// A step of the mainloop covers DEPTH along K. Shared memory has two stages, and the step after next waits in
// registers. With split-K, SPLIT blocks share a tile. They leave their accumulators in the workspace, and `simt_reduce`
// adds them.
#include "operands.cuh"
#include "../shared/destination.cuh"
#include "../shared/filters.cuh"
#include "../shared/split_k.cuh"

constexpr int SQUARES_M = THREAD_M / VECTOR, SQUARES_N = THREAD_N / VECTOR;
constexpr int LANES_M = THREADS_M < 8 ? THREADS_M : THREADS_N < 4 ? 32 / THREADS_N : 8, LANES_N = 32 / LANES_M;
constexpr int DENSE_AT = DEPTH * Loader<Source>::PITCH, STAGE = DENSE_AT + DEPTH * Loader<Dense>::PITCH;
// A line of outputs is VECTOR neighbours in memory. They lie down the rows of the GEMM, or across its columns.
constexpr bool LINES_DOWN = WGRAD || !CHANNELS_LAST;

static_assert(TILE_M % THREAD_M == 0 && TILE_N % THREAD_N == 0, "the threads must divide the tile");
static_assert(THREAD_M % VECTOR == 0 && THREAD_N % VECTOR == 0, "a thread's outputs must be whole squares");
static_assert(THREADS_M % LANES_M == 0 && THREADS_N % LANES_N == 0 && 32 % LANES_M == 0,
              "the warps must divide the tile");
static_assert(DEPTH % 2 == 0, "double-buffered fragments need an even depth");
static_assert(2 * STAGE * sizeof(Sum) <= SHARED_BYTES, "two stages must fit in shared memory");
static_assert(VECTOR % OUT_RUN == 0, "a store must not cross a line");

struct Pointers { FIELDS(Pointers) };

struct Tile {
  int row, column, group, phase;

  INLINE Tile(const GemmShape& p, u32 index) {
    column = index % TILES_N * TILE_N, index /= TILES_N;
    group = index % p.groups, index /= p.groups;
    phase = index % p.phases, row = index / p.phases * TILE_M;
  }
};

// The corner of a thread's square in the tile. Bit 0 of the lane selects a column and bit 1 a row, since a read of
// shared memory is fastest if the lanes of each four use only two vectors.
constexpr int PAIRED = LANES_N > 1 ? 2 : 1;
INLINE int square_row(int square) {
  const int warp = threadIdx.x / 32 % (THREADS_M / LANES_M), lane = threadIdx.x % 32 / PAIRED % LANES_M;
  return ((warp * SQUARES_M + square) * LANES_M + lane) * VECTOR;
}
INLINE int square_column(int square) {
  const int warp = threadIdx.x / 32 / (THREADS_M / LANES_M);
  const int lane = threadIdx.x % PAIRED + threadIdx.x % 32 / (PAIRED * LANES_M) * PAIRED;
  return ((warp * SQUARES_N + square) * LANES_N + lane) * VECTOR;
}

// One index along K of a thread's rows and columns.
struct Fragments {
  Sums a[SQUARES_M], b[SQUARES_N];

  INLINE void read(const Sum* stage, int k) {
#pragma unroll
    for (int i = 0; i < SQUARES_M; i++)
      a[i] = *reinterpret_cast<const Sums*>(stage + k * Loader<Source>::PITCH + square_row(i));
#pragma unroll
    for (int i = 0; i < SQUARES_N; i++)
      b[i] = *reinterpret_cast<const Sums*>(stage + DENSE_AT + k * Loader<Dense>::PITCH + square_column(i));
  }

  INLINE void multiply(Sum (&acc)[THREAD_M][THREAD_N]) const {
#pragma unroll
    for (int m = 0; m < THREAD_M; m++)
#pragma unroll
      for (int i = 0; i < THREAD_N; i++) {
        const int n = m % 2 ? THREAD_N - 1 - i : i;  // serpentine, so that neighbours share an operand
        acc[m][n] += a[m / VECTOR].at[m % VECTOR] * b[n / VECTOR].at[n % VECTOR];
      }
  }
};

// Applies the epilogue to a line that starts at a row and a column of its tile, and stores it.
struct Line {
  using Run = Vector<Out, OUT_RUN>;

  Run runs[VECTOR / OUT_RUN];
  i64 offsets[VECTOR / OUT_RUN];  // -1 outside the tensor

  INLINE void compute(const GemmShape& p, const Outputs& outputs, const Tile& tile, int row, int column,
                      const Sum* sums) {
    constexpr Filters f = FILTERS;
    const Destination<8> to(p, outputs, false, {tile.row}, tile.group, tile.phase, tile.column);
#pragma unroll
    for (int i = 0; i < VECTOR; i += OUT_RUN) {
      const int r = row + LINES_DOWN * i, c = column + !LINES_DOWN * i;
      const u32 term = tile.row + r;
      const i64 offset = !WGRAD      ? to.element(p.out, r, c)
                         : to.has(c) ? f.offset(tile.group, 0, tile.column + c, term / p.width, term % p.width)
                                     : -1;
      Run residual = {};
      if (USES_RESIDUAL) residual = load_if<Out, OUT_RUN>(offset >= 0, outputs.residual + to.element(p.residual, r, c));
#pragma unroll
      for (int e = 0; e < OUT_RUN; e++) {
        const Math bias = USES_BIAS && to.has(c) ? Math(widen(outputs.bias[to.channel(c + !LINES_DOWN * e)])) : 0;
        runs[i / OUT_RUN].at[e] = finish(sums[i + e], bias, widen(residual.at[e]));
      }
      offsets[i / OUT_RUN] = offset;
    }
  }

  INLINE void store(Out* out) const {
#pragma unroll
    for (int i = 0; i < VECTOR / OUT_RUN; i++)
      if (offsets[i] >= 0) store_global(out + offsets[i], runs[i]);
  }
};

#if BUILDS(simt_gemm)
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    simt_gemm(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(16) Sum stages[];
  constexpr GemmShape p = GEMM;
  // Tiles change fastest, so that blocks running together find their part of K in L2.
  const Tile tile(p, blockIdx.x % TILES);
  const Terms terms{p, p.window(tile.phase)};
  const int length = WGRAD ? p.rows : terms.count(), each = ceil_div(ceil_div(length, DEPTH), SPLIT) * DEPTH;
  const int first = SPLIT > 1 ? blockIdx.x / TILES * each : 0, end = first + min(each, length - first);

  wait_for_last_kernel();
  const i64 dense_offset = WGRAD ? tile.group * p.columns.value * p.out.channel
                                 : i64(tile.group * p.phases + tile.phase) * p.columns.value * p.taps * p.width;
  Loader<Source> source(
      {p, terms}, moved(pointers.source, pointers.source_offset) + tile.group * CHANNELS * p.source.channel, tile.row);
  Loader<Dense> dense({p, terms}, moved(pointers.dense, pointers.dense_offset) + dense_offset, tile.column);
  source.fetch(first, end), dense.fetch(first, end);
  int stage = 0;
  Fragments fragments[2];
  const auto publish = [&](int next) {
    source.put(stages + stage), dense.put(stages + stage + DENSE_AT);
    source.fetch(next, end), dense.fetch(next, end);
    __syncthreads();
  };
  publish(first + DEPTH);
  fragments[0].read(stages, 0);

  Sum acc[THREAD_M][THREAD_N] = {};
#pragma unroll 1
  for (int step = first; step < end; step += DEPTH)
#pragma unroll
    for (int k = 0; k < DEPTH; k++) {
      if (k == DEPTH - 1) stage = STAGE - stage, publish(step + 2 * DEPTH);
      fragments[(k + 1) % 2].read(stages + stage, (k + 1) % DEPTH);
      fragments[k % 2].multiply(acc);
    }

  if (SPLIT > 1) let_next_kernel_start();
  Out* out = moved(pointers.outputs.out, pointers.outputs.offset);
#pragma unroll
  for (int m = 0; m < SQUARES_M; m++) {
    Line lines[THREAD_N];  // all are computed before any is stored, so that their loads are in flight together
#pragma unroll
    for (int i = 0; i < THREAD_N; i++) {
      const int n = i / VECTOR, down = LINES_DOWN ? 0 : i % VECTOR, across = LINES_DOWN ? i % VECTOR : 0;
      const int row = square_row(m) + down, column = square_column(n) + across;
      Sums sums;
#pragma unroll
      for (int e = 0; e < VECTOR; e++)
        sums.at[e] = acc[m * VECTOR + down + LINES_DOWN * e][n * VECTOR + across + !LINES_DOWN * e];
      const int index = LINES_DOWN ? column * TILE_M + row : row * TILE_N + column;
      if (SPLIT > 1) store_global(pointers.partials + i64(blockIdx.x) * TILE_M * TILE_N + index, sums);
      else lines[i].compute(p, pointers.outputs, tile, row, column, sums.at);
    }
#pragma unroll
    for (int i = 0; i < THREAD_N; i++)
      if (SPLIT == 1) lines[i].store(out);
  }
}
#endif

#if BUILDS(simt_reduce)
extern "C" __global__ void __launch_bounds__(REDUCER_THREADS)
    simt_reduce(GIVEN const Reduction reduction, const Pointers pointers) {
  constexpr GemmShape p = GEMM;
  const auto store = [&](u32 index, const Sum* totals) {
    const int within = index % (TILE_M * TILE_N);
    const int row = LINES_DOWN ? within % TILE_M : within / TILE_N,
              column = LINES_DOWN ? within / TILE_M : within % TILE_N;
    Line line;
    line.compute(p, pointers.outputs, Tile(p, index / (TILE_M * TILE_N)), row, column, totals);
    line.store(moved(pointers.outputs.out, pointers.outputs.offset));
  };
  reduce_split_k<VECTOR>(reduction, [](i64) { return SPLIT; }, store);
}
#endif
