// The joiner's row-by-row work: its tanh layer and its log-softmax, each with its gradient. A warp takes a row.
#pragma once

#include "launch.h"

namespace icefall {

constexpr int kRowsPerBlock = 4;
constexpr unsigned kAllLanes = 0xffffffffu;

// All lanes of a warp have the same row, so they reach each shuffle together.
#define FOR_WARP(n, count)                                                                 \
  for (int64_t n = int64_t(blockIdx.x) * kRowsPerBlock + threadIdx.x / kWarp; n < (count); \
       n += int64_t(gridDim.x) * kRowsPerBlock)
#define FOR_LANE(i, count) for (int64_t i = threadIdx.x % kWarp; i < (count); i += kWarp)

template <class Real>
KERNEL row_arcs_kernel(const RowArcs<Real> p) {
  FOR_WARP(n, p.N) {
    const int64_t token = p.tokens[n];
    const Real* row = p.logits + n * p.V;
    Real peak = Real(kNever), sum = 0;
    if (token != kPadding) {
      FOR_LANE(v, p.V) peak = larger(peak, row[v]);  // skips a NaN, which then spoils the sum
      for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) peak = larger(peak, __shfl_xor_sync(kAllLanes, peak, lanes));
      FOR_LANE(v, p.V) sum += real_exp(row[v] - peak);
      for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
    }
    if (threadIdx.x % kWarp == 0) {
      p.token_arc[n] = token >= 0 ? (row[token] - peak) - real_log(sum) : Real(kNever);
      p.blank_arc[n] = token != kPadding ? (row[p.blank] - peak) - real_log(sum) : Real(kNever);
      p.normalizer[2 * n] = peak;
      p.normalizer[2 * n + 1] = 1 / sum;
    }
  }
}

// d log_softmax(x)[k] / dx = onehot(k) - softmax(x). A thread writes only what it has read, so this works in place.
template <class Real>
KERNEL row_arcs_grad_kernel(const RowArcsGrad<Real> p) {
  FOR_WARP(n, p.N) {
    const int64_t token = p.tokens[n], source = p.source ? p.source[n] : n;
    const Real token_grad = token >= 0 ? p.token_grad[n] : 0, blank_grad = token != kPadding ? p.blank_grad[n] : 0;
    Real* out = p.logits_grad + n * p.V;
    if (token_grad == 0 && blank_grad == 0) {
      FOR_LANE(v, p.V) out[v] = 0;
      continue;
    }
    const Real peak = p.normalizer[2 * source], factor = -(token_grad + blank_grad) * p.normalizer[2 * source + 1];
    FOR_LANE(v, p.V) {
      const Real softmax_part = factor * real_exp(p.logits[source * p.V + v] - peak);
      out[v] = softmax_part + (v == token ? token_grad : 0) + (v == p.blank ? blank_grad : 0);
    }
  }
}

template <class Real>
KERNEL joiner_hidden_kernel(const JoinerHidden<Real> p) {
  FOR_WARP(n, p.N) {
    const int64_t am_row = p.am_rows[n], lm_row = p.lm_rows[n];
    FOR_LANE(j, p.J)
      p.hidden[n * p.J + j] = am_row < 0 ? 0 : real_tanh(p.am[am_row * p.J + j] + p.lm[lm_row * p.J + j]);
  }
}

// The one kernel whose order of summation varies. kernels/native.py avoids it when torch is set to be deterministic.
template <class Real>
KERNEL joiner_hidden_grad_kernel(const JoinerHiddenGrad<Real> p) {
  FOR_WARP(n, p.N) {
    const int64_t am_row = p.am_rows[n], lm_row = p.lm_rows[n];
    if (am_row < 0) continue;
    FOR_LANE(j, p.J) {
      const Real hidden = p.hidden[n * p.J + j], grad = p.hidden_grad[n * p.J + j] * (1 - hidden * hidden);
      atomicAdd(p.am_grad + am_row * p.J + j, grad);
      atomicAdd(p.lm_grad + lm_row * p.J + j, grad);
    }
  }
}

template <class Problem>
int launch_rows(void (*kernel)(Problem), const Problem& p) {
  return launch(kernel, pieces(p.N, kRowsPerBlock), kRowsPerBlock * kWarp, p);
}

template <class Real>
int run(const RowArcs<Real>& p) {
  return launch_rows(row_arcs_kernel<Real>, p);
}
template <class Real>
int run(const RowArcsGrad<Real>& p) {
  return launch_rows(row_arcs_grad_kernel<Real>, p);
}
template <class Real>
int run(const JoinerHidden<Real>& p) {
  return launch_rows(joiner_hidden_kernel<Real>, p);
}
template <class Real>
int run(const JoinerHiddenGrad<Real>& p) {
  return launch_rows(joiner_hidden_grad_kernel<Real>, p);
}

}  // namespace icefall
