// Choosing the band. See WindowBounds and SearchBounds in problems.h.
#pragma once

#include "../problems.h"
#include "packs.h"

namespace icefall {

constexpr int kFramesPerWarp = 8;  // neighbours in memory; the lanes that share a frame take turns at its windows

template <class Real>
KERNEL window_bounds_kernel(const WindowBounds<Real> p) {
  const int64_t stretches = pieces(p.T, kFramesPerWarp);
  const int lane = threadIdx.x % kWarp;
  FOR_WARP(task, p.B * stretches) {
    const int64_t b = task / stretches, t = task % stretches * kFramesPerWarp + lane % kFramesPerWarp;
    const BandLimits band(p.spans[b], p.widths[b], p.px_columns > p.T);
    const Span span = band.span;
    const int64_t last = span.has_frame(t) ? p.last_window(band) : -1;
    const auto token = [&](int64_t s) {
      return span.s0 <= s && s < span.s1 ? p.px_grad[(b * p.S + s) * p.px_columns + t] : Real(0);
    };
    const auto blank = [&](int64_t s) {
      return span.has_position(s) ? p.py_grad[(b * (p.S + 1) + s) * p.T + t] : Real(0);
    };
    Real best;
    const auto best_window = [&](bool legacy) {  // the lowest among equals
      int64_t chosen = band.first;
      best = Real(kNever);
      for (int64_t window = band.first + lane / kFramesPerWarp; window <= last; window += kWarp / kFramesPerWarp) {
        Real score = 0;
        for (int64_t s = window; s < window + band.width; ++s) score += legacy ? token(s) + blank(s) : blank(s);
        if (!legacy) score -= token(window - 1);
        if (score > best) best = score, chosen = window;
      }
      for (int lanes = kFramesPerWarp; lanes < kWarp; lanes *= 2) {
        const Real score = __shfl_xor_sync(kAllLanes, best, lanes);
        const int64_t window = __shfl_xor_sync(kAllLanes, chosen, lanes);
        if (score > best || (score == best && window < chosen)) best = score, chosen = window;
      }
      return chosen;
    };
    int64_t chosen = best_window(p.legacy);
    if (const bool undecided = span.has_frame(t) && !p.legacy && best < Real(p.noise); warp_any(undecided))
      if (const int64_t other = best_window(true); undecided) chosen = other;
    if (lane < kFramesPerWarp && t < p.T) p.begin[b * p.T + t] = chosen;
  }
}

// The largest of `value` over this lane and those below it.
__device__ inline int64_t running_max(int64_t value) {
  for (int lanes = 1; lanes < kWarp; lanes *= 2) value = larger(value, __shfl_up_sync(kAllLanes, value, lanes));
  return value;
}

// BandLimits::repair, by a warp whose lanes run backwards through the frames.
template <class Real>
KERNEL repair_bounds_kernel(const WindowBounds<Real> p) {
  FOR_WARP(b, p.B) {
    const BandLimits band(p.spans[b], p.widths[b], p.px_columns > p.T);
    int64_t monotonic = band.last, raised = band.last - p.T * band.step;  // the second less t * step
    for (int64_t stop = p.T; stop > 0; stop -= kWarp) {
      const int64_t t = stop - 1 - threadIdx.x % kWarp;
      const bool wishes = band.span.has_frame(t) && t < band.span.t1 - 1;
      monotonic = -running_max(-smaller(monotonic, wishes ? p.begin[b * p.T + t] : monotonic));
      raised = running_max(larger(raised, monotonic - t * band.step));
      if (t >= 0) p.begin[b * p.T + t] = smaller(raised + t * band.step, band.highest(t));
      monotonic = __shfl_sync(kAllLanes, monotonic, kWarp - 1), raised = __shfl_sync(kAllLanes, raised, kWarp - 1);
    }
  }
}

// A block per utterance, a thread per window, and a barrier between frames.
template <class Real>
KERNEL search_bounds_kernel(const SearchBounds<Real> p) {
  FOR_BLOCK(b, p.B) {
    const BandLimits band(p.spans[b], p.widths[b], p.type == p.kRegular);
    if (threadIdx.x == 0) p.start(b, band);  // the first frame has one window, so only this thread reads it
    for (int64_t t = band.span.t0; t < band.span.t1; ++t) {
      FOR_THREAD(window, band.lowest(t), band.highest(t) + 1) p.extend(b, band, t, window);
      __syncthreads();
    }
    if (threadIdx.x == 0) p.trace_back(b, band);
  }
}

template <class Real>
int run(const WindowBounds<Real>& p) {
  TRY(launch_warps(window_bounds_kernel<Real>, p.B * pieces(p.T, kFramesPerWarp), p));
  return launch_warps(repair_bounds_kernel<Real>, p.B, p);
}
template <class Real>
int run(const SearchBounds<Real>& p) {
  return launch(search_bounds_kernel<Real>, p.B, threads_for(p.S + 1), p);
}

}  // namespace icefall
