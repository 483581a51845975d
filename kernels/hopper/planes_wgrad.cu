// wgrad on sm_90a as [c × taps] × [pixels] times [pixels] × [k], with x read in place as lines.cuh describes. The rows
// are a filter's elements in the order of dw, and each thread has its own line and shift for each of its rows.
//
// A tile is TILE_M of those elements × TILE_N filters, and a step of the mainloop is DEPTH pixels of one sheet. A stage
// holds the lines of x, and then TMA boxes of dy. The rows of a box are filters or, with DY_TRANSPOSED, pixels.
//
// With STACK over 1, that many taps of the outermost axis leave the rows, and each has its own copy of the tile's
// filters among the columns. The pixels then count the rows of x along that axis, and a tap is a shift of dy.
#include "lines.cuh"
#include "shares.cuh"

constexpr int BANDS = TILE_M / 64 / CONSUMERS, SLICE = 32 / sizeof(In), SLICES = DEPTH / SLICE;
constexpr int INNER = LINES.axes[2].taps.value, CHANNEL_ROWS = LINES.taps * INNER;
constexpr int DY_BOXES = DY_TRANSPOSED ? ceil_div(TILE_N, CHUNK) : DEPTH / CHUNK;
constexpr int DY_BOX_BYTES = (DY_TRANSPOSED ? DEPTH : TILE_N) * 128;
constexpr int FILTERS_N = TILE_N / STACK;

static_assert(TILE_M % (64 * CONSUMERS) == 0 && TILE_N % (8 * STACK) == 0,
              "each consumer takes whole wgmma instructions");
static_assert(ROW_BYTES == 128 && DEPTH % CHUNK == 0, "a step is a whole number of rows of dy");
static_assert(LINES.channels * LINES.taps * LINES.bytes <= X_BYTES, "the lines overflow their buffer");
static_assert(X_BYTES + DY_BOXES * DY_BOX_BYTES <= STAGE_BYTES, "dy overflows its stage");
static_assert(!DY_TRANSPOSED || sizeof(In) == 2, "wgmma transposes only 16-bit operands");
static_assert(STAGES >= 2, "a consumer releases a stage only after the next one is full");

struct Pointers { FIELDS(Pointers) };

INLINE void produce(const Parts& parts, Shared shared, const TensorMap* dy, const Pointers& pointers, Role me) {
  constexpr Lines l = LINES;
  const In* x = moved(pointers.x, pointers.x_offset);
  PipelineState state{0, 1};
  for_each_share(parts, [&](const Share& share) {
    const int filter = share.group * parts.filters.columns.value + share.down * FILTERS_N;
#pragma unroll 1
    for (int step = 0; step < share.steps.count; step++, state.advance()) {
      const u32 at = share.steps.first + step, sheet = at / SHEET_STEPS, pixel = at % SHEET_STEPS * DEPTH;
      const u32 full = shared.full(state.stage), stage = shared.stage(state.stage);
      mbarrier_wait(shared.empty(state.stage), state.phase);
      copy_lines(stage, x + share.group * l.group_channels * l.strides.channel, share.across * TILE_M / CHANNEL_ROWS, 0,
                 sheet, l.start(pixel));
      arrive_after_copies(full);
      if (me.warp == 3 && is_elected()) mbarrier_expect(full, DY_BOXES * DY_BOX_BYTES);
#pragma unroll
      for (int i = 0; i < DY_BOXES; i++) {
        if (me.warp != 3 - i % 4 || !is_elected()) continue;
        if constexpr (DY_TRANSPOSED)
          load_tile(stage + X_BYTES + i * DY_BOX_BYTES, dy, full, filter + i * CHUNK, pixel, 0);
        else
#pragma unroll
          for (int tap = 0; tap < STACK; tap++)
            load_tile(stage + X_BYTES + i * DY_BOX_BYTES + tap * FILTERS_N * 128, dy, full,
                      pixel + i * CHUNK - FIRST_SHIFT - tap * TAP_SHIFT, filter, sheet);
      }
    }
  });
  wait_for_all_copies();
}

// Loads a word of a fragment: the pixel `ahead + mine` places after the step's `first` and, of a 16-bit type, the one
// after it. Only `mine` differs among lanes, and it is under half a slice.
INLINE u32 load_word(const char* row, int first, int ahead, int mine) {
  constexpr Lines l = LINES;
  constexpr int STRIDE = l.axes[2].stride, WIDTH = l.axes[2].rows.value;
  constexpr int TOGETHER = (WIDTH | CHUNK) & -(WIDTH | CHUNK);  // so many aligned pixels lie in one row
  const int position = TOGETHER < SLICE / 2
                           ? l.position(first + ahead + mine)
                           : l.position(first + ahead / TOGETHER * TOGETHER) + (ahead % TOGETHER + mine) * STRIDE;
  const In* line = reinterpret_cast<const In*>(row) - l.start(first);
  if constexpr (sizeof(In) == 4 || (INNER == 1 && STRIDE == 1 && (l.lead | WIDTH) % 2 == 0)) {
    return *reinterpret_cast<const u32*>(line + position);
  } else {
    const int next = WIDTH % 2 ? l.position(first + ahead + mine + 1) : position + STRIDE;
    const u16* halves = reinterpret_cast<const u16*>(line);
    return __byte_perm(halves[position], halves[next], 0x5410);
  }
}

INLINE void consume(const Parts& parts, Shared shared, const Pointers& pointers, Role me) {
  constexpr Lines l = LINES;
  PipelineState state{0, 0};
  for_each_share(parts, [&](const Share& share) {
    const u32 top = share.across * TILE_M, mine = top + me.index * BANDS * 64 + me.warp * 16, lane = me.lane;
    int rows[2 * BANDS], previous = 0;
#pragma unroll
    for (int i = 0; i < 2 * BANDS; i++) {
      const u32 row = mine + i / 2 * 64 + i % 2 * 8 + lane / 4 - top / CHANNEL_ROWS * CHANNEL_ROWS;
      rows[i] = row / INNER * l.bytes + (l.lead + row % INNER * l.axes[2].step) * sizeof(In);
    }
    const int pixel = settled(lane % 4 * SLICE / 8);  // NVRTC 13.0 can miscompile its division if it knows its range
    Sum acc[BANDS][TILE_N / 2] = {};
#pragma unroll 1
    for (int step = 0; step < share.steps.count; step++, state.advance()) {
      const char* lines = shared.base + state.stage * STAGE_BYTES;
      const int first = u32(share.steps.first + step) % SHEET_STEPS * DEPTH;
      const u64 dy = matrix_descriptor<128>(shared.stage(state.stage) + X_BYTES, DY_TRANSPOSED ? DY_BOX_BYTES : 16);
      mbarrier_wait(shared.full(state.stage), state.phase);
      multiply_from_registers<SLICES * BANDS, TILE_N>(
          [&](int i, auto& fragment) {
#pragma unroll
            for (int j = 0; j < 4; j++)
              fragment[j] =
                  load_word(lines + rows[i % BANDS * 2 + j % 2], first, i / BANDS * SLICE + j / 2 * SLICE / 2, pixel);
            round_fragment<In>(fragment);
          },
          [&](int i, auto& fragment) {
            const int slice = i / BANDS;
            const int at = DY_TRANSPOSED ? slice * SLICE * 128 : slice / 4 * DY_BOX_BYTES + slice % 4 * 32;
            wgmma(acc[i % BANDS], fragment, dy + at / 16, true);
          },
          [&] {
            if (step > 0) release(shared, me, previous);
          });
      if (step == share.steps.count - 1) wait_in_last_step();
      previous = state.stage;
    }
    wgmma_wait<0>();
#pragma unroll
    for (int band = 0; band < BANDS; band++) pin_all(acc[band]);
    release(shared, me, previous);
    add_partners(shared, acc);
#pragma unroll
    for (int i = 0; i < BANDS * STACK; i++)
      parts.store_transposed<FILTERS_N>(pointers.workspace, pointers.dw, share.part, share.group,
                                        share.down * FILTERS_N,
                                        mine + (STACK - 1) * top + i % STACK * TILE_M + i / STACK * 64,
                                        acc[i / STACK] + i % STACK * FILTERS_N / 2, partners_half());
  });
}

extern "C" __global__ void __launch_bounds__(WARPGROUPS * 128, 1)
    CLUSTER_DIMS KERNEL(const __grid_constant__ TensorMap dy, const Pointers pointers) {
  constexpr Parts parts = PARTS;
  const Role me = my_role();
  const Shared shared = start_pipeline(CONSUMERS, 128 + 1, nullptr, &dy);
  if (parts.most > 1) let_next_kernel_start();
  if (me.index < 0) {
    if constexpr (CONSUMER_REGISTERS > 0) decrease_registers<PRODUCER_REGISTERS>();
    produce(parts, shared, &dy, pointers, me);
    meet_partners();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) increase_registers<CONSUMER_REGISTERS>();
    consume(parts, shared, pointers, me);
  }
}
