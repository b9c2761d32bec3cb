// Depthwise convolutions work on strips: one vector of channels, over a run of frames.
#pragma once

#include "common.h"

namespace icefall {

constexpr int kTaps = 8;  // outputs computed together, so that each loaded weight is used this often

// strip[j] = x[from + j] for one vector of channels, and 0 outside the utterance's rows [low, high).
INLINE void load_strip(Floats* strip, int64_t count, const float* x, int64_t width, int64_t lanes, int64_t from,
                       int64_t low, int64_t high) {
  for (int64_t j = 0, row = from; j < count; ++j, ++row)
    strip[j] = row >= low && row < high ? load(x + row * width, lanes) : Floats{};
}

// Calls emit(j, the sum over k < length of a[k] * b[j + k]) for j < count. Reads up to kTaps - 1 further into b.
template <class Emit>
INLINE void correlate(const Floats* a, int64_t length, const Floats* b, int64_t count, const Emit& emit) {
  for (int64_t j = 0; j < count; j += kTaps) {
    Floats sums[kTaps] = {};
    for (int64_t k = 0; k < length; ++k) {
#pragma GCC unroll 8
      for (int i = 0; i < kTaps; ++i) sums[i] += a[k] * b[j + k + i];
    }
#pragma GCC unroll 8
    for (int i = 0; i < kTaps; ++i)
      if (j + i < count) emit(j + i, sums[i]);
  }
}

constexpr int64_t kRun = 96;  // frames in a strip

}  // namespace icefall
