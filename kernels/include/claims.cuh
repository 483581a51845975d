// Hands tiles out to persistent blocks as they ask. Some SMs get more of the memory's bandwidth than others, so with
// equal shares they end early, and the rest cannot keep the memory busy.
//
// A counter is a word of the workspace, which may hold anything at launch. One block opens it by writing MARK, a count
// is valid only under MARK, and the last claim wipes it. MARK reads as NaN in fp16, bf16, fp32 and fp64.
#pragma once
#include "product.cuh"

// Block b takes the tiles b, b + BLOCKS, ... for FIXED turns, all of which must exist. Then it claims until it is given
// one past the last. With SETS counters, it keeps to the tiles that are b modulo SETS.
template <int TILES, int BLOCKS, int FIXED, int SETS> struct Claims {
  static constexpr int COUNT_BITS = 20;  // as in convprof/kernel/gemm/claims.py
  static constexpr u64 MARK = 0xFFF6'7FA5'7FD0'0000;

  u64* counters;

  INLINE u64* mine() const { return counters + blockIdx.x % SETS; }

  // These are each for one thread of the block.
  INLINE void open() const {
    if (blockIdx.x < SETS) atomicExch(mine(), MARK);
  }
  INLINE u64 ask() const { return atomicAdd(mine(), 1ull); }
  INLINE int tile_for(u64 answer) const {
    while ((answer ^ MARK) >> COUNT_BITS) answer = ask();
    const int count = answer - MARK;
    if (count == (TILES - (FIXED - 1) * BLOCKS) / SETS - 1) atomicExch(mine(), 0ull);
    return FIXED * BLOCKS + count * SETS + blockIdx.x % SETS;
  }
};
