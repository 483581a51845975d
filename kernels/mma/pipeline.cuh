// The mainloop of both kernels. cp.async loads STAGES - 1 steps ahead, and fragments are read one slice ahead. A slice
// is the 32 bytes along K that one mma.sync takes, and a band is its 16 rows. `Fed` is the type of its operands.
// On sm_70 a slice is 16 bytes, as a lane there loads twice as much.
#pragma once
#include "constants.cuh"
#include "../include/epilogue.cuh"
#include "../include/overlap.cuh"
#include "../shared/gemm.cuh"
#include "../shared/sm80.cuh"
#include "volta.cuh"

constexpr int THREADS = 32 * WARPS_M * WARPS_N;
constexpr int WARP_M = TILE_M / WARPS_M, WARP_N = TILE_N / WARPS_N, BANDS = WARP_M / 16;
constexpr bool IS_VOLTA = __CUDA_ARCH__ < 750;
constexpr int SLICES = STEP_BYTES / (IS_VOLTA ? 16 : 32);
constexpr int ELEMENTS = 16 / sizeof(Fed);  // in one cp.async

static_assert(TILE_M % (16 * WARPS_M) == 0 && TILE_N % (16 * WARPS_N) == 0, "a warp loads fragments of 16 × 16");
static_assert(STEP_BYTES % 64 == 0, "double-buffered fragments need an even number of slices in a step");
static_assert(STAGES >= 2 && STAGES * STAGE_BYTES <= SHARED_BYTES, "two or more stages must fit in shared memory");
static_assert(THREADS <= 1024, "a block cannot have so many threads");
static_assert(TILE_M * TILE_N * BLOCKS_PER_SM < 65536, "the accumulators do not fit in registers");

using Accumulators = Sum[BANDS][WARP_N / 2];

// Each four registers of `b` hold two fragments of 8 columns.
struct Fragments { u32 a[BANDS][4], b[WARP_N / 16][4]; };

INLINE int first_row() { return threadIdx.x / 32 % WARPS_M * WARP_M; }
INLINE int first_column() { return threadIdx.x / 32 / WARPS_M * WARP_N; }

template <bool TRANSPOSED> INLINE void multiply(Fragments& now, Accumulators& acc) {
#if __CUDA_ARCH__ < 750
#pragma unroll
  for (int i = 0; i < BANDS * WARP_N / 16; i++)
    multiply_square<TRANSPOSED>(&acc[i % BANDS][i / BANDS * 8], now.a[i % BANDS], now.b[i / BANDS]);
#else
#pragma unroll
  for (auto& fragment : now.a) round_fragment<Fed>(fragment);
#pragma unroll
  for (auto& fragment : now.b) round_fragment<Fed>(fragment);
#pragma unroll
  for (int i = 0; i < WARP_N / 8; i++)
#pragma unroll
    for (int j = 0; j < BANDS; j++) {
      const int band = i % 2 ? BANDS - 1 - j : j;  // serpentine, so that neighbours share an operand
      mma<Fed>(&acc[band][4 * i], now.a[band], now.b[i / 2][i % 2 * 2], now.b[i / 2][i % 2 * 2 + 1]);
    }
#endif
}

// `loader` has fetch_a(stage), fetch_b(stage), advance() and read(fragments, stage, slice). Its fetches must read
// nothing after the last step. Its TRANSPOSED says whether K is the outer axis in a stage.
template <class Loader> INLINE void mainloop(Loader& loader, char* memory, int steps, Accumulators& acc) {
  char *reading = memory, *writing = memory + (STAGES - 1) * STAGE_BYTES;
#pragma unroll
  for (int stage = 0; stage < STAGES - 1; stage++) {
    if (stage < steps) loader.fetch_a(memory + stage * STAGE_BYTES), loader.fetch_b(memory + stage * STAGE_BYTES);
    loader.advance();
    commit_copies();
  }
  wait_for_copies<STAGES - 2>();
  __syncthreads();
  Fragments fragments[2];
  loader.read(fragments[0], reading, 0);

#pragma unroll 1
  for (int step = 0; step < steps; step++) {
#pragma unroll
    for (int slice = 0; slice < SLICES; slice++) {
      if (slice == SLICES - 1) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();
        writing = reading;
        reading = reading == memory + (STAGES - 1) * STAGE_BYTES ? memory : reading + STAGE_BYTES;
      }
      loader.read(fragments[(slice + 1) % 2], reading, (slice + 1) % SLICES);
      if (slice == 0) loader.fetch_a(writing);
      if (slice == SLICES / 2 - 1) loader.fetch_b(writing), loader.advance(), commit_copies();
      multiply<Loader::TRANSPOSED>(fragments[slice % 2], acc);
    }
  }
  wait_for_copies<0>();
#if __CUDA_ARCH__ < 750
#pragma unroll
  for (int i = 0; i < BANDS * WARP_N / 16; i++) to_later_layout(&acc[i % BANDS][i / BANDS * 8]);
#endif
}
