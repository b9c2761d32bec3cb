// Arcs of the joiner am[t] + lm[s], and their gradient, around three matrix products that torch computes.
//
// With A = exp(am - max am) and L = exp(lm - max lm), the softmax's denominator is Z = L A'. For
// W(s, t) = -(px_grad + py_grad) / Z, the softmax's part of the gradient is A * (W' L) for am and L * (W A) for lm.
// Where am and lm favour different tokens so strongly that Z underflows, that one node is computed directly.
// A node's normalizer is (shift, 1 / sum(exp(shifted am + shifted lm - shift))); the shift is 0 unless Z underflowed.
#pragma once

#include "../problems.h"
#include "launch.h"

namespace icefall {

// A and L are 0 in the padding and in a row with a NaN, so that no product spreads one. Such a row's peak is NaN.
template <class Real>
struct SimpleFactors {
  SimpleJoiner<Real> joiner;
  Real *am_exp, *lm_exp;    // as am and lm
  Real *am_peak, *lm_peak;  // (B, T), (B, S + 1)

  __device__ int64_t frames() const { return joiner.B * joiner.T; }
  __device__ int64_t rows() const { return joiner.B * (joiner.T + joiner.S + 1); }  // of am, and then of lm

  // The logit of token v, less both peaks.
  __device__ Real shifted(int64_t b, int64_t s, int64_t t, int64_t v) const {
    const int64_t frame = b * joiner.T + t, row = joiner.row(b, s);
    return (joiner.am[frame * joiner.V + v] - am_peak[frame]) + (joiner.lm[row * joiner.V + v] - lm_peak[row]);
  }
};

template <class Real>
struct SimpleArcsOfSums {
  SimpleFactors<Real> factors;
  const Real* sums;                         // Z (B, S + 1, T)
  const Real *token_offset, *blank_offset;  // (B, S + 1)
  Real *px, *py;
};

template <class Real>
struct SimpleWeights {
  SimpleJoiner<Real> joiner;
  const Real *px_grad, *py_grad;
  Real* weights;  // W (B, S + 1, T), times the scale; 0 where Z underflowed
};

template <class Real>
struct SimpleGradOfSums {
  SimpleFactors<Real> factors;
  const Real *px_grad, *py_grad;
  Real *am_grad, *lm_grad;  // W' L and W A on entry
  Real *token_offset_grad, *blank_offset_grad;
};

template <class Real>
KERNEL simple_factors_kernel(const SimpleFactors<Real> f) {
  const SimpleJoiner<Real>& p = f.joiner;
  FOR_WARP(task, f.rows()) {
    const bool of_am = task < f.frames();
    const int64_t n = of_am ? task : task - f.frames(), size = of_am ? p.T : p.S + 1;
    const Span span = p.spans[n / size];
    const Real* row = (of_am ? p.am : p.lm) + n * p.V;
    Real* const out = (of_am ? f.am_exp : f.lm_exp) + n * p.V;
    Real peak = Real(kNever), sum = 0;
    if (of_am ? span.has_frame(n % size) : span.has_position(n % size)) {
      FOR_LANE(v, p.V) peak = larger(peak, row[v]);  // skips a NaN, which then spoils the sum
      peak = warp_max(peak);
      FOR_LANE(v, p.V) sum += out[v] = real_exp(row[v] - peak);
      sum = warp_sum(sum);
    }
    if (!(sum > 0)) FOR_LANE(v, p.V) out[v] = 0;
    if (threadIdx.x % kWarp == 0) (of_am ? f.am_peak : f.lm_peak)[n] = sum == sum ? peak : sum;
  }
}

// A lane takes one node. The whole warp computes each of its nodes that have underflowed.
template <class Real>
KERNEL simple_arcs_kernel(const SimpleArcsOfSums<Real> problem) {
  const SimpleFactors<Real>& f = problem.factors;
  const SimpleJoiner<Real>& p = f.joiner;
  const int64_t stretches = pieces(p.px_columns, kWarp);
  const Real least_sum = Real(sizeof(Real) == 4 ? 1e-20 : 1e-200);
  FOR_WARP(task, p.B * (p.S + 1) * stretches) {
    const int64_t row = task / stretches, b = row / (p.S + 1), s = row % (p.S + 1);
    const int64_t first = task % stretches * kWarp, t = first + threadIdx.x % kWarp;
    const Span span = p.spans[b];
    Real token_arc = Real(kNever), blank_arc = Real(kNever);
    if (span.has_position(s)) {
      Real shift = 0, sum = span.has_frame(t) ? problem.sums[p.blank_arc(b, s, t)] : 1;
      for (int64_t u = larger(first, span.t0); u < smaller(first + kWarp, span.t1); ++u) {
        if (problem.sums[p.blank_arc(b, s, u)] >= least_sum) continue;
        Real peak = Real(kNever), total = 0;
        FOR_LANE(v, p.V) peak = larger(peak, f.shifted(b, s, u, v));
        peak = warp_max(peak);
        FOR_LANE(v, p.V) total += real_exp(f.shifted(b, s, u, v) - peak);
        total = warp_sum(total);
        if (u == t) shift = peak, sum = total;
      }
      if (span.has_frame(t)) {
        const int64_t token = p.tokens[row];
        const Real scale = p.scale, log_sum = real_log(sum);
        if (token >= 0) token_arc = scale * (f.shifted(b, s, t, token) - shift - log_sum) + problem.token_offset[row];
        blank_arc = scale * (f.shifted(b, s, t, p.blank) - shift - log_sum) + problem.blank_offset[row];
        p.normalizer[2 * p.blank_arc(b, s, t)] = shift;
        p.normalizer[2 * p.blank_arc(b, s, t) + 1] = 1 / sum;
      }
    }
    if (s < p.S && t < p.px_columns) problem.px[p.token_arc(b, s, t)] = token_arc;
    if (t < p.T) problem.py[p.blank_arc(b, s, t)] = blank_arc;
  }
}

template <class Real>
KERNEL simple_weights_kernel(const SimpleWeights<Real> problem) {
  const SimpleJoiner<Real>& p = problem.joiner;
  FOR_WARP(row, p.B * (p.S + 1)) {
    const int64_t b = row / (p.S + 1), s = row % (p.S + 1);
    const Span span = p.spans[b];
    FOR_LANE(t, p.T) {
      const int64_t node = p.blank_arc(b, s, t);
      Real weight = 0;
      if (span.has_position(s) && span.has_frame(t) && p.normalizer[2 * node] == 0) {
        const Real grad = (s < span.s1 ? problem.px_grad[p.token_arc(b, s, t)] : 0) + problem.py_grad[node];
        weight = -Real(p.scale) * grad * p.normalizer[2 * node + 1];
      }
      problem.weights[node] = weight;
    }
  }
}

// A warp takes one row of am or of lm, and goes through the nodes that use it. Token v is always lane v % 32's, so
// nothing is added atomically. A node without a gradient adds nothing, even if it holds NaN.
template <class Real>
KERNEL simple_arcs_grad_kernel(const SimpleGradOfSums<Real> problem) {
  const SimpleFactors<Real>& f = problem.factors;
  const SimpleJoiner<Real>& p = f.joiner;
  const int64_t lane = threadIdx.x % kWarp;
  FOR_WARP(task, f.rows()) {
    const bool of_am = task < f.frames();
    const int64_t n = of_am ? task : task - f.frames(), size = of_am ? p.T : p.S + 1, b = n / size, own = n % size;
    const Span span = p.spans[b];
    const bool real = of_am ? span.has_frame(own) : span.has_position(own);
    const Real* factors = (of_am ? f.am_exp : f.lm_exp) + n * p.V;
    Real* const out = (of_am ? problem.am_grad : problem.lm_grad) + n * p.V;
    FOR_LANE(v, p.V) out[v] = real ? out[v] * factors[v] : 0;

    const Real scale = p.scale;
    const int64_t first = of_am ? span.s0 : span.t0, stop = !real ? first : of_am ? span.s1 + 1 : span.t1;
    Real token_sum = 0, blank_sum = 0;
    for (int64_t other = first; other < stop; ++other) {
      const int64_t s = of_am ? other : own, t = of_am ? own : other, node = p.blank_arc(b, s, t);
      const Real token_grad = s < span.s1 ? problem.px_grad[p.token_arc(b, s, t)] : 0;
      const Real blank_grad = problem.py_grad[node];
      if (token_grad == 0 && blank_grad == 0) continue;
      token_sum += token_grad, blank_sum += blank_grad;
      const int64_t token = p.tokens[p.row(b, s)];
      if (of_am && token >= 0 && token % kWarp == lane) out[token] += scale * token_grad;
      if (const Real shift = p.normalizer[2 * node]; shift != 0) {
        const Real weight = -scale * (token_grad + blank_grad) * p.normalizer[2 * node + 1];
        FOR_LANE(v, p.V) out[v] += weight * real_exp(f.shifted(b, s, t, v) - shift);
      }
    }
    if (p.blank % kWarp == lane) out[p.blank] += scale * blank_sum;
    if (of_am) continue;
    if (const int64_t token = p.tokens[n]; token >= 0 && token % kWarp == lane) out[token] += scale * token_sum;
    if (lane == 0) problem.token_offset_grad[n] = token_sum, problem.blank_offset_grad[n] = blank_sum;
  }
}

template <class Real>
int run(const SimpleFactors<Real>& problem) {
  const SimpleJoiner<Real>& p = problem.joiner;
  return launch_warps(simple_factors_kernel<Real>, p.B * (p.T + p.S + 1), problem);
}

template <class Real>
int run(const SimpleArcsOfSums<Real>& problem) {
  const SimpleJoiner<Real>& p = problem.factors.joiner;
  return launch_warps(simple_arcs_kernel<Real>, p.B * (p.S + 1) * pieces(p.px_columns, kWarp), problem);
}

template <class Real>
int run(const SimpleWeights<Real>& problem) {
  return launch_warps(simple_weights_kernel<Real>, problem.joiner.B * (problem.joiner.S + 1), problem);
}

template <class Real>
int run(const SimpleGradOfSums<Real>& problem) {
  const SimpleJoiner<Real>& p = problem.factors.joiner;
  return launch_warps(simple_arcs_grad_kernel<Real>, p.B * (p.T + p.S + 1), problem);
}

}  // namespace icefall
