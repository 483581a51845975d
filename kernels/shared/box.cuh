// Copies a box of a tensor to or from shared memory, without TMA. boxes.py describes the box, as a constant. A run is
// the neighbouring elements that one instruction moves.
#pragma once
#include "sm80.cuh"
#include "vectors.cuh"

struct Side { FIELDS(Side) };

struct Box {
  FIELDS(Box)

  __device__ constexpr int count(int side) const { return side == 4 ? sides[4].extent / run : sides[side].extent; }
  __device__ constexpr int count(int first, int end) const {
    return first == end ? 1 : count(first) * count(first + 1, end);
  }
  __device__ constexpr int spread(int threads, int side = 0) const {
    return count(side + 1, 5) <= threads ? side : spread(threads, side + 1);
  }
};

// The box of `Of`, with its tensor's sizes and strides.
#if DYNAMIC_SHAPES
#define PLACED_BOX const Box box = Of::placed()
#else
#define PLACED_BOX constexpr Box box = Of::box()
#endif

// A box's first n, c, d, h and w in its tensor.
struct Start { int at[5]; };

// An element's offsets from the box's first, in global and shared memory, and whether it lies inside the tensor.
struct Spot {
  i64 global;
  int shared;
  bool exists;

  template <int FIRST, int END> INLINE Spot moved_by(const Box& box, const Start& start, u32 index) const {
    Spot spot = *this;
#pragma unroll
    for (int a = END - 1; a >= FIRST; a--) {
      const Side& side = box.sides[a];
      const int step = (a == FIRST ? index : index % box.count(a)) * (a == 4 ? box.run : 1);
      const int at = start.at[side.axis] * side.scale + step;
      spot = {spot.global + step * side.stride, spot.shared + step * side.pitch, spot.exists && u32(at) < side.size};
      index /= box.count(a);
    }
    return spot;
  }
};

// Gives the address of the box's first element, which may lie outside the tensor. `Of::box()` is the box.
template <class Of, class T> INLINE T* corner_of(T* tensor, const Start& start) {
  PLACED_BOX;
#pragma unroll
  for (int a = 0; a < 5; a++) tensor += start.at[box.sides[a].axis] * box.sides[a].scale * box.sides[a].stride;
  return tensor;
}

// The runs of a box that one thread moves. The threads cover the sides after SPREAD and as many layers of SPREAD as
// they can, so that a thread's OUTER × STEPS runs lie at constant distances from its first.
template <class Of, int THREADS> struct ThreadRuns {
  static constexpr int SPREAD = Of::box().spread(THREADS), ALL_LAYERS = Of::box().count(SPREAD);
  static constexpr int INNER = Of::box().count(SPREAD + 1, 5), OUTER = Of::box().count(0, SPREAD);
  static constexpr int STEPS = ceil_div(ALL_LAYERS, THREADS / INNER), LAYERS = ceil_div(ALL_LAYERS, STEPS);
  u32 layer;
  Spot inner, first;

  INLINE ThreadRuns(const Start& start) : layer(threadIdx.x / INNER) {
    PLACED_BOX;
    inner = Spot{0, 0, true}.moved_by<SPREAD + 1, 5>(box, start, threadIdx.x % INNER);
    first = inner.moved_by<SPREAD, SPREAD + 1>(box, start, layer);
  }

  static INLINE bool is_idle() { return threadIdx.x >= LAYERS * INNER; }
  INLINE bool has_step(int j) const { return (j + 1) * LAYERS <= ALL_LAYERS || layer + j * LAYERS < ALL_LAYERS; }

  // The offsets of run (i, j) count from `first`.
  INLINE Spot spot(const Start& start, int i, int j) const {
    PLACED_BOX;
    SHAPE_CONSTANT Side side = box.sides[SPREAD];
    constexpr int STEP = LAYERS * (SPREAD == 4 ? Of::box().run : 1);
    const int at = start.at[side.axis] * side.scale + layer * (STEP / LAYERS);
    const Spot along{j * STEP * side.stride, j * STEP * side.pitch, inner.exists && u32(at + j * STEP) < side.size};
    return along.moved_by<0, SPREAD>(box, start, i);
  }
};

// Calls `visit(global, shared, exists)` for each run.
template <class Of, int THREADS, class T, class Visit>
INLINE void for_each_run(T* tensor, const Start& start, Visit visit) {
  using Runs = ThreadRuns<Of, THREADS>;
  constexpr int OUTER = Runs::OUTER, STEPS = Runs::STEPS;
  if (Runs::is_idle()) return;
  const Runs runs(start);
  T* mine = settled(corner_of<Of>(tensor, start) + runs.first.global);
#pragma unroll(OUTER* STEPS <= 36 ? OUTER : ceil_div(8, STEPS))
  for (int i = 0; i < OUTER; i++)
#pragma unroll(STEPS <= 36 ? STEPS : 8)
    for (int j = 0; j < STEPS; j++) {
      if (!runs.has_step(j)) break;
      const Spot spot = runs.spot(start, i, j);
      visit(mine + spot.global, runs.first.shared + spot.shared, spot.exists);
    }
}

// The least share of `count` that needs no more shares than `most` does.
__device__ constexpr int even_share(int count, int most) { return ceil_div(count, ceil_div(count, most)); }

// The threads share COUNT items. Each reads AT_ONCE before it writes any, so that their loads are in flight together.
// Spare threads repeat the last item: behind a branch, the compiler would make each load wait for the one before.
template <int COUNT, int THREADS, int AT_ONCE, class Read, class Write> INLINE void in_batches(Read read, Write write) {
  constexpr int EACH = ceil_div(COUNT, THREADS), BATCH = even_share(EACH, AT_ONCE);
#pragma unroll 1
  for (int first = 0; first < COUNT; first += BATCH * THREADS) {
    const auto index = [&](int i) { return min(first + i * THREADS + int(threadIdx.x), COUNT - 1); };
    decltype(read(0)) values[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; i++) values[i] = read(index(i));
#pragma unroll
    for (int i = 0; i < BATCH; i++) write(index(i), values[i]);
  }
}

// Gives zero unless `exists`. This is PTX so that a series of them has no branches, and stays in order.
INLINE u32 load_half_if(bool exists, const void* from) {
  u32 bits = 0;
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.u16 %0, [%1];}"
               : "+r"(bits)
               : "l"(from), "r"(int(exists))
               : "memory");
  return bits;
}

// Runs of 2 bytes are too small for cp.async. A thread loads up to AT_ONCE of them before it stores any.
template <class Of, int THREADS, int AT_ONCE>
INLINE void load_halves(const u16* tensor, u16* shared, const Start& start) {
  using Runs = ThreadRuns<Of, THREADS>;
  constexpr int OUTER = Runs::OUTER, STEPS = Runs::STEPS;
  constexpr int BATCH_STEPS = even_share(STEPS, AT_ONCE), BATCH_OUTER = even_share(OUTER, AT_ONCE / BATCH_STEPS);
  if (Runs::is_idle()) return;
  const Runs runs(start);
  tensor = settled(corner_of<Of>(tensor, start) + runs.first.global);
  shared += runs.first.shared;
#pragma unroll(OUTER* STEPS <= 2 * AT_ONCE ? OUTER : 1)
  for (int i = 0; i < OUTER; i += BATCH_OUTER)
#pragma unroll(STEPS <= 2 * AT_ONCE ? STEPS : 1)
    for (int j = 0; j < STEPS; j += BATCH_STEPS) {
      // Within a batch, only the first run of each i needs its address worked out.
      const auto for_each_in_batch = [&](auto visit) {
#pragma unroll
        for (int a = 0; a < BATCH_OUTER; a++) {
          const Spot first = runs.spot(start, i + a, j);
          const u16* from = settled(tensor + first.global);
#pragma unroll
          for (int b = 0; b < BATCH_STEPS; b++) {
            const Spot step = runs.spot(start, 0, b);
            const bool is_in_box = (OUTER % BATCH_OUTER == 0 || i + a < OUTER) && runs.has_step(j + b);
            visit(a * BATCH_STEPS + b, from + step.global, first.shared + step.shared, is_in_box,
                  runs.spot(start, i + a, j + b).exists);
          }
        }
      };
      u32 values[BATCH_OUTER * BATCH_STEPS];
      for_each_in_batch([&](int k, const u16* from, int, bool is_in_box, bool exists) {
        values[k] = load_half_if(is_in_box && exists, from);
      });
      for_each_in_batch([&](int k, const u16*, int to, bool is_in_box, bool) {
        if (is_in_box) shared[to] = values[k];
      });
    }
}

// Writes zeros for what lies outside the tensor. The caller commits the copies, and waits for them. Runs of 2 bytes
// pass through registers, of which the caller can spare SPARE_REGISTERS.
template <class Of, int THREADS, int SPARE_REGISTERS = 16, class T>
INLINE void load_box(const T* tensor, T* shared, const Start& start) {
  if constexpr (Of::box().run * sizeof(T) >= 4) {
    for_each_run<Of, THREADS>(tensor, start, [&](const T* from, int to, bool exists) {
      copy_async<Of::box().run * sizeof(T)>(shared_address(shared) + to * int(sizeof(T)), from, exists);
    });
  } else {
    static_assert(sizeof(T) == 2, "an element must have at least 2 bytes");
    load_halves<Of, THREADS, SPARE_REGISTERS>(reinterpret_cast<const u16*>(tensor), reinterpret_cast<u16*>(shared),
                                              start);
  }
}

template <class Of, int THREADS, class T> INLINE void store_box(T* tensor, const T* shared, const Start& start) {
  for_each_run<Of, THREADS>(tensor, start, [&](T* to, int from, bool exists) {
    const auto run = load_if<T, Of::box().run>(true, shared + from);
    if (exists) store_global(to, run);
  });
}

INLINE void finish_loads() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}
