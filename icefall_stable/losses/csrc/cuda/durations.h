// The recursion with durations. See ../duration_lattice.h.
//
// Its steps depend on one another, so only their latency counts. The whole GPU therefore does what comes before and
// after them. In between, a block sweeps each utterance, with a barrier between steps. A node there has a lane for each
// duration, so that all its arcs are fetched at once.
#pragma once

#include "../duration_lattice.h"
#include "../problems.h"
#include "packs.h"

namespace icefall {

// A power of two, so that a node's lanes lie in one warp.
ANYWHERE int lanes_for(int64_t durations) {
  int lanes = 1;
  while (lanes < durations) lanes *= 2;
  return lanes;
}

// One lane's part in the sweeps: a token arc and a blank arc of each node. All lanes of a warp make each call together.
template <class Real>
class DurationLane {
  using Sweep = DurationSweep<Real>;
  struct Arcs {
    double token, blank;
  };

  const Sweep& sweep;
  const Span& span;
  const int lanes, choice;
  const bool has_arcs;
  const int64_t token_frames, blank_frames;

  __device__ double largest(Arcs arcs) const {
    double peak = larger(arcs.token, arcs.blank);
    for (int apart = 1; apart < lanes; apart *= 2) peak = larger(peak, __shfl_xor_sync(kAllLanes, peak, apart));
    return peak;
  }

  __device__ double log_sum(Arcs arcs) const {
    const double peak = largest(arcs);
    Real sum = Sweep::share(arcs.token - peak) + Sweep::share(arcs.blank - peak);
    for (int apart = 1; apart < lanes; apart *= 2) sum += __shfl_xor_sync(kAllLanes, sum, apart);
    return peak == kNever ? kNever : peak + real_log(sum);
  }

  // An arc that does not exist is read at the first node, and then ignored, so that no load waits for a branch.
  __device__ double leaving(bool exists, int64_t t, int64_t s, typename Sweep::Score symbol, int64_t end) const {
    const bool lands = exists && end < span.t1;  // and does not end the path
    const double beta = sweep.state(lands ? end : span.t0, lands ? s + (symbol == Sweep::kToken) : span.s0).beta;
    if (!exists) t = span.t0, s = span.s0;
    const double weight = sweep.weight(t, s, symbol, has_arcs ? choice : 0);
    return exists & (sweep.state(t, s).offset != kNever) ? weight + (lands ? beta : 0) : kNever;
  }

  // Returns alpha at the arc's start + its weight, and sets `ridge` to that of its end if the best path takes it.
  __device__ double arriving(bool exists, int64_t start, int64_t s, typename Sweep::Score symbol, double beta,
                             double& ridge) const {
    exists &= start >= span.t0;
    if (!exists) start = span.t0, s = span.s0;
    const NodeState& from = sweep.state(start, s);
    const double alpha = from.alpha, before = from.ridge;
    const double score = alpha + sweep.weight(start, s, symbol, has_arcs ? choice : 0);
    exists &= alpha != kNever;
    ridge = exists ? before + (score + beta) : kNever;
    return exists ? score : kNever;
  }

  __device__ Arcs arrivals(bool real, int64_t t, int64_t s, double beta, Arcs& ridges) const {
    const bool token = real && has_arcs && s > span.s0 && t < span.t1, blank = real && has_arcs && blank_frames > 0;
    return {arriving(token, t - token_frames, s - 1, Sweep::kToken, beta, ridges.token),
            arriving(blank, t - blank_frames, s, Sweep::kBlank, beta, ridges.blank)};
  }

 public:
  __device__ explicit DurationLane(const Sweep& sweep)
      : sweep(sweep),
        span(sweep.span),
        lanes(lanes_for(sweep.p.D)),
        choice(threadIdx.x % lanes),
        has_arcs(choice < sweep.choices()),
        token_frames(sweep.frames(Sweep::kToken, choice)),
        blank_frames(sweep.frames(Sweep::kBlank, choice)) {}

  // Calls visit(whether the node is real, t, s) for this lane's nodes of a step, and ends with a barrier.
  template <class Visit>
  __device__ void for_step(int64_t step, const Visit& visit) const {
    const int64_t last = smaller(span.s1, step - span.t0);
    const int in_warp = threadIdx.x % kWarp / lanes, own = threadIdx.x / lanes;
    for (int64_t s = larger(span.s0, step - span.t1 + 1) + own; s - in_warp <= last; s += blockDim.x / lanes)
      visit(s <= last, step - s, s);
    __syncthreads();
  }

  __device__ void backward(bool real, int64_t t, int64_t s) const {
    const int64_t token_end = t + token_frames, blank_end = t + blank_frames;
    const bool token = real && has_arcs && s < span.s1 && token_end < span.t1;
    const bool blank = real && has_arcs && t < blank_end && blank_end < span.t1 + (s == span.s1);
    const double beta =
        log_sum({leaving(token, t, s, Sweep::kToken, token_end), leaving(blank, t, s, Sweep::kBlank, blank_end)});
    if (real && choice == 0) sweep.state(t, s).beta = beta;
  }

  __device__ void forward(bool real, int64_t t, int64_t s) const {
    const DurationLattice<Real>& p = sweep.p;
    const double beta = sweep.state(real ? t : span.t0, real ? s : span.s0).beta;
    Arcs ridges;
    double alpha = log_sum(arrivals(real, t, s, beta, ridges)), ridge = p.output == p.kPriority ? largest(ridges) : 0;
    if (!real || choice > 0) return;
    if (t == span.t0 && s == span.s0) alpha = -beta, ridge = 0;
    if (beta == kNever) alpha = ridge = kNever;
    sweep.state(t, s).alpha = alpha, sweep.state(t, s).ridge = ridge;
    if (p.output == p.kPriority) p.out[sweep.index(t, s)] = Real(smaller(alpha + beta, 0.0));
  }

  // By one warp. Among equal arcs the first duration wins, and then the token.
  __device__ void mark_ridge() const {
    int64_t t = span.t1, s = span.s1;
    for (double beta = 0;; beta = sweep.state(t, s).beta) {
      Arcs ridges;
      arrivals(true, t, s, beta, ridges);
      const double best = largest(ridges);
      if (best == kNever) return;
      const unsigned winners = __ballot_sync(kAllLanes, ridges.token == best || ridges.blank == best);
      int winner = 0;
      while (winner < kWarp - 1 && !(winners >> winner & 1)) ++winner;
      const bool by_token = ridges.token == best;
      t -= __shfl_sync(kAllLanes, by_token ? token_frames : blank_frames, winner);
      s -= __shfl_sync(kAllLanes, int(by_token), winner);
      if (threadIdx.x == 0) sweep.p.out[sweep.index(t, s)] = Real(INFINITY);
    }
  }
};

// Calls visit(sweep, t, s) for this thread's nodes, the padding's included.
template <class Real, class Visit>
__device__ void for_nodes(const DurationLattice<Real>& p, const Visit& visit) {
  FOR_ITEM(n, p.B * p.T * (p.S + 1)) {
    const int64_t frame = n / (p.S + 1), b = frame / p.T;
    visit(DurationSweep<Real>(p, b), frame - b * p.T, n - frame * (p.S + 1));
  }
}

// A broken node's offset is NaN.
template <class Real>
KERNEL prepare_durations_kernel(const DurationLattice<Real> p) {
  for_nodes(p, [](const DurationSweep<Real>& sweep, int64_t t, int64_t s) {
    if (sweep.prepare(t, s)) sweep.state(t, s).offset = NAN;
  });
}

template <class Real>
SWEEP_KERNEL duration_lattice_kernel(const DurationLattice<Real> p) {
  FOR_BLOCK(b, p.B) {
    const DurationSweep<Real> sweep(p, b);
    const DurationLane<Real> lane(sweep);
    const Span span = sweep.span;
    const int64_t first_step = span.t0 + span.s0, last_step = span.t1 - 1 + span.s1;
    bool broken = false;
    for (int64_t t = span.t0 + threadIdx.x / kWarp; t < span.t1; t += blockDim.x / kWarp)
      FOR_LANE(s, span.s1 - span.s0 + 1) broken |= is_broken(sweep.state(t, span.s0 + s).offset);
    // Every branch from here on is taken by the whole block, so all threads meet the same barriers.
    broken = __syncthreads_or(broken);
    for (int64_t step = last_step; step >= first_step && !broken; --step)
      lane.for_step(step, [&](bool real, int64_t t, int64_t s) { lane.backward(real, t, s); });
    const double total = broken ? double(NAN) : sweep.total();
    if (threadIdx.x == 0) p.total[b] = total;
    if (!(total > kNever) || p.output == p.kTotal) continue;
    for (int64_t step = first_step; step <= last_step; ++step)
      lane.for_step(step, [&](bool real, int64_t t, int64_t s) { lane.forward(real, t, s); });
    if (threadIdx.x < kWarp && p.output == p.kPriority) lane.mark_ridge();
  }
}

template <class Real>
KERNEL duration_gradient_kernel(const DurationLattice<Real> p) {
  for_nodes(p, [&](const DurationSweep<Real>& sweep, int64_t t, int64_t s) {
    if (!sweep.span.has_frame(t) || !sweep.span.has_position(s)) return;
    if (const double total = p.total[sweep.b]; total != total) {
      sweep.spoil(t, s);
    } else if (total != kNever) {
      sweep.write_gradient(t, s);
    }
  });
}

template <class Real>
int run(const DurationLattice<Real>& p) {
  const int64_t nodes = p.B * p.T * (p.S + 1);
  TRY(launch_items(prepare_durations_kernel<Real>, nodes, p));
  TRY(launch(duration_lattice_kernel<Real>, p.B, sweep_threads_for(smaller(p.S + 1, p.T) * lanes_for(p.D)), p));
  return launch_items(duration_gradient_kernel<Real>, p.output == p.kGradient ? nodes : 0, p);
}

}  // namespace icefall
