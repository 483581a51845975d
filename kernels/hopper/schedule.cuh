// Who computes what, and where it lies in shared memory. constants.cuh is generated from the problem and the config.
#pragma once
#include "../include/epilogue.cuh"
#include "../include/sm90.cuh"
#include "constants.cuh"

constexpr int ROW_BYTES = 128;  // of an operand in one step
constexpr int STEP_CHANNELS = ROW_BYTES / sizeof(In);
constexpr int STEPS_PER_TAP = ceil_div(C, STEP_CHANNELS), STEPS = R * S * STEPS_PER_TAP;

constexpr int TILES_N = ceil_div(K, TILE_N), TILES = ceil_div(PIXELS, TILE_M) * TILES_N;

constexpr int TEAM = PINGPONG ? 1 : CONSUMERS;  // warpgroups at work on one tile
constexpr int BANDS = TILE_M / 64 / TEAM;       // runs of 64 rows for each of them

constexpr int X_BYTES = TILE_M * ROW_BYTES, W_BYTES = TILE_N * ROW_BYTES;
constexpr int STAGE_BYTES = X_BYTES + (RESIDENT ? 0 : W_BYTES);

// A thread holds, for each 8 columns, two neighbours in one row and the two that are 8 rows below.
using Sums = Sum[BANDS][TILE_N / 2];

struct Operands {
  Out* y;
  const Bias* bias;
  const Out* residual;
  const i64 *x_offset, *y_offset;
};

struct Tile { int pixel, channel; };

__device__ inline int cluster_rank() { return blockIdx.x % SPLIT; }
__device__ inline int tile_index(int turn) { return (blockIdx.x + turn * GRID) / SPLIT; }
__device__ inline bool has_turn(int turn) { return tile_index(turn) < TILES; }

// Channels change fastest, so that blocks running together find their pixels in L2.
__device__ inline Tile tile_at(int turn) { return {tile_index(turn) / TILES_N * TILE_M, tile_index(turn) % TILES_N * TILE_N}; }

__device__ inline int first_step() { return STEPS * cluster_rank() / SPLIT; }
__device__ inline int end_step() { return STEPS * (cluster_rank() + 1) / SPLIT; }

struct Shared {
  char* base;  // aligned to the swizzle's 1024 bytes

  __device__ u32 at(int offset) const { return shared_address(base) + offset; }
  __device__ u32 pixels(int stage) const { return at(stage * STAGE_BYTES); }
  __device__ u32 filters(int stage, int step) const {
    return RESIDENT ? pixels(STAGES) + step * W_BYTES : pixels(stage) + X_BYTES;
  }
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
