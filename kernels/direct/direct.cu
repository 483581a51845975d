// Any convolution as an implicit GEMM on CUDA cores, with its shape given at run time. In `tiled`, a block computes
// TILE × TILE outputs and a thread EACH × EACH. In `single`, which is for groups too narrow for a tile, a thread
// computes one output. blockIdx.y is the split-K index, and `reduce` then adds the partial results in order.
//
// For each group, every op is out[row, column] = Σ gathered[row, step] · dense[step, column], where a step is an index
// along the GEMM's K:
//
//            rows             steps            columns   gathered   dense
//   fprop    pixels of y      taps × c         k         x          w
//   dgrad    pixels of x      taps × k         c         dy         w
//   wgrad    taps × c         pixels of y      k         x          dy
//
// __init__.py defines the fields of each struct that has FIELDS. It also generates constants.cuh, which has TILE, DEPTH
// (the steps of one iteration of the mainloop), THREADS, INDEX (int, or i64 for large tensors), WGRAD and DIVIDES (for
// a strided dgrad).
#include "../include/epilogue.cuh"
#include "../shared/split_k.cuh"
#include "constants.cuh"

using Index = INDEX;

struct IndexSpace { FIELDS(IndexSpace) };

struct Shape { FIELDS(Shape) };

struct Pointers { FIELDS(Pointers) };

// What a row or a step adds to the position and the offset in `gathered`, and its offset in `out` or `dense`.
struct Location { Index position[3], gathered, offset; };

template <bool PIXELS> __device__ Location locate(const IndexSpace& space, Index index) {
  Index digit[4];
  if (!PIXELS) digit[3] = index % Index(space.extent[3]), index /= Index(space.extent[3]);
#pragma unroll
  for (int axis = 2; axis >= 0; axis--)
    digit[axis] = index % Index(space.extent[axis]), index /= Index(space.extent[axis]);
  if (PIXELS) digit[3] = index;
  Location location{{}, digit[3] * Index(space.gathered_stride), digit[3] * Index(space.stride[3])};
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    location.position[axis] = digit[axis] * Index(space.scale[axis]) + Index(space.origin[axis]);
    location.offset += digit[axis] * Index(space.stride[axis]);
  }
  return location;
}
__device__ Location locate_row(const Shape& shape, Index row) { return locate<!WGRAD>(shape.rows, row); }
__device__ Location locate_step(const Shape& shape, Index step) { return locate<WGRAD>(shape.steps, step); }

__device__ Sum gather(const Shape& shape, const In* group, const Location& row, const Location& step) {
  Index offset = row.gathered + step.gathered;
#pragma unroll
  for (int axis = 0; axis < 3; axis++) {
    Index position = row.position[axis] + step.position[axis];
    if (position < 0) return 0;
    if (DIVIDES) {
      if (position % Index(shape.divisor[axis])) return 0;
      position /= Index(shape.divisor[axis]);
    }
    if (position >= Index(shape.size[axis])) return 0;
    offset += position * Index(shape.stride[axis]);
  }
  return widen(group[offset]);
}

struct Output { Index row, group, column; };

__device__ i64 output_count(const Shape& shape) { return shape.rows.count * shape.groups * shape.columns; }

__device__ Output output_at(const Shape& shape, Index index) {
  const Index columns = shape.columns, groups = shape.groups;
  return {index / columns / groups, index / columns % groups, index % columns};
}

#if USES_SCALARS
#define STORES INLINE
#else
#define STORES __device__
#endif

STORES void store(const Shape& shape, const Pointers& pointers, Output at, Sum sum) {
  const Index within_row = at.group * Index(shape.out_group) + at.column * Index(shape.out_column);
  const Index channel = at.group * Index(shape.columns) + at.column;
  Math bias = 0, residual = 0;
  if (USES_BIAS) bias = widen(pointers.bias[channel]);
  if (USES_RESIDUAL)
    residual =
        widen(pointers.residual[locate<true>(shape.residual_rows, at.row).offset + channel * shape.residual_column]);
  moved(pointers.out, pointers.out_offset)[locate_row(shape, at.row).offset + within_row] = finish(sum, bias, residual);
}

STORES void store_result_or_partial(const Shape& shape, const Pointers& pointers, Output at, Sum sum) {
  if (gridDim.y == 1) return store(shape, pointers, at, sum);
  pointers.partials[blockIdx.y * output_count(shape) + (at.row * shape.groups + at.group) * shape.columns + at.column] =
      sum;
}

__device__ Index first_step(const Shape& shape) { return blockIdx.y * shape.steps_per_split; }
__device__ Index end_step(const Shape& shape) {
  return min(shape.steps.count, (blockIdx.y + 1) * shape.steps_per_split);
}

constexpr int EACH = 4, SIDE = TILE / EACH;  // the threads form a square of SIDE × SIDE
static_assert(TILE % EACH == 0 && SIDE * SIDE == THREADS, "threads must cover the tile once");
static_assert(DEPTH == SIDE, "each column of threads loads one step");

#if BUILDS(tiled)
extern "C" __global__ void __launch_bounds__(THREADS) tiled(GIVEN const Shape shape, const Pointers pointers) {
  struct alignas(EACH * sizeof(Sum)) Run { Sum value[EACH]; };
  __shared__ Run left[DEPTH][SIDE + 1], right[DEPTH][SIDE + 1];

  const Index rows = shape.rows.count, columns = shape.columns, column_tiles = ceil_div<Index>(columns, TILE);
  const Index block = blockIdx.x, group = block / column_tiles % Index(shape.groups);
  const int low = threadIdx.x % SIDE, high = threadIdx.x / SIDE;
  const Index first_row = block / column_tiles / Index(shape.groups) * TILE + high * EACH;
  const Index first_column = block % column_tiles * TILE;
  const In* gathered = moved(pointers.gathered, pointers.gathered_offset) + group * shape.gathered_group;
  const In* dense = moved(pointers.dense, pointers.dense_offset) + group * shape.dense_group;

  // Rows and columns past the edge repeat the last one, and are not stored.
  Location row[EACH];
  Index column[EACH];
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    row[i] = locate_row(shape, min(first_row + i, rows - 1));
    column[i] = min(first_column + high * EACH + i, columns - 1) * Index(shape.dense_column);
  }

  Sum acc[EACH][EACH] = {};
  for (Index base = first_step(shape), end = end_step(shape); base < end; base += DEPTH) {
    Run a = {}, b = {};
    if (base + low < end) {
      const Location step = locate_step(shape, base + low);
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        a.value[i] = gather(shape, gathered, row[i], step);
        b.value[i] = widen(dense[step.offset + column[i]]);
      }
    }
    __syncthreads();
    left[low][high] = a;
    right[low][high] = b;
    __syncthreads();
#pragma unroll
    for (int depth = 0; depth < DEPTH; depth++) {
      a = left[depth][high];
      b = right[depth][low];
#pragma unroll
      for (int i = 0; i < EACH * EACH; i++) acc[i / EACH][i % EACH] += a.value[i / EACH] * b.value[i % EACH];
    }
  }
#pragma unroll
  for (int i = 0; i < EACH * EACH; i++) {
    const Output at{first_row + i / EACH, group, first_column + low * EACH + i % EACH};
    if (at.row < rows && at.column < columns) store_result_or_partial(shape, pointers, at, acc[i / EACH][i % EACH]);
  }
}
#endif

#if BUILDS(single)
extern "C" __global__ void __launch_bounds__(THREADS) single(GIVEN const Shape shape, const Pointers pointers) {
  const i64 index = blockIdx.x * i64(THREADS) + threadIdx.x;
  if (index >= output_count(shape)) return;
  const Output at = output_at(shape, index);
  const Location row = locate_row(shape, at.row);
  const In* gathered = moved(pointers.gathered, pointers.gathered_offset) + at.group * shape.gathered_group;
  const In* dense =
      moved(pointers.dense, pointers.dense_offset) + at.group * shape.dense_group + at.column * shape.dense_column;
  Sum sum = 0;
  for (Index i = first_step(shape), end = end_step(shape); i < end; i++) {
    const Location step = locate_step(shape, i);
    sum += gather(shape, gathered, row, step) * widen(dense[step.offset]);
  }
  store_result_or_partial(shape, pointers, at, sum);
}
#endif

#if BUILDS(reduce)
extern "C" __global__ void __launch_bounds__(REDUCER_THREADS)
    reduce(GIVEN const Reduction reduction, const Shape shape, const Pointers pointers) {
  const auto splits_at = [&](i64) { return int(ceil_div(shape.steps.count, shape.steps_per_split)); };
  reduce_split_k<1>(reduction, splits_at,
                    [&](i64 index, const Sum* total) { store(shape, pointers, output_at(shape, index), *total); });
}
#endif
