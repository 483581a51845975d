// The problem's epilogue, which turns an accumulator into an output. convprof.kernel.types_header generates
// problem_types.cuh.
#pragma once
#include "elements.cuh"
#include "problem_types.cuh"

#if USES_SCALARS
// A kernel that takes scalars defines this. It may read a kernel's parameter, so its callers are always inlined.
template <int INDEX> __device__ __forceinline__ double scalar();
#define EPILOGUE_INLINE __forceinline__
#else
#define EPILOGUE_INLINE inline
#endif

namespace fn {
__device__ inline Math neg(Math x) { return -x; }
__device__ inline Math min(Math a, Math b) { return ::min(a, b); }
__device__ inline Math max(Math a, Math b) { return ::max(a, b); }
__device__ inline Math clamp(Math x, Math low, Math high) { return min(max(x, low), high); }
__device__ inline Math where(Math condition, Math a, Math b) { return condition != 0 ? a : b; }
__device__ inline Math abs(Math x) { return ::fabs(x); }
__device__ inline Math exp(Math x) { return ::exp(x); }
__device__ inline Math log(Math x) { return ::log(x); }
__device__ inline Math sqrt(Math x) { return ::sqrt(x); }
__device__ inline Math round(Math x) { return ::rint(x); }
__device__ inline Math floor(Math x) { return ::floor(x); }
__device__ inline Math tanh(Math x) { return ::tanh(x); }
__device__ inline Math relu(Math x) { return max(x, 0); }
__device__ inline Math relu6(Math x) { return clamp(x, 0, 6); }
__device__ inline Math gelu(Math x) { return Math(0.5) * x * (1 + ::erf(x * Math(0.70710678118654752))); }
__device__ inline Math sigmoid(Math x) { return is_same<Math, float> ? __fdividef(1, 1 + exp(-x)) : 1 / (1 + exp(-x)); }
__device__ inline Math silu(Math x) {
#if __CUDA_ARCH__ >= 750
  if constexpr (is_same<Out, bf16>) {  // whose rounding is coarser than the error of the hardware's tanh
    float half = 0.5f * x, tanh_of_half;
    asm("tanh.approx.f32 %0, %1;" : "=f"(tanh_of_half) : "f"(half));
    return half + half * tanh_of_half;
  }
#endif
  return x * sigmoid(x);
}
}  // namespace fn

// Applies the epilogue without its final ReLU, which `pack` can apply at no cost.
__device__ EPILOGUE_INLINE Math before_relu(Math acc, Math bias, Math residual) { return EPILOGUE_BEFORE_RELU; }

__device__ EPILOGUE_INLINE Out finish(Sum sum, Math bias, Math residual) {
  if constexpr (!HAS_EPILOGUE) return narrow<Out>(sum);
  const Math value = before_relu(Math(sum), bias, residual);
  return narrow<Out>(ENDS_IN_RELU ? fn::relu(value) : value);
}
