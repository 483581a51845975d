// The shape of a convolution as an implicit GEMM. gemm.py explains the terms. With COMPILED_SHAPES the shape is a
// constant, and whatever depends only on it is folded away. With DYNAMIC_SHAPES, some of its fields are extents, which
// given.cuh loads.
//
// In every kernel, a struct with FIELDS(Name) gets its fields from the Python class of that name, which is in the
// kernel's planner or in this folder. structs.py generates structs.cuh from those classes.
#pragma once
#include "given.cuh"

#ifndef COMPILED_SHAPES
#define COMPILED_SHAPES 0
#endif

struct Divisor {
  FIELDS(Divisor)

  INLINE int divide(int x) const {
    if (DYNAMIC_SHAPES) return (u32(u64(u32(x)) * factor >> 32) + x) >> shift;  // which folds if `factor` is 1
    return COMPILED_SHAPES ? u32(x) / value : (__umulhi(x, factor) + x) >> shift;
  }
  // Divides `x` in place, and returns the remainder.
  INLINE int peel(int& x) const {
    const int whole = x;
    x = divide(x);
    return whole - x * value;
  }
};

struct Range { int first, count; };

struct Axis {
  FIELDS(Axis)

  __device__ constexpr Range taps_of(int phase) const {
    if (slope > 0 || phases.value == 1) return {0, taps.value};
    const int top = phase + lead, first = top < span ? 0 : (top - span - slope) / -slope;
    const int end = top < 0 ? 0 : top / -slope < taps.value ? top / -slope + 1 : taps.value;
    return {first, end > first ? end - first : 0};
  }
};

// A pixel is given by its image and its coordinates, outermost first.
struct Place { int n, at[3]; };

struct Strides {
  FIELDS(Strides)

  INLINE i64 of(const Place& place) const {
    return place.n * n + place.at[0] * axis[0] + place.at[1] * axis[1] + place.at[2] * axis[2];
  }
};

// These turn a flat index into coordinates, by one of the extents of the axes. What is left over becomes `n`.
#define DIGITS(name, extent)                                                  \
  INLINE Place name(const Axis(&axes)[3], int index) {                        \
    const int w = axes[2].extent.peel(index), h = axes[1].extent.peel(index); \
    const int d = axes[0].extent.peel(index);                                 \
    return {index, {d, h, w}};                                                \
  }
DIGITS(row_place, rows)
DIGITS(tap_place, taps)
DIGITS(phase_place, phases)
#undef DIGITS

// Gives the pixel of the source that a row's first tap reads.
INLINE Place corner(const Axis (&axes)[3], Place row) {
#pragma unroll
  for (int a = 0; a < 3; a++) row.at[a] = row.at[a] * axes[a].stride + axes[a].origin;
  return row;
}

// With compiled shapes, there is no bounds check on an axis that has no padding.
INLINE bool is_inside(const Axis& axis, int at) {
  const int last = (axis.rows.value - 1) * axis.stride + axis.origin + (axis.taps.value - 1) * axis.step;
  return (COMPILED_SHAPES && axis.origin >= 0 && last < axis.size) || u32(at) < axis.size;
}

// The taps that one phase uses.
struct Window {
  Range axes[3];

  __device__ constexpr int taps() const { return axes[0].count * axes[1].count * axes[2].count; }
};

struct GemmShape {
  FIELDS(GemmShape)

  INLINE Window window(int phase) const {
    const Place p = phase_place(axes, phase);
    return {{axes[0].taps_of(p.at[0]), axes[1].taps_of(p.at[1]), axes[2].taps_of(p.at[2])}};
  }
  INLINE int tap_index(int d, int h, int w) const { return (d * axes[1].taps.value + h) * axes[2].taps.value + w; }
};

// For tiles that are boxes of TILE_IMAGES × TILE_H × TILE_W pixels at one depth. They are numbered with the width
// changing fastest, and then the height, the depth and the images.
template <int TILES_H, int TILES_W, int TILE_IMAGES, int TILE_H, int TILE_W>
INLINE Place first_pixel_of_tile(const GemmShape& p, u32 tile) {
  const u32 plane = tile / (TILES_W * TILES_H), depth = p.axes[0].rows.value;
  return {int(plane / depth * TILE_IMAGES),
          {int(plane % depth), int(tile / TILES_W % TILES_H * TILE_H), int(tile % TILES_W * TILE_W)}};
}

template <class T, int COUNT> struct alignas(COUNT * sizeof(T)) Vector { T at[COUNT]; };
