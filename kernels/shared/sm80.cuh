// Ampere's PTX instructions, each wrapped once. Pointers into shared memory are 32-bit addresses. For sm_75, cp.async
// and the larger shapes of mma.sync are made of what Turing has.
#pragma once
#include "../include/elements.cuh"

#define PTX(text, ...) asm volatile(text::__VA_ARGS__ : "memory")

__device__ inline u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

#if __CUDA_ARCH__ >= 800
// Copies BYTES (4, 8 or 16) with cp.async. Unless `exists`, it writes zeros and reads nothing.
// WHOLE_LINE has L2 fetch the 128 bytes around a copy of 16.
template <int BYTES = 16, bool WHOLE_LINE = true>
__device__ inline void copy_async(u32 to, const void* from, bool exists) {
  if constexpr (BYTES == 16 && !WHOLE_LINE)
    PTX("cp.async.cg.shared.global [%0], [%1], 16, %2;", "r"(to), "l"(from), "r"(exists ? 16 : 0));
  else if constexpr (BYTES == 16)
    PTX("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;", "r"(to), "l"(from), "r"(exists ? 16 : 0));
  else PTX("cp.async.ca.shared.global [%0], [%1], %3, %2;", "r"(to), "l"(from), "r"(exists ? BYTES : 0), "n"(BYTES));
}
__device__ inline void commit_copies() { PTX("cp.async.commit_group;"); }
template <int PENDING> __device__ inline void wait_for_copies() { PTX("cp.async.wait_group %0;", "n"(PENDING)); }
#else
// The load is not volatile, so that the compiler can start a series of them before the first store.
template <int BYTES = 16> __device__ inline void copy_async(u32 to, const void* from, bool exists) {
  static_assert(BYTES == 16, "only the widest copy is written for sm_75");
  u32 words[4] = {};
  asm("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];}"
      : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
      : "l"(from), "r"(int(exists)));
  PTX("st.shared.v4.u32 [%0], {%1, %2, %3, %4};", "r"(to), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}
__device__ inline void commit_copies() {}
template <int PENDING> __device__ inline void wait_for_copies() {}
#endif

// Loads four matrices of 8 rows of 16 bytes with ldmatrix. Each lane gives the address of one row.
template <bool TRANSPOSED = false> __device__ inline void load_matrices(u32 (&to)[4], u32 row) {
#define LOAD(how)                                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                      \
               : "r"(row)                                                                \
               : "memory")
  if constexpr (TRANSPOSED) LOAD(".trans");
  else LOAD("");
#undef LOAD
}

// Rounds to nearest. Ties go to even, except before sm_90, where they go away from zero.
__device__ inline u32 round_to_tf32(float value) {
  u32 bits;
#if __CUDA_ARCH__ >= 900
  asm("cvt.rn.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#else
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
#endif
  return bits;
}

// Rounds a fragment if its type is tf32, and leaves any other as it is.
template <class T> __device__ inline void round_fragment(u32 (&fragment)[4]) {
  if constexpr (is_same<T, tf32>)
#pragma unroll
    for (u32& each : fragment) each = round_to_tf32(__uint_as_float(each));
}

// Adds [16 rows × 16 bytes] times [16 bytes × 8 columns] of fp16 or bf16 to four accumulators.
template <class T> __device__ inline void mma_half(float* acc, u32 a0, u32 a1, u32 b) {
#define MMA(type)                                                                                                      \
  asm("mma.sync.aligned.m16n8k8.row.col.f32." type "." type ".f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])                                                         \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (is_same<T, fp16>) MMA("f16");
  else MMA("bf16");
#undef MMA
}

// Does the same for 32 bytes of any type. It ignores the last 13 bits of a tf32 operand, which would bias every product
// toward zero, so round the operands first.
template <class T, class S> __device__ inline void mma(S* acc, const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ < 800
  if constexpr (is_same<T, fp16>) mma_half<T>(acc, a[0], a[1], b0), mma_half<T>(acc, a[2], a[3], b1);
  else
#pragma unroll
    for (int i = 0; i < 4; i++)
      asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
          : "+r"(acc[i % 2 * 2]), "+r"(acc[i % 2 * 2 + 1])
          : "r"(a[i]), "r"(i < 2 ? b0 : b1));
#else
#define MMA(types, kind)                                                                           \
  asm("mma.sync.aligned." types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : kind(acc[0]), kind(acc[1]), kind(acc[2]), kind(acc[3])                                     \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (is_same<T, fp16>) MMA("m16n8k16.row.col.f32.f16.f16.f32", "+f");
  else if constexpr (is_same<T, bf16>) MMA("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
  else if constexpr (is_same<T, tf32>) MMA("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
  else MMA("m16n8k32.row.col.s32.s8.s8.s32", "+r");
#undef MMA
#endif
}

// Loads BYTES (2 to 16) of shared memory, or gives zeros. Written in C++, a series of these turns into branches.
template <int BYTES> __device__ inline void load_shared_if(u32 (&to)[4], bool exists, u32 from) {
#define LOAD(type, registers)                                                                     \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.shared." type " " registers ", [%4];}" \
               : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])                               \
               : "r"(from), "r"(int(exists)))
  to[0] = to[1] = to[2] = to[3] = 0;
  if constexpr (BYTES == 2) LOAD("u16", "%0");
  else if constexpr (BYTES == 4) LOAD("u32", "%0");
  else if constexpr (BYTES == 8) LOAD("v2.u32", "{%0, %1}");
  else LOAD("v4.u32", "{%0, %1, %2, %3}");
#undef LOAD
}

__device__ inline float load_shared(u32 from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

// Loads two matrices, from the addresses of the first 16 lanes.
__device__ inline void load_two_matrices(u32 (&to)[4], u32 row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
               : "=r"(to[0]), "=r"(to[1])
               : "r"(row)
               : "memory");
}
