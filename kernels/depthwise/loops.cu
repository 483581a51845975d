// Depthwise fprop and dgrad whose loops over the taps have their lengths only at run time. It uses no shared memory,
// as the size of a patch is not known either. A thread computes VECTOR channels of a strip, which is STRIP outputs
// along the last of the axes. loops.py makes that the height where there is one, so that a warp reads whole rows.
#include "constants.cuh"
#include "../include/epilogue.cuh"
#include "../include/overlap.cuh"
#include "../shared/vectors.cuh"

struct LoopAxis {
  FIELDS(LoopAxis)

  // Gives the position in the source that an output and a tap read, and whether there is one.
  INLINE bool reads(int output, int tap, int& at) const {
    const int position = output * stride + origin + tap * dilation;
    at = max(position, 0);
    return divisor.peel(at) == 0 && position >= 0 && at < size;
  }
};

struct Loops { FIELDS(Loops) };

struct LoopPointers { FIELDS(LoopPointers) };

constexpr int CHUNK = 4;                                      // taps that share their loads
constexpr int FILTERS_PER_OUTPUT = FLIPPED ? MULTIPLIER : 1;  // how many filters contribute to one output channel
static_assert(VECTOR == 1 || (CHANNELS_LAST && MULTIPLIER == 1), "a vector is neighbouring channels in every tensor");

using Accumulators = float[STRIP][VECTOR];

INLINE void accumulate(float (&acc)[VECTOR], const Vector<In, VECTOR>& input, const Vector<float, VECTOR>& weight) {
#pragma unroll
  for (int v = 0; v < VECTOR; v++) acc[v] += widen(input.at[v]) * weight.at[v];
}

// These add all taps along the strip's axis. With unit steps, neighbouring outputs and taps share their inputs.
INLINE void add_sliding(const Loops& p, const In* line, const float* weights, int first, Accumulators& acc) {
  const LoopAxis& axis = p.axes[2];
#pragma unroll 1
  for (int tap = 0; tap < axis.taps; tap += CHUNK) {
    const int start = first + axis.origin + tap, left = axis.taps - tap;
    const In* from = settled(line + start * axis.source_stride);
    Vector<In, VECTOR> inputs[STRIP + CHUNK - 1];
    Vector<float, VECTOR> chunk[CHUNK];
#pragma unroll
    for (int i = 0; i < STRIP + CHUNK - 1; i++, from += axis.source_stride)
      inputs[i] = load_if<In, VECTOR>(u32(start + i) < axis.size && i - STRIP + 1 < left, from);
#pragma unroll
    for (int u = 0; u < CHUNK; u++) chunk[u] = load_if<float, VECTOR>(u < left, weights + (tap + u) * p.filters);
#pragma unroll
    for (int u = 0; u < CHUNK; u++) {
      if (u > 0 && u >= left) break;
#pragma unroll
      for (int i = 0; i < STRIP; i++) accumulate(acc[i], inputs[i + u], chunk[u]);
    }
  }
}

INLINE void add_stepping(const Loops& p, const In* line, const float* weights, int first, Accumulators& acc) {
  const LoopAxis& axis = p.axes[2];
#pragma unroll 1
  for (int tap = 0; tap < axis.taps; tap++) {
    Vector<In, VECTOR> inputs[STRIP];
#pragma unroll
    for (int i = 0; i < STRIP; i++) {
      int at;
      const bool exists = axis.reads(min(first + i, axis.out), tap, at);
      inputs[i] = load_if<In, VECTOR>(exists, line + at * axis.source_stride);
    }
    const auto weight = load_if<float, VECTOR>(true, weights + tap * p.filters);
#pragma unroll
    for (int i = 0; i < STRIP; i++) accumulate(acc[i], inputs[i], weight);
  }
}

INLINE void store(const Loops& p, const LoopPointers& pointers, int channel, const Place& first,
                  const Accumulators& acc) {
  Out* out = moved(pointers.out, pointers.out_offset) + first.n * p.images.out_stride + channel * p.channels.out_stride;
  const Out* residual = pointers.residual + first.n * p.images.residual_stride + channel * p.channels.residual_stride;
#pragma unroll
  for (int a = 0; a < 3; a++)
    out += first.at[a] * p.axes[a].out_stride, residual += first.at[a] * p.axes[a].residual_stride;
#pragma unroll
  for (int i = 0; i < STRIP; i++, out += p.axes[2].out_stride, residual += p.axes[2].residual_stride) {
    if (first.at[2] + i >= p.axes[2].out) break;
    Vector<Out, VECTOR> results;
#pragma unroll
    for (int v = 0; v < VECTOR; v++)
      results.at[v] = finish(acc[i][v], USES_BIAS ? Math(widen(pointers.bias[channel + v])) : 0,
                             USES_RESIDUAL ? Math(widen(residual[v])) : 0);
    store_global(out, results);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 4)
    depthwise_loops(GIVEN const __grid_constant__ LoopPointers pointers) {
  const Loops p = LOOPS;
  const LoopAxis &outer = p.axes[0], &across = p.axes[1], &along = p.axes[2];
  wait_for_last_kernel();
  if (blockIdx.x * THREADS + threadIdx.x >= u32(ALL_THREADS)) return;
  int rest = blockIdx.x * THREADS + threadIdx.x, channel = CHANNELS_LAST ? p.channels.threads.peel(rest) * VECTOR : 0;
  Place first;
  first.at[1] = across.threads.peel(rest), first.at[2] = along.threads.peel(rest) * STRIP;
  first.at[0] = outer.threads.peel(rest);
  if (!CHANNELS_LAST) channel = p.channels.threads.peel(rest);
  first.n = rest;

  const In* image = moved(pointers.source, pointers.source_offset) + first.n * p.images.source_stride;
  const bool slides = along.stride == 1 && along.divisor.value == 1 && along.dilation == 1;
  Accumulators acc = {};
#pragma unroll 1
  for (int filter = channel * FILTERS_PER_OUTPUT; filter < (channel + 1) * FILTERS_PER_OUTPUT; filter++)
#pragma unroll 1
    for (int t = 0; t < outer.taps; t++)
#pragma unroll 1
      for (int s = 0; s < across.taps; s++) {
        int plane, column;
        if (!outer.reads(first.at[0], t, plane) || !across.reads(first.at[1], s, column)) continue;
        const In* line = image + (FLIPPED ? filter : filter / MULTIPLIER) * p.channels.source_stride +
                         plane * outer.source_stride + column * across.source_stride;
        const float* weights = pointers.weights + (t * across.taps + s) * along.taps * p.filters + filter;
        if (slides) add_sliding(p, line, weights, first.at[2], acc);
        else add_stepping(p, line, weights, first.at[2], acc);
      }
  store(p, pointers, channel, first, acc);
}
