// Loads and stores that take a whole vector in one instruction.
#pragma once
#include "product.cuh"

// An integer type of a vector's size. Moved as that, the vector takes one instruction and stays in whole registers.
template <int BYTES> struct Bits { using Type = Vector<u32, BYTES / 4>; };
template <> struct Bits<2> { using Type = u16; };
template <> struct Bits<1> { using Type = u8; };

template <class T, int COUNT> INLINE Vector<T, COUNT> load_if(bool exists, const T* from) {
  typename Bits<COUNT * sizeof(T)>::Type bits = {};
  if (exists) bits = *reinterpret_cast<const decltype(bits)*>(from);
  if constexpr (sizeof(T) < 4 && sizeof bits >= 4) {  // or the compiler zeroes and selects each element by itself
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
