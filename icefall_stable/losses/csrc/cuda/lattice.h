// The transducer recursion. See Lattice in problems.h.
//
// Its steps depend on one another, so only their latency counts. The whole GPU therefore first sorts the arcs by step.
// Then a block sweeps each utterance, with a thread per position that only reads and writes its own column, and at last
// the whole GPU puts the results where their arcs came from.
#pragma once

#include "../problems.h"
#include "packs.h"

namespace icefall {

// A node's arcs: first their scores, then their shares, and then their occupancies.
template <class Real>
struct alignas(2 * sizeof(Real)) Cell {
  Real token, blank;
};

// One position's cells for several steps, which a thread reads and writes at once.
constexpr int kStepsPerRun = 8;

template <class Real>
struct alignas(16) Run {
  Cell<Real> cells[kStepsPerRun];
};

template <class Real>
struct SortedLattice {
  Lattice<Real> lattice;
  Run<Real>* runs;  // (B, pieces(T + regular * S, kStepsPerRun), S + 1), counted from each utterance's first node

  ANYWHERE int64_t runs_each() const {
    return pieces(lattice.T + lattice.regular * lattice.S, kStepsPerRun) * (lattice.S + 1);
  }
  __device__ int64_t steps(const Span& span) const { return span.t1 - span.t0 + lattice.regular * (span.s1 - span.s0); }

  // For a place in px and py that has a real arc.
  __device__ Cell<Real>& cell(int64_t b, const Span& span, int64_t row, int64_t t) const {
    const uint64_t s = lattice.position(b, row, t) - span.s0, step = t - span.t0 + lattice.regular * s;
    return runs[b * runs_each() + step / kStepsPerRun * (lattice.S + 1) + s].cells[step % kStepsPerRun];
  }

  // The output for any place in px and py.
  __device__ Cell<Real> result(int64_t b, const Span& span, int64_t row, int64_t t) const {
    if (t < span.t0 || t > span.t1) return {0, 0};
    const auto at = lattice.stored_arcs(b, span, row, t);
    const double total = lattice.total[b];
    if ((at.token == kNoArc && at.blank == kNoArc) || total == kNever) return {0, 0};
    const Cell<Real> found = total == total ? cell(b, span, row, t) : Cell<Real>{Real(NAN), Real(NAN)};
    return {at.token != kNoArc ? found.token : 0, at.blank != kNoArc ? found.blank : 0};
  }
};

// A band whose arcs and outputs are lists (N,), in the order of `joiner.Nodes`. The outputs are the loss's gradients.
template <class Real>
struct NodeLattice {
  SortedLattice<Real> sorted;
  const int64_t* slots;  // (N,), into (B, py_rows, T)
  int64_t N, constrained;
  double delay_penalty, negligible;
  Real* losses;  // (B,)

  struct Place {
    int64_t b, row, t;
  };
  __device__ Place place(int64_t n) const {
    const int64_t T = sorted.lattice.T, rows = sorted.lattice.py_rows, line = slots[n] / T;
    return {line / rows, line % rows, slots[n] - line * T};
  }
};

// No arcs, but for certain blanks after an utterance's end. They fill its last runs, and change no result.
template <class Real>
KERNEL clear_cells_kernel(const SortedLattice<Real> p) {
  const int64_t positions = p.lattice.S + 1, lines = p.runs_each() / positions;
  FOR_WARP(line, p.lattice.B * lines) {
    const int64_t steps_left = p.steps(p.lattice.spans[line / lines]) - line % lines * kStepsPerRun;
    if (steps_left <= 0) continue;
    FOR_LANE(i, positions * kStepsPerRun) {
      const int64_t k = i % kStepsPerRun;
      p.runs[line * positions + i / kStepsPerRun].cells[k] = {Real(kNever), k < steps_left ? Real(kNever) : 0};
    }
  }
}

template <class Real>
KERNEL sort_arcs_kernel(const SortedLattice<Real> sorted) {
  const Lattice<Real>& p = sorted.lattice;
  FOR_ITEM(i, p.B * p.py_rows * (p.T + 1)) {
    const int64_t line = i / (p.T + 1), t = i - line * (p.T + 1), b = line / p.py_rows, row = line - b * p.py_rows;
    const Span span = p.spans[b];
    if (t < span.t0 || t > span.t1) continue;
    if (const auto at = p.stored_arcs(b, span, row, t); at.token != kNoArc || at.blank != kNoArc)
      sorted.cell(b, span, row, t) = {at.token != kNoArc ? p.px[at.token] : Real(kNever),
                                      at.blank != kNoArc ? p.py[at.blank] : Real(kNever)};
  }
}

template <class Real>
KERNEL unsort_arcs_kernel(const SortedLattice<Real> sorted) {
  const Lattice<Real>& p = sorted.lattice;
  FOR_ITEM(i, p.B * p.py_rows * (p.T + 1)) {
    const int64_t line = i / (p.T + 1), t = i - line * (p.T + 1), b = line / p.py_rows, row = line - b * p.py_rows;
    const Cell<Real> result = sorted.result(b, p.spans[b], row, t);
    if (row < p.px_rows && t < p.px_columns) p.px_out[(b * p.px_rows + row) * p.px_columns + t] = result.token;
    if (t < p.T) p.py_out[line * p.T + t] = result.blank;
  }
}

// In the constrained type a token also pays for the blank after it, which is the next node's if that is in the band.
template <class Real>
KERNEL sort_nodes_kernel(const NodeLattice<Real> nodes) {
  const Lattice<Real>& p = nodes.sorted.lattice;
  FOR_ITEM(n, nodes.N) {
    const auto [b, row, t] = nodes.place(n);
    const Span span = p.spans[b];
    const auto at = p.stored_arcs(b, span, row, t);
    if (at.blank == kNoArc) continue;
    Real token = Real(kNever);
    if (at.token != kNoArc) {
      token = p.px[n];
      if (nodes.constrained)
        token += n + 1 < nodes.N && nodes.slots[n + 1] == nodes.slots[n] + p.T ? p.py[n + 1] : Real(kNever);
      token += Real(nodes.delay_penalty) * (Real(span.t1 - 1) / 2 - Real(t));
    }
    nodes.sorted.cell(b, span, row, t) = {token, p.py[n]};
  }
}

template <class Real>
KERNEL unsort_nodes_kernel(const NodeLattice<Real> nodes) {
  const Lattice<Real>& p = nodes.sorted.lattice;
  // An utterance without frames has no path, even if it has no tokens either.
  FOR_ITEM(b, p.B) nodes.losses[b] = p.spans[b].t0 < p.spans[b].t1 ? -Real(p.total[b]) : Real(INFINITY);
  if (p.output == p.kTotal) return;
  FOR_ITEM(n, nodes.N) {
    const auto [b, row, t] = nodes.place(n);
    const Span span = p.spans[b];
    Cell<Real> result = nodes.sorted.result(b, span, row, t);
    if (nodes.constrained && row > 0) result.blank += nodes.sorted.result(b, span, row - 1, t).token;
    p.px_out[n] = result.token <= Real(nodes.negligible) ? 0 : -result.token;
    p.py_out[n] = result.blank <= Real(nodes.negligible) ? 0 : -result.blank;
  }
}

// Replaces each cell by finish(visit(whether the step is odd, position, cell)), with a barrier before and after each
// visit. A thread fetches its next run while it visits one. Without a position it visits `absent`, to save a branch.
template <bool kWide, int kDirection, class Real, class Visit, class Finish>
__device__ void for_steps(Run<Real>* runs, int64_t width, int count, int positions, Real absent, const Visit& visit,
                          const Finish& finish) {
  const int own = threadIdx.x;
  if (kDirection < 0 && count > 0) runs += (count - 1) * width;
  Run<Real> next;
  UNROLLED(k, kStepsPerRun) next.cells[k] = {absent, absent};
  if (own < positions && count > 0) next = runs[own];
  __syncthreads();
  for (; count > 0; --count, runs += kDirection * width) {
    Run<Real> now = next;
    if (own < positions && count > 1) next = runs[own + kDirection * width];
    UNROLLED(step, kStepsPerRun) {
      const int k = kDirection > 0 ? step : kStepsPerRun - 1 - step;
      now.cells[k] = visit(step % 2, own, now.cells[k]);
      if constexpr (kWide)
        for (int s = own + blockDim.x; s < positions; s += blockDim.x)
          runs[s].cells[k] = finish(visit(step % 2, s, runs[s].cells[k]));
      __syncthreads();
    }
    UNROLLED(k, kStepsPerRun) now.cells[k] = finish(now.cells[k]);
    if (own < positions) runs[own] = now;
  }
}

// These two are for x from 0 to 1, where they need no branch.
__device__ inline double one_over_1p(double x) { return 1 / (1 + x); }
__device__ inline float one_over_1p(float x) { return __fdividef(1, 1 + x); }
__device__ inline double unit_log1p(double x) { return log1p(x); }
__device__ inline float unit_log1p(float x) {  // a least-squares fit, off by at most 1.1e-7, in short chains
  const float x2 = x * x, x4 = x2 * x2;
  const float low = (-0.499999315f + 0.333304912f * x) + x2 * (-0.249584571f + 0.196950123f * x);
  const float high = (-0.153548688f + 0.106804274f * x) + x2 * (-0.057669118f + 0.0202096198f * x);
  return x + x2 * (low + x4 * (high - 0.00332005392f * x4));
}

// One utterance. `scores` has four arrays, `stride` apart. Steps alternate between them, so one barrier each is enough.
template <bool kWide, class Real>
__device__ void sweep(const SortedLattice<Real>& sorted, int64_t b, double* scores, int stride) {
  const Lattice<Real>& p = sorted.lattice;
  const Span span = p.spans[b];
  const int positions = int(span.s1 - span.s0 + 1), count = int(pieces(sorted.steps(span), kStepsPerRun));
  const int visited = larger<int>(positions, blockDim.x);
  Run<Real>* const runs = sorted.runs + b * sorted.runs_each();

  FOR_THREAD(s, 0, visited + 1) scores[s] = s == positions - 1 ? 0 : kNever, scores[stride + s] = kNever;
  bool broken = false;
  // Returns the token's lead over blank, and the ratio of the less likely arc to the other.
  const auto add_arcs = [&](int odd, int s, Cell<Real> arcs) {
    const double* later = scores + odd * stride;
    const double token = arcs.token + later[s + 1], blank = arcs.blank + later[s];
    broken |= is_broken(arcs.token) | is_broken(arcs.blank);
    // Scores are doubles, since they grow with the utterance; only their difference goes through exp and log.
    const Real lead = Real(token - blank);  // NaN if both are -inf, which fmax skips
    const Real ratio = real_exp(std::fmax(-std::fabs(lead), Real(kNever)));
    scores[(1 - odd) * stride + s] = (lead > 0 ? token : blank) + unit_log1p(ratio);
    return Cell<Real>{lead, ratio};
  };
  const auto to_shares = [](Cell<Real> added) {
    const auto [lead, ratio] = added;
    const Real major = Real(lead == lead) * one_over_1p(ratio);
    return Cell<Real>{lead > 0 ? major : ratio * major, lead > 0 ? ratio * major : major};
  };
  for_steps<kWide, -1>(runs, p.S + 1, count, positions, Real(kNever), add_arcs, to_shares);
  double total = scores[0];
  if (__syncthreads_or(broken)) total = NAN;
  if (threadIdx.x == 0) p.total[b] = total;
  if (!(total > kNever) || p.output != p.kOccupancy) return;  // the whole block does, so all meet the same barriers

  // Now they hold what arrives at each position by blank and by token. The likelier arc takes what the other leaves, so
  // rounding loses no probability however long the utterance is.
  FOR_THREAD(s, 0, visited) scores[s] = s == 0, scores[stride + s] = scores[3 * stride + s] = 0;
  const auto split = [&](int odd, int s, Cell<Real> shares) {
    const double* before = scores + odd * 2 * stride;
    double* after = scores + (1 - odd) * 2 * stride;
    const double node = before[s] + before[stride + s], minor = node * smaller(shares.token, shares.blank);
    const bool by_blank = shares.token < shares.blank;
    const double token = after[stride + s + 1] = by_blank ? minor : node - minor;
    return Cell<Real>{Real(token), Real(after[s] = by_blank ? node - minor : minor)};
  };
  const auto without_denormals = [least = Real(p.least)](Cell<Real> arcs) {
    return Cell<Real>{arcs.token < least ? 0 : arcs.token, arcs.blank < least ? 0 : arcs.blank};
  };
  for_steps<kWide, 1>(runs, p.S + 1, count, positions, Real(0), split, without_denormals);
}

// A wide lattice has more positions than a block has threads, and keeps its scores in global scratch.
template <class Real, bool kWide>
SWEEP_KERNEL lattice_kernel(const SortedLattice<Real> sorted) {
  __shared__ double shared_scores[kWide ? 1 : 4 * (kMostSweepThreads + 1)];
  const Lattice<Real>& p = sorted.lattice;
  const int stride = kWide ? int(p.S + 3) : kMostSweepThreads + 1;
  FOR_BLOCK(b, p.B) sweep<kWide>(sorted, b, kWide ? p.scratch + b * 4 * stride : shared_scores, stride);
}

// Clears the cells, fills them with `sort`, and sweeps them.
template <class Real, class Problem>
int sort_and_sweep(const SortedLattice<Real>& sorted, void (*sort)(Problem), int64_t items, const Problem& problem) {
  const Lattice<Real>& p = sorted.lattice;
  TRY(launch_warps(clear_cells_kernel<Real>, p.B * sorted.runs_each() / (p.S + 1), sorted));
  TRY(launch_items(sort, items, problem));
  const auto kernel = p.S < kMostSweepThreads ? lattice_kernel<Real, false> : lattice_kernel<Real, true>;
  return launch(kernel, p.B, sweep_threads_for(p.S + 1), sorted);
}

template <class Real>
int run(const SortedLattice<Real>& sorted) {
  const Lattice<Real>& p = sorted.lattice;
  const int64_t items = p.B * p.py_rows * (p.T + 1);
  TRY(sort_and_sweep(sorted, sort_arcs_kernel<Real>, items, sorted));
  return launch_items(unsort_arcs_kernel<Real>, p.output == p.kTotal ? 0 : items, sorted);
}

template <class Real>
int run(const NodeLattice<Real>& nodes) {
  TRY(sort_and_sweep(nodes.sorted, sort_nodes_kernel<Real>, nodes.N, nodes));
  return launch_items(unsort_nodes_kernel<Real>, larger(nodes.N, nodes.sorted.lattice.B), nodes);
}

}  // namespace icefall
