// Numbers that come with each launch: the epilogue's scalars, and the extents of a dynamic shape, which are whatever
// depends on it. They take the place of constants, so any inlined function must be able to read them. A kernel's
// parameters therefore start with GIVEN, and these functions load from them by their names in PTX. GIVEN is empty if
// there are none. given.py defines the macros.
#pragma once
#include "../include/elements.cuh"
#include "structs.cuh"

#define INLINE __device__ __forceinline__

// For a constant that depends on the shape, and for an assertion about one.
#if DYNAMIC_SHAPES
#define SHAPE_CONSTANT const
#define SHAPE_ASSERT(...)
#else
#define SHAPE_CONSTANT constexpr
#define SHAPE_ASSERT static_assert
#endif

// A kernel can name only its own parameters. So where a file has several that apply the epilogue, each is inside
// `#if BUILDS(name)`, and is compiled alone if there are scalars.
#define BUILDS(name) (!USES_SCALARS || FUNCTION_##name)

template <int COUNT> struct Words { u64 at[COUNT]; };

template <int INDEX> INLINE double scalar() {
  double value = 0;
#ifdef SCALARS_PARAMETER
  asm("ld.param.f64 %0, [" SCALARS_PARAMETER "+%1];" : "=d"(value) : "n"(8 * INDEX));
#else
  __trap();  // this kernel only shares its file with one that applies the epilogue
#endif
  return value;
}

#ifdef EXTENTS_PARAMETER
// It is known to be at least LEAST, unless that is negative.
template <class T, int INDEX, int LEAST> INLINE T extent() {
  T value;
  if constexpr (sizeof(T) == 8) asm("ld.param.b64 %0, [" EXTENTS_PARAMETER "+%1];" : "=l"(value) : "n"(8 * INDEX));
  else asm("ld.param.b32 %0, [" EXTENTS_PARAMETER "+%1];" : "=r"(value) : "n"(8 * INDEX));
  if constexpr (LEAST >= 0) __builtin_assume(value >= LEAST);
  return value;
}
#endif
