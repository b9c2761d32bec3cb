// The CTC recursion: a thread per utterance, and vectors along the states. See Ctc in problems.h.
#include "problems.h"
#include "runtime.h"
#include "simd.h"

namespace icefall {
namespace {

// One frame's transitions. Scores are doubles; only their differences go through exp and log.
template <class Real>
class Transitions {
  const int64_t states, size = round_up(states, kLanes<Real>);
  Scratch<Real> second{size}, third{size};  // the two smaller terms, less the largest

 public:
  Scratch<double> skip{states + 2};  // 0 where a state can be reached from two before it, else -inf

  Transitions(const Ctc<Real>& p, int64_t b, int64_t states) : states(states) {
    std::fill_n(&second[0], size, Real(0));
    std::fill_n(&third[0], size, Real(0));
    for (int64_t i = 0; i < states + 2; ++i) skip[i] = i < states && p.skips_to(b, i) ? 0 : kNever;
  }

  // out[i] = log(exp(stay[i]) + exp(move[i]) + exp(jump[i] + allowed[i]))
  void sum(const double* stay, const double* move, const double* jump, const double* allowed, double* out) {
    for (int64_t i = 0; i < states; ++i) {
      const double high = larger(stay[i], move[i]), other = jump[i] + allowed[i];
      const double peak = out[i] = larger(high, other), base = larger(peak, std::numeric_limits<double>::lowest());
      second[i] = Real(smaller(stay[i], move[i]) - base);
      third[i] = Real(smaller(high, other) - base);
    }
    for (int64_t i = 0; i < size; i += kLanes<Real>)
      store(&second[i], vlog(1 + (vexp(load(&second[i])) + vexp(load(&third[i])))));
    for (int64_t i = 0; i < states; ++i) out[i] += second[i];
  }
};

template <class Real>
void sweep(const Ctc<Real>& p, int64_t b) {
  const int64_t frames = p.spans[b].t1, states = 2 * p.spans[b].s1 + 1, L = p.L;
  const Real* const emissions = p.emissions + b * p.T * L;
  Real* const occupancy = p.occupancy + b * p.T * L;
  double *const alpha = p.alpha + b * (p.T + 2) * L, *const beta = alpha + p.T * L;
  std::fill_n(occupancy, p.T * L, Real(0));

  for (int64_t t = 0; t < frames; ++t) {
    if (std::none_of(emissions + t * L, emissions + t * L + states, is_broken<Real>)) continue;
    p.total[b] = NAN;
    for (t = 0; t < frames; ++t) std::fill_n(occupancy + t * L, states, Real(NAN));
    return;
  }
  p.total[b] = kNever;
  if (frames == 0) return;

  Transitions<Real> transitions(p, b, states);
  Scratch<double> margins(states + 4);
  std::fill_n(&margins[0], states + 4, kNever);
  double* const scores = margins + 2;  // the neighbouring frame, emissions included, with -inf on both sides
  scores[0] = 0;
  for (int64_t t = 0; t < frames; ++t) {
    double* const row = alpha + t * L;
    transitions.sum(scores, scores - 1, scores - 2, transitions.skip, row);
    for (int64_t i = 0; i < states; ++i) scores[i] = row[i] += emissions[t * L + i];
  }
  const double peak = larger(scores[states - 1], scores[states - 2]);
  if (peak == kNever) return;
  const double total = p.total[b] = peak + std::log1p(std::exp(smaller(scores[states - 1], scores[states - 2]) - peak));

  std::fill_n(scores, states, kNever);
  scores[states - 1] = 0;
  for (int64_t t = frames - 1; t >= 0; --t) {
    Real* const out = occupancy + t * L;
    transitions.sum(scores, scores + 1, scores + 2, transitions.skip + 2, beta);
    for (int64_t i = 0; i < states; ++i) {
      out[i] = Real(alpha[t * L + i] + beta[i] - total);
      scores[i] = beta[i] + emissions[t * L + i];
    }
    for_vectors<Real>(states, [=](int64_t i, int64_t count) {
      const Vec<Real> probability = vexp(load(out + i, count));
      store(out + i, probability < least_probability<Real>() ? Vec<Real>{} : probability, count);
    });
  }
}

template <class Real>
int run(const Ctc<Real>& p) {
  return parallel_tasks(p.B, [&](int64_t b) { sweep(p, b); });
}

}  // namespace
}  // namespace icefall

ENTRY_POINT(ctc, Ctc)
