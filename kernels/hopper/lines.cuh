// What the two `planes` kernels share. They read a source whose neighbouring elements are pixels, which wgmma cannot
// take from shared memory with the shift of a tap. So the producer copies lines of it as they are, with cp.async, and
// the consumers load each fragment from those into registers, at any shift and stride. `Lines` in lines.py explains the
// terms.
#pragma once
#include "pipeline.cuh"
#include "../shared/vectors.cuh"

struct Lines {
  FIELDS(Lines)

  // Where the window of one of the sheet's pixels starts, less `lead`.
  INLINE int position(int pixel) const {
    return pixel * axes[2].stride + axes[2].rows.divide(pixel) * (pitch.value - axes[2].rows.value * axes[2].stride);
  }
  // The position at which a line starts, if this is its first pixel.
  INLINE int start(int pixel) const { return position(pixel) & -alignment; }
};

// Starts to copy the lines of a stage: those of each channel from `first_channel` on, and of each outer tap from
// `first_tap` on. All of the producer's threads call it.
INLINE void copy_lines(u32 to, const In* group, int first_channel, int first_tap, int sheet, int start) {
  constexpr Lines l = LINES;
  constexpr int UNIT_BYTES = l.unit * sizeof(In), ITEMS = l.teams * l.taps * l.units;
#pragma unroll
  for (int i = 0; i < ITEMS; i += 128) {
    const u32 item = i + threadIdx.x % 128, unit = item % l.units, line = item / l.units, team = line / l.taps;
    if (i + 128 > ITEMS && item >= ITEMS) break;
    int row = start + unit * l.unit, tap = first_tap + line % l.taps;
    Place at;
    at.at[2] = l.pitch.peel(row) - l.front;
    bool exists = row < l.sheet_rows && u32(at.at[2]) < l.axes[2].size;
    row += sheet * l.sheet_rows;
#pragma unroll
    for (int a = 1; a >= 0; a--) {
      const Axis& axis = l.axes[a];
      at.at[a] = axis.rows.peel(row) * axis.stride + axis.origin + axis.taps.peel(tap) * axis.step;
      exists &= is_inside(axis, at.at[a]);
    }
    at.n = row;
    const In* from = settled(group + l.strides.of(at) + (first_channel + int(team)) * l.strides.channel);
    const int left = l.group_channels - first_channel - team;
#pragma unroll
    for (int channel = 0; channel < l.channels; channel += l.teams)
      if (channel + l.teams <= l.channels || channel + team < l.channels)
        copy_async<UNIT_BYTES, (l.axes[1].taps.value >= l.axes[1].stride)>(
            to + (channel * l.taps + line) * l.bytes + unit * UNIT_BYTES, from + channel * l.strides.channel,
            exists && (!l.overhangs || channel < left));
  }
}

// Runs one step's COUNT fragments, in batches of BATCH. `load(index, fragment)` fills one, and `multiply(index,
// fragment)` starts its wgmma instructions. `last_step_done` is called once those of the step before have ended.
template <int COUNT, int COLUMNS, class Load, class Multiply, class Done>
INLINE void multiply_from_registers(Load load, Multiply multiply, Done last_step_done) {
  // A batch's registers are loaded again in the next step, so it must have ended by then.
  constexpr int BATCHES = ceil_div(COUNT, BATCH), PENDING = BATCHES > MOST_PENDING ? MOST_PENDING : BATCHES - 1;
#pragma unroll
  for (int batch = 0; batch < BATCHES; batch++) {
    u32 fragments[BATCH][4];
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (batch * BATCH + i < COUNT) load(batch * BATCH + i, fragments[i]), pin_all(fragments[i]);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < BATCH; i++)
      if (batch * BATCH + i < COUNT) multiply(batch * BATCH + i, fragments[i]);
    wgmma_commit();
    if (batch == BATCHES - 1) wait_at_end_of_step<COLUMNS, PENDING>();
    else wgmma_wait<PENDING>();
    if (batch == (PENDING > 0 ? PENDING - 1 : 0)) last_step_done();
  }
}

// ptxas 13.0 can move conversions of the accumulators to the start of the code after the mainloop, ahead of the wait
// there. So the last step also waits, inside the loop.
INLINE void wait_in_last_step() { wgmma_wait<0>(); }
