// Choosing the band, a block per utterance. See WindowBounds and SearchBounds in problems.h.
#pragma once

#include "../problems.h"
#include "launch.h"

namespace icefall {

// A thread per frame.
template <class Real>
KERNEL window_bounds_kernel(const WindowBounds<Real> p) {
  FOR_BLOCK(b, p.B) {
    const BandLimits band(p.spans[b], p.widths[b], p.px_columns > p.T);
    const Span span = band.span;
    FOR_THREAD(t, span.t0, span.t1) {
      const auto token = [&](int64_t s) {
        return span.s0 <= s && s < span.s1 ? p.px_grad[(b * p.S + s) * p.px_columns + t] : Real(0);
      };
      const auto blank = [&](int64_t s) {
        return span.has_position(s) ? p.py_grad[(b * (p.S + 1) + s) * p.T + t] : Real(0);
      };
      Real best;
      const auto best_window = [&](bool legacy) {
        int64_t chosen = band.first;
        best = Real(kNever);
        for (int64_t window = band.first; window <= p.last_window(band); ++window) {
          Real score = 0;
          for (int64_t s = window; s < window + band.width; ++s) score += legacy ? token(s) + blank(s) : blank(s);
          if (!legacy) score -= token(window - 1);
          if (score > best) best = score, chosen = window;
        }
        return chosen;
      };
      const int64_t chosen = best_window(p.legacy);
      p.begin[b * p.T + t] = !p.legacy && best < Real(p.noise) ? best_window(true) : chosen;
    }
    __syncthreads();
    if (threadIdx.x == 0) band.repair(p.begin + b * p.T, p.T);
  }
}

// A thread per window, and a barrier between frames.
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
  return launch(window_bounds_kernel<Real>, p.B, threads_for(p.T), p);
}
template <class Real>
int run(const SearchBounds<Real>& p) {
  return launch(search_bounds_kernel<Real>, p.B, threads_for(p.S + 1), p);
}

}  // namespace icefall
