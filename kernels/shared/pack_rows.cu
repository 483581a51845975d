// Copies a tensor of any layout into channels-last rows that are multiples of 16 bytes, and applies im2col to the
// folded axes. A thread writes 16 bytes to each of PIXELS neighbouring pixels, and reads each channel in one load.
#include "constants.cuh"
#include "../include/overlap.cuh"
#include "gemm.cuh"

struct Copy { FIELDS(Copy) };

struct CopyPointers { FIELDS(CopyPointers) };

constexpr int ELEMENTS = 16 / sizeof(TO);
static_assert(PIXELS * sizeof(FROM) <= 16, "a thread's pixels of one channel must fit in one load");

extern "C" __global__ void __launch_bounds__(256) pack_rows(GIVEN const Copy given, const CopyPointers pointers) {
  const Copy copy = SHAPE;
  wait_for_last_kernel();
  let_next_kernel_start();
  int rest = blockIdx.x * blockDim.x + threadIdx.x;
  const int lane = copy.lanes.peel(rest), pixel = copy.runs.peel(rest) * PIXELS;
  const int vector = rest * copy.lanes.value + lane, across = copy.groups * copy.vectors.value;
  if (vector >= across) return;
  int group = vector;
  const int first = copy.vectors.peel(group) * ELEMENTS;
  const Place start = corner(copy.axes, row_place(copy.axes, pixel));

  const FROM* first_image = moved(pointers.source, pointers.offset) + copy.source.of(start);
  const FROM* sources[ELEMENTS];
  bool exists[ELEMENTS];
#pragma unroll
  for (int i = 0; i < ELEMENTS; i++) {
    int tap = first + i;
    const int channel = copy.pitch.peel(tap);
    Place offset = tap_place(copy.axes, tap);
    exists[i] = offset.n == 0 && channel < copy.channels;
    offset.n = 0;
#pragma unroll
    for (int a = 0; a < 3; a++) exists[i] &= is_inside(copy.axes[a], start.at[a] + (offset.at[a] *= copy.axes[a].step));
    sources[i] = first_image + copy.source.of(offset) + (group * copy.channels + channel) * copy.source.channel;
  }

#pragma unroll 1
  for (int n = blockIdx.y; n < copy.n; n += gridDim.y) {
    Vector<FROM, PIXELS> read[ELEMENTS] = {};
#pragma unroll
    for (int i = 0; i < ELEMENTS; i++)
      if (exists[i]) read[i] = *reinterpret_cast<const Vector<FROM, PIXELS>*>(sources[i] + n * copy.source.n);
    auto* to =
        reinterpret_cast<Vector<TO, ELEMENTS>*>(pointers.to) + (i64(n) * copy.runs.value * PIXELS + pixel) * across;
#pragma unroll
    for (int p = 0; p < PIXELS; p++) {
      Vector<TO, ELEMENTS> written;
#pragma unroll
      for (int i = 0; i < ELEMENTS; i++) written.at[i] = convert<TO>(read[i].at[p]);
      to[p * across + vector] = written;
    }
  }
}
