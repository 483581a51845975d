// The operands of one K step of 16 terms, for every input type. They are laid out as for a 16-bit mma, in which a
// register holds a pair of neighbours along K. A pair of a 32-bit type takes PARTS registers instead:
//
//   tf32   2, one for each neighbour. The step is two mma of 8 terms.
//   fp32   3, with the bf16 parts of both neighbours. The step is six mma.
#pragma once
#include "../shared/bf16_parts.cuh"

constexpr bool IS_WIDE = sizeof(In) == 4, IS_TF32 = PARTS == 2;
static_assert(sizeof(In) == 2 ? PARTS == 1 : IS_WIDE && (IS_TF32 || PARTS == 3), "no fragments for this type");

INLINE void parts_of(float first, float second, u32 (&parts)[PARTS]) {
  if constexpr (IS_TF32) parts[0] = round_to_tf32(first), parts[PARTS - 1] = round_to_tf32(second);
  else split_pair(first, second, parts);
}

// 16 × 16 elements: the A operand, or the B operands of two mma side by side.
struct Fragment {
  u32 at[PARTS][4];

  INLINE void set(int index, float first, float second) {
    u32 parts[PARTS];
    parts_of(first, second, parts);
#pragma unroll
    for (int part = 0; part < PARTS; part++) at[part][index] = parts[part];
  }
};

// The B operand of 8 columns.
struct Columns { Pair<u32> at[PARTS]; };

INLINE Columns columns_of(const Fragment& both, int half) {
  Columns columns;
#pragma unroll
  for (int part = 0; part < PARTS; part++) columns.at[part] = {both.at[part][2 * half], both.at[part][2 * half + 1]};
  return columns;
}

// Adds a step's products to four accumulators. A half step has only the first half of each operand's registers.
INLINE void multiply(float* acc, const Fragment& a, const Columns& b, bool is_half = false) {
  const auto product = [&](auto type, float* to, int i, int j) {
    is_half ? mma_half<decltype(type)>(to, a.at[i][0], a.at[i][1], b.at[j].first)
            : mma<decltype(type)>(to, a.at[i], b.at[j].first, b.at[j].second);
  };
  if constexpr (PARTS == 1) {
    product(In{}, acc, 0, 0);
  } else if constexpr (PARTS == 3) {
    float sums[4] = {};  // tensor cores truncate as they add, so they never see the long sum
    for_each_product<PARTS>([&](int i, int j, bool) { product(bf16{}, sums, i, j); });
#pragma unroll
    for (int i = 0; i < 4; i++) acc[i] += sums[i];
  } else {
#pragma unroll
    for (int part = 0; part < (is_half ? 1 : PARTS); part++)
      mma<tf32>(acc, a.at[part], b.at[part].first, b.at[part].second);
  }
}
