// The epilogue, which takes a warp's accumulators to an output of any layout and view.
//
// The accumulators are in the fragment layout of the tensor cores: in each 16 rows × 8 columns, a thread has two
// neighbours in one row and the two that are 8 rows below. A slot is a staging buffer in shared memory for 16 rows.
#pragma once
#include "../include/epilogue.cuh"
#include "vectors.cuh"

#ifndef MERGED_PHASES
#define MERGED_PHASES 0
#endif

constexpr int SLOT_ROW_BYTES = 128, SLOT_BYTES = 16 * SLOT_ROW_BYTES;
constexpr int SLOT_COLUMNS = SLOT_ROW_BYTES / sizeof(Out);

// The bytes between columns that are staged for a channels-first output. The padding avoids bank conflicts.
template <int ROWS> constexpr int COLUMN_PITCH = ROWS * sizeof(Out) + 16;

struct Outputs { FIELDS(Outputs) };

// Calls `copy` with a vector of as many outputs as one store may hold.
template <class Copy> INLINE void with_run(int run, Copy copy) {
  constexpr int MOST = 16 / sizeof(Out);
  if (run == MOST) copy(Vector<Out, MOST>{});
  else if (COMPILED_SHAPES && run >= 4) copy(Vector<Out, 4>{});
  else if (COMPILED_SHAPES && run == 2) copy(Vector<Out, 2>{});
  else copy(Vector<Out, 1>{});
}

// Maps a tile's rows to pixels, for a tile of consecutive rows of the GEMM.
struct RowsFrom {
  int first;

  INLINE Place operator()(const GemmShape& p, int row) const { return row_place(p.axes, first + row); }
};

// Stores a warp's COLUMNS columns of one tile. If it is made before the mainloop, the latency of its loads is hidden.
template <int COLUMNS, class Rows = RowsFrom> struct Destination {
  static_assert(COLUMNS % 8 == 0, "a fragment has 8 columns");
  static constexpr int RUNS = ceil_div(COLUMNS, 64);

  const GemmShape& p;
  const Outputs& outputs;
  Rows rows;
  int group, phase, first_column, lane;
  Pair<Bias> biases[RUNS] = {};  // each lane has two neighbours out of every 64
  i64 offset = 0;

  INLINE Destination(const GemmShape& p, const Outputs& outputs, bool moves, Rows rows, int group, int phase,
                     int column)
      : p(p), outputs(outputs), rows(rows), group(group), phase(phase), first_column(column), lane(threadIdx.x % 32) {
    if (moves) offset = *outputs.offset;
#pragma unroll
    for (int run = 0; run < RUNS; run++) {
      const int column = run * 64 + lane * 2;
      if (USES_BIAS && has(column)) biases[run].first = outputs.bias[channel(column)];
      if (USES_BIAS && has(column + 1)) biases[run].second = outputs.bias[channel(column + 1)];
    }
  }

  INLINE Out* out() const { return reinterpret_cast<Out*>(reinterpret_cast<char*>(outputs.out) + offset); }
  INLINE bool has(int column) const { return first_column + column < p.columns.value * (MERGED_PHASES ? p.phases : 1); }
  INLINE int channel(int column) const {
    column += first_column;
    return group * p.columns.value + (MERGED_PHASES ? p.columns.peel(column) : column);
  }

  // Gives a row's pixel, and whether the output has it. The column only selects the phase.
  INLINE bool locate(int row, int column, Place& place) const {
    const Place phase_at = phase_place(p.axes, MERGED_PHASES ? p.columns.divide(first_column + column) : phase);
    place = rows(p, row);
    bool exists = place.n < p.n;
#pragma unroll
    for (int a = 0; a < 3; a++) {
      place.at[a] = place.at[a] * p.axes[a].phases.value + phase_at.at[a];
      exists &= place.at[a] < p.axes[a].out_size;
    }
    return exists;
  }
  // Gives the offset of that pixel in a tensor shaped like the output, or -1.
  INLINE i64 pixel(const Strides& strides, int row, int column = 0) const {
    Place place;
    return locate(row, column, place) ? strides.of(place) : -1;
  }
  INLINE i64 element(const Strides& strides, int row, int column) const {
    const i64 first = pixel(strides, row, column);
    return first >= 0 && has(column) ? first + channel(column) * strides.channel : -1;
  }
  INLINE bool has_whole_pairs() const { return p.channels_last && p.run > 1; }

  // These take the first row and column of a fragment. `half` is 1 for the thread's lower pair.
  INLINE Pair<Math> bias(int column) const {
    if (!USES_BIAS) return {};
    Pair<Bias> held = biases[0];
#pragma unroll
    for (int run = 1; run < RUNS; run++)
      if (column / 64 == run) held = biases[run];
    const int holder = column % 64 / 2 + lane % 4;
    return {__shfl_sync(~0u, Math(widen(held.first)), holder), __shfl_sync(~0u, Math(widen(held.second)), holder)};
  }

  INLINE Pair<Math> residual(int row, int half, int column) const {
    if (!USES_RESIDUAL) return {};
    row += half * 8 + lane / 4;
    const int own = lane % 4 * 2;
    if (!has_whole_pairs()) {
      const auto at = [&](int i) { return outputs.residual[max(element(p.residual, row, column + own + i), 0ll)]; };
      return {Math(widen(at(0))), Math(widen(at(1)))};
    }
    // With no branch here, a row's loads share one address, and the compiler can start them all early.
    Place place;
    const bool exists = locate(row, column + own, place);
    const Out* start = settled(outputs.residual + p.residual.of(place) + channel(MERGED_PHASES * column + own));
    u32 words[ceil_div(int(sizeof(Pair<Out>)), 4)];
    load_if<sizeof(Pair<Out>)>(words, exists & has(column + own), start + !MERGED_PHASES * column);
    return widen_pair<Math, Out>(words);
  }

  INLINE Pair<Out> finished(int row, int half, int column, Pair<Math> b, const Sum* four) const {
    const Pair<Math> r = residual(row, half, column);
    const Sum* two = four + 2 * half;
    if constexpr (sizeof(Out) == 2) {
      const u32 both =
          pack<Out, ENDS_IN_RELU>(before_relu(two[0], b.first, r.first), before_relu(two[1], b.second, r.second));
      return reinterpret_cast<const Pair<Out>&>(both);
    } else {
      return {finish(two[0], b.first, r.first), finish(two[1], b.second, r.second)};
    }
  }

  // Stores a fragment straight from registers, which has the least latency.
  INLINE void store_directly(int row, int column, const Sum* four) const {
    const Pair<Math> b = bias(column);
#pragma unroll
    for (int half = 0; half < 2; half++) {
      const Pair<Out> pair = finished(row, half, column, b, four);
      const int my_row = row + half * 8 + lane / 4, my_column = column + lane % 4 * 2;
      const i64 first = element(p.out, my_row, my_column), second = element(p.out, my_row, my_column + 1);
      if (has_whole_pairs()) {
        if (first >= 0) *reinterpret_cast<Pair<Out>*>(out() + first) = pair;
      } else {
        if (first >= 0) out()[first] = pair.first;
        if (second >= 0) out()[second] = pair.second;
      }
    }
  }

  // Does the same for two neighbouring fragments of a 16-bit, channels-last output. L2 is slow to take parts of
  // sectors, so neighbouring lanes trade pairs, and each stores four outputs of one fragment.
  INLINE void store_neighbours(int row, int column, const Sum* eight) const {
    if constexpr (sizeof(Out) == 2) {
      const Pair<Math> b[2] = {bias(column), bias(column + 8)};
      const int odd = lane % 2;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        const Pair<Out> pairs[2] = {finished(row, half, column, b[0], eight),
                                    finished(row, half, column + 8, b[1], eight + 4)};
        const u32 left = reinterpret_cast<const u32&>(pairs[0]), right = reinterpret_cast<const u32&>(pairs[1]);
        const u32 traded = __shfl_xor_sync(~0u, odd ? left : right, 1);
        const i64 first = element(p.out, row + half * 8 + lane / 4, column + odd * 8 + lane % 4 / 2 * 4);
        store_global(out() + first, Pair<u32>{odd ? traded : left, odd ? right : traded}, first >= 0);
      }
    }
  }

  // Stores 16 rows straight from registers.
  INLINE void store_band_directly(int row, const Sum (&acc)[COLUMNS / 2]) const {
#pragma unroll
    for (int column = 0; column < COLUMNS; column += 8) {
      const bool has_neighbour = sizeof(Out) == 2 && p.channels_last && p.run >= 4 && column / 16 < COLUMNS / 16;
      if (!has_neighbour) store_directly(row, column, &acc[column / 2]);
      else if (column % 16 == 0) store_neighbours(row, column, &acc[column / 2]);
    }
  }

  // Calls `put(half, column, pair)` for the thread's outputs among the SLOT_COLUMNS columns from `first`.
  template <class Put> INLINE void stage(int row, int first, const Sum* acc, Put put) const {
#pragma unroll
    for (int column = 0; column < SLOT_COLUMNS; column += 8) {
      if (first + column >= COLUMNS) break;
      const Pair<Math> b = bias(first + column);
#pragma unroll
      for (int half = 0; half < 2; half++)
        put(half, column, finished(row, half, first + column, b, acc + (first + column) / 2));
    }
  }

  // For a channels-last output, a slot holds 16 rows of 128 bytes, with TMA's 128-byte swizzle.
  INLINE static char* in_slot(char* slot, int row, int column) {
    return slot + row * SLOT_ROW_BYTES + (column * int(sizeof(Out)) ^ row % 8 * 16);
  }
  INLINE void stage_rows(int row, int first, const Sum* acc, char* slot) const {
    stage(row, first, acc, [&](int half, int column, Pair<Out> pair) {
      *reinterpret_cast<Pair<Out>*>(in_slot(slot, half * 8 + lane / 4, column + lane % 4 * 2)) = pair;
    });
  }
  INLINE void copy_rows(int row, int first, char* slot) const {
    const i64 mine = pixel(p.out, row + lane % 16);
    // Tiles of 8 columns of single bytes do not all start at a whole vector.
    with_run(COLUMNS * sizeof(Out) % 16 ? min(p.run, 8) : p.run, [&](auto vector) {
      using Run = decltype(vector);
      constexpr int LENGTH = sizeof(Run) / sizeof(Out);
      constexpr int ACROSS =
          SLOT_COLUMNS / LENGTH / (2 * COLUMNS <= SLOT_COLUMNS ? 2 : 1);  // no lanes for an empty half
#pragma unroll 4
      for (int i = 0; i < 16 * ACROSS; i += 32) {
        const int r = (i + lane) / ACROSS, c = (i + lane) % ACROSS * LENGTH;
        const i64 start = __shfl_sync(~0u, mine, r);
        if (start >= 0 && first + c < COLUMNS && has(first + c))
          *reinterpret_cast<Run*>(out() + start + channel(first + c)) =
              *reinterpret_cast<const Run*>(in_slot(slot, r, c));
      }
    });
  }

  // For a channels-first output, a buffer holds SLOT_COLUMNS columns of the ROWS rows from `top`.
  template <int ROWS> INLINE void stage_columns(int top, int row, int first, const Sum* acc, char* buffer) const {
    stage(row, first, acc, [&](int half, int column, Pair<Out> pair) {
      Out* place = reinterpret_cast<Out*>(buffer + (column + lane % 4 * 2) * COLUMN_PITCH<ROWS>) + row - top +
                   half * 8 + lane / 4;
      place[0] = pair.first, place[COLUMN_PITCH<ROWS> / sizeof(Out)] = pair.second;
    });
  }
  template <int ROWS, int THREADS> INLINE void copy_columns(int top, int first, const char* buffer) const {
    with_run(p.run, [&](auto vector) {
      using Run = decltype(vector);
      constexpr int LENGTH = sizeof(Run) / sizeof(Out), DOWN = ROWS / LENGTH < THREADS ? ROWS / LENGTH : THREADS;
      const int thread = threadIdx.x % THREADS;
      for (int r = thread % DOWN * LENGTH; r < ROWS; r += DOWN * LENGTH) {
        const i64 start = pixel(p.out, top + r);
#pragma unroll 4
        for (int c = thread / DOWN; c < SLOT_COLUMNS; c += THREADS / DOWN)
          if (start >= 0 && first + c < COLUMNS && has(first + c))
            *reinterpret_cast<Run*>(out() + start + channel(first + c) * p.out.channel) =
                *reinterpret_cast<const Run*>(buffer + c * COLUMN_PITCH<ROWS> + r * sizeof(Out));
      }
    });
  }

  // Stores a warp's BANDS × 16 rows from `top`, through its own buffer of SLOT_COLUMNS × COLUMN_PITCH bytes.
  template <int BANDS> INLINE void store_through(char* buffer, int top, const Sum (&acc)[BANDS][COLUMNS / 2]) const {
#pragma unroll
    for (int first = 0; first < COLUMNS; first += SLOT_COLUMNS) {
      __syncwarp();
#pragma unroll
      for (int band = 0; band < BANDS; band++) {
        if (p.channels_last) stage_rows(top + 16 * band, first, acc[band], buffer + band * SLOT_BYTES);
        else stage_columns<16 * BANDS>(top, top + 16 * band, first, acc[band], buffer);
      }
      __syncwarp();
      if (!p.channels_last) copy_columns<16 * BANDS, 32>(top, first, buffer);
#pragma unroll
      for (int band = 0; band < BANDS; band++)
        if (p.channels_last) copy_rows(top + 16 * band, first, buffer + band * SLOT_BYTES);
    }
  }
};
