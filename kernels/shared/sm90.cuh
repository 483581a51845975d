// Hopper's PTX instructions, each wrapped once. Pointers into shared memory are 32-bit addresses.
#pragma once
#include "sm80.cuh"
#include "vectors.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// Maps an address to the shared memory of another block of the cluster.
__device__ inline u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// Returns true in one lane of the warp. Unlike a lane test, it lets the compiler issue TMA loads without a loop.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Named barriers and cluster barriers

__device__ inline void named_sync(int id, int threads) { PTX("bar.sync %0, %1;", "r"(id), "r"(threads)); }
__device__ inline void named_arrive(int id, int threads) { PTX("bar.arrive %0, %1;", "r"(id), "r"(threads)); }
// This orders no memory access. With release semantics, it would wait for a fence across the whole GPU.
__device__ inline void cluster_arrive() { PTX("barrier.cluster.arrive.relaxed;"); }
__device__ inline void cluster_wait() { PTX("barrier.cluster.wait.acquire;"); }

// mbarriers

__device__ inline void mbarrier_init(u32 barrier, u32 arrivals) {
  PTX("mbarrier.init.shared::cta.b64 [%0], %1;", "r"(barrier), "r"(arrivals));
}
__device__ inline void mbarrier_wait(u32 barrier, u32 phase) {
  PTX("{.reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra AGAIN;}",
      "r"(barrier), "r"(phase));
}
__device__ inline void mbarrier_arrive(u32 barrier) { PTX("mbarrier.arrive.shared::cta.b64 _, [%0];", "r"(barrier)); }
__device__ inline void mbarrier_expect(u32 barrier, u32 bytes) {
  PTX("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;", "r"(barrier), "r"(bytes));
}

// Lets the cluster's other blocks see the mbarriers that this thread has initialised, after the next cluster barrier.
__device__ inline void fence_mbarrier_init() { PTX("fence.mbarrier_init.release.cluster;"); }

// Lets TMA and wgmma see what this thread has written to shared memory.
__device__ inline void fence_async_proxy() { PTX("fence.proxy.async.shared::cta;"); }

// cp.async

// One of the arrivals that the barrier expects, which happens when this thread's copies so far have ended.
__device__ inline void arrive_after_copies(u32 barrier) {
  PTX("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];", "r"(barrier));
}
__device__ inline void wait_for_all_copies() { PTX("cp.async.wait_all;"); }

// TMA

__device__ inline void prefetch(const TensorMap* map) { PTX("prefetch.tensormap [%0];", "l"(map)); }

// With ONLY_TO_L2, a load is a prefetch into L2, which ignores `to` and `barrier`.
template <bool ONLY_TO_L2 = false>
__device__ inline void load_tile(u32 to, const TensorMap* map, u32 barrier, int x, int y, int z) {
  if constexpr (ONLY_TO_L2)
    PTX("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];", "l"(map), "r"(x), "r"(y), "r"(z));
  else
    PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];",
        "r"(to), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z));
}

// Loads the pixels from this one on, across rows and images, with zeros for the padding. The coordinates and the
// tap's offsets are given outermost first, and only the last RANK of each are used.
template <int RANK, bool ONLY_TO_L2 = false>
__device__ inline void load_im2col(u32 to, const TensorMap* map, u32 barrier, int c, int n, const int (&at)[3], u16 d,
                                   u16 h, u16 w) {
#define OPERANDS "l"(map), "r"(c), "r"(at[2]), "r"(at[1]), "r"(at[0]), "r"(n), "h"(w), "h"(h), "h"(d)
#define LOAD(rank, from, offsets)                                                                              \
  if constexpr (ONLY_TO_L2)                                                                                    \
    PTX("cp.async.bulk.prefetch.tensor." rank ".L2.global.im2col " from ", " offsets ";", OPERANDS);           \
  else                                                                                                         \
    PTX("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes [%9], " from \
        ", [%10], " offsets ";",                                                                               \
        OPERANDS, "r"(to), "r"(barrier))
  if constexpr (RANK == 1) LOAD("3d", "[%0, {%1, %2, %5}]", "{%6}");
  else if constexpr (RANK == 2) LOAD("4d", "[%0, {%1, %2, %3, %5}]", "{%6, %7}");
  else LOAD("5d", "[%0, {%1, %2, %3, %4, %5}]", "{%6, %7, %8}");
#undef LOAD
#undef OPERANDS
}

// These prefetch into L2. A range of bytes must start and end at multiples of 16.
__device__ inline void prefetch_word(const void* from) { PTX("prefetch.global.L2 [%0];", "l"(from)); }
__device__ inline void prefetch_bytes(const void* from, u32 bytes) {
  PTX("cp.async.bulk.prefetch.L2.global [%0], %1;", "l"(from), "r"(bytes));
}

__device__ inline void store_tile(const TensorMap* map, u32 from, int x, int y, int z) {
  PTX("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];", "l"(map), "r"(from), "r"(x),
      "r"(y), "r"(z));
}
__device__ inline void commit_stores() { PTX("cp.async.bulk.commit_group;"); }

// Waits until all but the last PENDING groups of stores have been read out of shared memory.
template <int PENDING> __device__ inline void wait_for_stores() {
  PTX("cp.async.bulk.wait_group.read %0;", "n"(PENDING));
}

// Moves between registers and shared memory

template <bool TRANSPOSED = false> __device__ inline void store_matrices(u32 row, const u32 (&pairs)[4]) {
#define STORE_MATRICES(how)                                                                               \
  PTX("stmatrix.sync.aligned.m8n8.x4" how ".shared.b16 [%0], {%1, %2, %3, %4};", "r"(row), "r"(pairs[0]), \
      "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]))
  if constexpr (TRANSPOSED) STORE_MATRICES(".trans");
  else STORE_MATRICES("");
#undef STORE_MATRICES
}

// Stores two or four accumulators in a block of the cluster. Their bytes count toward those that its mbarrier expects.
template <int COUNT, class S> __device__ inline void send_to_block(int rank, u32 to, u32 barrier, const S* values) {
#define SEND(type, registers, kind)                                                                     \
  PTX("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes." type " [%0], " registers ", [%1];", \
      "r"(in_block(to, rank)), "r"(in_block(barrier, rank)), kind(values[0]), kind(values[1]),          \
      kind(values[COUNT - 2]), kind(values[COUNT - 1]))
  if constexpr (COUNT == 2) SEND("v2.f32", "{%2, %3}", "f");
  else if constexpr (is_same<S, float>) SEND("v4.f32", "{%2, %3, %4, %5}", "f");
  else SEND("v4.s32", "{%2, %3, %4, %5}", "r");
#undef SEND
}

// Tensor cores

// Describes a wgmma operand in unswizzled core matrices of 8 rows of 16 bytes. The next core matrix along K is `across`
// bytes further on, and the one with the next rows is `down` bytes further on.
__device__ inline u64 blocks_descriptor(u32 address, u32 across, u32 down) {
  return (address & 0x3FFFF) >> 4 | u64(across >> 4) << 16 | u64(down >> 4) << 32;
}
// Describes a wgmma operand in swizzled rows of ROW_BYTES. In a transposed operand, the columns that follow a row's
// last are `next_box` bytes further on. The swizzle depends on the address, so the operand may start at any row.
template <int ROW_BYTES> __device__ inline u64 matrix_descriptor(u32 address, u32 next_box = 16) {
  constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return blocks_descriptor(address, next_box, 8 * ROW_BYTES) | SWIZZLE << 62;
}

// wgmma.py generates the wgmma instructions themselves.
__device__ inline void wgmma_fence() { PTX("wgmma.fence.sync.aligned;"); }
__device__ inline void wgmma_commit() { PTX("wgmma.commit_group.sync.aligned;"); }
template <int PENDING> __device__ inline void wgmma_wait() { PTX("wgmma.wait_group.sync.aligned %0;", "n"(PENDING)); }

// Keeps the compiler from reading an accumulator before the wait that precedes this.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class S, int COUNT> __device__ inline void pin_all(S (&acc)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) pin(acc[i]);
}

template <int COUNT> __device__ inline void decrease_registers() {
  PTX("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(COUNT));
}
template <int COUNT> __device__ inline void increase_registers() {
  PTX("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(COUNT));
}
