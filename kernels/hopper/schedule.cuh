// Who computes what, and where it lies in shared memory. constants.cuh is generated from the problem and the config.
#pragma once
#include "../include/sm90.cuh"
#include "constants.cuh"

constexpr int ROW_BYTES = 128;  // of an operand in one step
constexpr int STEP_CHANNELS = ROW_BYTES / sizeof(In);
constexpr int STEPS_PER_TAP = ceil_div(C, STEP_CHANNELS), STEPS = R * S * STEPS_PER_TAP;

constexpr int CLUSTER = CLUSTER_M * CLUSTER_N * SPLIT;  // at most one of the three is above 1
constexpr int SHARERS = CLUSTER_M * CLUSTER_N;          // blocks that read what one producer loads
constexpr int CLUSTERS = GRID / CLUSTER;
constexpr int JOBS_N = ceil_div(K, TILE_N * CLUSTER_N), JOBS = ceil_div(PIXELS, TILE_M * CLUSTER_M) * JOBS_N;

constexpr int TEAM = PINGPONG ? 1 : CONSUMERS;  // warpgroups at work on one tile
constexpr int BANDS = TILE_M / 64 / TEAM;       // runs of 64 rows for each of them

constexpr int X_BYTES = TILE_M * ROW_BYTES, STAGE_BYTES = (TILE_M + TILE_N) * ROW_BYTES;

// A thread holds, for each 8 columns, two neighbours in one row and the two that are 8 rows below.
using Sums = Sum[BANDS][TILE_N / 2];

struct Tile { int pixel, channel; };

__device__ inline int cluster_rank() { return blockIdx.x % CLUSTER; }
__device__ inline int job_at(int turn) { return blockIdx.x / CLUSTER + turn * CLUSTERS; }

// Channels change fastest, so that blocks running together find their pixels in L2.
__device__ inline Tile tile_of(int job) {
  return {(job / JOBS_N * CLUSTER_M + cluster_rank() % CLUSTER_M) * TILE_M,
          (job % JOBS_N * CLUSTER_N + cluster_rank() % CLUSTER_N) * TILE_N};
}

__device__ inline int first_step() { return STEPS * (cluster_rank() % SPLIT) / SPLIT; }
__device__ inline int end_step() { return STEPS * (cluster_rank() % SPLIT + 1) / SPLIT; }

struct Shared {
  char* base;  // aligned to the swizzle's 1024 bytes

  __device__ u32 at(int offset) const { return shared_address(base) + offset; }
  __device__ u32 stage(int index) const { return at(index * STAGE_BYTES); }
  __device__ u32 full(int index) const { return at(BARRIERS_AT + 16 * index); }
  __device__ u32 empty(int index) const { return full(index) + 8; }
};

// A place in the ring of stages. The phase flips at each lap.
struct Cursor {
  int stage, phase;

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, phase ^= 1;
  }
};

struct Consumer {
  int index, warp, lane;

  __device__ int first_band() const { return PINGPONG ? 0 : index * BANDS; }
  __device__ int first_row(int band) const { return (first_band() + band) * 64 + warp * 16; }
};

enum NamedBarrier { TURN = 1 /* and 2 */, STAGES_FREE = 3 };
