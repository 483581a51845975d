// Depthwise fprop and dgrad on tensor cores, with no transposes. A block computes one tile, which is cut into subtiles
// of ROWS × COLUMNS outputs (the config's `post`). A warp takes 16 subtiles of WARP_CHANNELS channels, one in each row
// of the mma, so that an input row is loaded once for all the filter rows that use it.
//
// A 32-bit word holds two channels of a pixel if channels come last, and otherwise two pixels of a channel. A fragment
// is four words of a row. A filter row is a banded (Toeplitz) matrix, which maps BAND input fragments to one output
// fragment. An axis that one tile covers is kept in shared memory without its padding, so loads check their bounds.
//
// A subtile lies in one plane. The mainloop runs once for each depth tap, and the patch always has its depth padding.
#include "blocks.cuh"

constexpr int LOAD_WORDS = CHANNELS_LAST ? 4 : 1, WARP_CHANNELS = CHANNELS_LAST ? 8 : 1;
constexpr int WORD_COLUMNS = CHANNELS_LAST ? 1 : 2, FRAGMENT_COLUMNS = 4 * WORD_COLUMNS,
              COLUMNS = FRAGMENTS * FRAGMENT_COLUMNS;
constexpr int SUBTILES_H = H.tile / ROWS, PLANES = D.tile * TILE_IMAGES,
              SUBTILES = PLANES * SUBTILES_H * (W.tile / COLUMNS);
constexpr int READ_FRAGMENTS = FRAGMENTS + BAND - 1, CHANNEL_WARPS = SLAB / WARP_CHANNELS;
constexpr int FILTER_ROWS = D.taps * H.taps;
constexpr int REACH = (W.taps - 1) * W.dilation, SLOTS = REACH + WORD_COLUMNS + 1, SLOT_BYTES = CHANNELS_LAST ? 32 : 4;
static_assert(IS_PLAIN && D.stride * D.divisor == 1,
              "strips needs 16-bit inputs, unit strides and no channel multiplier");
static_assert(H.tile % ROWS == 0 && W.tile % COLUMNS == 0 && SLAB % WARP_CHANNELS == 0,
              "subtiles must divide the tile");
static_assert(THREADS == 32 * ceil_div(SUBTILES, 16) * CHANNEL_WARPS, "warps must cover the tile once");
static_assert(BAND_START <= W.origin && W.origin + REACH <= BAND_START + (BAND - 1) * FRAGMENT_COLUMNS,
              "the band must cover a filter row");
static_assert((BAND_START - W.lead) % WORD_COLUMNS == 0 &&
                  (SOURCE_STRIDES.n | SOURCE_STRIDES.axis[0] | SOURCE_STRIDES.axis[1]) % (2 * LOAD_WORDS) == 0,
              "a lane's loads must be aligned");
static_assert(box_bytes<SourceBox, In>() <= WEIGHTS_AT && WEIGHTS_AT % 16 == 0,
              "aligned weights must follow the patch");
static_assert(WEIGHTS_AT + CHANNEL_WARPS * FILTER_ROWS * SLOTS * SLOT_BYTES <= SHARED_BYTES,
              "the weights must fit in shared memory");
static_assert(box_bytes<OutBox, Out>() <= SHARED_BYTES, "the output tile must fit in shared memory");

using Accumulators = float[ROWS][FRAGMENTS][LOAD_WORDS][4];
using Band = u32[BAND][4];

// The lane's first output in a subtile, counted from the block's. Subtiles past the last repeat the first.
INLINE Start subtile_first_output(u32 subtile, int channel) {
  if (subtile >= SUBTILES) subtile = 0;
  const int left = subtile / (PLANES * SUBTILES_H) * COLUMNS + threadIdx.x % 4 * WORD_COLUMNS;
  const int depth = subtile % D.tile, image = subtile / D.tile % TILE_IMAGES;
  return {{image, channel, depth, int(subtile / PLANES % SUBTILES_H * ROWS), left}};
}

// Writes the entries of the banded matrices. There is a slot for each warp's channels, filter row, and distance from an
// output to an input word. It holds [2 channels of a word, LOAD_WORDS] words if channels come last, and otherwise one
// word. The last slot of a filter row is zero, and stands for all other distances.
INLINE void stage_weights(const In* filters, int first_filter, u32* slots) {
  constexpr int HALVES = CHANNELS_LAST ? 8 : 2;
  const u16* from = reinterpret_cast<const u16*>(filters) + first_filter * TAPS;
  const auto read = [&](u32 i) {
    const int channel = i / (FILTER_ROWS * SLOTS) * WARP_CHANNELS;
    Vector<u32, HALVES> halves;
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const u32 reach = i % SLOTS + (CHANNELS_LAST ? 0 : half - 1), filter = channel + (CHANNELS_LAST ? half : 0);
      const int tap = i / SLOTS % FILTER_ROWS * W.taps + reach / W.dilation;
      const bool exists =
          reach <= REACH && reach % W.dilation == 0 && (CHANNELS % SLAB == 0 || first_filter + filter < CHANNELS);
      halves.at[half] =
          exists ? (from + channel * TAPS + (FLIPPED ? TAPS - 1 - tap : tap))[CHANNELS_LAST ? half * TAPS : 0] : 0;
    }
    return halves;
  };
  in_batches<CHANNEL_WARPS * FILTER_ROWS * SLOTS, THREADS, 24 / HALVES>(
      read, [&](int i, const Vector<u32, HALVES>& halves) {
        const u32* at = halves.at;
        if constexpr (CHANNELS_LAST) {
          store_whole<u32, 4>(slots + 8 * i, {at[0], at[2], at[4], at[6]});
          store_whole<u32, 4>(slots + 8 * i + 4, {at[1] << 16, at[3] << 16, at[5] << 16, at[7] << 16});
        } else {
          slots[i] = at[0] | at[1] << 16;
        }
      });
}

INLINE u32 zeros(const char* smem) { return shared_address(smem) + WEIGHTS_AT + (SLOTS - 1) * SLOT_BYTES; }

// The address of the lane's words in fragment i of the first filter row's band.
INLINE u32 band_address(const char* smem, int channel, int i) {
  const int word = 4 * i + threadIdx.x % 4, output = threadIdx.x % 32 / 4;
  const u32 slot =
      min(u32((word + 1) * WORD_COLUMNS - 1 - output * WORD_COLUMNS / 2 + BAND_START - W.origin), u32(SLOTS - 1));
  const int bytes =
      (channel / WARP_CHANNELS * FILTER_ROWS * SLOTS + slot) * SLOT_BYTES + (CHANNELS_LAST ? output % 2 * 16 : 0);
  return settled(shared_address(smem) + WEIGHTS_AT + bytes);
}

__device__ constexpr bool is_padding(int fragment) {
  const int left = BAND_START + fragment * FRAGMENT_COLUMNS;
  return W.tile == COLUMNS && W.tiles == 1 && (left + FRAGMENT_COLUMNS <= 0 || left >= W.size);
}

INLINE void load_words(u32 (&to)[4], u32 address) {
  load_shared_if<4 * LOAD_WORDS>(to, true, address);
  // mma needs these words in other registers. Multiplying by 1 moves them once, where ptxas would copy at each use.
#pragma unroll
  for (int word = 0; word < LOAD_WORDS && CHANNELS_LAST; word++) to[word] *= gridDim.y;
}

// Loads the lane's words of one fragment of input row y, in the subtile that starts at `address`.
INLINE void load_input(u32 (&to)[4], const char* smem, u32 address, const Start& subtile, int y, int fragment) {
  constexpr Strides strides = SOURCE_STRIDES;
  const int down = y + H.origin - H.lead, across = BAND_START + fragment * FRAGMENT_COLUMNS - W.lead;
  const bool has_row =
      H.tiles != 1 || (down >= 0 && down + H.tile - ROWS < H.size) || u32(subtile.at[3] + down) < H.size;
  const bool has_column = W.tiles != 1 || (across >= 0 && across + W.tile - COLUMNS + FRAGMENT_COLUMNS <= W.size) ||
                          u32(subtile.at[4] + across) < W.size;
  const int bytes = 2 * int(down * strides.axis[1] + across * strides.axis[2]);
  load_words(to, has_row && has_column ? address + bytes : zeros(smem));
}

INLINE void add_row(float (&acc)[FRAGMENTS][LOAD_WORDS][4], const u32 (&words)[READ_FRAGMENTS][2][4],
                    const Band& band) {
#pragma unroll
  for (int pair = 0; pair < BAND; pair += 2)
#pragma unroll
    for (int j = 0; j < FRAGMENTS; j++) {
      const int i = pair + is_padding(j), at = j + i;
      if (i >= BAND) continue;
      const bool has_two = i + 1 < BAND && !is_padding(at + 1);
#pragma unroll
      for (int u = 0; u < LOAD_WORDS; u++) {
        if (has_two)
          mma<In>(acc[j][u], {words[at][0][u], words[at][1][u], words[at + 1][0][u], words[at + 1][1][u]}, band[i][u],
                  band[i + 1][u]);
        else if (!is_padding(at)) mma_half<In>(acc[j][u], words[at][0][u], words[at][1][u], band[i][u]);
      }
    }
}

// Adds the products of one depth tap. `inputs` and `weights` are the lane's addresses for that tap.
INLINE void add_plane(const char* smem, const Start (&subtiles)[2], const u32 (&inputs)[2], const u32 (&weights)[BAND],
                      Accumulators& acc) {
  Band bands[H.taps];
#pragma unroll
  for (int y = 0; y < ROWS + (H.taps - 1) * H.dilation; y++) {
    if (y % H.dilation >= ROWS) continue;
    u32 words[READ_FRAGMENTS][2][4] = {};
#pragma unroll
    for (int i = 0; i < 2 * READ_FRAGMENTS; i++)
      if (!is_padding(i / 2)) load_input(words[i / 2][i % 2], smem, inputs[i % 2], subtiles[i % 2], y, i / 2);
#pragma unroll
    for (int row = ROWS - 1; row >= 0; row--) {
      const int r = (y - row) / H.dilation;
      if (y < row || (y - row) % H.dilation || r >= H.taps) continue;
#pragma unroll
      for (int i = 0; i < BAND && row == 0; i++) load_words(bands[r][i], weights[i] + r * SLOTS * SLOT_BYTES);
      add_row(acc[row], words, bands[r]);
    }
  }
}

INLINE void mainloop(const char* smem, const Start (&subtiles)[2], Accumulators& acc) {
  constexpr int TAP_BYTES = 2 * D.dilation * SOURCE_STRIDES.axis[0];
  u32 inputs[2], weights[BAND];
#pragma unroll
  for (int i = 0; i < 2; i++)
    inputs[i] = settled(shared_address(smem) + 2 * int(offset_of(SOURCE_STRIDES, subtiles[i])));
#pragma unroll
  for (int i = 0; i < BAND; i++) weights[i] = band_address(smem, subtiles[0].at[1], i);
#pragma unroll 1
  for (int t = 0; t < D.taps; t++) {
    add_plane(smem, subtiles, inputs, weights, acc);
#pragma unroll
    for (u32& address : inputs) address += TAP_BYTES;
#pragma unroll
    for (u32& address : weights) address += H.taps * SLOTS * SLOT_BYTES;
  }
}

// The epilogue, into shared memory. `half` says which of the lane's two subtiles this is, and `by_channel` has the
// biases.
INLINE void stage_outputs(const Pointers& pointers, const Start& block, const Start& subtile, int half,
                          const Accumulators& acc, const Math (&by_channel)[WARP_CHANNELS], Out* staged) {
  constexpr int RUN = 2 * LOAD_WORDS * sizeof(Out) > 16 ? 16 / sizeof(Out) : 2 * LOAD_WORDS;
  constexpr int TOGETHER = CHANNELS_LAST ? RUN : 1;  // channels
  staged += int(offset_of(OUT_STRIDES, subtile));
#pragma unroll
  for (int i = 0; i < ROWS * FRAGMENTS * 2 * LOAD_WORDS; i += RUN) {
    const int row = i / (FRAGMENTS * 2 * LOAD_WORDS), j = i / (2 * LOAD_WORDS) % FRAGMENTS,
              first = i % (2 * LOAD_WORDS);
    const auto step = [&](int e) {
      return Start{{0, CHANNELS_LAST ? e : 0, 0, row, j * FRAGMENT_COLUMNS + (CHANNELS_LAST ? 0 : e)}};
    };
    const auto output = [&](int e) { return subtile + step(e); };
    float run[RUN];
    Math biases[RUN], residuals[RUN] = {};
#pragma unroll
    for (int e = 0; e < RUN; e++) {
      run[e] = acc[row][j][(first + e) / 2][2 * half + e % 2];
      biases[e] = by_channel[(first + e) % WARP_CHANNELS];
      if (e % TOGETHER == 0) load_residuals<TOGETHER>(residuals + e, pointers, block + output(first + e));
    }
    const bool has_row = H.varies || H.tile - ROWS + row < H.out || output(0).at[3] < H.out;
    const bool has_column =
        W.varies || W.tile - COLUMNS + (j + 1) * FRAGMENT_COLUMNS <= W.out || output(0).at[4] < W.out;
    if (has_row && has_column)
      store_whole(staged + offset_of(OUT_STRIDES, step(first)), apply_epilogue(run, biases, residuals));
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    depthwise_strips(GIVEN const __grid_constant__ Pointers pointers) {
  extern __shared__ __align__(128) char smem[];
  const int warp = threadIdx.x / 32, channel = warp % CHANNEL_WARPS * WARP_CHANNELS,
            subtile = warp / CHANNEL_WARPS * 16 + threadIdx.x % 32 / 4;
  const Start block = block_first_output(),
              subtiles[2] = {subtile_first_output(subtile, channel), subtile_first_output(subtile + 8, channel)};
  wait_for_last_kernel();
  load_box<SourceBox, THREADS, LOADING_REGISTERS>(moved(pointers.source, pointers.source_offset),
                                                  reinterpret_cast<In*>(smem), patch_start(block));
  stage_weights(pointers.other, block.at[1], reinterpret_cast<u32*>(smem + WEIGHTS_AT));
  finish_loads();

  Accumulators acc = {};
  mainloop(smem, subtiles, acc);
  Math biases[WARP_CHANNELS];
#pragma unroll
  for (int i = 0; i < WARP_CHANNELS; i++) biases[i] = bias_of(pointers, block.at[1] + channel + i);
  __syncthreads();  // the output tile overwrites the patch
#pragma unroll
  for (int half = 0; half < 2; half++)
    if (subtile + 8 * half < SUBTILES)
      stage_outputs(pointers, block, subtiles[half], half, acc, biases, reinterpret_cast<Out*>(smem));
  __syncthreads();
  store_box<OutBox, THREADS>(moved(pointers.out, pointers.out_offset), reinterpret_cast<Out*>(smem), block);
}
