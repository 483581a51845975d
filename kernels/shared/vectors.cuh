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
