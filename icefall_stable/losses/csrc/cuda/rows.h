// The joiner's row-by-row work: listing its nodes, and its activation and log-softmax, each with its gradient.
#pragma once

#include "../problems.h"
#include "launch.h"

namespace icefall {

template <class Real>
KERNEL band_nodes_kernel(const BandNodes<Real> p) {
  FOR_BLOCK(b, p.B) FOR_THREAD(n, p.starts[b], p.starts[b + 1]) p.write(b, n);
}

template <class Real, class Stored>
KERNEL row_arcs_kernel(const RowArcs<Real, Stored> p) {
  FOR_WARP(n, p.N) {
    const int64_t token = p.tokens[n];
    const Stored* row = p.logits + n * p.V;
    Real peak = Real(kNever), sum = 0;
    if (token != kPadding) {
      FOR_LANE(v, p.V) peak = larger(peak, Real(row[v]));  // skips a NaN, which then spoils the sum
      peak = warp_max(peak);
      FOR_LANE(v, p.V) sum += real_exp(Real(row[v]) - peak);
      sum = warp_sum(sum);
    }
    if (threadIdx.x % kWarp == 0) {
      p.token_arc[n] = token >= 0 ? (Real(row[token]) - peak) - real_log(sum) : Real(kNever);
      p.blank_arc[n] = token != kPadding ? (Real(row[p.blank]) - peak) - real_log(sum) : Real(kNever);
      p.normalizer[2 * n] = peak;
      p.normalizer[2 * n + 1] = 1 / sum;
    }
  }
}

// d log_softmax(x)[k] / dx = onehot(k) - softmax(x). A thread writes only what it has read, so this works in place.
template <class Real, class Stored>
KERNEL row_arcs_grad_kernel(const RowArcsGrad<Real, Stored> p) {
  FOR_WARP(n, p.N) {
    const int64_t token = p.tokens[n], source = p.source ? p.source[n] : n;
    const Real token_grad = token >= 0 ? p.token_grad[n] : 0, blank_grad = token != kPadding ? p.blank_grad[n] : 0;
    Stored* out = p.logits_grad + n * p.V;
    if (token_grad == 0 && blank_grad == 0) {
      FOR_LANE(v, p.V) out[v] = Stored(Real(0));
      continue;
    }
    const Real peak = p.normalizer[2 * source], factor = -(token_grad + blank_grad) * p.normalizer[2 * source + 1];
    FOR_LANE(v, p.V) {
      const Real softmax_part = factor * real_exp(Real(p.logits[source * p.V + v]) - peak);
      out[v] = Stored(softmax_part + (v == token ? token_grad : 0) + (v == p.blank ? blank_grad : 0));
    }
  }
}

template <class Real, class Stored>
KERNEL joiner_hidden_kernel(const JoinerHidden<Real, Stored> p) {
  FOR_WARP(n, p.N) {
    const int64_t am_row = p.am_rows[n], lm_row = p.lm_rows[n];
    FOR_LANE(j, p.J) {
      const Real sum = am_row < 0 ? 0 : p.am[am_row * p.J + j] + p.lm[lm_row * p.J + j];
      p.hidden[n * p.J + j] = Stored(p.activation == kTanh ? real_tanh(sum) : sum < 0 ? 0 : sum);  // NaN stays NaN
    }
  }
}

// The one kernel whose order of summation varies. kernels/native.py avoids it when torch is set to be deterministic.
template <class Real, class Stored>
KERNEL joiner_hidden_grad_kernel(const JoinerHiddenGrad<Real, Stored> p) {
  FOR_WARP(n, p.N) {
    const int64_t am_row = p.am_rows[n], lm_row = p.lm_rows[n];
    if (am_row < 0) continue;
    FOR_LANE(j, p.J) {
      const Real hidden = Real(p.hidden[n * p.J + j]), hidden_grad = Real(p.hidden_grad[n * p.J + j]);
      const Real grad = p.activation == kTanh ? hidden_grad * (1 - hidden * hidden) : hidden <= 0 ? 0 : hidden_grad;
      if (grad == 0) continue;
      atomicAdd(p.am_grad + am_row * p.J + j, grad);
      atomicAdd(p.lm_grad + lm_row * p.J + j, grad);
    }
  }
}

template <class Problem>
int launch_rows(void (*kernel)(Problem), const Problem& p) {
  return launch_warps(kernel, p.N, p);
}

template <class Real>
int run(const BandNodes<Real>& p) {
  return launch(band_nodes_kernel<Real>, p.B, kMaxThreads, p);
}
template <class Real, class Stored>
int run(const RowArcs<Real, Stored>& p) {
  return launch_rows(row_arcs_kernel<Real, Stored>, p);
}
template <class Real, class Stored>
int run(const RowArcsGrad<Real, Stored>& p) {
  return launch_rows(row_arcs_grad_kernel<Real, Stored>, p);
}
template <class Real, class Stored>
int run(const JoinerHidden<Real, Stored>& p) {
  return launch_rows(joiner_hidden_kernel<Real, Stored>, p);
}
template <class Real, class Stored>
int run(const JoinerHiddenGrad<Real, Stored>& p) {
  return launch_rows(joiner_hidden_grad_kernel<Real, Stored>, p);
}

}  // namespace icefall
