// Hopper's PTX instructions, each wrapped once. Shared memory goes by 32-bit addresses.
#pragma once
#include "sm80.cuh"

struct alignas(64) TensorMap { u64 opaque[16]; };

// The same place in another block of the cluster.
__device__ inline u32 in_block(u32 address, u32 rank) {
  u32 mapped;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(mapped) : "r"(address), "r"(rank));
  return mapped;
}

// True in one lane of the warp. Unlike a test of the lane, it lets the compiler issue copies without a loop.
__device__ inline bool is_elected() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

// Barriers among threads

__device__ inline void named_sync(int id, int threads) { PTX("bar.sync %0, %1;", "r"(id), "r"(threads)); }
__device__ inline void named_arrive(int id, int threads) { PTX("bar.arrive %0, %1;", "r"(id), "r"(threads)); }
__device__ inline void cluster_arrive() { PTX("barrier.cluster.arrive.release;"); }
__device__ inline void cluster_arrive_relaxed() { PTX("barrier.cluster.arrive.relaxed;"); }
__device__ inline void cluster_wait() { PTX("barrier.cluster.wait.acquire;"); }

// Barriers in shared memory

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

// Lets the copy engine see what this thread has written to shared memory.
__device__ inline void fence_async_proxy() { PTX("fence.proxy.async.shared::cta;"); }

// The copy engine

__device__ inline void prefetch(const TensorMap* map) { PTX("prefetch.tensormap [%0];", "l"(map)); }

__device__ inline void load_tile(u32 to, const TensorMap* map, u32 barrier, int x, int y, int z) {
  PTX("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], [%2];",
      "r"(to), "l"(map), "r"(barrier), "r"(x), "r"(y), "r"(z));
}

// Walks on from this pixel across rows and images, and fills the padding with zeros.
// Coordinates and the tap's offsets go outermost first, and only the last RANK count.
template <int RANK>
__device__ inline void load_im2col(u32 to, const TensorMap* map, u32 barrier, int c, int n, const int (&at)[3], u16 d, u16 h, u16 w) {
#define LOAD(rank, coordinates, offsets) \
  PTX("cp.async.bulk.tensor." rank ".shared::cluster.global.im2col.mbarrier::complete_tx::bytes" \
      " [%0], [%1, {%3, " coordinates ", %7}], [%2], {" offsets "};", \
      "r"(to), "l"(map), "r"(barrier), "r"(c), "r"(at[2]), "r"(at[1]), "r"(at[0]), "r"(n), "h"(w), "h"(h), "h"(d))
  if constexpr (RANK == 1) LOAD("3d", "%4", "%8");
  else if constexpr (RANK == 2) LOAD("4d", "%4, %5", "%8, %9");
  else LOAD("5d", "%4, %5, %6", "%8, %9, %10");
#undef LOAD
}

__device__ inline void store_tile(const TensorMap* map, u32 from, int x, int y, int z) {
  PTX("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%2, %3, %4}], [%1];", "l"(map), "r"(from), "r"(x),
      "r"(y), "r"(z));
}
__device__ inline void commit_stores() { PTX("cp.async.bulk.commit_group;"); }

// Until all but the last PENDING commits have been read out of shared memory.
template <int PENDING> __device__ inline void wait_for_stores() { PTX("cp.async.bulk.wait_group.read %0;", "n"(PENDING)); }

// Moves between registers and shared memory

__device__ inline void store_matrices(u32 row, const u32 (&pairs)[4]) {
  PTX("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};", "r"(row), "r"(pairs[0]), "r"(pairs[1]),
      "r"(pairs[2]), "r"(pairs[3]));
}
__device__ inline void store_in_cluster(u32 address, const float* four) {
  PTX("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};", "r"(address), "f"(four[0]), "f"(four[1]), "f"(four[2]),
      "f"(four[3]));
}
__device__ inline void store_in_cluster(u32 address, const int* four) {
  PTX("st.shared::cluster.v4.s32 [%0], {%1, %2, %3, %4};", "r"(address), "r"(four[0]), "r"(four[1]), "r"(four[2]),
      "r"(four[3]));
}

// Tensor cores

// An operand in swizzled rows of ROW_BYTES. If the sum runs down the rows, `next_box` bytes lead to the columns
// that follow a row's last. The swizzle goes by address, so the operand may start at any row.
template <int ROW_BYTES> __device__ inline u64 matrix_descriptor(u32 address, u32 next_box = 16) {
  constexpr u64 SWIZZLE = ROW_BYTES == 128 ? 1 : ROW_BYTES == 64 ? 2 : 3;
  return (address & 0x3FFFF) >> 4 | u64(next_box >> 4) << 16 | u64(8 * ROW_BYTES >> 4) << 32 | SWIZZLE << 62;
}
__device__ inline void wgmma_fence() { PTX("wgmma.fence.sync.aligned;"); }
__device__ inline void wgmma_commit() { PTX("wgmma.commit_group.sync.aligned;"); }
template <int PENDING> __device__ inline void wgmma_wait() { PTX("wgmma.wait_group.sync.aligned %0;", "n"(PENDING)); }

// Keeps the compiler from reading an accumulator before the wait that precedes this.
__device__ inline void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ inline void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int COUNT> __device__ inline void release_registers() { PTX("setmaxnreg.dec.sync.aligned.u32 %0;", "n"(COUNT)); }
template <int COUNT> __device__ inline void claim_registers() { PTX("setmaxnreg.inc.sync.aligned.u32 %0;", "n"(COUNT)); }
