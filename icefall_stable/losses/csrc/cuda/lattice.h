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

template <class Real>
struct SortedLattice {
  Lattice<Real> lattice;
  Cell<Real>* cells;  // (B, T + regular * S, S + 1), counted from each utterance's first node

  ANYWHERE int64_t cells_each() const { return (lattice.T + lattice.regular * lattice.S) * (lattice.S + 1); }

  // For a place in px and py that has a real arc.
  __device__ Cell<Real>& cell(int64_t b, const Span& span, int64_t row, int64_t t) const {
    const int64_t s = lattice.position(b, row, t) - span.s0;
    return cells[b * cells_each() + (t - span.t0 + lattice.regular * s) * (lattice.S + 1) + s];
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

template <class Real>
KERNEL clear_cells_kernel(const SortedLattice<Real> p) {
  FOR_ITEM(i, p.lattice.B * p.cells_each()) p.cells[i] = {Real(kNever), Real(kNever)};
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

// Replaces each cell by visit(whether the step is odd, position, cell)(), with a barrier before and after each visit.
// The second call does what the next step need not wait for. The steps' cells are `stride` apart, and a thread fetches
// its own well before it needs them. A thread without a position visits `absent`, which saves a branch.
template <bool kWide, class Real, class Visit>
__device__ void for_steps(Cell<Real>* cells, int64_t stride, int steps, int positions, Real absent,
                          const Visit& visit) {
  constexpr int kAhead = sizeof(Real) == 4 ? 8 : 4;
  const int own = threadIdx.x, own_steps = own < positions ? steps : 0;
  Cell<Real> now[kAhead], next[kAhead];
  UNROLLED(k, kAhead) next[k] = k < own_steps ? cells[k * stride + own] : Cell<Real>{absent, absent};
  __syncthreads();
  for (int first = 0; first < steps; first += kAhead) {
    UNROLLED(k, kAhead) now[k] = next[k];
    UNROLLED(k, kAhead) if (first + kAhead + k < own_steps) next[k] = cells[(kAhead + k) * stride + own];
    UNROLLED(k, kAhead) {
      if (first + k >= steps) break;
      const auto finish = visit(k % 2, own, now[k]);
      if constexpr (kWide)
        for (int s = own + blockDim.x; s < positions; s += blockDim.x) cells[s] = visit(k % 2, s, cells[s])();
      __syncthreads();
      if (const Cell<Real> result = finish(); own < positions) cells[own] = result;
      cells += stride;
    }
  }
}

// These two are for x from 0 to 1, where they need no branch.
__device__ inline double one_over_1p(double x) { return 1 / (1 + x); }
__device__ inline float one_over_1p(float x) { return __fdividef(1, 1 + x); }
__device__ inline double unit_log1p(double x) { return log1p(x); }
__device__ inline float unit_log1p(float x) {  // 2 atanh(z), whose series leaves less than 2e-9 after eight terms
  const float z = __fdividef(x, 2 + x), w = z * z, w2 = w * w;
  const float low = (2.f / 3 + 2.f / 5 * w) + w2 * (2.f / 7 + 2.f / 9 * w);
  return 2 * z + z * w * (low + w2 * w2 * ((2.f / 11 + 2.f / 13 * w) + 2.f / 15 * w2));
}

// One utterance. `scores` has four arrays, `stride` apart. Steps alternate between them, so one barrier each is enough.
template <bool kWide, class Real>
__device__ void sweep(const SortedLattice<Real>& sorted, int64_t b, double* scores, int stride) {
  const Lattice<Real>& p = sorted.lattice;
  const Span span = p.spans[b];
  const int positions = int(span.s1 - span.s0 + 1), steps = int(span.t1 - span.t0 + p.regular * (positions - 1));
  const int visited = larger<int>(positions, blockDim.x);
  Cell<Real>* const cells = sorted.cells + b * sorted.cells_each();

  FOR_THREAD(s, 0, visited + 1) scores[s] = s == positions - 1 ? 0 : kNever, scores[stride + s] = kNever;
  bool broken = false;
  const auto backwards = [&](int odd, int s, Cell<Real> arcs) {
    const double* later = scores + odd * stride;
    const double token = arcs.token + later[s + 1], blank = arcs.blank + later[s];
    broken |= is_broken(arcs.token) | is_broken(arcs.blank);
    // Scores are doubles, since they grow with the utterance; only their difference goes through exp and log.
    const Real lead = Real(token - blank);  // NaN if both are -inf, which fmax skips
    const Real ratio = real_exp(std::fmax(-std::fabs(lead), Real(kNever)));
    scores[(1 - odd) * stride + s] = (lead > 0 ? token : blank) + unit_log1p(ratio);
    return [=] {
      const Real major = lead == lead ? one_over_1p(ratio) : 0;
      return lead > 0 ? Cell<Real>{major, ratio * major} : Cell<Real>{ratio * major, major};
    };
  };
  for_steps<kWide>(cells + larger(steps - 1, 0) * (p.S + 1), -(p.S + 1), steps, positions, Real(kNever), backwards);
  double total = scores[steps % 2 * stride];
  if (__syncthreads_or(broken)) total = NAN;
  if (threadIdx.x == 0) p.total[b] = total;
  if (!(total > kNever) || p.output != p.kOccupancy) return;  // the whole block does, so all meet the same barriers

  // Now they hold what arrives at each position by blank and by token. The likelier arc takes what the other leaves, so
  // rounding loses no probability however long the utterance is.
  FOR_THREAD(s, 0, visited) scores[s] = s == 0, scores[stride + s] = scores[3 * stride + s] = 0;
  const Real least = Real(p.least);
  for_steps<kWide>(cells, p.S + 1, steps, positions, Real(0), [&](int odd, int s, Cell<Real> shares) {
    const double* before = scores + odd * 2 * stride;
    double* after = scores + (1 - odd) * 2 * stride;
    const double node = before[s] + before[stride + s], minor = node * smaller(shares.token, shares.blank);
    const bool by_blank = shares.token < shares.blank;
    const double token = after[stride + s + 1] = by_blank ? minor : node - minor;
    const double blank = after[s] = by_blank ? node - minor : minor;
    return [=] { return Cell<Real>{Real(token) < least ? 0 : Real(token), Real(blank) < least ? 0 : Real(blank)}; };
  });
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
  TRY(launch_items(clear_cells_kernel<Real>, p.B * sorted.cells_each(), sorted));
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
