// True fp32 on tensor cores. An fp32 number is exactly the sum of three bf16 parts, which have its range. A product is
// then the sum of the products of parts, of which those below fp32's precision are left out.
#pragma once
#include "../include/elements.cuh"

#if __CUDA_ARCH__ >= 800
// Splits two neighbours, largest part first. Each register holds that part of both.
template <int PARTS> __device__ inline void split_pair(float low, float high, u32 (&parts)[PARTS]) {
  // Without saturation, the largest numbers would round to infinity.
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(parts[0]) : "f"(low), "f"(high));
#pragma unroll
  for (int part = 1; part < PARTS; part++) {
    low -= __uint_as_float(parts[part - 1] << 16), high -= __uint_as_float(parts[part - 1] & 0xFFFF0000);
    parts[part] = pack<bf16>(low, high);
  }
}
#endif

// Calls `multiply(part of a, part of b, is_first)` for each product that counts. Tensor cores truncate as they add, so
// the smallest come first, and the caller must move the sum to ordinary registers before it grows long.
template <int PARTS, class Multiply> __device__ __forceinline__ void for_each_product(Multiply multiply) {
#pragma unroll
  for (int order = PARTS - 1; order >= 0; order--)
#pragma unroll
    for (int a = 0; a <= order; a++) multiply(a, order - a, order == PARTS - 1 && a == 0);
}
