// Loads and stores that take a whole vector in one instruction.
#pragma once
#include "gemm.cuh"

// An integer type of a vector's size. A vector that is moved as this takes one instruction and fills whole registers.
template <int BYTES> struct Bits { using Type = Vector<u32, BYTES / 4>; };
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<1> { using Type = u8; };

template <class T, int COUNT> INLINE Vector<T, COUNT> load_if(bool exists, const T* from) {
  typename Bits<COUNT * sizeof(T)>::Type bits = {};
  if (exists) bits = *reinterpret_cast<const decltype(bits)*>(from);
  if constexpr (sizeof(T) < 4 && sizeof bits >= 4) {  // otherwise the compiler selects each element separately
#pragma unroll
    for (int i = 0; i < sizeof bits / 4; i++) asm("" : "+r"(bits.at[i]));
  }
  Vector<T, COUNT> vector;
  memcpy(&vector, &bits, sizeof bits);
  return vector;
}

// Loads BYTES (1 to 16) of read-only global memory, or gives zeros. Written in C++, a series of these turns into
// branches that each wait.
template <int BYTES> __device__ __forceinline__ void load_if(u32* to, bool exists, const void* from) {
#define LOAD(load, condition, ...)                                                          \
  asm volatile("{.reg .pred p; setp.ne.b32 p, " condition ", 0; @p ld.global.nc." load ";}" \
               : __VA_ARGS__                                                                \
               : "l"(from), "r"(int(exists)))
#pragma unroll
  for (int i = 0; i < ceil_div(BYTES, 4); i++) to[i] = 0;
  if constexpr (BYTES == 1) LOAD("u8 %0, [%1]", "%2", "+r"(to[0]));
  else if constexpr (BYTES == 2) LOAD("u16 %0, [%1]", "%2", "+r"(to[0]));
  else if constexpr (BYTES == 4) LOAD("u32 %0, [%1]", "%2", "+r"(to[0]));
  else if constexpr (BYTES == 8) LOAD("v2.u32 {%0, %1}, [%2]", "%3", "+r"(to[0]), "+r"(to[1]));
  else LOAD("v4.u32 {%0, %1, %2, %3}, [%4]", "%5", "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3]));
#undef LOAD
}

// Widens the two elements in `words`. Left to itself, the compiler takes three instructions for the second bf16.
template <class To, class T> INLINE Pair<To> widen_pair(const u32* words) {
  if constexpr (is_same<T, bf16>) return {__uint_as_float(*words << 16), __uint_as_float(*words & 0xFFFF0000)};
  Pair<T> pair;
  memcpy(&pair, words, sizeof pair);
  return {To(widen(pair.first)), To(widen(pair.second))};
}

template <class T, int COUNT> INLINE void store_whole(T* to, const Vector<T, COUNT>& vector) {
  typename Bits<COUNT * sizeof(T)>::Type bits;
  memcpy(&bits, &vector, sizeof bits);
  *reinterpret_cast<decltype(bits)*>(to) = bits;
}

// This is PTX because the compiler may split a conditional wide store in C++ into words.
template <class V> INLINE void store_global(void* to, const V& vector, bool exists = true) {
  u32 words[4] = {};
  memcpy(words, &vector, sizeof vector);
#define STORE(type, registers)                                                                               \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global." type " [%0], " registers ";}" ::"l"(to), \
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(int(exists))                  \
               : "memory")
  if constexpr (sizeof vector == 1) STORE("u8", "%1");
  else if constexpr (sizeof vector == 2) STORE("u16", "%1");
  else if constexpr (sizeof vector == 4) STORE("u32", "%1");
  else if constexpr (sizeof vector == 8) STORE("v2.u32", "{%1, %2}");
  else STORE("v4.u32", "{%1, %2, %3, %4}");
#undef STORE
}

// Hides how an address was computed, so that the compiler adds constants to it instead of computing it again.
INLINE u32 settled(u32 address) {
  asm("" : "+r"(address));
  return address;
}
template <class T> INLINE T* settled(T* address) {
  asm("" : "+l"(address));
  return address;
}
