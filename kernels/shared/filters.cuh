// Finds an element of the GEMM's filters, [group, phase, column, tap, width], in the caller's filters.
#pragma once
#include "gemm.cuh"

struct Filters {
  FIELDS(Filters)

  // Returns -1 for padding.
  INLINE i64 offset(int group, int phase, int column, int tap, int element) const {
    const int channel = pitch.peel(element);
    const Place phase_at = phase_place(window, phase);
    Place place{column};
    bool exists = channel < channels;
#pragma unroll
    for (int a = 2; a >= 0; a--) {
      const Axis& axis = window[a];
      const int u = a >= 3 - fold ? axis.taps.peel(element) : axis.taps.peel(tap);
      const int reach = phase_at.at[a] * axis.phase_slope + axis.lead + u * axis.slope;
      place.at[a] = axis.dilation == 1 ? reach : reach / axis.dilation;
      exists &= u32(reach) < axis.span && place.at[a] * axis.dilation == reach;
    }
    return exists && element == 0 && tap == 0 ? group * group_stride + strides.of(place) + channel * strides.channel
                                              : -1;
  }
};
