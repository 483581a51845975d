// The epilogue of planes.cu. In each column, a thread has 2 × SIDE outputs, of which each RUN are neighbours in memory.
//
// Where a warp's outputs are whole sectors of 32 bytes, it stores them from its registers. L2 is several times slower
// to take parts of sectors, so otherwise a consumer stages a band in shared memory, and stores longer runs from there.
// With FILLS over 1, only one phase of the middle axis has taps, and the rows of zeros between its rows join those
// runs.
#pragma once
#include "lines.cuh"
#include "schedule.cuh"
#include "../shared/destination.cuh"

using TileDestination = Destination<TILE_N>;
using Band = Sum[SIDE][TILE_N / 2];

constexpr int STAGED_PITCH = COLUMN_PITCH<64 * SIDE>;

static_assert(STAGING_AT + CONSUMERS * STAGED_COLUMNS * STAGED_PITCH <= BARRIERS_AT, "a buffer overlaps the barriers");
static_assert(FILLS == 1 || (STAGED_COLUMNS > 0 && !HAS_EPILOGUE), "only a staged store of plain sums fills in zeros");
static_assert(!MERGED_PHASES || STAGED_COLUMNS == 0, "each column of merged phases has its own pixels");

// Calls `put(column, run, to, exists)` for the thread's run that starts at its output `first`, in COUNT columns from
// `left` on. `top` is the warp's first row.
template <int COUNT, class Put>
INLINE void for_each_run(TileDestination to, int top, int left, int first, const Band& acc, Put put) {
  using Run = Vector<Out, RUN>;
  constexpr GemmShape p = GEMM;
  constexpr bool IS_WHOLE = p.columns.value * (MERGED_PHASES ? p.phases : 1) % TILE_N == 0;
  const int row = top + to.lane / 4 * 2 + first / SIDE, mine = to.lane % 4 * 2;
  to.phase += first % SIDE;
  bool has_pixel;
  Out* out;
  const Out* residual;
#pragma unroll
  for (int i = left / 4; i < (left + COUNT) / 4; i++) {
    if (i >= TILE_N / 4) break;
    const int column = i / 2 * 8 + i % 2, ahead = MERGED_PHASES ? 0 : column - left;
    if (MERGED_PHASES || column == left) {
      const i64 pixel = to.pixel(p.out, row, mine + column), channel = to.channel(mine + column);
      has_pixel = pixel >= 0, out = to.out() + pixel + channel * p.out.channel;
      residual = to.outputs.residual + to.pixel(p.residual, row, mine + column) + channel * p.residual.channel;
    }
    const Pair<Math> biases = to.bias(i / 2 * 8);
    const bool exists = has_pixel && (IS_WHOLE || to.has(mine + column));
    u32 words[4] = {};
    Run run;
    if (USES_RESIDUAL) load_if<sizeof(Run)>(words, exists, residual + ahead * p.residual.channel);
    memcpy(&run, words, sizeof(Run));
#pragma unroll
    for (int j = 0; j < RUN; j++)
      run.at[j] = finish(acc[(first + j) % SIDE][i / 2 * 4 + (first + j) / SIDE * 2 + i % 2],
                         i % 2 ? biases.second : biases.first, widen(run.at[j]));
    put(mine + column, run, out + ahead * p.out.channel, exists);
  }
}

// Copies the staged columns from `left` on of the band at row `top`, in the order of the output, COPIED at a time.
INLINE void copy_staged(TileDestination to, int top, int left, const char* buffer) {
  constexpr GemmShape p = GEMM;
  constexpr u32 UNITS = 64 * SIDE / COPIED, ROW_UNITS = ceil_div(p.axes[2].rows.value * SIDE, COPIED);
  constexpr u32 LANES = FILLS * UNITS > 64 ? 128 : (FILLS * UNITS) & -(FILLS * UNITS), AT_ONCE = 128 / LANES;
  const u32 thread = threadIdx.x % 128, before = u32(to.rows.first + top) % p.axes[2].rows.value * SIDE / COPIED;
  const int phase = to.phase, mine = thread / LANES;
#pragma unroll
  for (u32 i = 0; i < FILLS * UNITS; i += LANES) {
    const u32 index = i + thread % LANES;
    u32 unit = index, fill = LIVE_FILL;
    if constexpr (FILLS > 1) {
      // The band's units of one row of the image come once for each phase.
      const u32 row = (before + index / FILLS) / ROW_UNITS * ROW_UNITS, low = max(row, before) - before;
      const u32 length = min(row + ROW_UNITS - before, UNITS) - low;
      for (unit = index - FILLS * low, fill = 0; fill < FILLS - 1 && unit >= length; fill++) unit -= length;
      unit += low;
    }
    to.phase = phase + (int(fill) - LIVE_FILL) * SIDE + unit * COPIED % SIDE;
    const i64 pixel = index < FILLS * UNITS ? to.pixel(p.out, top + unit * COPIED / SIDE) : -1;
    Out* out = settled(to.out() + pixel + to.channel(left + mine) * p.out.channel);
    const Out* from = reinterpret_cast<const Out*>(buffer + mine * STAGED_PITCH) + unit * COPIED;
#pragma unroll
    for (int column = 0; column < STAGED_COLUMNS; column += AT_ONCE) {
      const bool is_mine = column + mine < STAGED_COLUMNS && left + column + mine < TILE_N;
      const bool exists = pixel >= 0 && is_mine && to.has(left + column + mine);
      const auto run = load_if<Out, COPIED>(exists && fill == LIVE_FILL, from + column * STAGED_PITCH / sizeof(Out));
      store_global(out + column * p.out.channel, run, exists);
    }
  }
}

INLINE void store_band(const TileDestination& to, Role me, Shared shared, int band, const Band& acc) {
  constexpr int COUNT = STAGED_COLUMNS > 0 ? STAGED_COLUMNS : TILE_N;
  char* buffer = shared.base + STAGING_AT + me.index * STAGED_COLUMNS * STAGED_PITCH;
#pragma unroll
  for (int left = 0; left < TILE_N; left += COUNT) {
    if (STAGED_COLUMNS > 0) named_sync(STAGED + me.index, 128);
#pragma unroll
    for (int first = 0; first < 2 * SIDE; first += RUN)
      for_each_run<COUNT>(to, first_row(me, band), left, first, acc, [&](int column, auto run, Out* out, bool exists) {
        const int place = (me.warp * 16 + me.lane / 4 * 2) * SIDE + first;
        if (STAGED_COLUMNS == 0) store_global(out, run, exists);
        else store_whole(reinterpret_cast<Out*>(buffer + (column - left) * STAGED_PITCH) + place, run);
      });
    if constexpr (STAGED_COLUMNS > 0) {
      named_sync(STAGED + me.index, 128);
      copy_staged(to, (first_band(me) + band) * 64, left, buffer);
    }
  }
}
