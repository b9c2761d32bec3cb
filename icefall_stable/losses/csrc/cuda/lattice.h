// The transducer recursion: a block per utterance, threads along each step, and a barrier between steps.
// See Lattice in problems.h.
#pragma once

#include "../problems.h"
#include "launch.h"

namespace icefall {

constexpr int64_t kSharedPositions = 1024;  // longer transcripts keep their scores in global scratch

// Clears the utterance's outputs and returns whether any of its real arcs is broken. It ends with a barrier.
template <class Real>
__device__ bool clear_and_check(const Lattice<Real>& p, int64_t b, const Span& span) {
  if (p.output != p.kTotal) {
    FOR_THREAD(i, 0, p.px_rows * p.px_columns) p.px_out[b * p.px_rows * p.px_columns + i] = 0;
    FOR_THREAD(i, 0, p.py_rows * p.T) p.py_out[b * p.py_rows * p.T + i] = 0;
  }
  bool broken = false;
  for (int64_t row = 0; row < p.py_rows; ++row)
    FOR_THREAD(t, span.t0, span.t1 + 1) broken |= p.broken(p.stored_arcs(b, span, row, t));
  return __syncthreads_or(broken);
}

template <class Real>
__device__ void fill_real_arcs(const Lattice<Real>& p, int64_t b, const Span& span, Real value) {
  if (p.output == p.kTotal) return;
  for (int64_t row = 0; row < p.py_rows; ++row)
    FOR_THREAD(t, span.t0, span.t1 + 1) p.write(p.stored_arcs(b, span, row, t), value, value);
}

// Steps alternate between the arrays `later` and `now`, so that one barrier for each is enough. Returns the total.
template <class Real>
__device__ double sweep_backwards(const Lattice<Real>& p, int64_t b, const Span& span, double* later, double* now) {
  FOR_THREAD(s, span.s0, span.s1 + 1) later[s] = s == span.s1 ? 0 : kNever;
  __syncthreads();
  for (int64_t step = span.t1 + p.regular * span.s1 - 1; step >= span.t0 + p.regular * span.s0; --step) {
    FOR_THREAD(s, span.s0, span.s1 + 1) {
      const auto at = p.arcs(b, span, s, step - p.regular * s);
      const double token = at.token != kNoArc ? p.px[at.token] + later[s + 1] : kNever;
      const double blank = at.blank != kNoArc ? p.py[at.blank] + later[s] : kNever;
      double beta = larger(token, blank);
      if (beta != kNever) {
        // Scores are doubles, since they grow with the utterance; only their difference goes through exp and log.
        const Real ratio = real_exp(Real(smaller(token, blank) - beta)), major = 1 / (1 + ratio);
        beta += real_log1p(ratio);
        if (p.output != p.kTotal)
          p.write(at, token > blank ? major : ratio * major, token > blank ? ratio * major : major);
      }
      now[s] = beta;
    }
    __syncthreads();
    double* const spare = later;
    later = now, now = spare;
  }
  return later[span.s0];
}

// `flows` has four arrays: what leaves each position by blank and by token, for even and for odd steps.
// The first step writes to the last two, because slower threads may still be reading the total from the first two.
template <class Real>
__device__ void sweep_forwards(const Lattice<Real>& p, int64_t b, const Span& span, double* flows, int64_t stride) {
  const int64_t first_step = span.t0 + p.regular * span.s0;
  for (int64_t step = first_step; step < span.t1 + p.regular * span.s1; ++step) {
    const double* before = flows + ((step - first_step) & 1) * 2 * stride;
    double* now = flows + (~(step - first_step) & 1) * 2 * stride;
    FOR_THREAD(s, span.s0, span.s1 + 1) {
      const double node =
          step == first_step ? double(s == span.s0) : before[s] + (s > span.s0 ? before[stride + s - 1] : 0);
      p.split(p.arcs(b, span, s, step - p.regular * s), node, now[stride + s], now[s]);
    }
    __syncthreads();
  }
}

template <class Real>
KERNEL lattice_kernel(const Lattice<Real> p) {
  __shared__ double shared_scores[4 * kSharedPositions];
  const int64_t stride = p.S + 3;
  FOR_BLOCK(b, p.B) {
    const Span span = p.spans[b];
    double* const scores = stride <= kSharedPositions ? shared_scores : p.scratch + b * 4 * stride;
    // Every branch here is taken by the whole block, so all threads meet the same barriers.
    const bool broken = clear_and_check(p, b, span);
    const double total = broken ? double(NAN) : sweep_backwards(p, b, span, scores, scores + stride);
    if (threadIdx.x == 0) p.total[b] = total;
    if (broken || total == kNever) {
      fill_real_arcs(p, b, span, broken ? Real(NAN) : Real(0));
    } else if (p.output == p.kOccupancy) {
      sweep_forwards(p, b, span, scores, stride);
    }
  }
}

template <class Real>
int run(const Lattice<Real>& p) {
  return launch(lattice_kernel<Real>, p.B, threads_for(larger(p.S + 1, p.T)), p);
}

}  // namespace icefall
