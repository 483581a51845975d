// The tensor cores of sm_70, whose only shape is m8n8k4, and which have no ldmatrix. One instruction makes four
// products, one for each quad pair: four neighbouring lanes, and the four that are 16 further. Here those are the
// quarters of a square of 16 × 16 outputs.
#pragma once
#include "../shared/gemm.cuh"

// The first of the square's four rows, and of its four columns, that the lane's quad supplies.
INLINE int quad_row() { return threadIdx.x / 4 % 2 * 8 + threadIdx.x / 16 % 2 * 4; }
INLINE int quad_column() { return threadIdx.x / 8 % 2 * 8 + threadIdx.x / 16 % 2 * 4; }

// Adds 8 steps along K to a square. A lane has those of one row and one column of its quad's. If TRANSPOSED, it has all
// four rows and columns at step `lane % 4`, and again 4 steps further.
template <bool TRANSPOSED> INLINE void multiply_square(float* acc, const u32 (&a)[4], const u32 (&b)[4]) {
#define MMA(layouts)                                                                                               \
  asm volatile("mma.sync.aligned.m8n8k4." layouts                                                                  \
               ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, "                                     \
               "{%10, %11}, {%0, %1, %2, %3, %4, %5, %6, %7};"                                                     \
               : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3]), "+f"(acc[4]), "+f"(acc[5]), "+f"(acc[6]), \
                 "+f"(acc[7])                                                                                      \
               : "r"(a[i]), "r"(a[i + 1]), "r"(b[i]), "r"(b[i + 1]))
#pragma unroll
  for (int i = 0; i < 4; i += 2) {
    if constexpr (TRANSPOSED) MMA("col.row");
    else MMA("row.col");
  }
#undef MMA
}

// Moves a square's accumulators to where the two fragments of later GPUs have them, which is what epilogues take.
// Accumulator i of a lane is at row `quad_row() + (lane & 1) + (i & 2)` and, within the quad pair's 8 columns, at
// column `(i & 4) + (lane & 2) + (i & 1)`.
INLINE void to_later_layout(float* acc) {
  const int lane = threadIdx.x % 32, row = lane / 4, wanted = (row & 2) + (lane & 2) * 2;
  float moved[8] = {};
#pragma unroll
  for (int e = 0; e < 8; e++) {
    const int holder = row / 4 * 16 + e / 2 * 4 + lane % 2 * 2 + row % 2;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float value = __shfl_sync(~0u, acc[i + e % 2], holder);
      if (i == wanted) moved[e] = value;
    }
  }
#pragma unroll
  for (int e = 0; e < 8; e++) acc[e] = moved[e];
}
