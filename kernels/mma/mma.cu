// fprop and dgrad as an implicit GEMM on mma.sync. ../shared/gemm.py describes the GEMM.
//
// A block of WARPS_M × WARPS_N warps computes one TILE_M × TILE_N tile. A step of the mainloop covers STEP_BYTES along
// K, and may span several taps when there are few channels. The epilogue stages the outputs in the pipeline's memory.
#include "pipeline.cuh"
#include "../shared/destination.cuh"

constexpr int VECTORS = STEP_BYTES / 16, ROWS_AT_ONCE = THREADS / VECTORS;
constexpr int A_COPIES = TILE_M / ROWS_AT_ONCE, B_COPIES = ceil_div(TILE_N, ROWS_AT_ONCE);

static_assert(STEP_BYTES == 64 || STEP_BYTES == 128, "the swizzle covers only these widths");
static_assert(TILE_M % ROWS_AT_ONCE == 0 && ROWS_AT_ONCE % 8 == 0, "the threads must copy whole swizzle patterns");
static_assert((TILE_M + TILE_N) * STEP_BYTES <= STAGE_BYTES, "the operands overflow their stage");
static_assert(THREADS / 32 * SLOT_COLUMNS * COLUMN_PITCH<WARP_M> <= SHARED_BYTES, "the outputs overflow shared memory");

struct Shape { FIELDS(Shape) };

struct Pointers { FIELDS(Pointers) };

// The swizzle spreads the same vector of 8 rows over all banks.
INLINE int swizzled_offset(int row, int vector) {
  return row * STEP_BYTES + (vector ^ row * VECTORS / 8 % VECTORS) * 16;
}

struct Loader {
  static constexpr bool TRANSPOSED = false;
  const GemmShape& p;
  Window window;
  const Fed *corners[A_COPIES], *filter;
  int starts[A_COPIES][3];
  int columns_left, channel;
  Place tap;

  INLINE Loader(const GemmShape& p, const Pointers& pointers, int row, int group, int phase, int column)
      : p(p), window(p.window(phase)), channel(threadIdx.x % VECTORS * ELEMENTS) {
    const Fed* source = moved(pointers.source, pointers.source_offset) + group * p.width;
#pragma unroll
    for (int i = 0; i < A_COPIES; i++) {  // rows past the last repeat it, and are never stored
      const Place start = corner(p.axes, row_place(p.axes, min(row + my_row(i), p.rows - 1)));
      corners[i] = source + p.source.of(start);
#pragma unroll
      for (int a = 0; a < 3; a++) starts[i][a] = start.at[a];
    }
    columns_left = p.columns.value - column - my_row(0);
    filter =
        pointers.filters + i64((group * p.phases + phase) * p.columns.value + column + my_row(0)) * p.taps * p.width;
    tap = {0, {window.axes[0].first, window.axes[1].first, window.axes[2].first}};
    carry();
  }

  INLINE static int my_row(int copy) { return threadIdx.x / VECTORS + copy * ROWS_AT_ONCE; }
  INLINE static u32 my_address(char* rows, int copy) {
    return shared_address(rows) + swizzled_offset(my_row(0), threadIdx.x % VECTORS) + copy * ROWS_AT_ONCE * STEP_BYTES;
  }
  INLINE int steps() const { return ceil_div(window.taps() * p.width, VECTORS * ELEMENTS); }
  INLINE bool is_over(int a) const { return tap.at[a] >= window.axes[a].first + window.axes[a].count; }

  INLINE void next_tap() {
    channel -= p.width, tap.at[2]++;
    if (is_over(2)) tap.at[2] = window.axes[2].first, tap.at[1]++;
    if (is_over(1)) tap.at[1] = window.axes[1].first, tap.at[0]++;
  }
  INLINE void carry() {
    if (COMPILED_SHAPES && p.width >= VECTORS * ELEMENTS) {
      if (channel >= p.width) next_tap();
    } else {
      while (channel >= p.width) next_tap();
    }
  }
  INLINE void advance() { channel += VECTORS * ELEMENTS, carry(); }

  INLINE void fetch_a(char* stage) const {
    const Place tap_offset{0, {tap.at[0] * p.axes[0].step, tap.at[1] * p.axes[1].step, tap.at[2] * p.axes[2].step}};
    const i64 offset = p.source.of(tap_offset) + channel;
#pragma unroll
    for (int i = 0; i < A_COPIES; i++) {
      bool exists = !is_over(0);
#pragma unroll
      for (int a = 0; a < 3; a++) exists &= is_inside(p.axes[a], starts[i][a] + tap_offset.at[a]);
      copy_async(my_address(stage, i), corners[i] + offset, exists);
    }
  }

  INLINE void fetch_b(char* stage) const {
    const Fed* first = filter + p.tap_index(tap.at[0], tap.at[1], tap.at[2]) * p.width + channel;
#pragma unroll
    for (int i = 0; i < B_COPIES; i++)
      if (TILE_N % ROWS_AT_ONCE == 0 || my_row(i) < TILE_N)
        copy_async(my_address(stage + TILE_M * STEP_BYTES, i), first + i * ROWS_AT_ONCE * p.taps * p.width,
                   !is_over(0) && i * ROWS_AT_ONCE < columns_left);
  }

  INLINE void read(Fragments& to, char* stage, int slice) const {
    const int lane = threadIdx.x % 32;
    if constexpr (IS_VOLTA) {
      const auto load = [&](u32(&words)[4], int row) {
        load_shared_if<16>(words, true, shared_address(stage) + swizzled_offset(row + lane % 4, slice));
      };
#pragma unroll
      for (int i = 0; i < BANDS; i++) load(to.a[i], first_row() + 16 * i + quad_row());
#pragma unroll
      for (int i = 0; i < WARP_N / 16; i++) load(to.b[i], TILE_M + first_column() + 16 * i + quad_column());
      return;
    }
    const u32 a = shared_address(stage) + swizzled_offset(first_row() + lane % 16, 2 * slice + lane / 16);
    const u32 b = shared_address(stage) +
                  swizzled_offset(TILE_M + first_column() + lane % 8 + lane / 16 * 8, 2 * slice + lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < BANDS; i++) load_matrices(to.a[i], a + i * 16 * STEP_BYTES);
#pragma unroll
    for (int i = 0; i < WARP_N / 16; i++) load_matrices(to.b[i], b + i * 16 * STEP_BYTES);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    mma_gather(GIVEN const __grid_constant__ Shape given, const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char memory[];
  const Shape& shape = SHAPE;
  const GemmShape& p = shape.gemm;
  int rest = blockIdx.x;
  const int column = shape.tiles_across.peel(rest) * TILE_N, group = shape.groups.peel(rest),
            phase = shape.phases.peel(rest);
  const int row = rest * TILE_M;

  wait_for_last_kernel();
  Loader loader(p, pointers, row, group, phase, column);
  Accumulators acc = {};
  mainloop(loader, memory, loader.steps(), acc);

  const Destination<WARP_N> to(p, pointers.outputs, pointers.outputs.offset, {row}, group, phase,
                               column + first_column());
  __syncthreads();
  to.store_through<BANDS>(memory + threadIdx.x / 32 * SLOT_COLUMNS * COLUMN_PITCH<WARP_M>, first_row(), acc);
}
