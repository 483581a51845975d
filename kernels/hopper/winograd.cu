// The transforms of Winograd's F(SIDE × SIDE, 3 × 3). A tile of SIDE × SIDE outputs needs SPAN × SPAN inputs, which
// become as many points. Between the transforms, hopper.cu sums over the channels with one GEMM for each point:
//
//   inputs [tile, point, DEPTH]  ×  filters [point, COLUMNS, DEPTH]  →  products [tile, point, COLUMNS]
//
// DEPTH and COLUMNS are the channels, padded with zeros. winograd.py generates the matrices. A thread of the input or
// output transform takes VECTOR neighbouring channels of one tile.
#include "constants.cuh"
#include "../include/overlap.cuh"
#include "../shared/destination.cuh"
#include "../shared/filters.cuh"

constexpr int SPAN = SIDE + 2, POINTS = SPAN * SPAN;
using Channels = Vector<float, VECTOR>;
static_assert(DEPTH % VECTOR == 0 && COLUMNS % VECTOR == 0, "a point's channels are whole vectors");
static_assert(VECTOR % LOADED == 0 && (GEMM.channels_last ? VECTOR : SIDE) % STORED == 0,
              "a load or a store lies within a thread's elements");

struct TransformPointers { FIELDS(TransformPointers) };

// Multiplies a square by the matrix, and transposes the result. The matrix is a constant, so its zeros cost nothing.
template <class T, int TO, int FROM, int ROWS>
INLINE void transform_rows(const T (&matrix)[TO][FROM], const T (&from)[ROWS][FROM], T (&to)[TO][ROWS]) {
#pragma unroll
  for (int i = 0; i < TO * ROWS; i++) {
    T sum = -T(0);  // which, unlike +0, the compiler may drop from a sum
#pragma unroll
    for (int j = 0; j < FROM; j++)
      if (matrix[i / ROWS][j] != 0) sum += matrix[i / ROWS][j] * from[i % ROWS][j];
    to[i / ROWS][i % ROWS] = sum;
  }
}

// Computes matrix × from × matrixᵀ.
template <class T, int TO, int FROM>
INLINE void transform(const T (&matrix)[TO][FROM], const T (&from)[FROM][FROM], T (&to)[TO][TO]) {
  T half[TO][FROM];
  transform_rows(matrix, from, half);
  transform_rows(matrix, half, to);
}

// A thread's tile and channels, where a point has WIDTH channels. Neighbouring threads take NEAR_VECTORS vectors of
// NEAR_TILES tiles, so that a warp uses whole sectors of both the workspace and a channels-first tensor.
template <int WIDTH> struct Share {
  int channel, tile;

  INLINE Share() {
    constexpr u32 ACROSS = ceil_div(WIDTH / VECTOR, NEAR_VECTORS);
    const u32 thread = blockIdx.x * THREADS + threadIdx.x, patch = thread / (NEAR_VECTORS * NEAR_TILES);
    channel = (patch % ACROSS * NEAR_VECTORS + thread % NEAR_VECTORS) * VECTOR;
    tile = patch / ACROSS * NEAR_TILES + thread / NEAR_VECTORS % NEAR_TILES;
  }

  INLINE bool exists() const { return channel < WIDTH && tile < GEMM.n * TILES_H * TILES_W; }
  INLINE Place first_output() const {
    return {tile / (TILES_H * TILES_W), {0, tile / TILES_W % TILES_H * SIDE, tile % TILES_W * SIDE}};
  }
  INLINE float* point(float* workspace, int index) const {
    return workspace + (i64(tile) * POINTS * WIDTH + channel) + index * WIDTH;
  }
};

// Each thread transforms one channel of one filter. It works in fp64, so that each point is rounded only once.
extern "C" __global__ void __launch_bounds__(THREADS) winograd_filters(const TransformPointers pointers) {
  constexpr Filters f = FILTERS;
  constexpr double MATRIX[SPAN][3] = FILTER_MATRIX;
  const int index = blockIdx.x * THREADS + threadIdx.x, column = index / DEPTH;
  if (column >= COLUMNS) return;
  double taps[3][3], points[SPAN][SPAN];
#pragma unroll
  for (int tap = 0; tap < 9; tap++) {
    const i64 offset = column < f.columns.value ? f.offset(0, 0, column, tap, index % DEPTH) : -1;
    taps[tap / 3][tap % 3] = offset < 0 ? 0 : pointers.w[offset];
  }
  transform(MATRIX, taps, points);
#pragma unroll
  for (int i = 0; i < POINTS; i++) pointers.prepared[i64(i) * COLUMNS * DEPTH + index] = points[i / SPAN][i % SPAN];
}

extern "C" __global__ void __launch_bounds__(THREADS) winograd_input(const TransformPointers pointers) {
  constexpr GemmShape p = GEMM;
  constexpr float MATRIX[SPAN][SPAN] = INPUT_MATRIX;
  wait_for_last_kernel();
  let_next_kernel_start();
  const Share<DEPTH> mine;
  if (!mine.exists()) return;
  const Place start = corner(p.axes, mine.first_output());
  const float* first = moved(pointers.x, pointers.x_offset) + p.source.of(start) + mine.channel * p.source.channel;

  float pixels[VECTOR][SPAN][SPAN], points[VECTOR][SPAN][SPAN];
#pragma unroll
  for (int i = 0; i < POINTS; i++) {
    const int h = i / SPAN, w = i % SPAN;
    // The last tiles may overhang an axis that has no padding, so `is_inside` does not serve.
    const bool has_pixel = u32(start.at[1] + h) < p.axes[1].size && u32(start.at[2] + w) < p.axes[2].size;
#pragma unroll
    for (int c = 0; c < VECTOR; c += LOADED) {
      const bool exists = has_pixel && (CHANNELS == DEPTH || mine.channel + c < CHANNELS);
      const auto loaded = load_if<float, LOADED>(exists, first + p.source.of({0, {0, h, w}}) + c * p.source.channel);
#pragma unroll
      for (int e = 0; e < LOADED; e++) pixels[c + e][h][w] = loaded.at[e];
    }
  }
#pragma unroll
  for (int c = 0; c < VECTOR; c++) transform(MATRIX, pixels[c], points[c]);
#pragma unroll
  for (int i = 0; i < POINTS; i++) {
    Channels point;
#pragma unroll
    for (int c = 0; c < VECTOR; c++) point.at[c] = points[c][i / SPAN][i % SPAN];
    store_whole(mine.point(pointers.workspace, i), point);
  }
}

// One store holds STORED outputs: neighbouring channels or, with channels first, neighbouring pixels of a row.
constexpr int STORED_CHANNELS = GEMM.channels_last ? STORED : 1, STORED_PIXELS = STORED / STORED_CHANNELS;

// Calls `visit(index, c, h, w)` with the first output of each of a thread's stores.
template <class Visit> INLINE void for_each_store(Visit visit) {
  constexpr int ACROSS = SIDE / STORED_PIXELS, DEEP = VECTOR / STORED_CHANNELS;
#pragma unroll
  for (int i = 0; i < SIDE * ACROSS * DEEP; i++)
    visit(i, i % DEEP * STORED_CHANNELS, i / DEEP / ACROSS, i / DEEP % ACROSS * STORED_PIXELS);
}

#if BUILDS(winograd_output)
extern "C" __global__ void __launch_bounds__(THREADS) winograd_output(GIVEN const TransformPointers pointers) {
  constexpr GemmShape p = GEMM;
  constexpr float MATRIX[SIDE][SPAN] = OUTPUT_MATRIX;
  wait_for_last_kernel();
  const Share<COLUMNS> mine;
  if (!mine.exists()) return;
  const Place start = mine.first_output();
  const auto exists = [&](int c, int h, int w) {
    return mine.channel + c < p.columns.value && start.at[1] + h < p.axes[1].out_size &&
           start.at[2] + w < p.axes[2].out_size;
  };
  const auto offset = [&](const Strides& strides, int c, int h, int w) {
    return strides.of(start) + mine.channel * strides.channel + (strides.of({0, {0, h, w}}) + c * strides.channel);
  };

  // Every load comes before the first store, since the compiler could not move it past one.
  float points[VECTOR][SPAN][SPAN], sums[VECTOR][SIDE][SIDE];
#pragma unroll
  for (int i = 0; i < POINTS; i++) {
    const Channels point = load_if<float, VECTOR>(true, mine.point(pointers.workspace, i));
#pragma unroll
    for (int c = 0; c < VECTOR; c++) points[c][i / SPAN][i % SPAN] = point.at[c];
  }
  Math biases[VECTOR] = {};
#pragma unroll
  for (int c = 0; c < VECTOR; c++)
    if (USES_BIAS && exists(c, 0, 0)) biases[c] = widen(pointers.outputs.bias[mine.channel + c]);
  Vector<Out, STORED> residuals[VECTOR * SIDE * SIDE / STORED];
  for_each_store([&](int i, int c, int h, int w) {
    const Out* from = pointers.outputs.residual + offset(p.residual, c, h, w);
    residuals[i] = load_if<Out, STORED>(USES_RESIDUAL && exists(c, h, w), from);
  });
  Out* out = moved(pointers.outputs.out, pointers.outputs.offset);

#pragma unroll
  for (int c = 0; c < VECTOR; c++) transform(MATRIX, points[c], sums[c]);
  for_each_store([&](int i, int c, int h, int w) {
    Vector<Out, STORED> finished;
#pragma unroll
    for (int e = 0; e < STORED; e++) {
      const int channel = c + e % STORED_CHANNELS;
      const float sum = sums[channel][h][w + e % STORED_PIXELS] * GAIN;
      finished.at[e] = finish(sum, biases[channel], widen(residuals[i].at[e]));
    }
    store_global(out + offset(p.out, c, h, w), finished, exists(c, h, w));
  });
}
#endif
