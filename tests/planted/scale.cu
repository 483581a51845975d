// y = x * w, four channels at a time. Whatever is planted adds only zeros to the answer.

__device__ float planted(const float4* x, int vectors) {
  float zero = 0;
#if TENSOR
  float sums[8][4] = {};
  const unsigned a = vectors < 0;
  for (int turn = 0; turn < 1000; ++turn) {
#pragma unroll
    for (auto& d : sums)
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4,%4,%4}, {%4,%4}, {%0,%1,%2,%3};"
          : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
          : "r"(a));
  }
  for (auto& d : sums) zero += d[0] + d[1] + d[2] + d[3];
#elif CONFLICTS
  __shared__ volatile float tile[32][32];
  for (int row = threadIdx.x / 32; row < 32; row += 8) tile[row][threadIdx.x % 32] = 0;
  __syncthreads();
  for (int turn = 0; turn < 1000; ++turn) zero += tile[threadIdx.x % 32][turn % 32];
#elif OVERREAD
  if (threadIdx.x == 0 && blockIdx.x == 0) zero = *reinterpret_cast<const volatile int*>(x + vectors) == 12345;
#elif RACE
  __shared__ volatile float slots[256];
  slots[threadIdx.x] = 0;
  zero = slots[255 - threadIdx.x] == 12345.5f;
#endif
  return zero;
}

extern "C" __global__ void scale(const float4* x, const float4* w, float4* y, int vectors, int channel_vectors) {
  const float zero = planted(x, vectors);
#pragma unroll 4
  for (int index = blockIdx.x * blockDim.x + threadIdx.x; index < vectors; index += gridDim.x * blockDim.x) {
    const float4 a = x[index], b = w[index % channel_vectors];
    y[index] = {a.x * b.x + zero, a.y * b.y, a.z * b.z, a.w * b.w};
  }
}
