// fprop and dgrad as an implicit GEMM on sm_90a. ../shared/gemm.py describes the GEMM.
//
// A persistent block computes one TILE_M × TILE_N tile after another. Each step of the mainloop covers one tap and
// ROW_BYTES of channels, which the producer loads in TMA's im2col mode. TMA writes zeros for the padding and for every
// tail. The consumer warpgroups run wgmma on bands of 64 rows. They either divide each tile's bands or, with PINGPONG,
// take alternate tiles, so that one runs its epilogue while the other runs its mainloop.
//
// - RESIDENT: a block keeps to the same columns, and their filters stay in shared memory after its first tile.
// - DYNAMIC: blocks fetch their tiles from the dynamic tile scheduler in ../shared/tile_scheduler.cuh.
// - PREFETCHES: the producer prefetches the rows of the block's next tile into L2.
// - SPLIT over 1: the blocks of a cluster divide the steps of one tile (split-K), which fills a GPU that has few tiles.
// - INNER_TAPS over 1: the rows of one step serve all taps of the innermost axis, and each tap starts a few rows
//   further down. For that, the GEMM has rows for the padding too, and their outputs are dropped.
// - PLANAR: the source is channels first, and a band lies in shared memory as CHUNK channels of 64 pixels.
// - SWAPPED: the filters are the rows of wgmma and the pixels its columns, so TILE_M can be any multiple of 8.
// - SUMS: the epilogue takes the problem's statistics, as statistics.cuh describes.
// - GATHERS: the producers' threads load the source, and TMA loads only the filters.
// - OPERAND_PARTS over 1: fp32 is split as ../shared/bf16_parts.cuh describes, and each part has a buffer in the stage.
#include "gather.cuh"
#include "output.cuh"

static_assert(64 * BANDS * TILE_CONSUMERS * BAND_COLUMNS == TILE_M * TILE_N,
              "each consumer takes whole bands of 64 rows");
static_assert(BAND_COLUMNS % 8 == 0 && BAND_COLUMNS <= 256, "wgmma takes a multiple of 8 columns, up to 256");
static_assert((BANDS + PROMOTES) * BAND_COLUMNS / 2 < REGISTERS, "the accumulators do not fit in registers");
static_assert(SLICES * 32 <= ROW_BYTES, "a step's wgmma instructions would read past the row");
static_assert(RESIDENT || X_BYTES + INNER_TAPS * W_BYTES <= STAGE_BYTES, "the filters overflow their stage");
SHAPE_ASSERT(!RESIDENT || GRID % (TILES_N * GEMM.groups) == 0, "a block would leave its resident filters' columns");
static_assert(!PINGPONG || (CONSUMERS == 2 && SPLIT == 1), "ping-pong takes two consumers and whole tiles");
SHAPE_ASSERT(SPLIT == 1 || (SPLIT <= 8 && GRID == TILES * SPLIT && PHASES == 1),
             "a cluster has up to 8 blocks and one work item");
static_assert(!PLANAR || (sizeof(In) == 2 && INNER_TAPS == 1), "a transposed operand has 16-bit elements and one tap");
SHAPE_ASSERT(!SWAPPED || !(PLANAR || GATHERS || INNER_TAPS > 1 || PHASES > 1 || SPLIT > 1),
             "only plain operands can be swapped");
static_assert(!GATHERS || !(PLANAR || DYNAMIC || PREFETCHES), "these need TMA to load the source");
static_assert(!GATHERS || TEAM == 256 || !PINGPONG || PROMOTES || STAGES % 2 == 0,
              "stages are released out of order here, so two teams that shared one could mistake its parity");

// Other warps overwrite what a team has gathered, if the teams share stages or the output is staged over them.
// racecheck does not follow an order that passes through a third thread, so each writer then arrives at the full
// barrier itself, and the next writer waits for that barrier.
constexpr bool TEAMS_SHARE = TEAM == 128 && STAGES % 2, IS_OVERWRITTEN = TEAMS_SHARE || (SLOTS > 0 && STAGING_AT == 0);
constexpr int GATHERING_ARRIVALS = IS_OVERWRITTEN ? TEAM : TEAM / 32;

struct Pointers { FIELDS(Pointers) };

INLINE void load_filters(const GemmShape& p, Shared shared, const TensorMap* w, int stage, const Tile& tile,
                         const Place& tap, int chunk, int steps_before) {
  const int filter = (tile.group * p.phases + tile.phase) * p.columns.value + tile.column;
  load_tile(filters_at(shared, stage, steps_before), w, shared.full(stage), chunk * CHUNK, filter,
            p.tap_index(tap.at[0], tap.at[1], tap.at[2]) * OPERAND_PARTS);
}

INLINE void load_stage(const GemmShape& p, Shared shared, const TensorMap* x, const TensorMap* w, PipelineState state,
                       const Tile& tile, const Place& start, const Place& tap, int chunk, int steps_before,
                       bool needs_filters, i64 offset) {
  const u32 full = shared.full(state.stage), rows = shared.stage(state.stage);
  mbarrier_wait(shared.empty(state.stage), state.phase);
  mbarrier_expect(full, BOX_ROWS * ROW_BYTES + needs_filters * INNER_TAPS * W_BYTES);
  if constexpr (PLANAR) {
#pragma unroll
    for (int band = 0; band < TILE_M / 64; band++) {
      const Place place = row_place(p.axes, tile.row + 64 * band);
      load_tile(rows + band * 64 * ROW_BYTES, x, full, place.at[2], chunk * CHUNK, place.n);
    }
  } else {
    load_source(p, rows, x, full, tile.group * p.width + chunk * CHUNK, tile.row, start, tap, offset);
  }
  if (needs_filters) load_filters(p, shared, w, state.stage, tile, tap, chunk, steps_before);
}

INLINE void gather_stage(const GemmShape& p, Shared shared, const In* x, const TensorMap* w, PipelineState state,
                         const Tile& tile, const Place& tap, int chunk, int steps_before, bool needs_filters, Role me) {
  GatheredBox<TILE_M> box;
  box.load(x, tile.group, tile.row, tap, chunk);
  mbarrier_wait(shared.empty(state.stage), state.phase);
  if (TEAMS_SHARE) mbarrier_wait(shared.full(state.stage), state.phase);
  if (me.warp == 0 && (TEAM == 128 || me.index == -1) && is_elected()) {
    mbarrier_expect(shared.full(state.stage), needs_filters * INNER_TAPS * W_BYTES);
    if (needs_filters) load_filters(p, shared, w, state.stage, tile, tap, chunk, steps_before);
  }
  box.store(shared.base + state.stage * STAGE_BYTES, X_PART_BYTES);
  if constexpr (IS_OVERWRITTEN) fence_async_proxy(), mbarrier_arrive(shared.full(state.stage));
  else finish_gathering(shared, me, state.stage);
}

// Tiles that have the same rows divide the chunks among them. Only the middle tap is prefetched, since it reads most of
// what the others do.
INLINE void prefetch_rows(const GemmShape& p, const TensorMap* x, int index, int chunk, i64 offset) {
  const Tile tile = tile_of(p, index, 0);
  if (index >= TILES || chunk % TILES_N != tile.column / TILE_N) return;
  const auto middle = [&](int a) { return a == 2 && INNER_TAPS > 1 ? 0 : p.axes[a].taps.value / 2; };
  load_source<true>(p, 0, x, 0, tile.group * p.width + chunk * CHUNK, tile.row,
                    corner(p.axes, row_place(p.axes, tile.row)), {0, {middle(0), middle(1), middle(2)}}, offset);
}

INLINE void produce(const GemmShape& p, Shared shared, const TensorMap* x, const TensorMap* w, const Pointers& pointers,
                    Role me) {
  const i64 offset = X_MOVES ? *pointers.x_offset : 0;
  PipelineState state{0, 1};
  int steps_before = 0;
  for (int item = 0; has_item(shared, item); item++) {
    const Tile tile = tile_at(p, shared, item);
    const Place start = corner(p.axes, row_place(p.axes, tile.row));
    const Window window = PHASES > 1 ? p.window(tile.phase) : p.window(0);
    const Range steps = steps_of(window), (&taps)[3] = window.axes;
    const bool needs_filters = !RESIDENT || item < PHASES;
    int chunk = steps.first % CHUNKS;
    Place tap = PHASES > 1 ? Place{0, {taps[0].first, taps[1].first, taps[2].first}}
                           : tap_place(p.axes, steps.first / CHUNKS * INNER_TAPS);
#pragma unroll 1
    for (int step = 0; step < steps.count; step++, steps_before++, state.advance()) {
      if (GATHERS && me.fills(state))
        gather_stage(p, shared, pointers.x + offset / i64(sizeof(In)), w, state, tile, tap, chunk, steps_before,
                     needs_filters, me);
      if (!GATHERS && me.fills(state))
        load_stage(p, shared, x, w, state, tile, start, tap, chunk, steps_before, needs_filters, offset);
      if (PREFETCHES && step >= steps.count - CHUNKS && me.fills(state))
        prefetch_rows(p, x, tile_index(shared, item) + GRID, chunk, offset);
      if (DYNAMIC && step == 0 && me.fills(state))
        fetch_tile(shared, {static_cast<u32*>(pointers.workspace)}, item + FETCH_AHEAD);
      if (++chunk < CHUNKS) continue;
      chunk = 0;
      if ((tap.at[2] += INNER_TAPS) < taps[2].first + taps[2].count) continue;
      tap.at[2] = taps[2].first;
      if (++tap.at[1] < taps[1].first + taps[1].count) continue;
      tap.at[1] = taps[1].first, tap.at[0]++;
    }
  }
}

// Multiplies one band for one step. Descriptors count in units of 16 bytes, and a wgmma takes 32 bytes of a row.
INLINE void multiply_band(const GemmShape& p, Sum (&acc)[BAND_COLUMNS / 2], u64 band, u64 columns, bool accumulate) {
  for_each_product<OPERAND_PARTS>([&](int x_part, int w_part, bool is_first) {
    const u64 a = band + x_part * X_PART_BYTES / 16, b = columns + w_part * W_PART_BYTES / 16;
#pragma unroll
    for (int tap = 0; tap < INNER_TAPS; tap++)
#pragma unroll
      for (int slice = 0; slice < SLICES; slice++)
        wgmma(acc, a + (PLANAR ? slice * 16 * 128 : tap * p.axes[2].step * ROW_BYTES + slice * 32) / 16,
              b + (tap * W_BYTES + slice * 32) / 16, accumulate || !is_first || tap || slice);
  });
}

INLINE void mainloop(const GemmShape& p, Shared shared, Role me, int item, int steps, int steps_before,
                     PipelineState state, Accumulators& acc) {
  constexpr int BAND_STEP = 64 * ROW_BYTES / 16;
  if (PROMOTES || ((PHASES > 1 || (DYNAMIC_SHAPES && SPLIT > 1)) && steps == 0)) {
#pragma unroll
    for (int i = 0; i < BANDS * BAND_COLUMNS / 2; i++) acc[i / (BAND_COLUMNS / 2)][i % (BAND_COLUMNS / 2)] = 0;
  }
  int previous = 0;
  // An mbarrier's parity is one bit, so without this ordering a consumer would take its partner's stages.
  if (PINGPONG && item > 0) named_sync(MAINLOOP_ORDER + me.index, 256);
#pragma unroll 1
  for (int step = 0; step < steps; step++, state.advance()) {
    const u32 pixels = shared.stage(state.stage), filters = filters_at(shared, state.stage, steps_before + step);
    const u64 rows =
        matrix_descriptor<PLANAR ? 128 : ROW_BYTES>(SWAPPED ? filters : pixels) + first_band(me) * BAND_STEP;
    const u64 columns = matrix_descriptor<ROW_BYTES>(SWAPPED ? pixels : filters);
    mbarrier_wait(shared.full(state.stage), state.phase);
    if constexpr (PROMOTES) {
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        add_promoted(
            acc[band], [&](auto& sums) { multiply_band(p, sums, rows + band * BAND_STEP, columns, false); },
            [&] {
              if (band == BANDS - 1) release(shared, me, state.stage);
            });
    } else {
      wgmma_fence();
#pragma unroll
      for (int band = 0; band < BANDS; band++) multiply_band(p, acc[band], rows + band * BAND_STEP, columns, step > 0);
      wgmma_commit();
      wait_at_end_of_step<BAND_COLUMNS>();
      if (step > 0) release(shared, me, previous);
      previous = state.stage;
    }
  }
  if (PINGPONG && has_item(shared, item + 1)) named_arrive(MAINLOOP_ORDER + (me.index ^ 1), 256);
  if (PROMOTES) return;
  wgmma_wait<0>();
#pragma unroll
  for (int band = 0; band < BANDS; band++) pin_all(acc[band]);
  if (steps > 0) release(shared, me, previous);
}

INLINE void consume(const GemmShape& p, Shared shared, const TensorMap* y, const Pointers& pointers, Role me) {
  Accumulators acc;
  ColumnSums sums;
  float* parts = static_cast<float*>(pointers.workspace);
  PipelineState state{0, 0};
  int slot = 0, steps_before = 0;
  for (int item = 0; has_item(shared, item); item++) {
    const Tile tile = tile_at(p, shared, item);
    const int steps = steps_of(PHASES > 1 ? p.window(tile.phase) : p.window(0)).count;
    if (tile.phase == 0) steps_before = 0;
    if (!PINGPONG || item % 2 == me.index) {
      if (SUMS && STATISTICS_SETS > 1) sums.finish_sets(p, me, parts, tile.row / (p.rows / STATISTICS_SETS));
      const TileOutput to(p, pointers.outputs, me, tile);
      mainloop(p, shared, me, item, steps, steps_before, state, acc);
      to.store(me, y, shared, acc, slot, sums);
    }
    state.skip(steps), steps_before += steps;
  }
  if (SUMS) sums.finish_sets(p, me, parts, STATISTICS_SETS);
  if (STORE == BY_TMA && me.lane == 0) wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__(WARPGROUPS * 128, 1)
    CLUSTER_DIMS KERNEL(GIVEN const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
                        const __grid_constant__ TensorMap y, const __grid_constant__ Pointers pointers) {
  SHAPE_CONSTANT GemmShape p = GEMM;
  const Role me = my_role();
  if (STORE == BY_TMA && threadIdx.x == 64) prefetch(&y);
  if (X_MOVES && threadIdx.x == 0) prefetch_word(pointers.x_offset);  // the first TMA load waits for it
  if (DYNAMIC && threadIdx.x < QUEUE_SLOTS) mbarrier_init(queue_barrier(aligned_shared(), threadIdx.x), 1);
  const Shared shared = start_pipeline(TILE_CONSUMERS, GATHERS * GATHERING_ARRIVALS + 1, GATHERS ? nullptr : &x, &w);
  if (SPLIT > 1 && threadIdx.x == 0) mbarrier_expect(shared.received(), bytes_to_receive());
  if (SPLIT > 1) __syncwarp(), cluster_arrive();

  if (me.index < 0) {
    if constexpr (CONSUMER_REGISTERS > 0) decrease_registers<PRODUCER_REGISTERS>();
    if (GATHERS || ((!DYNAMIC || me.warp < STAGES) && is_elected())) produce(p, shared, &x, &w, pointers, me);
    if constexpr (SPLIT > 1) __syncwarp(), cluster_wait();  // which every thread that arrives must do
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) increase_registers<CONSUMER_REGISTERS>();
    consume(p, shared, &y, pointers, me);
  }
}
