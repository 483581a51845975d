// The element types, under their names in problem files, and conversions between them and accumulators. No toolkit
// header is needed, which keeps a build at a fraction of a second.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

using fp64 = double;
using fp32 = float;
using tf32 = float;
using int8 = signed char;
using uint8 = u8;
using int32 = int;
struct fp16 { u16 bits; };
struct bf16 { u16 bits; };
struct fp8_e4m3 { u8 bits; };
struct fp8_e5m2 { u8 bits; };

template <class A, class B> constexpr bool is_same = false;
template <class A> constexpr bool is_same<A, A> = true;

template <class T> __device__ constexpr T ceil_div(T a, T b) { return (a + b - 1) / b; }

// `widen` converts an element exactly to its accumulator's type.
__device__ inline double widen(double value) { return value; }
__device__ inline float widen(float value) { return value; }
__device__ inline int widen(int value) { return value; }
__device__ inline int widen(int8 value) { return value; }
__device__ inline int widen(uint8 value) { return value; }
__device__ inline float widen(bf16 value) { return __uint_as_float(u32(value.bits) << 16); }
__device__ inline float widen(fp16 value) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
}
__device__ inline float widen(fp8_e5m2 value) { return widen(fp16{u16(value.bits << 8)}); }
__device__ inline float widen(fp8_e4m3 value) {
  const u16 magnitude = value.bits & 0x7F;
  if (magnitude == 0x7F) return __uint_as_float(0x7FFFFFFF);
  return 256.f * widen(fp16{u16((value.bits & 0x80) << 8 | magnitude << 7)});
}

// Rounds to nearest even and saturates. Older GPUs have no instruction for it.
template <int FRACTION_BITS, int BIAS> __device__ inline u8 round_to_fp8(float value, float largest) {
  if (value != value) return 0x7F;
  const float magnitude = fminf(fabsf(value), largest);
  const int exponent = max(int(__float_as_uint(magnitude) >> 23) - 127, 1 - BIAS);
  const int units = __float2int_rn(magnitude * __uint_as_float(u32(127 + FRACTION_BITS - exponent) << 23));
  return u8(__float_as_uint(value) >> 24 & 0x80) | u8(((exponent + BIAS - 1) << FRACTION_BITS) + units);
}

// `narrow` converts an accumulator to an element, rounding to nearest even. Integers and fp8 saturate.
template <class To, class From> __device__ inline To narrow(From value) {
  if constexpr (is_same<To, From>) {
    return value;
  } else if constexpr (is_same<To, fp16>) {
    fp16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half.bits) : "f"(float(value)));
    return half;
  } else if constexpr (is_same<To, bf16>) {
    const u32 bits = __float_as_uint(float(value));
    return {u16(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)};
  } else if constexpr (is_same<To, fp8_e4m3>) {
    return {round_to_fp8<3, 7>(float(value), 448.f)};
  } else if constexpr (is_same<To, fp8_e5m2>) {
    return {round_to_fp8<2, 15>(float(value), 57344.f)};
  } else if constexpr (is_same<To, int8>) {
    return int8(max(-128, min(127, narrow<int>(value))));
  } else if constexpr (is_same<To, uint8>) {
    return uint8(max(0, min(255, narrow<int>(value))));
  } else if constexpr (is_same<To, int>) {
    return is_same<From, float> ? __float2int_rn(value) : __double2int_rn(value);
  } else {
    return To(value);
  }
}

template <class To, class From> __device__ inline To convert(From value) {
  if constexpr (is_same<To, From>) return value;
  else return narrow<To>(widen(value));
}

// Adds a view's device offset, unless `offset` is null. Pointer arithmetic lets the compiler see it is global memory.
template <class T> __device__ inline T* moved(T* pointer, const i64* offset) {
  return offset ? (T*)((const char*)pointer + *offset) : pointer;
}

// Two neighbouring elements, which one instruction can load or store.
template <class T> struct alignas(2 * sizeof(T)) Pair { T first, second; };

// Rounds two accumulators to fp16 or bf16 in one register. From sm_80 on, one instruction does that and a ReLU.
template <class To, bool RELU = false> __device__ inline u32 pack(float low, float high) {
#if __CUDA_ARCH__ < 800
  if (RELU) low = fmaxf(low, 0), high = fmaxf(high, 0);
  return narrow<To>(low).bits | u32(narrow<To>(high).bits) << 16;
#else
  u32 both;
  if constexpr (is_same<To, fp16> && RELU) asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  else if constexpr (is_same<To, fp16>) asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  else if constexpr (RELU) asm("cvt.rn.relu.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  else asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(both) : "f"(low), "f"(high));
  return both;
#endif
}
