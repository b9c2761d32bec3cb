// Choosing the band, a thread per utterance. See WindowBounds and SearchBounds in problems.h.
#include "problems.h"
#include "runtime.h"
#include "simd.h"

namespace icefall {
namespace {

// Vectors run along the frames.
template <class Real>
void choose_windows(const WindowBounds<Real>& p, int64_t b) {
  const BandLimits band(p.spans[b], p.widths[b], p.px_columns > p.T);
  const Span span = band.span;
  int64_t* const begin = p.begin + b * p.T;
  for_vectors<Real>(span.t1 - span.t0, [&](int64_t offset, int64_t count) {
    const int64_t t = span.t0 + offset;
    const auto token = [&](int64_t s) {
      return span.s0 <= s && s < span.s1 ? load(p.px_grad + (b * p.S + s) * p.px_columns + t, count) : Vec<Real>{};
    };
    const auto blank = [&](int64_t s) {
      return span.has_position(s) ? load(p.py_grad + (b * (p.S + 1) + s) * p.T + t, count) : Vec<Real>{};
    };
    Vec<Real> best;
    const auto best_windows = [&](bool legacy) {
      Vec<Real> chosen = broadcast(Real(band.first));
      best = broadcast(-kInfinity<Real>);
      for (int64_t window = band.first; window <= p.last_window(band); ++window) {
        Vec<Real> score{};
        for (int64_t s = window; s < window + band.width; ++s) score += legacy ? token(s) + blank(s) : blank(s);
        if (!legacy) score -= token(window - 1);
        chosen = score > best ? broadcast(Real(window)) : chosen;
        best = vmax(score, best);
      }
      return chosen;
    };
    Vec<Real> chosen = best_windows(p.legacy);
    const auto undecided = best < Real(p.noise);
    if (!p.legacy && sum_lanes(undecided)) chosen = undecided ? best_windows(true) : chosen;
    for (int64_t lane = 0; lane < count; ++lane) begin[t + lane] = int64_t(chosen[lane]);
  });
  band.repair(begin, p.T);
}

template <class Real>
void search(const SearchBounds<Real> p, int64_t b) {
  const BandLimits band(p.spans[b], p.widths[b], p.type == p.kRegular);
  p.start(b, band);
  for (int64_t t = band.span.t0; t < band.span.t1; ++t)
    for (int64_t window = band.lowest(t); window <= band.highest(t); ++window) p.extend(b, band, t, window);
  p.trace_back(b, band);
}

template <class Real>
int run(const WindowBounds<Real>& p) {
  return parallel_tasks(p.B, [&](int64_t b) { choose_windows(p, b); });
}

template <class Real>
int run(const SearchBounds<Real>& p) {
  return parallel_tasks(p.B, [&](int64_t b) { search(p, b); });
}

}  // namespace
}  // namespace icefall

ENTRY_POINT(window_bounds, WindowBounds)
ENTRY_POINT(search_bounds, SearchBounds)
