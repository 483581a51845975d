// Reorders the filters for the GEMM, with zeros for padding and for the taps that a phase lacks. Each thread writes one
// element, or its PARTS bf16 parts.
#include "constants.cuh"
#include "bf16_parts.cuh"
#include "filters.cuh"

struct FilterPointers { FIELDS(FilterPointers) };

template <int COUNT, class To, class From> INLINE void store(To* to, int part_stride, From value) {
  if constexpr (COUNT == 1) {
    *to = convert<To>(value);
  } else {
    u32 parts[COUNT];
    split_pair(value, 0, parts);
#pragma unroll
    for (int part = 0; part < COUNT; part++) to[part * part_stride] = To{u16(parts[part])};
  }
}

extern "C" __global__ void pack_filters(const Filters f, const FilterPointers pointers) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= pointers.count) return;
  int rest = index;
  const int element = f.width.peel(rest), tap = f.taps.peel(rest), column = f.columns.peel(rest);
  const int phase = f.phases.peel(rest);
  const i64 offset = f.offset(rest, phase, column, tap, element);
  store<PARTS>(pointers.to + i64(index - element) * PARTS + element, f.width.value,
               offset < 0 ? FROM{} : pointers.source[offset]);
}
