// The transducer recursion: a thread per utterance, and vectors along each step. See Lattice in problems.h.
#include "problems.h"
#include "runtime.h"
#include "simd.h"

namespace icefall {
namespace {

template <class Real>
class Sweep {
  using Arcs = typename Lattice<Real>::Arcs;
  struct Positions {
    int64_t low, high;
  };

  const Lattice<Real> p;
  const int64_t b;
  const Span span;
  const int64_t first_step = span.t0 + p.regular * span.s0, last_step = span.t1 + p.regular * span.s1;
  double* const nodes = p.scratch + b * 4 * (p.S + 3);  // one step's beta, and later its occupancy, by position
  // The positions of each step that reach the last node. Following them keeps a band's cost independent of S.
  Scratch<Positions> alive{last_step - first_step + 1};

 public:
  Sweep(const Lattice<Real>& problem, int64_t utterance) : p(problem), b(utterance), span(problem.spans[utterance]) {}

  void run() {
    clear_outputs();
    if (any_broken()) {
      p.total[b] = NAN;
      if (p.output != p.kTotal) for_stored_arcs([&](Arcs at) { p.write(at, NAN, NAN); });
      return;
    }
    p.total[b] = sweep_backwards();
    if (p.total[b] == kNever) {
      clear_outputs();
    } else if (p.output == p.kOccupancy) {
      sweep_forwards();
    }
  }

 private:
  Arcs arcs(int64_t step, int64_t s) const { return p.arcs(b, span, s, step - p.regular * s); }

  void clear_outputs() const {
    if (p.output == p.kTotal) return;
    std::fill_n(p.px_out + b * p.px_rows * p.px_columns, p.px_rows * p.px_columns, Real(0));
    std::fill_n(p.py_out + b * p.py_rows * p.T, p.py_rows * p.T, Real(0));
  }

  template <class Visit>
  void for_stored_arcs(const Visit& visit) const {
    for (int64_t row = 0; row < std::min(p.py_rows, span.s1 + 1); ++row)
      for (int64_t t = span.t0; t <= span.t1; ++t) visit(p.stored_arcs(b, span, row, t));
  }

  bool any_broken() const {
    bool found = false;
    for_stored_arcs([&](Arcs at) { found |= p.broken(at); });
    return found;
  }

  // Scores are doubles, since they grow with the utterance; only their differences go through exp and log.
  double sweep_backwards() {
    const int64_t size = round_up(span.s1 + 1, kLanes<Real>) + kLanes<Real>;
    Scratch<Arcs> at(size);
    Scratch<Real> lead(size), excess(size), token_share(size), blank_share(size);
    std::fill_n(&lead[0], size, Real(0));
    std::fill_n(nodes, span.s1 + 2, kNever);
    nodes[span.s1] = 0;
    int64_t low = span.s1, high = span.s1;
    for (int64_t step = last_step - 1; step >= first_step; --step) {
      low = std::max(low - 1, span.s0);
      double* const beta = nodes + low;
      const int64_t count = high - low + 1;
      for (int64_t i = 0; i < count; ++i) {
        at[i] = arcs(step, low + i);
        const double token = at[i].token != kNoArc ? p.px[at[i].token] + beta[i + 1] : kNever;
        const double blank = at[i].blank != kNoArc ? p.py[at[i].blank] + beta[i] : kNever;
        beta[i] = larger(token, blank);
        lead[i] = token == blank ? 0 : Real(token - blank);
      }
      for (int64_t i = 0; i < count; i += kLanes<Real>) {
        const Vec<Real> difference = load(&lead[i]), ratio = vexp(-vabs(difference)), major = 1 / (1 + ratio);
        store(&excess[i], vlog1p_unit(ratio));
        store(&token_share[i], difference > 0 ? major : ratio * major);
        store(&blank_share[i], difference > 0 ? ratio * major : major);
      }
      for (int64_t i = 0; i < count; ++i) {
        beta[i] += excess[i];
        if (p.output != p.kTotal && beta[i] != kNever) p.write(at[i], token_share[i], blank_share[i]);
      }
      while (low <= high && nodes[low] == kNever) ++low;
      if (low > high) return kNever;
      while (nodes[high] == kNever) --high;
      alive[step - first_step] = {low, high};
    }
    return nodes[span.s0];
  }

  void sweep_forwards() {
    std::fill_n(nodes, span.s1 + 2, 0.0);
    nodes[span.s0] = 1;
    for (int64_t step = first_step; step < last_step; ++step) {
      const Positions range = alive[step - first_step];
      double climbing = 0;
      for (int64_t s = range.low; s <= range.high; ++s) {
        double token, blank;
        p.split(arcs(step, s), nodes[s], token, blank);
        nodes[s] = blank + climbing;
        climbing = token;
      }
      nodes[range.high + 1] = climbing;
    }
  }
};

template <class Real>
int run(const Lattice<Real>& p) {
  return parallel_tasks(p.B, [&](int64_t b) { Sweep<Real>(p, b).run(); });
}

}  // namespace
}  // namespace icefall

ENTRY_POINT(lattice, Lattice)
