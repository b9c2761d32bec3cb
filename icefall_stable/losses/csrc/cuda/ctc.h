// The CTC recursion: a block per utterance, threads along the states, and a barrier between frames. See Ctc in
// problems.h.
#pragma once

#include "../problems.h"
#include "launch.h"

namespace icefall {

// Scores are doubles; only their differences go through exp and log.
template <class Real>
__device__ double log_sum(double a, double b, double c) {
  const double high = larger(a, b), peak = larger(high, c);
  if (peak == kNever) return kNever;
  return peak + real_log1p(real_exp(Real(smaller(a, b) - peak)) + real_exp(Real(smaller(high, c) - peak)));
}

template <class Real>
__device__ double ctc_forwards(const Ctc<Real>& p, int64_t b, int64_t frames, int64_t states) {
  const Real* const emissions = p.emissions + b * p.T * p.L;
  double* const alpha = p.alpha + b * (p.T + 2) * p.L;
  for (int64_t t = 0; t < frames; ++t) {
    FOR_THREAD(i, 0, states) {
      double entering = i < 2 ? 0 : kNever;
      if (t > 0) {
        const double* before = alpha + (t - 1) * p.L + i;
        entering = log_sum<Real>(before[0], i > 0 ? before[-1] : kNever, p.skips_to(b, i) ? before[-2] : kNever);
      }
      alpha[t * p.L + i] = entering + emissions[t * p.L + i];
    }
    __syncthreads();
  }
  const double* last = alpha + (frames - 1) * p.L + states - 1;
  return log_sum<Real>(last[0], states > 1 ? last[-1] : kNever, kNever);
}

template <class Real>
__device__ void ctc_backwards(const Ctc<Real>& p, int64_t b, int64_t frames, int64_t states, double total) {
  double* const alpha = p.alpha + b * (p.T + 2) * p.L;
  for (int64_t t = frames - 1; t >= 0; --t) {
    const double* after = alpha + (p.T + (~t & 1)) * p.L;  // beta plus the emission, for frame t + 1
    double* now = alpha + (p.T + (t & 1)) * p.L;
    FOR_THREAD(i, 0, states) {
      double beta = i >= states - 2 ? 0 : kNever;
      if (t < frames - 1) {
        const bool skips = i + 2 < states && p.skips_to(b, i + 2);
        beta = log_sum<Real>(after[i], i + 1 < states ? after[i + 1] : kNever, skips ? after[i + 2] : kNever);
      }
      const int64_t cell = (b * p.T + t) * p.L + i;
      p.occupancy[cell] = real_exp(Real(alpha[t * p.L + i] + beta - total));
      now[i] = beta + p.emissions[cell];
    }
    __syncthreads();
  }
}

template <class Real>
KERNEL ctc_kernel(const Ctc<Real> p) {
  FOR_BLOCK(b, p.B) {
    const int64_t frames = p.spans[b].t1, states = 2 * p.spans[b].s1 + 1, first = b * p.T * p.L;
    FOR_THREAD(i, 0, p.T * p.L) p.occupancy[first + i] = 0;
    bool broken = false;
    for (int64_t t = 0; t < frames; ++t)
      FOR_THREAD(i, 0, states) broken |= is_broken(p.emissions[first + t * p.L + i]);
    broken = __syncthreads_or(broken);

    // Every branch here is taken by the whole block, so all threads meet the same barriers.
    const double total = broken ? double(NAN) : frames == 0 ? kNever : ctc_forwards(p, b, frames, states);
    if (threadIdx.x == 0) p.total[b] = total;
    if (broken) {
      for (int64_t t = 0; t < frames; ++t)
        FOR_THREAD(i, 0, states) p.occupancy[first + t * p.L + i] = Real(NAN);
    } else if (total != kNever) {
      ctc_backwards(p, b, frames, states, total);
    }
  }
}

template <class Real>
int run(const Ctc<Real>& p) {
  return launch(ctc_kernel<Real>, p.B, threads_for(p.L), p);
}

}  // namespace icefall
