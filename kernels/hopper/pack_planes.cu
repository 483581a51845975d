// Copies a channels-first dy that TMA cannot read into a matrix of [k] × [the pixels of all images].
#define COMPILED_SHAPES 1
#include "../include/overlap.cuh"
#include "../shared/gemm.cuh"
#include "constants.cuh"

struct PlanesCopy { FIELDS(PlanesCopy) };

struct PlanesPointers { FIELDS(PlanesPointers) };

extern "C" __global__ void __launch_bounds__(256) pack_planes(const PlanesPointers pointers) {
  constexpr PlanesCopy copy = SHAPE;
  const int pixel = blockIdx.x % BLOCKS_ACROSS * 256 + threadIdx.x, first = blockIdx.x / BLOCKS_ACROSS * CHANNELS;
  wait_for_last_kernel();
  let_next_kernel_start();
  if (pixel >= copy.pixels) return;
  const Element* from = moved(pointers.source, pointers.offset) + copy.source.of(row_place(copy.axes, pixel));
  Element read[CHANNELS];
#pragma unroll
  for (int i = 0; i < CHANNELS; i++) read[i] = from[min(first + i, copy.channels - 1) * copy.source.channel];
#pragma unroll
  for (int i = 0; i < CHANNELS; i++)
    if (first + i < copy.channels) pointers.to[i64(first + i) * copy.pitch + pixel] = read[i];
}
