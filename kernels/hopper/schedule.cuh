// The tile scheduler of hopper.cu and planes.cu. A block goes through a series of work items, each of which is one
// phase of one tile.
#pragma once
#include "pipeline.cuh"
#include "../shared/tile_scheduler.cuh"

constexpr int TILE_CONSUMERS = PINGPONG ? 1 : CONSUMERS;  // warpgroups that share one tile
constexpr int BAND_COLUMNS = SWAPPED ? TILE_M : TILE_N;
constexpr int BANDS = TILE_M * TILE_N / BAND_COLUMNS / 64 / TILE_CONSUMERS;  // bands of 64 rows for each of them
constexpr int W_PART_BYTES = TILE_N * ROW_BYTES, X_PART_BYTES = X_BYTES / OPERAND_PARTS;
constexpr int W_BYTES = OPERAND_PARTS * W_PART_BYTES;  // the filters of one tap in one step

using Accumulators = Sum[BANDS][BAND_COLUMNS / 2];

struct Tile { int row, group, column, phase; };

INLINE int cluster_rank() { return blockIdx.x % SPLIT; }

// With DYNAMIC, a producer warp fetches the tile of each work item after the first STATIC_ITEMS, and passes it to the
// other warps through a circular queue in shared memory. Each slot has an mbarrier, whose phase is the lap.
using Scheduler = TileScheduler<STATIC_ITEMS, COUNTERS>;
constexpr int QUEUE_SLOTS = 32, FETCH_AHEAD = 2;
static_assert(!DYNAMIC || FETCH_AHEAD <= STATIC_ITEMS, "the first tiles must be static");
SHAPE_ASSERT(!DYNAMIC || (PHASES == 1 && SPLIT == 1), "the dynamic tile scheduler hands out whole tiles");
static_assert(STAGES + FETCH_AHEAD + CONSUMERS < QUEUE_SLOTS, "the producer could overwrite a slot that is unread");
static_assert(BARRIERS_AT + 16 * STAGES <= QUEUE_AT && QUEUE_AT + 12 * QUEUE_SLOTS <= ALIGNED_BYTES,
              "the queue must lie between the barriers and the end of shared memory");

INLINE u32 queue_barrier(Shared shared, u32 fetch) { return shared.at(QUEUE_AT + 8 * (fetch % QUEUE_SLOTS)); }
INLINE int& queue_slot(Shared shared, u32 fetch) {
  return reinterpret_cast<int*>(shared.base + QUEUE_AT + 8 * QUEUE_SLOTS)[fetch % QUEUE_SLOTS];
}

// A block takes all phases of a tile one after another, since they differ in length.
INLINE int tile_index(Shared shared, int item) {
  if (!DYNAMIC || item < STATIC_ITEMS) return (blockIdx.x + item / PHASES * GRID) / SPLIT;
  const u32 fetch = item - STATIC_ITEMS;
  mbarrier_wait(queue_barrier(shared, fetch), fetch / QUEUE_SLOTS % 2);
  return queue_slot(shared, fetch);
}
INLINE bool has_item(Shared shared, int item) { return tile_index(shared, item) < TILES; }

// It waits for the fetch before it, so a block's tile indices rise, and it fetches none after it has passed the last.
INLINE void fetch_tile(Shared shared, Scheduler scheduler, int item) {
  if (item < STATIC_ITEMS || !has_item(shared, item - 1)) return;
  queue_slot(shared, item - STATIC_ITEMS) = scheduler.tile_for(scheduler.take_ticket());
  mbarrier_arrive(queue_barrier(shared, item - STATIC_ITEMS));
}

// Columns change fastest, so that blocks running together find their rows in L2.
INLINE Tile tile_of(const GemmShape& p, u32 index, int phase) {
  const u32 across = index % (TILES_N * p.groups);
  return {int(index / (TILES_N * p.groups) * TILE_M), int(across / TILES_N), int(across % TILES_N * TILE_N), phase};
}
INLINE Tile tile_at(const GemmShape& p, Shared shared, int item) {
  return tile_of(p, tile_index(shared, item), item % PHASES);
}

// This block's steps of the mainloop. A step covers CHUNK channels of INNER_TAPS taps.
INLINE Range steps_of(const Window& window) {
  const int steps = window.taps() / INNER_TAPS * CHUNKS, first = steps * cluster_rank() / SPLIT;
  return {first, steps * (cluster_rank() + 1) / SPLIT - first};
}

// `steps_before` counts the steps since the first phase of the tile began.
INLINE u32 filters_at(Shared shared, int stage, int steps_before) {
  return RESIDENT ? shared.stage(STAGES) + steps_before * INNER_TAPS * W_BYTES : shared.stage(stage) + X_BYTES;
}

INLINE int first_band(Role me) { return PINGPONG ? 0 : me.index * BANDS; }
INLINE int first_row(Role me, int band) { return (first_band(me) + band) * 64 + me.warp * 16; }

enum NamedBarrier { MAINLOOP_ORDER = 1 /* and 2 */, STAGES_FREE = 3, STAGED = 4 /* to 6 */ };
