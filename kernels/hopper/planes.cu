// fprop and dgrad on sm_90a, for channels-first tensors that are read in place as lines.cuh describes. The tiles, the
// filters, PINGPONG and RESIDENT are those of hopper.cu. A step covers CHUNK channels and every tap of the innermost
// axis.
//
// A thread's two rows of a fragment are neighbouring pixels, so that it loads and stores them together. In a strided
// dgrad, the SIDE phases of the innermost axis each have their own accumulators, and the thread stores those together
// too.
#include "planes_output.cuh"

constexpr int INNER = GEMM.axes[2].taps.value;

static_assert(TILE_M % (64 * TILE_CONSUMERS) == 0, "each consumer takes whole bands of 64 rows");
static_assert(GEMM.axes[2].rows.value % 2 == 0, "a thread's two pixels must lie in one row of the image");
static_assert(LINES.channels * LINES.bytes <= X_BYTES, "the lines overflow their buffer");
static_assert(RESIDENT || X_BYTES + INNER_TAPS * W_BYTES <= STAGE_BYTES, "the filters overflow their stage");
static_assert(!RESIDENT || GRID % (TILES_N * GEMM.groups) == 0, "a block would leave its resident filters' columns");
static_assert(STAGES >= 2 || (TILES == GRID && TILE_STEPS == 1), "a stage is released only after the next one is full");
static_assert(SPLIT == 1 && !DYNAMIC, "only hopper.cu has these");

struct Pointers { FIELDS(Pointers) };

// Calls `work(phase, tap, slot)` for the inner taps of each phase. A slot is a place for filters in a step's buffer.
template <class Work> INLINE void for_each_slot(Work work) {
  constexpr Axis inner = GEMM.axes[2];
  int slot = 0;
#pragma unroll
  for (int phase = 0; phase < SIDE; phase++)
#pragma unroll
    for (int tap = 0; tap < INNER; tap++) {
      const Range taps = inner.taps_of(phase);
      if (tap >= taps.first && tap < taps.first + taps.count) work(phase, tap, slot++);
    }
}

// The phase of the GEMM whose accumulators come first in a work item.
INLINE int phase_of(const Tile& tile) { return ((PHASES > 1 ? tile.phase : 0) * FILLS + LIVE_FILL) * SIDE; }

INLINE void produce(const GemmShape& p, Shared shared, const TensorMap* w, const Pointers& pointers, Role me) {
  constexpr Lines l = LINES;
  const In* x = X_MOVES ? moved(pointers.x, pointers.x_offset) : pointers.x;
  PipelineState state{0, 1};
  int steps_before = 0;
  for (int item = 0; has_item(shared, item); item++) {
    const Tile tile = tile_at(p, shared, item);
    const Window window = p.window(phase_of(tile));
    const bool needs_filters = !RESIDENT || item < PHASES;
#pragma unroll 1
    for (int i = 0; i < window.axes[0].count * window.axes[1].count; i++) {
      const int d = i / window.axes[1].count + window.axes[0].first,
                h = i % window.axes[1].count + window.axes[1].first;
#pragma unroll 1
      for (int chunk = 0; chunk < CHUNKS; chunk++, steps_before++, state.advance()) {
        const u32 full = shared.full(state.stage);
        mbarrier_wait(shared.empty(state.stage), state.phase);
        copy_lines(shared.stage(state.stage), x + tile.group * l.group_channels * l.strides.channel, chunk * CHUNK,
                   d * p.axes[1].taps.value + h, 0, l.start(tile.row));
        arrive_after_copies(full);
        if (me.warp == 3 && is_elected()) mbarrier_expect(full, needs_filters * INNER_TAPS * W_BYTES);
        for_each_slot([&](int phase, int tap, int slot) {
          const int filter = (tile.group * p.phases + phase_of(tile) + phase) * p.columns.value + tile.column;
          if (needs_filters && me.warp == 3 - slot % 4 && is_elected())
            load_tile(filters_at(shared, state.stage, steps_before) + slot * W_BYTES, w, full, chunk * CHUNK, filter,
                      p.tap_index(d, h, tap));
        });
      }
    }
  }
  wait_for_all_copies();
}

// Gives the word with the element `at` places after `first`. The load is not volatile, so that the compiler makes
// one serve all its elements. Written in C++, it would be split into words, which meet in the banks.
INLINE u32 word_with(u32 first, int at) {
  constexpr int SIZE = sizeof(In), PAIR = LINES.axes[2].stride * 2 * SIZE, BYTES = (PAIR | 16) & -(PAIR | 16);
  const u32 from = first + at * SIZE / BYTES * BYTES;
  u32 words[4];
  if constexpr (BYTES == 4) asm("ld.shared.u32 %0, [%1];" : "=r"(words[0]) : "r"(from));
  else if constexpr (BYTES == 8) asm("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(words[0]), "=r"(words[1]) : "r"(from));
  else
    asm("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
        : "r"(from));
  return words[at * SIZE % BYTES / 4];
}

// `first` is the thread's first pixel in its first line.
INLINE void load_fragment(u32 (&fragment)[4], u32 first, int tap) {
  constexpr Lines l = LINES;
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 line = first + i / 2 * 16 / sizeof(In) * l.bytes;
    const int at = l.lead + tap * l.axes[2].step + i % 2 * l.axes[2].stride;
    fragment[i] = sizeof(In) == 4
                      ? word_with(line, at)
                      : __byte_perm(word_with(line, at), word_with(line + l.bytes, at), at % 2 ? 0x7632 : 0x5410);
  }
  round_fragment<In>(fragment);
}

INLINE void mainloop(Shared shared, Role me, const Tile& tile, int steps, int steps_before, PipelineState state,
                     Band (&acc)[BANDS]) {
  constexpr Lines l = LINES;
  int firsts[BANDS], previous = 0;
#pragma unroll
  for (int band = 0; band < BANDS; band++)
    firsts[band] = (l.position(tile.row + first_row(me, band) + me.lane / 4 * 2) - l.start(tile.row)) * sizeof(In) +
                   me.lane % 4 * (4 / sizeof(In)) * l.bytes;
#pragma unroll 1
  for (int step = 0; step < steps; step++, state.advance()) {
    u32 lines = shared.stage(state.stage);
    const u64 filters = matrix_descriptor<ROW_BYTES>(filters_at(shared, state.stage, steps_before + step));
    mbarrier_wait(shared.full(state.stage), state.phase);
    pin(lines);  // which keeps the loads after the wait
    multiply_from_registers<SLICES * BANDS * INNER, TILE_N>(
        [&](int i, auto& fragment) {
          load_fragment(fragment, lines + firsts[i / INNER % BANDS] + i / INNER / BANDS * 32 / sizeof(In) * l.bytes,
                        i % INNER);
        },
        [&](int i, auto& fragment) {
          for_each_slot([&](int phase, int tap, int slot) {
            if (tap == i % INNER)
              wgmma(acc[i / INNER % BANDS][phase], fragment, filters + (slot * W_BYTES + i / INNER / BANDS * 32) / 16,
                    true);
          });
        },
        [&] {
          if (step > 0) release(shared, me, previous);
        });
    previous = state.stage;
    if (PINGPONG && step == steps - 1) named_arrive(MAINLOOP_ORDER + (me.index ^ 1), 256);
    if (step == steps - 1) wait_in_last_step();
  }
  wgmma_wait<0>();
  for_each_slot([&](int phase, int, int) {
#pragma unroll
    for (int band = 0; band < BANDS; band++) pin_all(acc[band][phase]);
  });
  release(shared, me, previous);
}

// With PINGPONG, the consumers take turns at the items that have steps. Any other goes to the one whose turn was last.
INLINE void consume(const GemmShape& p, Shared shared, const Pointers& pointers, Role me) {
  PipelineState state{0, 0};
  int steps_before = 0, turn = -1;
  for (int item = 0; has_item(shared, item); item++) {
    const Tile tile = tile_at(p, shared, item);
    const Window window = p.window(phase_of(tile));
    const int steps = window.axes[0].count * window.axes[1].count * CHUNKS;
    if (tile.phase == 0) steps_before = 0;
    turn += steps > 0;
    if (!PINGPONG || (turn & 1) == me.index) {
      const TileDestination to(p, pointers.outputs, Y_MOVES, {tile.row}, tile.group, phase_of(tile), tile.column);
      Band acc[BANDS] = {};
      if (PINGPONG && steps > 0 && turn > 0) named_sync(MAINLOOP_ORDER + me.index, 256);
      if (steps > 0) mainloop(shared, me, tile, steps, steps_before, state, acc);
      if (STAGED_COLUMNS > 0 && STAGING_AT == 0)
        named_sync(STAGES_FREE, TILE_CONSUMERS * 128);  // the only tile reuses them
#pragma unroll
      for (int band = 0; band < BANDS; band++) store_band(to, me, shared, band, acc[band]);
    }
    state.skip(steps), steps_before += steps;
  }
  if (PINGPONG && turn >= 0 && (turn & 1) != me.index) named_sync(MAINLOOP_ORDER + me.index, 256);
}

extern "C" __global__ void __launch_bounds__(WARPGROUPS * 128, 1)
    KERNEL(GIVEN const __grid_constant__ TensorMap w, const __grid_constant__ Pointers pointers) {
  constexpr GemmShape p = GEMM;
  const Role me = my_role();
  const Shared shared = start_pipeline(TILE_CONSUMERS, 128 + 1, nullptr, &w);
  if (me.index < 0) {
    if constexpr (CONSUMER_REGISTERS > 0) decrease_registers<PRODUCER_REGISTERS>();
    produce(p, shared, &w, pointers, me);
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) increase_registers<CONSUMER_REGISTERS>();
    consume(p, shared, pointers, me);
  }
}
