// wgrad on sm_90a: [k] × [pixels] times [pixels] × [taps × c]. TMA reads channels-last 16-bit operands, and
// the gathering producer any others. wgmma transposes only 16-bit operands, so tf32 too is split into bf16 parts.
//
// A tile is TILE_M filters × BOXES TMA boxes of x, each of CHUNK channels, and a step of the mainloop is DEPTH pixels.
// A stage holds the boxes of x, and then a box of dy for each 64 filters. A box of x serves one tap or, with INNER_TAPS
// over 1, all taps of the innermost axis. For that, the GEMM has rows for the padding too, where dy is zero. The
// consumers divide the filters or, with ACROSS, the boxes of x. The steps of all tiles are divided equally among the
// blocks (split-K or stream-K), and ../shared/parts.cuh stores the partial accumulators.
#include "gather.cuh"
#include "shares.cuh"

constexpr int DY_BOXES = TILE_M / 64, DY_BOX_BYTES = DEPTH * 128;
// x must not come last. Its taps overlap, but memcheck assumes that they do not, and would report the last stage's.
constexpr int DY_AT = BOXES * X_BYTES;
constexpr int PART_BYTES = STAGE_BYTES / OPERAND_PARTS;  // a stage holds all of its boxes once for each bf16 part
constexpr int BANDS = ACROSS ? DY_BOXES : DY_BOXES / CONSUMERS, MY_BOXES = ACROSS ? BOXES / CONSUMERS : BOXES;
constexpr int PIECES = INNER_TAPS > 1 ? MY_BOXES : 1;  // wgmma instructions side by side
constexpr int PIECE_COLUMNS = MY_BOXES * INNER_TAPS * CHUNK / PIECES;

static_assert(sizeof(Fed) == 2, "wgmma transposes only 16-bit operands");
static_assert(TILE_M % 64 == 0 && (ACROSS ? BOXES : DY_BOXES) % CONSUMERS == 0, "each consumer takes whole boxes");
static_assert(PIECE_COLUMNS % 8 == 0 && PIECE_COLUMNS <= 256, "wgmma takes a multiple of 8 columns, up to 256");
static_assert(DEPTH % 16 == 0 && DEPTH <= 256, "a step is a whole number of wgmma instructions, in one TMA box");
static_assert((BANDS * PIECES + PROMOTES) * PIECE_COLUMNS / 2 < REGISTERS, "the accumulators do not fit in registers");
static_assert(DY_AT + DY_BOXES * DY_BOX_BYTES <= PART_BYTES, "dy overflows its stage");
static_assert(STAGES >= 2, "a consumer releases a stage only after the next one is full");
static_assert(!GATHERS || TEAM == 128 * PRODUCERS, "all producers gather every stage");

struct Pointers { FIELDS(Pointers) };

INLINE void produce(const GemmShape& p, const Parts& parts, Shared shared, const TensorMap* x, const TensorMap* dy,
                    Role me) {
  PipelineState state{0, 1};
  for_each_share(parts, [&](const Share& share) {
    const int boxes = min(BOXES, p.taps / INNER_TAPS * CHUNKS - share.across * BOXES);
#pragma unroll 1
    for (int step = 0; step < share.steps.count; step++, state.advance()) {
      if (!me.fills(state)) continue;
      const int row = (share.steps.first + step) * DEPTH, filter = share.group * DY_WIDTH + share.down * TILE_M;
      const Place place = row_place(p.axes, row), start = corner(p.axes, place);
      const u32 full = shared.full(state.stage), stage = shared.stage(state.stage);
      mbarrier_wait(shared.empty(state.stage), state.phase);
      mbarrier_expect(full, DY_BOXES * DY_BOX_BYTES + boxes * BOX_ROWS * ROW_BYTES);
#pragma unroll
      for (int i = 0; i < DY_BOXES; i++) {
        const u32 to = stage + DY_AT + i * DY_BOX_BYTES;
        if constexpr (INNER_TAPS > 1) load_im2col<RANK>(to, dy, full, filter + 64 * i, place.n, place.at, 0, 0, 0);
        else load_tile(to, dy, full, filter + 64 * i, row, 0);
      }
#pragma unroll 1
      for (int i = 0; i < boxes; i++) {
        const u32 box = share.across * BOXES + i;
        load_source(p, stage + i * X_BYTES, x, full, share.group * p.width + box % CHUNKS * CHUNK, row, start,
                    tap_place(p.axes, box / CHUNKS * INNER_TAPS));
      }
    }
  });
}

INLINE void gather(const GemmShape& p, const Parts& parts, Shared shared, const Pointers& pointers, Role me) {
  SHAPE_CONSTANT Gather g = DY_GATHER;
  const In *x = moved(pointers.x, pointers.x_offset), *dy = moved(pointers.dy, pointers.dy_offset);
  PipelineState state{0, 1};
  for_each_share(parts, [&](const Share& share) {
#pragma unroll 1
    for (int step = 0; step < share.steps.count; step++, state.advance()) {
      const int row = (share.steps.first + step) * DEPTH;
      Gathered<DEPTH, 128, DY_LOADED, DY_ALONG_ROW> dy_boxes[DY_BOXES];
      GatheredBox<DEPTH> x_boxes[BOXES];
#pragma unroll
      for (int i = 0; i < DY_BOXES; i++)
        dy_boxes[i].load(g, dy + share.group * g.channels.value * g.strides.channel, row, {},
                         share.down * TILE_M + 64 * i);
#pragma unroll
      for (int i = 0; i < BOXES; i++) {
        const u32 box = share.across * BOXES + i;
        x_boxes[i].load(x, share.group, row, tap_place(p.axes, box / CHUNKS * INNER_TAPS), box % CHUNKS);
      }
      mbarrier_wait(shared.empty(state.stage), state.phase);
      char* stage = shared.base + state.stage * STAGE_BYTES;
#pragma unroll
      for (int i = 0; i < DY_BOXES; i++) dy_boxes[i].store(stage + DY_AT + i * DY_BOX_BYTES, 0, PART_BYTES);
#pragma unroll
      for (int i = 0; i < BOXES; i++) x_boxes[i].store(stage + i * X_BYTES, PART_BYTES);
      finish_gathering(shared, me, state.stage);
    }
  });
}

// Multiplies 16 pixels of one band and piece. Descriptors count in units of 16 bytes.
INLINE void multiply(Sum (&acc)[PIECE_COLUMNS / 2], u64 dy, u64 x, int i, int row, bool accumulate) {
  wgmma(acc, dy + (i / PIECES * DY_BOX_BYTES + row * 128) / 16, x + (i % PIECES * X_BYTES + row * ROW_BYTES) / 16,
        accumulate);
}

INLINE void consume(const GemmShape& p, const Parts& parts, Shared shared, const Pointers& pointers, Role me) {
  const int first_band = ACROSS ? 0 : me.index * BANDS, first_box = ACROSS ? me.index * MY_BOXES : 0;
  PipelineState state{0, 0};
  for_each_share(parts, [&](const Share& share) {
    Sum acc[BANDS * PIECES][PIECE_COLUMNS / 2] = {};
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < share.steps.count; step++, state.advance()) {
      const u32 stage = shared.stage(state.stage);
      const u64 dy = matrix_descriptor<128>(stage + DY_AT + first_band * DY_BOX_BYTES);
      const u64 x = matrix_descriptor<ROW_BYTES>(stage + first_box * X_BYTES,
                                                 INNER_TAPS > 1 ? p.axes[2].step * ROW_BYTES : X_BYTES);
      mbarrier_wait(shared.full(state.stage), state.phase);
      const auto for_each_slice = [&](auto work) {
        for_each_product<OPERAND_PARTS>([&](int dy_part, int x_part, bool is_first) {
#pragma unroll
          for (int row = 0; row < DEPTH; row += 16)
            work(dy + dy_part * PART_BYTES / 16, x + x_part * PART_BYTES / 16, row, is_first && row == 0);
        });
      };
      if constexpr (PROMOTES) {
#pragma unroll
        for (int i = 0; i < BANDS * PIECES; i++)
          add_promoted(
              acc[i],
              [&](auto& sums) {
                for_each_slice([&](u64 a, u64 b, int row, bool is_first) { multiply(sums, a, b, i, row, !is_first); });
              },
              [&] {
                if (i == BANDS * PIECES - 1) release(shared, me, state.stage);
              });
      } else {
        wgmma_fence();
        for_each_slice([&](u64 a, u64 b, int row, bool) {
#pragma unroll
          for (int i = 0; i < BANDS * PIECES; i++) multiply(acc[i], a, b, i, row, true);
        });
        wgmma_commit();
        wait_at_end_of_step<PIECE_COLUMNS>();
        if (step > 0) release(shared, me, previous);
        previous = state.stage;
      }
    }
    if (!PROMOTES) {
      wgmma_wait<0>();
#pragma unroll
      for (int i = 0; i < BANDS * PIECES; i++) pin_all(acc[i]);
      release(shared, me, previous);
    }
    add_partners(shared, acc);
#pragma unroll
    for (int i = 0; i < BANDS * PIECES; i++)
      parts.store<PIECE_COLUMNS, CHUNK>(
          pointers.workspace, pointers.dw, share.part, share.group,
          share.down * TILE_M + (first_band + i / PIECES) * 64 + me.warp * 16,
          (share.across * BOXES + first_box) * INNER_TAPS * CHUNK + i % PIECES * PIECE_COLUMNS, acc[i],
          partners_half());
  });
}

extern "C" __global__ void __launch_bounds__(WARPGROUPS * 128, 1)
    CLUSTER_DIMS KERNEL(GIVEN const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap dy,
                        const Pointers pointers) {
  SHAPE_CONSTANT GemmShape p = GEMM;
  SHAPE_CONSTANT Parts parts = PARTS;
  const Role me = my_role();
  const Shared shared =
      GATHERS ? start_pipeline(CONSUMERS, TEAM / 32, nullptr, nullptr) : start_pipeline(CONSUMERS, 1, &x, &dy);
  if (parts.most > 1) let_next_kernel_start();
  if (me.index < 0) {
    if constexpr (CONSUMER_REGISTERS > 0) decrease_registers<PRODUCER_REGISTERS>();
    if constexpr (GATHERS) gather(p, parts, shared, pointers, me);
    else if (is_elected()) produce(p, parts, shared, &x, &dy, me);
    meet_partners();
  } else {
    if constexpr (CONSUMER_REGISTERS > 0) increase_registers<CONSUMER_REGISTERS>();
    consume(p, parts, shared, pointers, me);
  }
}
