// Arcs of the joiner am[t] + lm[s], smoothed with those of lm[s] alone, and their gradient, around three matrix
// products that torch computes. am, lm and their gradients may be `Stored` in half precision. Arithmetic is in `Real`.
//
// With A = exp(am - max am) and L = exp(lm - max lm), the softmax's denominator is Z = L A'. For
// W(s, t) = -(px_grad + py_grad) / Z, the softmax's part of the gradient is A * (W' L) for am and L * (W A) for lm.
// Where am and lm favour different tokens so strongly that Z underflows, that one node is computed directly.
#pragma once

#include "../problems.h"
#include "packs.h"

namespace icefall {

constexpr int kLogitsPack = 4;  // vocabularies such as 500 are no multiple of 8

// scale * log_softmax(am[t] + lm[s]) + lm_scale * log_softmax(lm[s])
template <class Real, class Stored = Real>
struct SmoothedJoiner {
  struct Row {
    Real peak, sum;  // of exp(logit - peak). Both are NaN if the row has a NaN.
  };
  struct Normalizer {
    Real shift, inverse_sum;  // of exp(shifted am + shifted lm - shift). The shift is 0 unless Z underflowed.
  };

  const Stored *am, *lm;  // (B, T, V), (B, S + 1, V)
  const int64_t* tokens;  // (B, S + 1)
  const Span* spans;
  int64_t B, S, T, V, px_columns, blank;
  double scale, lm_scale;
  Real *am_exp, *lm_exp;    // A and L: 0 in the padding and in a row with a NaN, so that no product spreads one
  Row* rows;                // am's and then lm's
  Normalizer* normalizers;  // (B, S + 1, T)

  ANYWHERE int64_t row_count() const { return B * (T + S + 1); }
  __device__ int64_t position(int64_t b, int64_t s) const { return b * (S + 1) + s; }
  __device__ int64_t token_arc(int64_t b, int64_t s, int64_t t) const { return (b * S + s) * px_columns + t; }
  __device__ int64_t node(int64_t b, int64_t s, int64_t t) const { return position(b, s) * T + t; }

  // The logits of token v, less their rows' peaks.
  __device__ Real shifted_lm(int64_t n, int64_t v) const { return Real(lm[n * V + v]) - rows[B * T + n].peak; }
  __device__ Real shifted(int64_t b, int64_t s, int64_t t, int64_t v) const {
    return (Real(am[(b * T + t) * V + v]) - rows[b * T + t].peak) + shifted_lm(position(b, s), v);
  }
};

template <class Real, class Stored = Real>
struct SmoothedArcs {
  SmoothedJoiner<Real, Stored> joiner;
  Real *px, *py;  // py holds Z on entry
};

// Links the positions of an utterance that emit the same token.
struct Repeat {
  int32_t is_first, next;  // the next is -1 after the last
};

template <class Real, class Stored = Real>
struct SmoothedWeights {
  SmoothedJoiner<Real, Stored> joiner;
  const Real *px_grad, *py_grad;
  Real* weights;    // W (B, S + 1, T), times the scale; 0 where Z underflowed
  Repeat* repeats;  // (B, S + 1)
};

template <class Real, class Stored = Real>
struct SmoothedGrad {
  SmoothedWeights<Real, Stored> arcs;
  Real *am_product, *lm_product;  // W' L and W A, which this may overwrite
  Stored *am_grad, *lm_grad;      // may be those products themselves
};

template <class Real, class Stored, int kWidth>
KERNEL simple_factors_kernel(const SmoothedJoiner<Real, Stored> p) {
  using Logits = Packed<Stored, kWidth>;
  FOR_WARP(task, p.row_count()) {
    const bool of_am = task < p.B * p.T;
    const int64_t n = of_am ? task : task - p.B * p.T, size = of_am ? p.T : p.S + 1;
    const Span span = p.spans[n / size];
    const Stored* row = (of_am ? p.am : p.lm) + n * p.V;
    Real* const out = (of_am ? p.am_exp : p.lm_exp) + n * p.V;
    Real peak = Real(kNever), sum = 0;
    if (of_am ? span.has_frame(n % size) : span.has_position(n % size)) {
      const auto fetch = [&](int64_t v) { return load<kWidth>(row + v); };
      for_packs<kWidth>(p.V, fetch, [&](int64_t, const Logits& logits) {
        UNROLLED(i, kWidth) peak = larger(peak, Real(logits.values[i]));  // skips a NaN, which then spoils the sum
      });
      peak = warp_max(peak);
      for_packs<kWidth>(p.V, fetch, [&](int64_t v, const Logits& logits) {
        store<kWidth>(out + v, [&](int i) {
          const Real factor = real_exp(Real(logits.values[i]) - peak);
          return sum += factor, factor;
        });
      });
      sum = warp_sum(sum);
    }
    if (!(sum > 0)) FOR_LANE(pack, p.V / kWidth) store<kWidth>(out + pack * kWidth, [](int) { return Real(0); });
    if (threadIdx.x % kWarp == 0) p.rows[task] = {sum == sum ? peak : sum, sum};
  }
}

// A lane takes one node. The whole warp computes each of its nodes that have underflowed.
template <class Real, class Stored>
KERNEL simple_arcs_kernel(const SmoothedArcs<Real, Stored> problem) {
  const SmoothedJoiner<Real, Stored>& p = problem.joiner;
  const int64_t stretches = pieces(p.px_columns, kWarp);
  const Real least_sum = Real(sizeof(Real) == 4 ? 1e-20 : 1e-200);
  FOR_WARP(task, p.B * (p.S + 1) * stretches) {
    const int64_t n = task / stretches, b = n / (p.S + 1), s = n - b * (p.S + 1);
    const int64_t first = (task - n * stretches) * kWarp, t = first + threadIdx.x % kWarp;
    const Span span = p.spans[b];
    Real token_arc = Real(kNever), blank_arc = Real(kNever);
    if (span.has_position(s)) {
      Real shift = 0, sum = span.has_frame(t) ? problem.py[p.node(b, s, t)] : 1;
      int64_t u = first;
      for (unsigned underflowed = __ballot_sync(kAllLanes, !(sum >= least_sum)); underflowed; underflowed >>= 1, ++u) {
        if (underflowed % 2 == 0) continue;
        Real peak = Real(kNever), total = 0;
        FOR_LANE(v, p.V) peak = larger(peak, p.shifted(b, s, u, v));
        peak = warp_max(peak);
        FOR_LANE(v, p.V) total += real_exp(p.shifted(b, s, u, v) - peak);
        total = warp_sum(total);
        if (u == t) shift = peak, sum = total;
      }
      if (span.has_frame(t)) {
        const Real log_sum = real_log(sum), lm_log_sum = real_log(p.rows[p.B * p.T + n].sum);
        const auto arc = [&](int64_t v) {
          const Real joint = Real(p.scale) * (p.shifted(b, s, t, v) - shift - log_sum);
          return p.lm_scale == 0 ? joint : joint + Real(p.lm_scale) * (p.shifted_lm(n, v) - lm_log_sum);
        };
        if (p.tokens[n] >= 0) token_arc = arc(p.tokens[n]);
        blank_arc = arc(p.blank);
        p.normalizers[p.node(b, s, t)] = {shift, 1 / sum};
      }
    }
    if (s < p.S && t < p.px_columns) problem.px[p.token_arc(b, s, t)] = token_arc;
    if (t < p.T) problem.py[p.node(b, s, t)] = blank_arc;
  }
}

template <class Real, class Stored>
KERNEL simple_weights_kernel(const SmoothedWeights<Real, Stored> problem) {
  const SmoothedJoiner<Real, Stored>& p = problem.joiner;
  FOR_WARP(n, p.B * (p.S + 1)) {
    const int64_t b = n / (p.S + 1), s = n - b * (p.S + 1);
    const Span span = p.spans[b];
    const auto weight = [&](int64_t t) {
      if (!span.has_position(s) || !span.has_frame(t)) return Real(0);
      const Real grad = (s < span.s1 ? problem.px_grad[p.token_arc(b, s, t)] : 0) + problem.py_grad[p.node(b, s, t)];
      const auto normalizer = p.normalizers[p.node(b, s, t)];
      return normalizer.shift == 0 ? -Real(p.scale) * grad * normalizer.inverse_sum : 0;
    };
    for_packs<1>(p.T, weight, [&](int64_t t, Real value) { problem.weights[p.node(b, s, t)] = value; });

    bool has_earlier = false;
    int64_t next = p.S + 1;
    FOR_LANE(other, p.S + 1) {
      if (p.tokens[p.position(b, other)] != p.tokens[n]) continue;
      has_earlier |= other < s;
      if (other > s) next = smaller(next, other);
    }
    has_earlier = warp_any(has_earlier), next = -warp_max(-next);
    if (threadIdx.x % kWarp == 0) problem.repeats[n] = {!has_earlier, int32_t(next <= p.S ? next : -1)};
  }
}

// The gradient of one row of am or of lm, by a warp. Each value has one writer at a time, so none is added atomically.
template <class Real, class Stored>
class RowGradient {
  const SmoothedWeights<Real, Stored>& arcs;
  const SmoothedJoiner<Real, Stored>& p;
  const bool of_am;
  const int64_t n, b, own;
  const Span span;
  const int64_t first, stop;  // the positions of this frame, or the frames of this position
  const Real* const factors;
  Real* const product;
  Stored* const out;
  Real offset = 0;         // lm's own softmax, as a term of the product
  bool is_direct = false;  // `product` then holds the softmax's whole part of the gradient

  __device__ int64_t position(int64_t other) const { return of_am ? other : own; }
  __device__ int64_t frame(int64_t other) const { return of_am ? own : other; }
  __device__ int64_t node(int64_t other) const { return p.node(b, position(other), frame(other)); }
  __device__ Real token_grad(int64_t other) const {
    return position(other) < span.s1 ? arcs.px_grad[p.token_arc(b, position(other), frame(other))] : 0;
  }
  __device__ Real softmax_part(Real sum, Real factor) const { return is_direct ? sum : (sum + offset) * factor; }

  // A node without a gradient adds nothing, even if it holds NaN.
  __device__ bool underflowed(int64_t other) const {
    const bool has_gradient = (token_grad(other) != 0) | (arcs.py_grad[node(other)] != 0);
    return has_gradient & (p.normalizers[node(other)].shift != 0);
  }

  __device__ void add_underflowed_nodes() {
    FOR_LANE(v, p.V) product[v] = softmax_part(product[v], factors[v]);
    is_direct = true;
    for (int64_t other = first; other < stop; ++other) {
      if (!underflowed(other)) continue;
      const auto [shift, inverse_sum] = p.normalizers[node(other)];
      const Real weight = -Real(p.scale) * (token_grad(other) + arcs.py_grad[node(other)]) * inverse_sum;
      FOR_LANE(v, p.V) product[v] += weight * real_exp(p.shifted(b, position(other), frame(other), v) - shift);
    }
    __syncwarp();
  }

  // Once for a token. Half precision must be rounded only once, so there the value is computed again.
  __device__ void add(int64_t v, Real grad) const {
    const Real before = sizeof(Stored) == sizeof(Real) ? Real(out[v]) : softmax_part(product[v], factors[v]);
    out[v] = Stored(before + Real(p.scale + (of_am ? 0 : p.lm_scale)) * grad);
  }

  __device__ void add_tokens_of_frame() const {
    for (int64_t s = first + threadIdx.x % kWarp; s < span.s1; s += kWarp) {
      const int64_t token = p.tokens[p.position(b, s)];
      if (token == p.blank || !arcs.repeats[p.position(b, s)].is_first) continue;
      Real sum = 0;
      for (int64_t same = s; same >= 0; same = arcs.repeats[p.position(b, same)].next) sum += token_grad(same);
      if (sum != 0) add(token, sum);
    }
  }

 public:
  __device__ RowGradient(const SmoothedGrad<Real, Stored>& problem, int64_t task)
      : arcs(problem.arcs),
        p(arcs.joiner),
        of_am(task < p.B * p.T),
        n(of_am ? task : task - p.B * p.T),
        b(n / (of_am ? p.T : p.S + 1)),
        own(n - b * (of_am ? p.T : p.S + 1)),
        span(p.spans[b]),
        first(of_am ? span.s0 : span.t0),
        stop(of_am ? span.s1 + 1 : span.t1),
        factors((of_am ? p.am_exp : p.lm_exp) + n * p.V),
        product((of_am ? problem.am_product : problem.lm_product) + n * p.V),
        out((of_am ? problem.am_grad : problem.lm_grad) + n * p.V) {}

  template <int kWidth>
  __device__ void write() {
    if (!(of_am ? span.has_frame(own) : span.has_position(own))) {
      FOR_LANE(pack, p.V / kWidth) store<kWidth>(out + pack * kWidth, [](int) { return Real(0); });
      return;
    }
    Real token_sum = 0, blank_sum = 0;  // a transcript may hold blank, which then counts here as blank
    bool any_underflowed = false;
    _Pragma("unroll 2") for (int64_t other = first + threadIdx.x % kWarp; other < stop; other += kWarp) {
      const bool emits_blank = p.tokens[p.position(b, position(other))] == p.blank;
      const Real grad = token_grad(other);
      token_sum += emits_blank ? 0 : grad, blank_sum += arcs.py_grad[node(other)] + (emits_blank ? grad : 0);
      any_underflowed |= underflowed(other);
    }
    token_sum = warp_sum(token_sum), blank_sum = warp_sum(blank_sum);
    if (!of_am && p.lm_scale != 0 && token_sum + blank_sum != 0)
      offset = -Real(p.lm_scale) * (token_sum + blank_sum) / p.rows[p.B * p.T + n].sum;
    if (warp_any(any_underflowed)) add_underflowed_nodes();

    const auto fetch = [&](int64_t v) { return load<kWidth>(product + v, factors + v); };
    for_packs<kWidth>(p.V, fetch, [&](int64_t v, const auto& terms) {
      store<kWidth>(out + v, [&](int i) { return softmax_part(terms.first.values[i], terms.second.values[i]); });
    });
    __syncwarp();
    if (threadIdx.x % kWarp == 0) add(p.blank, blank_sum);
    if (threadIdx.x % kWarp == 1 && !of_am && token_sum != 0) add(p.tokens[n], token_sum);
    if (of_am) add_tokens_of_frame();
  }
};

template <class Real, class Stored, int kWidth>
KERNEL simple_arcs_grad_kernel(const SmoothedGrad<Real, Stored> problem) {
  FOR_WARP(task, problem.arcs.joiner.row_count()) RowGradient<Real, Stored>(problem, task).template write<kWidth>();
}

template <class Real, class Stored>
int run(const SmoothedJoiner<Real, Stored>& p) {
  const bool packed = fits_packs<kLogitsPack>(p.V, p.am, p.lm, p.am_exp, p.lm_exp);
  const auto kernel =
      packed ? simple_factors_kernel<Real, Stored, kLogitsPack> : simple_factors_kernel<Real, Stored, 1>;
  return launch_warps(kernel, p.row_count(), p);
}

template <class Real, class Stored>
int run(const SmoothedArcs<Real, Stored>& problem) {
  const SmoothedJoiner<Real, Stored>& p = problem.joiner;
  return launch_warps(simple_arcs_kernel<Real, Stored>, p.B * (p.S + 1) * pieces(p.px_columns, kWarp), problem);
}

template <class Real, class Stored>
int run(const SmoothedWeights<Real, Stored>& problem) {
  return launch_warps(simple_weights_kernel<Real, Stored>, problem.joiner.B * (problem.joiner.S + 1), problem);
}

template <class Real, class Stored>
int run(const SmoothedGrad<Real, Stored>& g) {
  const SmoothedJoiner<Real, Stored>& p = g.arcs.joiner;
  const bool packed =
      fits_packs<kLogitsPack>(p.V, p.am_exp, p.lm_exp, g.am_product, g.lm_product, g.am_grad, g.lm_grad);
  const auto kernel =
      packed ? simple_arcs_grad_kernel<Real, Stored, kLogitsPack> : simple_arcs_grad_kernel<Real, Stored, 1>;
  return launch_warps(kernel, p.row_count(), g);
}

}  // namespace icefall
