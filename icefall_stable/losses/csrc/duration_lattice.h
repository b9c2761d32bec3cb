// The recursion of token-and-duration transducers, node by node. cuda/durations.h has its own two sweeps.
// kernels/reference_durations.py defines the lattice. With w an arc's weight,
//     beta(n)  = log sum over arcs n -> m of exp(w + beta(m)),     0 at the last node,
//     alpha(n) = log sum over arcs m -> n of exp(alpha(m) + w),    -beta at the first node,
// so that a path uses the arc n -> m with probability exp(alpha(n) + w + beta(m)). Every arc raises t + s, so the nodes
// of one such step can be computed at once. Scores are doubles; only their differences go through exp and log.
#pragma once

#include "problems.h"

namespace icefall {

constexpr int kMostDurations = 32;

struct NodeState {
  double offset;  // makes an arc's two scores its weight: -sigma, less the durations' normalizer. kNever if absent.
  double beta, alpha;
  double ridge;  // the largest sum of arcs' log-occupancies along a path to here
};

template <class Real>
struct DurationLattice {
  enum Output : int64_t { kTotal, kGradient, kPriority };

  const Real* scores;  // (B, T, S + 1, 2 + D): token, blank, and the durations' logits
  const Span* spans;
  int64_t B, S, T, D, durations[kMostDurations];
  double sigma;
  Output output;
  double least;       // a node with less occupancy has no gradient
  NodeState* states;  // (B, T, S + 1)
  double* total;      // (B,)
  Real* out;          // like `scores` for kGradient; (B, T, S + 1) for kPriority
};

// One utterance of a DurationLattice.
template <class Real>
struct DurationSweep {
  enum Score : int64_t { kToken, kBlank, kDurations };

  const DurationLattice<Real>& p;
  const int64_t b, width;
  const Span span;

  ANYWHERE DurationSweep(const DurationLattice<Real>& problem, int64_t utterance)
      : p(problem), b(utterance), width(2 + problem.D), span(problem.spans[utterance]) {}

  // For any node, even of the padding: clears its output, and returns whether it is real and has NaN or +inf.
  ANYWHERE bool prepare(int64_t t, int64_t s) const {
    const bool broken = span.has_frame(t) && span.has_position(s) && !normalize(t, s);
    if (p.output == p.kGradient) fill_gradient(t, s, 0);
    if (p.output == p.kPriority) p.out[index(t, s)] = Real(broken ? INFINITY : kNever);
    return broken;
  }

  // For each real node of an utterance that has a broken one.
  ANYWHERE void spoil(int64_t t, int64_t s) const {
    if (p.output == p.kGradient) fill_gradient(t, s, Real(NAN));
  }

  ANYWHERE void backward(int64_t t, int64_t s) const {
    state(t, s).beta = log_sum([&](const auto& add) { for_leaving(t, s, [&](Score, int64_t, double x) { add(x); }); });
  }

  ANYWHERE double total() const { return span.t0 < span.t1 ? state(span.t0, span.s0).beta : kNever; }

  // Computes alpha, and with it the node's output. There must be a path.
  ANYWHERE void forward(int64_t t, int64_t s) const {
    NodeState& node = state(t, s);
    node.alpha = node.ridge = kNever;
    if (node.beta == kNever) return;
    if (t == span.t0 && s == span.s0) {
      node.alpha = -node.beta, node.ridge = 0;
    } else {
      node.alpha = log_sum([&](const auto& add) { for_arriving(t, s, [&](int64_t, int64_t, double x) { add(x); }); });
      if (p.output == p.kPriority) node.ridge = best_arrival(t, s, node.beta).ridge;
    }
    if (p.output == p.kPriority) p.out[index(t, s)] = Real(smaller(node.alpha + node.beta, 0.0));
    if (p.output == p.kGradient) write_gradient(t, s);
  }

  // After `forward`: marks the path whose arcs' occupancies have the largest product.
  ANYWHERE void mark_ridge() const {
    for (Arrival at = best_arrival(span.t1, span.s1, 0); at.ridge > kNever;) {
      p.out[index(at.t, at.s)] = Real(INFINITY);
      at = best_arrival(at.t, at.s, state(at.t, at.s).beta);
    }
  }

  struct Arrival {
    int64_t t, s;
    double ridge;
  };

  ANYWHERE int64_t index(int64_t t, int64_t s) const { return (b * p.T + t) * (p.S + 1) + s; }
  ANYWHERE NodeState& state(int64_t t, int64_t s) const { return p.states[index(t, s)]; }
  ANYWHERE const Real* scores(int64_t t, int64_t s) const { return p.scores + index(t, s) * width; }

  // Without durations there is one choice, in which a token takes no frame and blank takes one.
  ANYWHERE int64_t choices() const { return larger<int64_t>(p.D, 1); }
  ANYWHERE int64_t frames(Score symbol, int64_t choice) const { return p.D ? p.durations[choice] : symbol == kBlank; }
  ANYWHERE double weight(int64_t t, int64_t s, Score symbol, int64_t choice) const {
    return state(t, s).offset + scores(t, s)[symbol] + (p.D ? scores(t, s)[kDurations + choice] : 0);
  }

  // exp(x) for a log-probability. What is cut off changes no sum of doubles, and would lead to denormal numbers.
  ANYWHERE static Real share(double x) { return x < -50 ? Real(0) : std::exp(Real(smaller(x, 0.0))); }

  // terms(add) calls add(x) for each term. The result is not finite if one of them is NaN or +inf.
  template <class Terms>
  ANYWHERE static double log_sum(const Terms& terms) {
    double peak = kNever;
    terms([&](double x) { peak = larger(peak, x); });
    if (peak == kNever) return kNever;
    Real sum = 0;
    terms([&](double x) { sum += share(x - peak); });
    return peak + std::log(sum);
  }

  // Sets the node's offset, and returns whether its scores are sound.
  ANYWHERE bool normalize(int64_t t, int64_t s) const {
    const Real* own = scores(t, s);
    const Real token = s < span.s1 ? own[kToken] : Real(kNever);
    state(t, s).offset = kNever;
    if (token == kNever && own[kBlank] == kNever) return true;
    const auto logits = [&](const auto& add) {
      for (int64_t choice = 0; choice < p.D; ++choice) add(own[kDurations + choice]);
    };
    state(t, s).offset = -p.sigma - (p.D ? log_sum(logits) : 0);
    return !is_broken(token) && !is_broken(own[kBlank]) && !is_broken(state(t, s).offset);
  }

  // visit(symbol, choice, the arc's weight + beta at its end)
  template <class Visit>
  ANYWHERE void for_leaving(int64_t t, int64_t s, const Visit& visit) const {
    if (state(t, s).offset == kNever) return;
    for (int64_t choice = 0; choice < choices(); ++choice) {
      int64_t end = t + frames(kToken, choice);
      if (s < span.s1 && end < span.t1) visit(kToken, choice, weight(t, s, kToken, choice) + state(end, s + 1).beta);
      end = t + frames(kBlank, choice);
      if (t < end && (end < span.t1 || (end == span.t1 && s == span.s1)))
        visit(kBlank, choice, weight(t, s, kBlank, choice) + (end < span.t1 ? state(end, s).beta : 0));
    }
  }

  // visit(t and s of the arc's start, alpha there + the arc's weight)
  template <class Visit>
  ANYWHERE void for_arriving(int64_t t, int64_t s, const Visit& visit) const {
    const auto from = [&](Score symbol, int64_t choice) {
      const int64_t start = t - frames(symbol, choice), position = s - (symbol == kToken);
      if (start >= span.t0 && state(start, position).alpha != kNever)
        visit(start, position, state(start, position).alpha + weight(start, position, symbol, choice));
    };
    for (int64_t choice = 0; choice < choices(); ++choice) {
      if (s > span.s0 && t < span.t1) from(kToken, choice);
      if (frames(kBlank, choice) > 0) from(kBlank, choice);
    }
  }

  ANYWHERE Arrival best_arrival(int64_t t, int64_t s, double beta) const {
    Arrival best{0, 0, kNever};
    for_arriving(t, s, [&](int64_t start, int64_t position, double x) {
      const double ridge = state(start, position).ridge + (x + beta);
      if (ridge > best.ridge) best = {start, position, ridge};
    });
    return best;
  }

  ANYWHERE void fill_gradient(int64_t t, int64_t s, Real value) const {
    for (int64_t i = 0; i < width; ++i) p.out[index(t, s) * width + i] = value;
  }

  // For the durations, d log_softmax(x)[k] / dx = onehot(k) - softmax(x).
  ANYWHERE void write_gradient(int64_t t, int64_t s) const {
    const NodeState node = state(t, s);
    const Real occupancy = share(node.alpha + node.beta);
    if (occupancy < p.least) return;
    Real* gradient = p.out + index(t, s) * width;
    for (int64_t choice = 0; choice < p.D; ++choice)
      gradient[kDurations + choice] = -occupancy * share(scores(t, s)[kDurations + choice] + node.offset + p.sigma);
    for_leaving(t, s, [&](Score symbol, int64_t choice, double x) {
      const Real arc = occupancy * share(x - node.beta);
      gradient[symbol] += arc;
      if (p.D) gradient[kDurations + choice] += arc;
    });
  }
};

}  // namespace icefall
