// Channels-last depthwise wgrad on tensor cores, with no transposes. A tile has the whole height of dy, and is swept
// from the top in STEPS steps of ROWS rows, which come through a cp.async pipeline of STAGES stages. The steps of all
// tiles, laid end to end, are dealt out in SPLITS equal runs (split-K). A block takes one run, for one slab and one
// depth of the filter. A warp takes VECTOR channels.
//
// A row of a tile is cut into up to 16 subtiles, each of 8 columns of one image. For one channel and filter row, an mma
// multiplies x, as [the columns that a subtile reads] × [subtiles], by dy, as [subtiles] × [8 columns]. A tap's
// gradient is the sum of one diagonal of the result. The last WINDOW rows of dy stay in registers, so each row is
// loaded once.
#include "blocks.cuh"

constexpr int H_REACH = (H.taps - 1) * H.dilation, W_REACH = (W.taps - 1) * W.dilation, PLANE_TAPS = H.taps * W.taps;
constexpr int BAND_COLUMNS = 7 * W.stride + W_REACH + 1;
constexpr int PRODUCT_PITCH = SLAB + VECTOR, COLUMN_PITCH = (PLANE_TAPS + 1) / 2 * 2 * PRODUCT_PITCH;  // in floats
static_assert(CHANNELS_LAST && sizeof(In) == 2 && MULTIPLIER == 1 && D.tile * H.tiles == 1,
              "slide does not take this problem");
static_assert(THREADS * VECTOR == 32 * SLAB && VECTOR % 2 == 0 && VECTOR <= 8, "warps must divide the slab");
static_assert(16 % TILE_IMAGES == 0 && W.tile % 8 == 0 && TILE_IMAGES * W.tile <= 128, "an mma takes 16 subtiles");
static_assert(BAND_COLUMNS <= 16 * PAIRS && H_REACH / H.stride < WINDOW, "the registers must cover the filter");
static_assert(ROWS * STEPS - H.out + (H.origin < 0 ? -H.origin / H.stride : 0) >= WINDOW - 1,
              "a tile's rows must leave the window before the next tile's first row of x");
static_assert(box_bytes<SourceBox, In>() <= OUT_AT && OUT_AT + box_bytes<OutBox, In>() <= STAGE_BYTES,
              "a stage must hold its rows of x and of dy");
static_assert(STAGES >= 2 && STAGES * STAGE_BYTES <= SHARED_BYTES && 32 * COLUMN_PITCH <= SHARED_BYTES,
              "the stages, and then the products, must fit in shared memory");

using Accumulators = float[H.taps][PAIRS][VECTOR][4];
using Gradients = u32[WINDOW][2][VECTOR];  // from the latest row

// The first row of dy in a step, and the first row of x.
struct Step {
  Start dy, x;

  INLINE Step(u32 slab, int depth_tap, u32 index) : dy(first_output(slab, index / STEPS)), x(patch_start(dy)) {
    dy.at[3] = index % STEPS * ROWS, x.at[3] += dy.at[3] * H.stride, x.at[2] += depth_tap * D.dilation;
  }

  INLINE bool has_dy(int row) const { return dy.at[3] + row < H.out; }
  // Whether the x that goes with `count` rows from `first` on is more than padding.
  INLINE bool has_x(int first, int count) const {
    const int top = x.at[3] + first * H.stride;
    return top > -count * H.stride && top < H.size && u32(x.at[2]) < D.size;
  }
};

// Reads half of an operand for each channel: a column of two subtiles, whose pixels are `apart` columns from the next
// subtile's. A row in shared memory has COLUMNS columns, and what lies outside those is padding.
template <int COLUMNS>
INLINE void read(u32 (&to)[VECTOR], u32 row, const Strides& strides, int apart, int half, int column, bool exists) {
  u32 words[2][4];
#pragma unroll
  for (int i = 0; i < 2; i++) {
    const u32 mine = threadIdx.x % 4, first = 8 * half + 4 * i, image = mine % TILE_IMAGES + first % TILE_IMAGES;
    const int across = mine / TILE_IMAGES + first / TILE_IMAGES, at = across * apart + column;
    load_shared_if<2 * VECTOR>(words[i], exists && across < W.tile / 8 && u32(at) < COLUMNS,
                               row + 2 * (image * int(strides.n) + at * int(strides.axis[2])));
  }
#pragma unroll
  for (int v = 0; v < VECTOR; v++) to[v] = __byte_perm(words[0][v / 2], words[1][v / 2], v % 2 ? 0x7632 : 0x5410);
}

INLINE void slide(Gradients& window, u32 row, bool exists) {
  constexpr Strides strides = OUT_STRIDES;
#pragma unroll
  for (int i = 2 * VECTOR * WINDOW - 1; i >= 2 * VECTOR; i--)
    window[i / (2 * VECTOR)][i / VECTOR % 2][i % VECTOR] = window[i / (2 * VECTOR) - 1][i / VECTOR % 2][i % VECTOR];
#pragma unroll
  for (int half = 0; half < 2; half++)
    read<OUT_COLUMNS>(window[0][half], row, strides, 8, half, threadIdx.x % 32 / 4, exists);
}

INLINE void multiply(Accumulators& acc, const Gradients& window, u32 rows) {
  constexpr Strides strides = SOURCE_STRIDES;
#pragma unroll
  for (int y = 0; y < H.stride && y <= H_REACH; y++)
#pragma unroll
    for (int pair = 0; pair < PAIRS; pair++) {
      u32 x[4][VECTOR] = {};
#pragma unroll
      for (int i = 0; i < 4; i++) {
        const int first = 16 * pair + i % 2 * 8, column = first + threadIdx.x % 32 / 4;
        if (first < BAND_COLUMNS)
          read<SOURCE_COLUMNS>(x[i], rows + 2 * y * int(strides.axis[1]), strides, 8 * W.stride, i / 2,
                               column + W.origin - W.lead, column < BAND_COLUMNS);
      }
#pragma unroll
      for (int r = 0; r < H.taps; r++) {
        if (r * H.dilation % H.stride != y) continue;
        const auto& dy = window[r * H.dilation / H.stride];
#pragma unroll
        for (int v = 0; v < VECTOR; v++)
          mma<In>(acc[r][pair][v], {x[0][v], x[1][v], x[2][v], x[3][v]}, dy[0][v], dy[1][v]);
      }
    }
}

// Lays the diagonals out as [column of dy, tap, channel], and adds up the columns.
INLINE void store_partial(float* partial, int channels, const Accumulators& acc, float* products) {
  const int lane = threadIdx.x % 32;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * PAIRS; i++) {
    const int column = lane % 4 * 2 + i % 2;
    const u32 reach = i / 2 * 8 + lane / 4 - column * W.stride;
    if (reach > W_REACH || reach % W.dilation) continue;
    float* to = products + column * COLUMN_PITCH + reach / W.dilation * PRODUCT_PITCH + threadIdx.x / 32 * VECTOR;
#pragma unroll
    for (int r = 0; r < H.taps; r++) {
      Vector<float, VECTOR> run;
#pragma unroll
      for (int v = 0; v < VECTOR; v++) run.at[v] = acc[r][i / 4][v][i % 4];
      store_whole(to + r * W.taps * PRODUCT_PITCH, run);
    }
  }
  __syncthreads();
  for (u32 i = threadIdx.x; i < PLANE_TAPS * SLAB / VECTOR; i += THREADS) {
    const int tap = i % PLANE_TAPS, channel = i / PLANE_TAPS * VECTOR;
    float totals[VECTOR] = {};
#pragma unroll
    for (int column = 0; column < 8; column++) {
      const auto run = load_if<float, VECTOR>(true, products + column * COLUMN_PITCH + tap * PRODUCT_PITCH + channel);
#pragma unroll
      for (int v = 0; v < VECTOR; v++) totals[v] += run.at[v];
    }
#pragma unroll
    for (int v = 0; v < VECTOR; v++)
      if (channel + v < channels) partial[(channel + v) * TAPS + tap] = totals[v];
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    depthwise_slide_wgrad(const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  const u32 slab = blockIdx.x % SLABS, depth_tap = blockIdx.x / SLABS % D.taps, split = blockIdx.x / (SLABS * D.taps);
  const u32 first = u64(TILES) * STEPS * split / SPLITS, end = u64(TILES) * STEPS * (split + 1) / SPLITS;
  // A run that starts inside a tile first fills its window, with no x.
  const u32 begin = first - min(first % STEPS, u32(ceil_div(WINDOW - 1, ROWS)));
  wait_for_last_kernel();
  const In *x = moved(pointers.source, pointers.source_offset), *dy = moved(pointers.other, pointers.other_offset);
  const auto load = [&](u32 index) {
    const Step step(slab, depth_tap, index);
    char* stage = smem + index % STAGES * STAGE_BYTES;
    if (index < end && index >= first && step.has_x(0, ROWS))
      load_box<SourceBox, THREADS>(x, reinterpret_cast<In*>(stage), step.x);
    if (index < end && step.has_dy(0)) load_box<OutBox, THREADS>(dy, reinterpret_cast<In*>(stage + OUT_AT), step.dy);
    commit_copies();
  };
#pragma unroll 1
  for (u32 index = begin; index < begin + STAGES - 1; index++) load(index);

  Accumulators acc = {};
  Gradients window = {};
#pragma unroll 1
  for (u32 index = begin; index < end; index++) {
    constexpr Strides x_strides = SOURCE_STRIDES, dy_strides = OUT_STRIDES;
    const Step step(slab, depth_tap, index);
    const u32 stage = shared_address(smem) + index % STAGES * STAGE_BYTES + threadIdx.x / 32 * 2 * VECTOR;
    wait_for_copies<STAGES - 2>();
    __syncthreads();
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      slide(window, stage + OUT_AT + 2 * row * int(dy_strides.axis[1]), step.has_dy(row));
      if (index >= first && step.has_x(row, 1))
        multiply(acc, window, stage + 2 * row * H.stride * int(x_strides.axis[1]));
      if (row == 0) load(index + STAGES - 1);  // any earlier, the copies would hold up that row's reads
    }
  }
  let_next_kernel_start();
  store_partial(pointers.partials + (i64(split) * CHANNELS + slab * SLAB) * TAPS + depth_tap * PLANE_TAPS,
                CHANNELS - slab * SLAB, acc, reinterpret_cast<float*>(smem));
}
