// The pipeline that all of hopper's kernels use. One producer warpgroup fills STAGES stages of shared memory by TMA or
// as lines.cuh describes, or with GATHERS two do it as gather.cuh describes. CONSUMERS warpgroups read the stages with
// wgmma, whose operands have the type `Fed`. Each stage has a full and an empty mbarrier. pipeline.py generates
// constants.cuh, and ../shared/wgmma.py generates wgmma.cuh.
#pragma once
#define COMPILED_SHAPES 1
#include "../include/epilogue.cuh"
#include "../include/overlap.cuh"
#include "../shared/bf16_parts.cuh"
#include "../shared/gemm.cuh"
#include "../shared/sm90.cuh"
#include "constants.cuh"
#include "wgmma.cuh"

constexpr int CHUNK = ROW_BYTES / sizeof(Fed);  // channels in a row of the source in shared memory
constexpr int PRODUCERS = GATHERS ? 2 : 1, WARPGROUPS = PRODUCERS + CONSUMERS;
constexpr int LAUNCH_REGISTERS = 65536 / (WARPGROUPS * 128) / 8 * 8;
constexpr int REGISTERS = CONSUMER_REGISTERS > 0 ? CONSUMER_REGISTERS : LAUNCH_REGISTERS;  // of a consumer thread
constexpr int ALIGNED_BYTES = SHARED_BYTES - 1024;  // that are left after `aligned_shared`

static_assert(ROW_BYTES == 32 || ROW_BYTES == 64 || ROW_BYTES == 128, "TMA has no swizzle of this width");
static_assert(BOX_ROWS <= (POINTWISE ? 256 : 1024), "a TMA box cannot have so many rows");
static_assert(BOX_ROWS * ROW_BYTES <= X_BYTES, "a TMA box overflows its buffer");
static_assert(X_BYTES % 1024 == 0 && STAGE_BYTES % 1024 == 0, "swizzled buffers must be aligned to 1024 bytes");
static_assert(STAGES > 0 && STAGES * STAGE_BYTES <= BARRIERS_AT, "the stages must lie before the barriers");
static_assert(BARRIERS_AT + 16 * (STAGES + 1) <= ALIGNED_BYTES, "the barriers lie outside shared memory");
static_assert(SHARED_BYTES <= 227 * 1024, "a block cannot have so much shared memory");
static_assert(PRODUCERS * PRODUCER_REGISTERS + CONSUMERS * CONSUMER_REGISTERS <= WARPGROUPS * LAUNCH_REGISTERS,
              "setmaxnreg would wait for ever for registers that the block does not have");
static_assert(GATHERS || is_same<In, Fed>, "TMA cannot split its elements");

struct Shared {
  char* base;  // aligned to the swizzle's 1024 bytes

  INLINE u32 at(int offset) const { return shared_address(base) + offset; }
  INLINE u32 stage(int index) const { return at(index * STAGE_BYTES); }
  INLINE u32 full(int index) const { return at(BARRIERS_AT + 16 * index); }
  INLINE u32 empty(int index) const { return full(index) + 8; }
  INLINE u32 received() const { return full(STAGES); }  // of the accumulators that a cluster's blocks send
};

// A stage and the parity of its mbarrier, which flips each time that the stages wrap around.
struct PipelineState {
  int stage, phase;

  INLINE void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  INLINE void skip(u32 steps) {
    steps += stage;
    stage = steps % STAGES, phase ^= steps / STAGES % 2;
  }
};

// `index` numbers the consumer warpgroups from 0, and is negative for a producer.
struct Role {
  int index, warp, lane;

  // One thread takes over 100 ns to issue a TMA load, so each producer warp fills stages of its own. Teams that gather
  // take alternate steps.
  INLINE bool fills(PipelineState state) const {
    if (!GATHERS) return state.stage % 4 == warp;
    return TEAM == 128 * PRODUCERS || (state.phase * STAGES + state.stage) % 2 == index + PRODUCERS;
  }
};

INLINE Role my_role() {
  // The shuffle tells the compiler that the value is uniform across the warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  return {warp / 4 - PRODUCERS, warp % 4, int(threadIdx.x % 32)};
}

INLINE Shared aligned_shared() {
  extern __shared__ char memory[];
  return {memory + (0 - shared_address(memory)) % 1024};
}

// Initialises the barriers for stages that `readers` warpgroups read, and that are full after so many `arrivals`. An
// operand that TMA does not load has no map.
INLINE Shared start_pipeline(int readers, int arrivals, const TensorMap* first, const TensorMap* second) {
  const Shared shared = aligned_shared();
  if (threadIdx.x == 32 && first) prefetch(first);
  if (threadIdx.x == 32 && second) prefetch(second);
  if (threadIdx.x < STAGES + (CLUSTER > 1)) {
    mbarrier_init(shared.full(threadIdx.x), threadIdx.x < STAGES ? arrivals : 1);
    mbarrier_init(shared.empty(threadIdx.x), readers * (PLANES ? 128 : 4));
    fence_async_proxy();
    if (CLUSTER > 1) fence_mbarrier_init();
  }
  __syncthreads();
  wait_for_last_kernel();
  return shared;
}

// With PLANES, each lane reads the stage itself, and so releases it too.
INLINE void release(Shared shared, Role me, int stage) {
  if (PLANES || me.lane == 0) mbarrier_arrive(shared.empty(stage));
}

// If a wgmma group stays in flight across the loop, ptxas 13.0 serialises every wgmma of a narrow tile.
template <int COLUMNS, int PENDING = 1> INLINE void wait_at_end_of_step() {
  wgmma_wait<(COLUMNS < 64 ? 0 : PENDING)>();
}

// Adds the products that `multiply(sums)` starts to the accumulators, outside the tensor cores. Those keep only about
// 14 bits of an fp8 sum, and truncate any other. `done` is called as soon as the operands have been read.
template <int COUNT, class Multiply, class Done>
INLINE void add_promoted(Sum (&acc)[COUNT], Multiply multiply, Done done) {
  Sum sums[COUNT];
  wgmma_fence();
  multiply(sums);
  wgmma_commit();
  wgmma_wait<0>();
  pin_all(sums);
  done();
#pragma unroll
  for (int i = 0; i < COUNT; i++) acc[i] += sums[i];
}

// Loads the source's rows from `row` on, for one tap. `start` is the `corner` of that row. `offset` is a view's device
// offset in bytes, and tensor_maps.py says which coordinate it becomes.
template <bool ONLY_TO_L2 = false> INLINE void load_source(const GemmShape& p, u32 to, const TensorMap* map,
                                                           u32 barrier, int channel, int row, const Place& start,
                                                           const Place& tap, i64 offset = 0) {
  if constexpr (POINTWISE) load_tile<ONLY_TO_L2>(to, map, barrier, channel, row, offset >> 4);
  else
    load_im2col<RANK, ONLY_TO_L2>(to, map, barrier, channel + u32(offset) / sizeof(In), start.n, start.at,
                                  tap.at[0] * p.axes[0].step, tap.at[1] * p.axes[1].step, tap.at[2] * p.axes[2].step);
}
