// Three ways from a consumer's sums, through the epilogue, to y.
#pragma once
#include "schedule.cuh"

template <class T> __device__ inline Pair<T> load_pair(const T* first) { return *reinterpret_cast<const Pair<T>*>(first); }

// A warp's part of one tile. Made before the sums, so that what it loads arrives while they are computed.
struct Destination {
  static constexpr int RUNS = ceil_div(TILE_N, 64);

  const Operands& operands;
  Consumer me;
  Tile tile;
  Pair<Bias> biases[RUNS] = {};  // each lane has two neighbours out of every 64
  i64 offset = 0;

  __device__ Destination(const Operands& operands, Consumer me, Tile tile) : operands(operands), me(me), tile(tile) {
    if (Y_MOVES) offset = *operands.y_offset;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const int channel = tile.channel + run * 64 + me.lane * 2;
      if (USES_BIAS && channel < K) biases[run] = load_pair(operands.bias + channel);
    }
  }

  // Where this thread's sums lie, among the 8 columns from `column`: half 1 is the pair 8 rows below.
  __device__ int pixel(int band, int half) const { return tile.pixel + me.first_row(band) + half * 8 + me.lane / 4; }
  __device__ int channel(int column) const { return tile.channel + column + me.lane % 4 * 2; }
  __device__ bool exists(int band, int half, int column) const { return pixel(band, half) < PIXELS && channel(column) < K; }

  __device__ Pair<Math> bias(int column) const {
    if (!USES_BIAS) return {};
    Pair<Bias> held = biases[0];
#pragma unroll
    for (int run = 1; run < RUNS; run++)
      if (column / 64 == run) held = biases[run];
    const int holder = column % 64 / 2 + me.lane % 4;
    return {__shfl_sync(~0u, Math(widen(held.first)), holder), __shfl_sync(~0u, Math(widen(held.second)), holder)};
  }

  __device__ Pair<Math> residual(int band, int half, int column) const {
    if (!USES_RESIDUAL) return {};
    const i64 index = exists(band, half, column) ? i64(pixel(band, half)) * K + channel(column) : 0;
    const Pair<Out> pair = load_pair(operands.residual + index);
    return {Math(widen(pair.first)), Math(widen(pair.second))};
  }

  // Four sums of one thread, as they stand in `Sums`.
  __device__ void store(int band, int column, const Sum* sums) const {
    const Pair<Math> b = bias(column);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Pair<Math> r = residual(band, half, column);
      const Pair<Out> pair{finish(sums[2 * half], b.first, r.first), finish(sums[2 * half + 1], b.second, r.second)};
      const i64 row = pixel(band, half) / Q, place = pixel(band, half) * Y_PIXEL_STRIDE + row * Y_ROW_GAP + channel(column);
      Out* first = reinterpret_cast<Out*>(reinterpret_cast<char*>(operands.y) + offset) + place;
      if (!exists(band, half, column)) continue;
      if (Y_PAIRS_ALIGNED) *reinterpret_cast<Pair<Out>*>(first) = pair;
      else first[0] = pair.first, first[1] = pair.second;
    }
  }
};

// Straight from registers: any output type and view, and the least latency.
__device__ inline void store_directly(const Destination& to, const Sums& sums) {
#pragma unroll
  for (int band = 0; band < BANDS; band++)
#pragma unroll
    for (int column = 0; column < TILE_N; column += 8) to.store(band, column, &sums[band][column / 2]);
}

// Through shared memory and the copy engine, for 16-bit outputs. Each warp has SLOTS slots of 16 × 64 outputs to
// itself, so warps never wait for each other.
__device__ inline void store_staged(const Destination& to, const TensorMap* y, Shared shared, const Sums& sums, int& slot) {
  constexpr int SLOT_BYTES = 16 * ROW_BYTES;
  if (STAGING_AT == 0 && TEAM > 1) named_sync(STAGES_FREE, TEAM * 128);  // the only tile reuses the stages
  const Consumer me = to.me;
  const u32 slots = shared.at(STAGING_AT + (me.index * 4 + me.warp) * SLOTS * SLOT_BYTES), row = me.lane % 16;
#pragma unroll
  for (int first = 0; first < TILE_N; first += 64) {
    Pair<Math> biases[8];
#pragma unroll
    for (int i = 0; i < 8; i++) biases[i] = to.bias(first + 8 * i);
#pragma unroll
    for (int band = 0; band < BANDS; band++) {
      u32 pairs[4][4];
#pragma unroll
      for (int i = 0; i < 16; i++) {
        const Sum* two = &sums[band][first / 2 + 2 * i];
        const Pair<Math> b = biases[i / 2], r = to.residual(band, i % 2, first + i / 2 * 8);
        pairs[i / 4][i % 4] =
            pack<Out, ENDS_IN_RELU>(before_relu(two[0], b.first, r.first), before_relu(two[1], b.second, r.second));
      }
      const u32 staged = slots + slot * SLOT_BYTES;
      slot = slot + 1 == SLOTS ? 0 : slot + 1;
      if (me.lane == 0) wait_for_stores<(SLOTS > 0 ? SLOTS - 1 : 0)>();
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 4; i++) store_matrices(staged + row * ROW_BYTES + ((2 * i + me.lane / 16) ^ row % 8) * 16, pairs[i]);
      fence_async_proxy();
      __syncwarp();
      if (me.lane == 0) {
        store_tile(y, staged, to.tile.channel + first, to.tile.pixel + me.first_row(band), to.offset >> 4);
        commit_stores();
      }
    }
  }
}

// Split sums: the blocks of a cluster deal out the fragments among themselves, and each adds up its share in the
// order of their ranks, so that the result never varies.
__device__ inline void reduce_and_store(const Destination& to, Shared shared, const Sums& sums) {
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
    to.store(i / ACROSS, i % ACROSS * 8, total.value);
  }
}
