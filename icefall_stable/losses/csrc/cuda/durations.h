// The recursion with durations: a block per utterance, threads along each step, and a barrier between steps.
// See ../duration_lattice.h.
#pragma once

#include "../duration_lattice.h"
#include "../problems.h"
#include "launch.h"

namespace icefall {

// The positions s of the real nodes (step - s, s).
#define FOR_STEP(s, span, step) FOR_THREAD(s, larger(span.s0, step - span.t1 + 1), smaller(span.s1, step - span.t0) + 1)

template <class Real>
KERNEL duration_lattice_kernel(const DurationLattice<Real> p) {
  FOR_BLOCK(b, p.B) {
    const DurationSweep<Real> sweep(p, b);
    const Span span = sweep.span;
    const int64_t first_step = span.t0 + span.s0, last_step = span.t1 - 1 + span.s1;
    bool broken = false;
    FOR_THREAD(n, 0, p.T * (p.S + 1)) broken |= sweep.prepare(n / (p.S + 1), n % (p.S + 1));
    // Every branch from here on is taken by the whole block, so all threads meet the same barriers.
    if (__syncthreads_or(broken)) {
      if (threadIdx.x == 0) p.total[b] = NAN;
      for (int64_t t = span.t0; t < span.t1; ++t) FOR_THREAD(s, span.s0, span.s1 + 1) sweep.spoil(t, s);
      continue;
    }
    for (int64_t step = last_step; step >= first_step; --step) {
      FOR_STEP(s, span, step) sweep.backward(step - s, s);
      __syncthreads();
    }
    if (threadIdx.x == 0) p.total[b] = sweep.total();
    if (sweep.total() == kNever || p.output == p.kTotal) continue;
    for (int64_t step = first_step; step <= last_step; ++step) {
      FOR_STEP(s, span, step) sweep.forward(step - s, s);
      __syncthreads();
    }
    if (threadIdx.x == 0 && p.output == p.kPriority) sweep.mark_ridge();
  }
}

template <class Real>
int run(const DurationLattice<Real>& p) {
  return launch(duration_lattice_kernel<Real>, p.B, threads_for(larger(p.S + 1, p.T)), p);
}

}  // namespace icefall
