// How the blocks of a wgrad kernel find their work. `Parts` in ../shared/split_k.py explains the terms.
//
// With PAIRED, a cluster of two blocks counts as one block there. Its blocks divide the steps of their one share, and
// add their accumulators through distributed shared memory. That halves the parts, or makes room for a larger tile.
#pragma once
#include "pipeline.cuh"
#include "../shared/parts.cuh"

SHAPE_ASSERT(!PAIRED || (PARTS.blocks.value % PARTS.tiles.value == 0 && PARTS.steps.value >= 2 * PARTS.most),
             "each block of a pair must have steps, and only of one tile");

// A block's steps of the tile that is `down` the filters and `across` the columns of a group's result.
struct Share {
  int group, down, across, part;
  Range steps;
};

// The half of each fragment that the other block of the pair stores, or -1.
INLINE int partners_half() { return PAIRED ? int(blockIdx.x % 2 ^ 1) : -1; }

// This block's index in the order of `parts`. Blocks that read the same pixels of the larger operand are neighbours.
INLINE int my_block(const Parts& parts) {
  const int split = parts.blocks.value / parts.tiles.value;
  if (split * parts.tiles.value != parts.blocks.value) return blockIdx.x;
  int part = blockIdx.x >> PAIRED, tile = parts.tiles.peel(part);
  if (DOWN_FIRST) {
    const int down = parts.tiles_down.peel(tile), across = parts.tiles_across.peel(tile);
    tile = (tile * parts.tiles_down.value + down) * parts.tiles_across.value + across;
  }
  return tile * split + part;
}

// Calls `work` for this block's share of each tile that its steps reach into.
template <class Work> INLINE void for_each_share(const Parts& parts, Work work) {
  const int block = my_block(parts);
  const i64 end = parts.first_step(block + 1);
  for (i64 at = parts.first_step(block); at < end;) {
    const int tile = at / parts.steps.value, first = at % parts.steps.value;
    const int count = min(end - at, i64(parts.steps.value - first));
    int group = tile;
    const int across = parts.tiles_across.peel(group), down = parts.tiles_down.peel(group);
    const int lower = count / 2;
    const Range steps = !PAIRED          ? Range{first, count}
                        : blockIdx.x % 2 ? Range{first, lower}
                                         : Range{first + lower, count - lower};
    work(Share{group, down, across, block - parts.blocks_of(tile).first, steps});
    at += count;
  }
}

// Adds the partner's accumulators for this block's half of each fragment. The stages serve as the buffer.
template <int ARRAYS, int COUNT> INLINE void add_partners(Shared shared, Sum (&acc)[ARRAYS][COUNT]) {
  constexpr int THREADS = CONSUMERS * 128, FRAGMENTS = ARRAYS * COUNT / 4;
  static_assert(!PAIRED || FRAGMENTS * THREADS * 8 <= BARRIERS_AT, "half of the accumulators overflow the stages");
  if constexpr (PAIRED) {
    const Pair<Sum>* received = reinterpret_cast<Pair<Sum>*>(shared.base) + threadIdx.x - 128 * PRODUCERS;
    const int other = partners_half();
    if (threadIdx.x == 128 * PRODUCERS) mbarrier_expect(shared.received(), FRAGMENTS * THREADS * 8);
    __syncwarp(), cluster_arrive(), cluster_wait();  // both blocks have read their last stage
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      const Sum* four = &acc[i / (COUNT / 4)][i % (COUNT / 4) * 4];
      const Sum two[2] = {other ? four[2] : four[0], other ? four[3] : four[1]};
      send_to_block<2>(other, shared_address(received + i * THREADS), shared.received(), two);
    }
    mbarrier_wait(shared.received(), 0);
#pragma unroll
    for (int i = 0; i < FRAGMENTS; i++) {
      Sum* four = &acc[i / (COUNT / 4)][i % (COUNT / 4) * 4];
      const Pair<Sum> pair = received[i * THREADS];
      four[0] += pair.first, four[1] += pair.second, four[2] += pair.first, four[3] += pair.second;
    }
  }
}

// The producer's side of `add_partners`, since the cluster's barrier counts every thread.
INLINE void meet_partners() {
  if constexpr (PAIRED) __syncwarp(), cluster_arrive(), cluster_wait();
}
