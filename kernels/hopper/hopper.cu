// Dense channels-last 2D fprop as an implicit GEMM on sm_90a: [pixels of y] × [taps × c] times [taps × c] × [k].
//
// A persistent block takes one TILE_M × TILE_N tile after another. One producer thread feeds a ring of stages
// through the copy engine, a tap and 128 bytes of channels at a step; the engine's zero fill covers padding and
// every tail. Consumer warpgroups run wgmma. They either split each tile's rows or, with PINGPONG, take whole tiles
// in turn, so that one stores while the other multiplies.
//
// With RESIDENT, a block keeps to the same channels, and their filters stay in shared memory after its first tile.
// With SPLIT, the blocks of a cluster divide the steps of one tile, which fills the GPU when there are few tiles.
#include "output.cuh"

__device__ inline void produce(Shared shared, const TensorMap* x, const TensorMap* w, const Operands& operands) {
  // A device offset becomes a coordinate; tensor_maps.py says of which axis.
  const i64 offset = X_MOVES ? *operands.x_offset : 0;
  Cursor cursor{0, 1};
  for (int turn = 0; has_turn(turn); turn++) {
    const Tile tile = tile_at(turn);
    const int left = tile.pixel % Q * STRIDE_W - PAD_W, top = tile.pixel / Q % P * STRIDE_H - PAD_H;
    const bool needs_filters = !RESIDENT || turn == 0;
#pragma unroll 1
    for (u32 step = first_step(); step < end_step(); step++, cursor.advance()) {
      const u32 tap = step / STEPS_PER_TAP, channel = step % STEPS_PER_TAP * STEP_CHANNELS;
      const u32 full = shared.full(cursor.stage), pixels = shared.pixels(cursor.stage);
      mbarrier_wait(shared.empty(cursor.stage), cursor.phase);
      mbarrier_expect(full, X_BYTES + needs_filters * W_BYTES);
      if constexpr (POINTWISE)
        load_tile(pixels, x, full, channel, tile.pixel, offset >> 4);
      else
        load_im2col(pixels, x, full, channel + u32(offset) / sizeof(In), left, top, tile.pixel / (P * Q),
                    tap % S * DILATION_W, tap / S * DILATION_H);
      if (needs_filters) load_tile(shared.filters(cursor.stage, step), w, full, channel, tile.channel, tap);
    }
  }
}

__device__ inline void release(Shared shared, Consumer me, int stage) {
  if (me.lane == 0) mbarrier_arrive(shared.empty(stage));
}

__device__ inline void multiply(Shared shared, Consumer me, int turn, Sums& sums) {
  constexpr int SLICES = C >= STEP_CHANNELS ? 4 : ceil_div<int>(C * sizeof(In), 32);  // wgmma takes 32 bytes of a row
  const u32 passed = turn % (2 * STAGES) * (STEPS % (2 * STAGES));
  Cursor cursor{int(passed % STAGES), int(passed / STAGES % 2)};
  int previous = 0;
  // A phase is one bit: without this hand-over a consumer would take its partner's stages.
  if (PINGPONG && turn > 0) named_sync(TURN + me.index, 256);
#pragma unroll 1
  for (int step = 0, steps = end_step() - first_step(); step < steps; step++, cursor.advance()) {
    const u64 pixels = matrix_descriptor(shared.pixels(cursor.stage) + me.first_band() * 64 * ROW_BYTES);
    const u64 filters = matrix_descriptor(shared.filters(cursor.stage, step));
    mbarrier_wait(shared.full(cursor.stage), cursor.phase);
    wgmma_fence();
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++)
#pragma unroll
      for (int band = 0; band < BANDS; band++)  // descriptors count in 16 bytes
        wgmma(sums[band], pixels + (band * 64 * ROW_BYTES + slice * 32) / 16, filters + slice * 2, step | slice);
    wgmma_commit();
    // With a batch in flight across the loop, ptxas 13.0 serialises every wgmma of a narrow tile.
    wgmma_wait<(TILE_N < 64 ? 0 : 1)>();
    if (step > 0) release(shared, me, previous);
    previous = cursor.stage;
  }
  if (PINGPONG && has_turn(turn + 1)) named_arrive(TURN + (me.index ^ 1), 256);
  wgmma_wait<0>();
#pragma unroll
  for (int i = 0; i < BANDS * TILE_N / 2; i++) pin(sums[i / (TILE_N / 2)][i % (TILE_N / 2)]);
  release(shared, me, previous);
}

__device__ inline void consume(Shared shared, const TensorMap* y, const Operands& operands, Consumer me) {
  Sums sums;
  int slot = 0;
  for (int turn = PINGPONG ? me.index : 0; has_turn(turn); turn += PINGPONG ? 2 : 1) {
    const Destination to(operands, me, tile_at(turn));
    multiply(shared, me, turn, sums);
    if constexpr (SPLIT > 1) reduce_and_store(to, shared, sums);
    else if constexpr (SLOTS > 0) store_staged(to, y, shared, sums, slot);
    else store_directly(to, sums);
  }
  if (SLOTS > 0 && me.lane == 0) wait_for_stores<0>();
}

extern "C" __global__ void __launch_bounds__((CONSUMERS + 1) * 128, 1) CLUSTER_DIMS
hopper_fprop(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap w,
             const __grid_constant__ TensorMap y, const __grid_constant__ Operands operands) {
  extern __shared__ char memory[];
  const Shared shared{memory + (0 - shared_address(memory)) % 1024};
  // Through a shuffle, so that the compiler knows it to be the same across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;

  if (threadIdx.x == 32) {
    prefetch(&x);
    prefetch(&w);
    if (SLOTS > 0) prefetch(&y);
  }
  if (threadIdx.x < STAGES) {
    mbarrier_init(shared.full(threadIdx.x), 1);
    mbarrier_init(shared.empty(threadIdx.x), TEAM * 4);
    fence_async_proxy();
  }
  __syncthreads();
  if (SPLIT > 1) cluster_arrive_relaxed();

  if (warp < 4) {
    if constexpr (CONSUMER_REGISTERS > 0) release_registers<PRODUCER_REGISTERS>();
    if (threadIdx.x == 0) produce(shared, &x, &w, operands);
    // The cluster's barrier counts every thread.
    if constexpr (SPLIT > 1) __syncwarp(), cluster_wait(), cluster_arrive_relaxed(), cluster_wait();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) claim_registers<CONSUMER_REGISTERS>();
    consume(shared, &y, operands, {warp / 4 - 1, warp % 4, lane});
  }
}
