// The epilogue of hopper.cu: the ways in which a consumer stores its accumulators. plan.py chooses one.
#pragma once
#include "statistics.cuh"

enum Store { DIRECTLY, BY_TMA, BY_ROWS, BY_COLUMNS };

using TileDestination = Destination<BAND_COLUMNS>;

constexpr int OPERAND_BYTES = STAGES * STAGE_BYTES + RESIDENT * TILE_STEPS * INNER_TAPS * W_BYTES;
constexpr int STAGING_BYTES =
    SPLIT > 1 ? ceil_div(BANDS * TILE_N / 8, SPLIT) * SPLIT * CONSUMERS * 128 * 16 : CONSUMERS * 4 * SLOTS * SLOT_BYTES;

SHAPE_ASSERT(STAGING_AT >= OPERAND_BYTES || (STAGING_AT == 0 && SLOTS > 0 && TILES == GRID && PHASES == 1),
             "only a block with one work item may stage its output over the operands");
static_assert(OPERAND_BYTES <= BARRIERS_AT && STAGING_AT + STAGING_BYTES <= BARRIERS_AT,
              "a buffer overlaps the barriers");
static_assert(STORE == DIRECTLY || (SLOTS > 0 && STAGING_AT % 1024 == 0), "a staged store needs an aligned slot");
static_assert(STORE != BY_COLUMNS || SLOT_COLUMNS * COLUMN_PITCH<64> <= 4 * SLOTS * SLOT_BYTES,
              "a transposed band overflows its warpgroup's slots");
SHAPE_ASSERT(STORE != BY_TMA || TILE_N % SLOT_COLUMNS == 0 || TILES_N * GEMM.groups == 1,
             "a TMA store would overwrite the next tile's columns");

INLINE void store_directly(const TileDestination& to, Role me, const Accumulators& acc) {
#pragma unroll
  for (int band = 0; band < BANDS; band++) to.store_band_directly(first_row(me, band), acc[band]);
}

// 16-bit outputs are written to a slot with stmatrix.
INLINE void stage_matrices(const TileDestination& to, int row, int first, const Sum* acc, u32 slot) {
  u32 pairs[4][4] = {};
  to.stage(row, first, acc, [&](int half, int column, Pair<Out> pair) {
    pairs[column / 16 % 4][column / 8 % 2 * 2 + half] = reinterpret_cast<const u32&>(pair);
  });
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (first + 16 * i < TILE_N)
      store_matrices(slot + to.lane % 16 * SLOT_ROW_BYTES + ((2 * i + to.lane / 16) ^ to.lane % 8) * 16, pairs[i]);
}

// For a channels-last output. Each warp has SLOTS slots to itself, so warps never wait for each other.
INLINE void store_rows(const TileDestination& to, Role me, const TensorMap* y, Shared shared, const Accumulators& acc,
                       int& slot, ColumnSums& sums) {
  char* slots = shared.base + STAGING_AT + (me.index * 4 + me.warp) * SLOTS * SLOT_BYTES;
#pragma unroll
  for (int first = 0; first < TILE_N; first += SLOT_COLUMNS) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      const int row = first_row(me, band);
      char* staged = slots + slot * SLOT_BYTES;
      if (STORE == BY_TMA) slot = slot + 1 == SLOTS ? 0 : slot + 1;
      if (STORE == BY_TMA && me.lane == 0) wait_for_stores<(SLOTS > 0 ? SLOTS - 1 : 0)>();
      __syncwarp();
      if constexpr (sizeof(Out) == 2) stage_matrices(to, row, first, acc[band], shared_address(staged));
      else to.stage_rows(row, first, acc[band], staged);
      if (STORE == BY_TMA) fence_async_proxy();
      __syncwarp();
      if constexpr (STORE == BY_ROWS) {
        to.copy_rows(row, first, staged);
      } else if (me.lane == 0) {
        store_tile(y, shared_address(staged), to.channel(first), to.rows.first + row, to.offset >> 4);
        commit_stores();
      }
      if constexpr (SUMS) sums.add(to, row, first, staged);
    }
  }
}

// For a channels-first output. A warpgroup transposes a band in the slots of its four warps.
INLINE void store_columns(const TileDestination& to, Role me, Shared shared, const Accumulators& acc) {
  char* buffer = shared.base + STAGING_AT + me.index * 4 * SLOTS * SLOT_BYTES;
#pragma unroll
  for (int band = 0; band < BANDS; band++) {
    const int top = (first_band(me) + band) * 64;
#pragma unroll
    for (int first = 0; first < TILE_N; first += SLOT_COLUMNS) {
      named_sync(STAGED + me.index, 128);
      to.stage_columns<64>(top, first_row(me, band), first, acc[band], buffer);
      named_sync(STAGED + me.index, 128);
      to.copy_columns<64, 128>(top, first, buffer);
    }
  }
}

INLINE int bytes_to_receive() {
  return (BANDS * TILE_N / 8 + SPLIT - 1 - cluster_rank()) / SPLIT * SPLIT * CONSUMERS * 128 * 16;
}

// The split-K reduction, through distributed shared memory. The blocks of a cluster divide the fragments among them,
// and each adds up its own in the order of the blocks' ranks, so that the result is deterministic.
INLINE void reduce_and_store(const TileDestination& to, Role me, Shared shared, const Accumulators& acc) {
  using Fragment = Vector<Sum, 4>;
  constexpr int ACROSS = TILE_N / 8, FRAGMENTS = BANDS * ACROSS, THREADS = CONSUMERS * 128;
  Fragment* mine = reinterpret_cast<Fragment*>(shared.base + STAGING_AT) + threadIdx.x - 128 * PRODUCERS;

  cluster_wait();  // every block has started, so its shared memory exists
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i++) {
    const u32 place = shared_address(mine + (i / SPLIT * SPLIT + cluster_rank()) * THREADS);
    send_to_block<4>(i % SPLIT, place, shared.received(), &acc[i / ACROSS][i % ACROSS * 4]);
  }
  mbarrier_wait(shared.received(), 0);
#pragma unroll
  for (int first = 0; first < FRAGMENTS; first += SPLIT) {
    const int i = first + cluster_rank();
    if (i >= FRAGMENTS) break;
    Fragment total = mine[first * THREADS];
#pragma unroll
    for (int rank = 1; rank < SPLIT; rank++) {
      const Fragment part = mine[(first + rank) * THREADS];
#pragma unroll
      for (int j = 0; j < 4; j++) total.at[j] += part.at[j];
    }
    to.store_directly(first_row(me, i / ACROSS), i % ACROSS * 8, total.at);
  }
}

// Where a consumer's part of a tile goes. If it is made before the mainloop, the latency of its loads is hidden.
struct TileOutput {
  TileDestination to;
  Math biases[BANDS][2] = {};  // with SWAPPED, of the thread's two rows in each band

  INLINE TileOutput(const GemmShape& p, const Outputs& outputs, Role me, const Tile& tile)
      : to(p, outputs, Y_MOVES, {tile.row}, tile.group, tile.phase, tile.column) {
#pragma unroll
    for (int i = 0; i < 2 * BANDS * SWAPPED * USES_BIAS; i++) {
      const int column = first_row(me, i / 2) + i % 2 * 8 + me.lane / 4;
      if (to.has(column)) biases[i / 2][i % 2] = widen(outputs.bias[to.channel(column)]);
    }
    if (USES_RESIDUAL && p.channels_last) prefetch_residual(me);
  }

  // The epilogue waits for each slot's residuals in turn, so they are brought into L2 first, a sector at a time.
  INLINE void prefetch_residual(Role me) const {
    constexpr int SECTOR = 32 / sizeof(Out);
#pragma unroll
    for (int band = 0; band < BANDS; band++)
#pragma unroll
      for (int first = 0; first < TILE_N; first += 2 * SECTOR) {
        const int column = first + me.lane / 16 * SECTOR;
        const i64 element = to.element(to.p.residual, first_row(me, band) + me.lane % 16, column);
        if (column < TILE_N && element >= 0) prefetch_word(to.outputs.residual + element);
      }
  }

  // A warpgroup transposes a band with stmatrix, into a buffer that is made of its warps' slots.
  INLINE void store_swapped(Role me, const TensorMap* y, Shared shared, const Accumulators& acc, int& buffer) const {
    constexpr int BUFFER_SLOTS = ceil_div(TILE_M, 16), BUFFERS = SWAPPED ? 4 * SLOTS / BUFFER_SLOTS : 1;
    static_assert(!SWAPPED || (BUFFERS > 0 && sizeof(Out) == 2 && STORE == BY_TMA && !USES_RESIDUAL),
                  "a swapped band needs a buffer of 16-bit outputs");
    const bool is_leader = me.warp == 0 && me.lane == 0;
#pragma unroll
    for (int band = 0; band < BANDS; band++, buffer = buffer + 1 == BUFFERS ? 0 : buffer + 1) {
      const u32 staged = shared.at(STAGING_AT + (me.index * 4 * SLOTS + buffer * BUFFER_SLOTS) * SLOT_BYTES);
      const u32 mine =
          (me.lane % 8 + me.lane / 16 * 8) * SLOT_ROW_BYTES + ((2 * me.warp + me.lane / 8 % 2) ^ me.lane % 8) * 16;
      if (is_leader) wait_for_stores<BUFFERS - 1>();
      named_sync(STAGED + me.index, 128);
#pragma unroll
      for (int slot = 0; slot < BUFFER_SLOTS; slot++) {
        u32 pairs[4] = {};
#pragma unroll
        for (int i = 0; i < 4 && 8 * slot + 2 * i < BAND_COLUMNS / 2; i++) {
          const Sum* two = &acc[band][8 * slot + 2 * i];
          const Math bias = biases[band][i % 2];
          pairs[i] = pack<Out, ENDS_IN_RELU>(before_relu(two[0], bias, 0), before_relu(two[1], bias, 0));
        }
        store_matrices<true>(staged + slot * SLOT_BYTES + mine, pairs);
      }
      fence_async_proxy();
      named_sync(STAGED + me.index, 128);
      if (is_leader)
        store_tile(y, staged, to.channel((first_band(me) + band) * 64), to.rows.first, to.offset >> 4), commit_stores();
    }
  }

  INLINE void store(Role me, const TensorMap* y, Shared shared, const Accumulators& acc, int& slot,
                    ColumnSums& sums) const {
    if (SLOTS > 0 && STAGING_AT == 0) named_sync(STAGES_FREE, TILE_CONSUMERS * 128);  // the only tile reuses the stages
    if constexpr (SWAPPED) store_swapped(me, y, shared, acc, slot);
    else if constexpr (SPLIT > 1) reduce_and_store(to, me, shared, acc);
    else if constexpr (STORE == DIRECTLY) store_directly(to, me, acc);
    else if constexpr (STORE == BY_COLUMNS) store_columns(to, me, shared, acc);
    else store_rows(to, me, y, shared, acc, slot, sums);
  }
};
