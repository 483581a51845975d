// wgrad on mma.sync: [k] × [pixels] times [pixels] × [taps × c].
//
// A block computes TILE_M filters × TILE_N columns over its share of the pixels (split-K), and ../shared/parts.cuh
// stores its accumulators. A stage holds DEPTH pixels of dy and of x, channels last, so fragments are transposed as
// they are read.
#include "pipeline.cuh"
#include "../shared/parts.cuh"

constexpr int DEPTH = STEP_BYTES / sizeof(Fed);

struct WgradShape { FIELDS(WgradShape) };

struct WgradPointers { FIELDS(WgradPointers) };

// DEPTH pixels of WIDTH channels in shared memory.
template <int WIDTH> struct Slab {
  static constexpr int PITCH = WIDTH * sizeof(Fed) + PADDING_BYTES, BYTES = DEPTH * PITCH;
  static constexpr int VECTORS = WIDTH / ELEMENTS, PIXELS_AT_ONCE = THREADS / VECTORS, COPIES = DEPTH / PIXELS_AT_ONCE;
  static_assert(THREADS % VECTORS == 0 && DEPTH % PIXELS_AT_ONCE == 0, "the threads must divide the slab evenly");
  static_assert(PITCH % 16 == 0, "cp.async and ldmatrix need rows that are aligned to 16 bytes");

  INLINE static int my_channel() { return threadIdx.x % VECTORS * ELEMENTS; }
  INLINE static int my_pixel(int copy) { return threadIdx.x / VECTORS + copy * PIXELS_AT_ONCE; }
  INLINE static u32 my_address(char* slab, int copy) {
    return shared_address(slab) + my_pixel(copy) * PITCH + my_channel() * sizeof(Fed);
  }

  // Reads 16 channels × one slice, as four blocks of 8 channels × half a slice. With ACROSS, channels change fastest.
  template <bool ACROSS> INLINE static void read(u32 (&to)[4], char* slab, int channel, int slice) {
    constexpr int PER_WORD = 4 / sizeof(Fed);
    const int lane = threadIdx.x % 32;
    const auto block = [&](int i) {
      return slab + (2 * slice + (ACROSS ? i / 2 : i % 2)) * 4 * PER_WORD * PITCH +
             (channel + (ACROSS ? i % 2 : i / 2) * 8) * sizeof(Fed);
    };
    if constexpr (IS_VOLTA) {
      const char* first = slab + (8 * slice + lane % 4) * PITCH + 2 * (channel + (ACROSS ? quad_row() : quad_column()));
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Pair<u32> words = *reinterpret_cast<const Pair<u32>*>(first + 2 * i * PITCH);
        to[i] = words.first, to[i + 1] = words.second;
      }
    } else if constexpr (sizeof(Fed) == 2) {
      load_matrices<true>(to, shared_address(block(lane / 8)) + lane % 8 * PITCH);
    } else {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        Vector<Fed, PER_WORD> word;
#pragma unroll
        for (int e = 0; e < PER_WORD; e++)
          word.at[e] = reinterpret_cast<Fed*>(block(i) + (lane % 4 * PER_WORD + e) * PITCH)[lane / 4];
        to[i] = reinterpret_cast<u32&>(word);
      }
    }
  }
};
using Dy = Slab<TILE_M>;
using X = Slab<TILE_N>;
static_assert(Dy::BYTES + X::BYTES <= STAGE_BYTES, "the operands overflow their stage");

struct Loader {
  static constexpr bool TRANSPOSED = true;
  const WgradShape& shape;
  const Fed *dy, *x;
  Place tap_offset;
  bool has_filter, has_column;
  int pixel, end;

  INLINE Loader(const WgradShape& shape, const WgradPointers& pointers, int group, int filter, int column, int pixel,
                int end)
      : shape(shape), pixel(pixel), end(end) {
    const GemmShape& p = shape.gemm;
    filter += Dy::my_channel(), column += X::my_channel();
    const int channel = shape.parts.chunk.peel(column);
    tap_offset = tap_place(p.axes, column);
    has_filter = filter < shape.dy_width, has_column = tap_offset.n == 0;
#pragma unroll
    for (int a = 0; a < 3; a++) tap_offset.at[a] *= p.axes[a].step;
    dy = moved(pointers.dy, pointers.dy_offset) + group * shape.dy_width + filter;
    x = moved(pointers.x, pointers.x_offset) + group * p.width + channel + p.source.of(tap_offset);
  }

  INLINE void advance() { pixel += DEPTH; }

  INLINE void fetch_a(char* stage) const {
#pragma unroll
    for (int i = 0; i < Dy::COPIES; i++) {
      const int row = pixel + Dy::my_pixel(i);
      copy_async(Dy::my_address(stage, i), dy + row * shape.dy_pixel_stride, has_filter && row < end);
    }
  }

  INLINE void fetch_b(char* stage) const {
    const GemmShape& p = shape.gemm;
#pragma unroll
    for (int i = 0; i < X::COPIES; i++) {
      const int row = pixel + X::my_pixel(i);
      const Place start = corner(p.axes, row_place(p.axes, row));
      bool exists = has_column && row < end;
#pragma unroll
      for (int a = 0; a < 3; a++) exists &= is_inside(p.axes[a], start.at[a] + tap_offset.at[a]);
      copy_async(X::my_address(stage + Dy::BYTES, i), x + p.source.of(start), exists);
    }
  }

  INLINE void read(Fragments& to, char* stage, int slice) const {
#pragma unroll
    for (int i = 0; i < BANDS; i++) Dy::read<true>(to.a[i], stage, first_row() + 16 * i, slice);
#pragma unroll
    for (int i = 0; i < WARP_N / 16; i++) X::read<false>(to.b[i], stage + Dy::BYTES, first_column() + 16 * i, slice);
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    mma_wgrad(GIVEN const __grid_constant__ WgradShape given, const __grid_constant__ WgradPointers pointers) {
  extern __shared__ __align__(128) char memory[];
  const WgradShape& shape = SHAPE;
  const Parts& parts = shape.parts;
  // Tiles change fastest, so that blocks running together find their pixels in L2.
  int part = blockIdx.x, group = parts.tiles.peel(part);
  const int column = parts.tiles_across.peel(group) * TILE_N, filter = parts.tiles_down.peel(group) * TILE_M;
  const int each = shape.split.divide(parts.steps.value + shape.split.value - 1), first = part * each;
  const int steps = min(each, parts.steps.value - first);

  wait_for_last_kernel();
  Loader loader(shape, pointers, group, filter, column, first * DEPTH, min((first + steps) * DEPTH, shape.gemm.rows));
  Accumulators acc = {};
  mainloop(loader, memory, steps, acc);
  if (!COMPILED_SHAPES || parts.most > 1) let_next_kernel_start();
#pragma unroll
  for (int band = 0; band < BANDS; band++)
    parts.store<WARP_N>(pointers.workspace, pointers.dw, part, group, filter + first_row() + 16 * band,
                        column + first_column(), acc[band]);
}
