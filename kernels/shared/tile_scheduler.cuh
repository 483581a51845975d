// A dynamic tile scheduler, which hands tiles out to persistent blocks as they ask. Some SMs get more of the memory's
// bandwidth than others, so with equal shares they end early, and the rest cannot keep the memory busy.
//
// Its counters lie in the workspace, and clear_counters.cu zeroes them before each launch. So it is right whatever the
// workspace held, and no block waits for another.
#pragma once
#include "gemm.cuh"

// Block b of GRID first takes the STATIC_TILES tiles b, b + GRID, ... Then it takes tickets until one gives it a tile
// past the last. With SETS counters, it keeps to the tiles that equal b modulo SETS.
template <int STATIC_TILES, int SETS> struct TileScheduler {
  SHAPE_ASSERT(GRID % SETS == 0, "each counter must have the same number of blocks");

  u32* counters;

  // One thread of the block calls these. They are separate so that other work can hide the atomic's latency.
  INLINE u32 take_ticket() const { return atomicAdd(counters + blockIdx.x % SETS, 1u); }
  INLINE int tile_for(u32 ticket) const { return STATIC_TILES * GRID + ticket * SETS + blockIdx.x % SETS; }
};
