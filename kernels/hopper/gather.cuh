// The gathering producer, for what TMA cannot bring into wgmma's layout. Its threads load a tensor of any layout in
// place, and store the same swizzled rows that TMA's im2col mode would. On the way they round tf32, or split fp32 into
// bf16 parts. A team of TEAM threads fills one stage. It starts its loads before the stage is free.
#pragma once
#include "pipeline.cuh"

struct Gather { FIELDS(Gather) };

// A team's registers for ROWS rows of BYTES. A unit is the neighbouring elements of a row that one thread stores at
// once, and one load takes LOADED of them. With ALONG_ROW, a warp's lanes take the units of a row, and not the rows.
template <int ROWS, int BYTES, int LOADED, bool ALONG_ROW> struct Gathered {
  static constexpr int WIDTH = BYTES / sizeof(Fed), ELEMENTS = LOADED > 1 ? LOADED : 16 / sizeof(Fed);
  static constexpr int ALL_UNITS = ROWS * WIDTH / ELEMENTS, UNITS = ceil_div(ALL_UNITS, TEAM);
  static_assert(LOADED == 1 || LOADED * sizeof(In) == 16, "a load takes one element or 16 bytes");

  u32 words[UNITS > 0 ? UNITS : 1][LOADED > 1 ? 4 : ELEMENTS];

  template <class Work> INLINE static void for_each_unit(Work work) {
    constexpr u32 LANES = ALONG_ROW || ROWS == 0 ? WIDTH / ELEMENTS : ROWS;
    const u32 thread = threadIdx.x % TEAM;
#pragma unroll
    for (int i = 0; i < UNITS; i++) {
      // Written so that the compiler sees which units have the same row.
      const u32 fast = (thread + i * TEAM % LANES) % LANES,
                slow = (thread + i * TEAM % LANES) / LANES + i * TEAM / LANES;
      if ((i + 1) * TEAM <= ALL_UNITS || thread + i * TEAM < ALL_UNITS)
        work(i, ALONG_ROW ? slow : fast, (ALONG_ROW ? fast : slow) * ELEMENTS);
    }
  }

  // Starts to load a group's elements from `first` on, in the GEMM's rows from `top` on, for one tap.
  INLINE void load(const Gather& g, const In* group, int top, const Place& tap, int first) {
    for_each_unit([&](int i, int row, int element) {
      Place at = corner(g.axes, row_place(g.axes, top + row));
      bool has_pixel = at.n < g.n && tap.n == 0;
#pragma unroll
      for (int a = 0; a < 3; a++)
        if (a < 3 - g.fold) has_pixel &= is_inside(g.axes[a], at.at[a] += tap.at[a] * g.axes[a].step);
      const In* pixel = group + g.strides.of(at) + (g.fold ? 0 : (first + element) * g.strides.channel);
      asm("" : "+l"(pixel));  // or else the compiler keeps every element's address in registers of its own
#pragma unroll
      for (int e = 0; e < ELEMENTS; e += LOADED) {
        int rest = first + element + e;
        if (!g.fold) {
          const bool exists = has_pixel && (g.channels.value % WIDTH ? rest : first) < g.channels.value;
          load_if<LOADED * sizeof(In)>(&words[i][e], exists, pixel + e * g.strides.channel);
          continue;
        }
        const int channel = g.channels.peel(rest);
        Place offset{};
        bool exists = has_pixel;
#pragma unroll
        for (int a = 2; a >= 0; a--)
          if (a >= 3 - g.fold)
            exists &= is_inside(g.axes[a], at.at[a] + (offset.at[a] = g.axes[a].taps.peel(rest) * g.axes[a].step));
        load_if<LOADED * sizeof(In)>(&words[i][e], exists && rest == 0,
                                     pixel + g.strides.of(offset) + channel * g.strides.channel);
      }
    });
  }

  // Stores the rows in a swizzled buffer, from its row `top` on. The buffers of bf16 parts are `part_bytes` apart.
  INLINE void store(char* buffer, int top, int part_bytes) const {
    using Unit = Vector<u32, ELEMENTS * sizeof(Fed) / 4>;
    for_each_unit([&](int i, int row, int element) {
      const u32* in = words[i];
      Unit units[OPERAND_PARTS];
#pragma unroll
      for (int j = 0; j < sizeof(Unit) / 4; j++) {
        u32 parts[OPERAND_PARTS];
        if constexpr (OPERAND_PARTS > 1) split_pair(__uint_as_float(in[2 * j]), __uint_as_float(in[2 * j + 1]), parts);
        else if constexpr (sizeof(In) == 4) parts[0] = round_to_tf32(__uint_as_float(in[j]));
        else parts[0] = LOADED > 1 ? in[j] : __byte_perm(in[2 * j], in[2 * j + 1], 0x5410);
#pragma unroll
        for (int part = 0; part < OPERAND_PARTS; part++) units[part].at[j] = parts[part];
      }
      const u32 start = (top + row) * BYTES, at = start + (element * sizeof(Fed) ^ start / 128 % (BYTES / 16) * 16);
#pragma unroll
      for (int part = 0; part < OPERAND_PARTS; part++)
        *reinterpret_cast<Unit*>(buffer + part * part_bytes + at) = units[part];
    });
  }
};

// A box of the source: ROWS rows, and the halo that the taps of the innermost axis need after them.
template <int ROWS> struct GatheredBox {
  Gathered<ROWS, ROW_BYTES, X_LOADED, X_ALONG_ROW> rows;
  Gathered<BOX_ROWS - ROWS, ROW_BYTES, X_LOADED, X_ALONG_ROW> halo;

  INLINE void load(const In* x, int group, int top, const Place& tap, int chunk) {
    SHAPE_CONSTANT Gather g = X_GATHER;
    x += group * g.channels.value * g.strides.channel;
    rows.load(g, x, top, tap, chunk * CHUNK), halo.load(g, x, top + ROWS, tap, chunk * CHUNK);
  }
  INLINE void store(char* buffer, int part_bytes) const {
    rows.store(buffer, 0, part_bytes), halo.store(buffer, ROWS, part_bytes);
  }
};

// Tells the consumers that this warp has stored its share of a stage.
INLINE void finish_gathering(Shared shared, Role me, int stage) {
  fence_async_proxy();
  __syncwarp();
  if (me.lane == 0) mbarrier_arrive(shared.full(stage));
}
