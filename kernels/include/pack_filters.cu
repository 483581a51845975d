// Reorders the filters for a product, with zeros for padding and for the taps that a phase lacks.
#include "filters.cuh"

struct Operands {
  const FROM* from;
  TO* to;
  i64 count;
};

extern "C" __global__ void pack_filters(const Filters f, const Operands operands) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= operands.count) return;
  int rest = index;
  const int element = f.width.peel(rest), tap = f.taps.peel(rest), column = f.columns.peel(rest);
  const int phase = f.phases.peel(rest);
  const i64 offset = f.offset(rest, phase, column, tap, element);
  operands.to[index] = offset < 0 ? TO{} : convert<TO>(operands.from[offset]);
}
