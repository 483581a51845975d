// Three ways from a consumer's sums to y.
#pragma once
#include "schedule.cuh"

struct Output {
  const TensorMap* map;
  Out* y;
};

// Four sums of one thread, as they stand in `Sums`, for the 8 columns from `column` of the tile.
__device__ inline void store_fragment(const Output& out, Consumer me, Tile tile, int band, int column, const Sum* sums) {
  const int channel = tile.channel + column + me.lane % 4 * 2;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int pixel = tile.pixel + me.first_row(band) + half * 8 + me.lane / 4;
    if (pixel < PIXELS && channel < K)
      *reinterpret_cast<Pair<Out>*>(out.y + i64(pixel) * K + channel) = {narrow<Out>(sums[2 * half]),
                                                                         narrow<Out>(sums[2 * half + 1])};
  }
}

// Straight from registers: any output type, and the least latency.
__device__ inline void store_directly(const Output& out, Consumer me, Tile tile, const Sums& sums) {
#pragma unroll
  for (int band = 0; band < BANDS; band++)
#pragma unroll
    for (int column = 0; column < TILE_N; column += 8) store_fragment(out, me, tile, band, column, &sums[band][column / 2]);
}

// Through shared memory and the copy engine, for 16-bit outputs. Each warp has SLOTS slots of 16 × 64 outputs to
// itself, so warps never wait for each other.
__device__ inline void store_staged(const Output& out, Shared shared, Consumer me, Tile tile, const Sums& sums, int& slot) {
  constexpr int SLOT_BYTES = 16 * ROW_BYTES;
  if (STAGING_AT == 0 && TEAM > 1) named_sync(STAGES_FREE, TEAM * 128);  // the only tile reuses the stages
  const u32 slots = shared.at(STAGING_AT + (me.index * 4 + me.warp) * SLOTS * SLOT_BYTES);
  const int row = me.lane % 16;
#pragma unroll
  for (int band = 0; band < BANDS; band++)
#pragma unroll
    for (int column = 0; column < TILE_N; column += 64) {
      const u32 staged = slots + slot * SLOT_BYTES;
      slot = slot + 1 == SLOTS ? 0 : slot + 1;
      if (me.lane == 0) wait_for_stores<(SLOTS > 0 ? SLOTS - 1 : 0)>();
      __syncwarp();
#pragma unroll
      for (int part = 0; part < 4; part++) {
        const Sum* eight = &sums[band][column / 2 + part * 8];
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) pairs[i] = pack<Out>(eight[2 * i], eight[2 * i + 1]);
        store_matrices(staged + row * ROW_BYTES + ((2 * part + me.lane / 16) ^ row % 8) * 16, pairs);
      }
      fence_async_proxy();
      __syncwarp();
      if (me.lane == 0) {
        store_tile(out.map, staged, tile.channel + column, tile.pixel + me.first_row(band), 0);
        commit_stores();
      }
    }
}

// Split sums: the blocks of a cluster deal out the fragments among themselves, and each adds up its share in the
// order of their ranks, so that the result never varies.
__device__ inline void reduce_and_store(const Output& out, Shared shared, Consumer me, Tile tile, const Sums& sums) {
  struct alignas(16) Fragment { Sum value[4]; };
  constexpr int ACROSS = TILE_N / 8, FRAGMENTS = BANDS * ACROSS, THREADS = CONSUMERS * 128;
  Fragment* mine = reinterpret_cast<Fragment*>(shared.base + STAGING_AT) + threadIdx.x - 128;

  cluster_wait();  // every block has started, so its shared memory exists
#pragma unroll
  for (int i = 0; i < FRAGMENTS; i++) {
    const u32 place = shared_address(mine + (i / SPLIT * SPLIT + cluster_rank()) * THREADS);
    store_in_cluster(in_block(place, i % SPLIT), &sums[i / ACROSS][i % ACROSS * 4]);
  }
  cluster_arrive();
  cluster_wait();
#pragma unroll
  for (int first = 0; first < FRAGMENTS; first += SPLIT) {
    const int i = first + cluster_rank();
    if (i >= FRAGMENTS) break;
    Fragment total = mine[first * THREADS];
#pragma unroll
    for (int rank = 1; rank < SPLIT; rank++) {
      const Fragment part = mine[(first + rank) * THREADS];
#pragma unroll
      for (int j = 0; j < 4; j++) total.value[j] += part.value[j];
    }
    store_fragment(out, me, tile, i / ACROSS, i % ACROSS * 8, total.value);
  }
}
