// The two operands of simt's GEMM, and how a block's threads take them from any layout to shared memory.
//
//                   rows     columns    K        source   dense
//   fprop, dgrad    pixels   channels   terms    x or dy  the filters
//   wgrad           terms    channels   pixels   x        dy
//
// A term is a tap and a channel of the source. A thread moves a bundle at a time, which is a few neighbouring channels
// of one pixel or one filter tap. plan.py generates constants.cuh.
#pragma once
#define COMPILED_SHAPES 1
#include "../include/epilogue.cuh"
#include "../shared/vectors.cuh"
#include "constants.cuh"

constexpr int THREADS_M = TILE_M / THREAD_M, THREADS_N = TILE_N / THREAD_N, THREADS = THREADS_M * THREADS_N;
constexpr int VECTOR = 16 / sizeof(Sum);  // the elements in one read of shared memory
using Sums = Vector<Sum, VECTOR>;

// What an index along one side of an operand adds to an element's offset, its coordinates and its channel.
struct Location {
  i64 offset;
  int at[3], channel;
};

// Numbers the terms over the taps that one phase uses.
struct Terms {
  const GemmShape& p;
  Window window;

  INLINE int count() const { return window.taps() * p.width; }
  INLINE Location operator[](u32 term) const {
    Location found{0, {}, int(term % p.width)};
    u32 tap = term / p.width;
    const int outermost = p.axes[0].taps.value > 1 ? 0 : p.axes[1].taps.value > 1 ? 1 : 2;
#pragma unroll
    for (int a = 2; a >= 0; a--) {
      if (p.axes[a].taps.value == 1) continue;
      const u32 taps = max(window.axes[a].count, 1), outer = a == outermost ? 0 : tap / taps;
      found.at[a] = window.axes[a].first + tap - outer * taps, tap = outer;
    }
    return found;
  }
};

// An operand has `across`, for a row or a column, `along`, for an index along K, and `has`, which is false for padding.
// A bundle is loaded RUN channels at a time. With CHANNELS_FIRST, neighbouring lanes take neighbouring pixels.
struct Source {
  static constexpr int EXTENT = TILE_M, BUNDLE = TERM_BUNDLE, RUN = SOURCE_RUN;
  static constexpr bool CHANNELS_FIRST = !CHANNELS_LAST;

  const GemmShape& p;
  Terms terms;

  INLINE Location of_pixel(int pixel) const {
    const Place start = corner(p.axes, row_place(p.axes, pixel));
    return {p.source.of(start), {start.at[0], start.at[1], start.at[2]}, 0};
  }
  INLINE Location of_term(int term) const {
    Location found = terms[term];
    found.offset = found.channel * p.source.channel;
#pragma unroll
    for (int a = 0; a < 3; a++) found.at[a] *= p.axes[a].step, found.offset += found.at[a] * p.source.axis[a];
    return found;
  }

  INLINE int size() const { return WGRAD ? p.taps * p.width : p.rows; }
  INLINE i64 channel_stride() const { return p.source.channel; }
  INLINE Location across(int row) const { return WGRAD ? of_term(row) : of_pixel(row); }
  INLINE Location along(int k) const { return WGRAD ? of_pixel(k) : of_term(k); }
  INLINE bool has(const Location& row, const Location& k, int channel) const {
    bool exists = CHANNELS % BUNDLE == 0 || row.channel + k.channel + channel < CHANNELS;
#pragma unroll
    for (int a = 0; a < 3; a++) exists &= is_inside(p.axes[a], row.at[a] + k.at[a]);
    return exists;
  }
};

struct Dense {
  static constexpr int EXTENT = TILE_N, BUNDLE = WGRAD ? VECTOR : TERM_BUNDLE, RUN = DENSE_RUN;
  static constexpr bool CHANNELS_FIRST = WGRAD && !CHANNELS_LAST;

  const GemmShape& p;
  Terms terms;

  INLINE int size() const { return WGRAD ? ceil_div(p.columns.value, BUNDLE) * BUNDLE : p.columns.value; }
  INLINE i64 channel_stride() const { return WGRAD ? p.out.channel : 1; }
  INLINE Location across(int column) const { return {column * (WGRAD ? p.out.channel : p.taps * p.width), {}, column}; }
  INLINE Location along(int k) const {
    if (WGRAD) return {p.out.of(row_place(p.axes, k))};
    if (p.phases == 1) return {k};
    const Location term = terms[k];
    return {p.tap_index(term.at[0], term.at[1], term.at[2]) * p.width + term.channel};
  }
  INLINE bool has(const Location& column, const Location&, int channel) const {
    return !WGRAD || p.columns.value % BUNDLE == 0 || column.channel + channel < p.columns.value;
  }
};

// Takes one step of an operand through registers into shared memory, where it lies as DEPTH lines of PITCH elements.
// A thread has one index along K in each step, and COPIES rows or columns that never change.
template <class Operand> struct Loader {
  static constexpr int BUNDLE = Operand::BUNDLE, RUN = Operand::RUN;
  static constexpr int K_EACH = WGRAD ? 1 : BUNDLE, ACROSS_EACH = WGRAD ? BUNDLE : 1;
  static constexpr int K_THREADS = DEPTH / K_EACH, AT_ONCE = THREADS / K_THREADS * ACROSS_EACH;
  static constexpr int COPIES = ceil_div(Operand::EXTENT, AT_ONCE), PITCH = Operand::EXTENT + PADDING;
  static constexpr bool LANES_ALONG_K = WGRAD == Operand::CHANNELS_FIRST;
  static_assert(DEPTH % K_EACH == 0 && THREADS % K_THREADS == 0, "the threads must divide a step evenly");
  static_assert(BUNDLE % RUN == 0 && VECTOR % BUNDLE == 0, "runs must divide a bundle, and bundles a vector");
  static_assert(PITCH % VECTOR == 0, "each line must be aligned for vector reads");

  Operand operand;
  const In* pointers[COPIES];
  Location locations[COPIES];
  Vector<In, RUN> held[COPIES][BUNDLE / RUN];

  INLINE static int my_k() { return LANES_ALONG_K ? threadIdx.x % K_THREADS : threadIdx.x / (THREADS / K_THREADS); }
  INLINE static int my_index(int copy) {
    return (LANES_ALONG_K ? threadIdx.x / K_THREADS : threadIdx.x % (THREADS / K_THREADS)) * ACROSS_EACH +
           copy * AT_ONCE;
  }
  INLINE static bool makes(int copy) {
    return (copy + 1) * AT_ONCE <= Operand::EXTENT || my_index(copy) < Operand::EXTENT;
  }

  // Rows and columns past the last repeat it, and are never stored.
  INLINE Loader(const Operand& operand, const In* tensor, int first) : operand(operand) {
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      const int index = first + my_index(i), size = operand.size();
      locations[i] = operand.across(size % Operand::EXTENT == 0 ? index : min(index, size - ACROSS_EACH));
      pointers[i] = tensor + locations[i].offset;
    }
  }

  // Starts to load the step that begins at `first`, with zeros from `end` on.
  INLINE void fetch(int first, int end) {
    const int k = first + my_k() * K_EACH;
    const Location along = operand.along(k);
#pragma unroll
    for (int i = 0; i < COPIES; i++)
#pragma unroll
      for (int channel = 0; channel < BUNDLE; channel += RUN)
        held[i][channel / RUN] = load_if<In, RUN>(k < end & makes(i) & operand.has(locations[i], along, channel),
                                                  pointers[i] + along.offset + channel * operand.channel_stride());
  }

  // A bundle along K goes to lines that are K_THREADS apart, which avoids bank conflicts. Both operands do the same.
  INLINE void put(Sum* lines) const {
#pragma unroll
    for (int i = 0; i < COPIES; i++) {
      if (!makes(i)) break;
      Sum* first = lines + my_k() * PITCH + my_index(i);
      Vector<Sum, BUNDLE> bundle;
#pragma unroll
      for (int channel = 0; channel < BUNDLE; channel++) {
        bundle.at[channel] = widen(held[i][channel / RUN].at[channel % RUN]);
        if (!WGRAD) first[channel * K_THREADS * PITCH] = bundle.at[channel];
      }
      if (WGRAD) store_whole(first, bundle);
    }
  }
};
