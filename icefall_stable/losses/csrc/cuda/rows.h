// The joiner's row-by-row work: listing its nodes, and its activation and log-softmax, each with its gradient.
#pragma once

#include "../problems.h"
#include "packs.h"

namespace icefall {

template <class Stored>
constexpr int kRowPack = 16 / sizeof(Stored);

constexpr int64_t kRowsPerSum = 32;  // a warp adds to each of its columns' sums once for so many rows

// The output layer in the products' dtype, padded to `rows` tokens with impossible ones.
template <class Real, class Stored = Real>
struct OutputLayer {
  const Real *weight, *bias;  // (V, J), (V,)
  int64_t V, J, rows;
  Stored *padded_weight, *padded_bias;
};

template <class Real, class Stored = Real>
struct RowArcsGradAndSums {
  RowArcsGrad<Real, Stored> rows;
  Real* sums;  // (V,): the gradient's columns are added to it, in an order that varies. May be null.
};

template <class Real, class Stored = Real>
struct JoinerHiddenOfEither {
  JoinerHidden<Real, Stored> rows;
  int64_t inputs_are_stored;  // am and lm hold Stored in place of Real
};

template <class Real>
KERNEL band_nodes_kernel(const BandNodes<Real> p) {
  FOR_BLOCK(b, p.B) FOR_THREAD(n, p.starts[b], p.starts[b + 1]) p.write(b, n);
}

template <class Real, class Stored>
KERNEL output_layer_kernel(const OutputLayer<Real, Stored> p) {
  FOR_ITEM(i, p.rows * p.J) p.padded_weight[i] = Stored(i < p.V * p.J ? p.weight[i] : Real(0));
  FOR_ITEM(v, p.rows) p.padded_bias[v] = Stored(v < p.V ? p.bias[v] : Real(kNever));
}

// One pass: a lane rescales its sum whenever its largest logit grows. A NaN is never the largest, and spoils the sum.
template <class Real, class Stored, int kWidth>
KERNEL row_arcs_kernel(const RowArcs<Real, Stored> p) {
  FOR_WARP(n, p.N) {
    const int64_t token = p.tokens[n];
    const Stored* row = p.logits + n * p.V;
    Real peak = Real(kNever), sum = 0;
    if (token != kPadding) {
      Real own = Real(kNever);
      const auto fetch = [&](int64_t v) { return load<kWidth>(row + v); };
      for_packs<kWidth>(p.V, fetch, [&](int64_t, const Packed<Stored, kWidth>& logits) {
        const Real before = own;
        UNROLLED(i, kWidth) own = larger(own, Real(logits.values[i]));
        const Real shift = own == Real(kNever) ? 0 : own;
        sum *= real_exp(before - shift);
        UNROLLED(i, kWidth) sum += real_exp(Real(logits.values[i]) - shift);
      });
      peak = warp_max(own);
      sum = warp_sum(sum * real_exp(own - peak));
    }
    if (threadIdx.x % kWarp == 0) {
      p.token_arc[n] = token >= 0 ? (Real(row[token]) - peak) - real_log(sum) : Real(kNever);
      p.blank_arc[n] = token != kPadding ? (Real(row[p.blank]) - peak) - real_log(sum) : Real(kNever);
      p.normalizer[2 * n] = peak;
      p.normalizer[2 * n + 1] = 1 / sum;
    }
  }
}

// Adds the lanes' packs to the columns from `first` on. They change lanes first, so that the additions are coalesced.
template <class Real, int kWidth>
__device__ void add_columns(Real* totals, int64_t first, int64_t count, const Real (&sums)[kWidth]) {
  __shared__ Real shared[kRowsPerBlock][kWarp * kWidth];
  Real* const own = shared[threadIdx.x / kWarp];
  UNROLLED(i, kWidth) own[threadIdx.x % kWarp * kWidth + i] = sums[i];
  __syncwarp();
  FOR_LANE(i, smaller<int64_t>(kWarp * kWidth, count - first)) atomicAdd(totals + first + i, own[i]);
  __syncwarp();
}

// d log_softmax(x)[k] / dx = onehot(k) - softmax(x). A thread keeps its columns, so that it can sum them.
// It writes only what it has read, so this works in place.
template <class Real, class Stored, int kWidth>
KERNEL row_arcs_grad_kernel(const RowArcsGradAndSums<Real, Stored> problem) {
  constexpr int kAhead = 4;
  struct Row {
    Real token_grad, blank_grad, peak, inverse_sum;
    int token;  // counted from this thread's first column, like `blank`
    Packed<Stored, kWidth> logits;
  };
  const RowArcsGrad<Real, Stored>& p = problem.rows;
  const int64_t stretches = pieces(p.V, kWarp * kWidth);
  FOR_WARP(task, pieces(p.N, kRowsPerSum) * stretches) {
    const int64_t v = (task % stretches * kWarp + threadIdx.x % kWarp) * kWidth, start = task / stretches * kRowsPerSum;
    const int64_t stop = v < p.V ? smaller(start + kRowsPerSum, p.N) : start;
    const auto own_column = [&](int64_t column) { return v <= column && column < v + kWidth ? int(column - v) : -1; };
    const int blank = own_column(p.blank);
    Real sums[kWidth] = {};
    for (int64_t first = start; first < stop; first += kAhead) {
      Row rows[kAhead];
      UNROLLED(k, kAhead) {
        const int64_t n = smaller(first + k, stop - 1), token = p.tokens[n], source = p.source ? p.source[n] : n;
        const Real token_grad = p.token_grad[n], blank_grad = p.blank_grad[n];
        rows[k].token_grad = token >= 0 ? token_grad : 0, rows[k].blank_grad = token != kPadding ? blank_grad : 0;
        rows[k].peak = p.normalizer[2 * source], rows[k].inverse_sum = p.normalizer[2 * source + 1];
        rows[k].token = own_column(token);
        rows[k].logits = load<kWidth>(p.logits + source * p.V + v);
      }
      UNROLLED(k, kAhead) {
        if (first + k >= stop) break;
        const Row& row = rows[k];
        const bool used = row.token_grad != 0 || row.blank_grad != 0;  // or else it gets 0, even if it holds NaN
        const Real factor = -(row.token_grad + row.blank_grad) * row.inverse_sum;
        Real grads[kWidth];
        UNROLLED(i, kWidth) {
          const Real softmax_part = factor * real_exp(Real(row.logits.values[i]) - row.peak);
          grads[i] = used ? softmax_part : 0;
          if (i == row.token) grads[i] += row.token_grad;
          if (i == blank) grads[i] += row.blank_grad;
          sums[i] += grads[i];
        }
        store<kWidth>(p.logits_grad + (first + k) * p.V + v, [&](int i) { return grads[i]; });
      }
    }
    if (problem.sums) add_columns(problem.sums, task % stretches * kWarp * kWidth, p.V, sums);
  }
}

// Half precision needs no more than this form gives: an absolute error of some 1e-7.
template <class Stored, class Real>
__device__ Real tanh_for(Real x) {
  if constexpr (sizeof(Stored) == 2) return 1 - __fdividef(2, __expf(2 * x) + 1);
  return real_tanh(x);
}

template <class Real, class Stored, class Input, int kWidth>
KERNEL joiner_hidden_kernel(const JoinerHidden<Real, Stored> p) {
  FOR_WARP(n, p.N) {
    const int64_t am_row = p.am_rows[n], lm_row = p.lm_rows[n];
    Stored* const out = p.hidden + n * p.J;
    if (am_row < 0) {
      FOR_LANE(pack, p.J / kWidth) store<kWidth>(out + pack * kWidth, [](int) { return Real(0); });
      continue;
    }
    const Input* am = reinterpret_cast<const Input*>(p.am) + am_row * p.J;
    const Input* lm = reinterpret_cast<const Input*>(p.lm) + lm_row * p.J;
    const auto fetch = [&](int64_t j) { return load<kWidth>(am + j, lm + j); };
    for_packs<kWidth>(p.J, fetch, [&](int64_t j, const auto& terms) {
      const auto sum = [&](int i) { return Real(terms.first.values[i]) + Real(terms.second.values[i]); };
      if (p.activation == kTanh) {
        store<kWidth>(out + j, [&](int i) { return tanh_for<Stored>(sum(i)); });
      } else {
        store<kWidth>(out + j, [&](int i) { return sum(i) < 0 ? 0 : sum(i); });  // NaN stays NaN
      }
    });
  }
}

// A warp takes a run of nodes and some of their columns, and sums the nodes of one frame before it adds them to am's
// gradient. The order of the additions varies, so kernels/cuda.py avoids this when torch is set to be deterministic.
constexpr int kNodesPerRun = 10, kColumnsPerLane = 4;

template <class Real, class Stored>
KERNEL joiner_hidden_grad_kernel(const JoinerHiddenGrad<Real, Stored> p) {
  const int64_t stretches = pieces(p.J, kWarp * kColumnsPerLane);
  FOR_WARP(task, pieces(p.N, kNodesPerRun) * stretches) {
    const int64_t start = task / stretches * kNodesPerRun, stop = smaller(start + kNodesPerRun, p.N);
    const int64_t first = task % stretches * kWarp * kColumnsPerLane + threadIdx.x % kWarp;
    const auto add = [&](Real* row, const Real(&values)[kColumnsPerLane]) {
      UNROLLED(i, kColumnsPerLane) if (values[i] != 0) atomicAdd(row + first + i * kWarp, values[i]);
    };
    Real sums[kColumnsPerLane] = {};
    for (int64_t n = start; n < stop; ++n) {
      const int64_t am_row = p.am_rows[n], lm_row = p.lm_rows[n], next = n + 1 < stop ? p.am_rows[n + 1] : -1;
      if (am_row < 0) continue;
      Real grads[kColumnsPerLane];
      UNROLLED(i, kColumnsPerLane) {
        const int64_t j = first + i * kWarp, at = n * p.J + smaller(j, p.J - 1);
        const Real hidden = Real(p.hidden[at]), hidden_grad = Real(p.hidden_grad[at]);
        const Real grad = p.activation == kTanh ? hidden_grad * (1 - hidden * hidden) : hidden <= 0 ? 0 : hidden_grad;
        sums[i] += grads[i] = j < p.J ? grad : 0;
      }
      add(p.lm_grad + lm_row * p.J, grads);
      if (next == am_row) continue;
      add(p.am_grad + am_row * p.J, sums);
      UNROLLED(i, kColumnsPerLane) sums[i] = 0;
    }
  }
}

template <class Real>
int run(const BandNodes<Real>& p) {
  return launch(band_nodes_kernel<Real>, p.B, kMaxThreads, p);
}

template <class Real, class Stored>
int run(const OutputLayer<Real, Stored>& p) {
  return launch_items(output_layer_kernel<Real, Stored>, p.rows * larger<int64_t>(p.J, 1), p);
}

template <class Real, class Stored>
int run(const RowArcs<Real, Stored>& p) {
  constexpr int kWidth = kRowPack<Stored>;
  const bool packed = fits_packs<kWidth>(p.V, p.logits);
  return launch_warps(packed ? row_arcs_kernel<Real, Stored, kWidth> : row_arcs_kernel<Real, Stored, 1>, p.N, p);
}

template <class Real, class Stored>
int run(const RowArcsGradAndSums<Real, Stored>& problem) {
  constexpr int kWidth = kRowPack<Stored>;
  const RowArcsGrad<Real, Stored>& p = problem.rows;
  const bool packed = fits_packs<kWidth>(p.V, p.logits, p.logits_grad);
  const auto kernel = packed ? row_arcs_grad_kernel<Real, Stored, kWidth> : row_arcs_grad_kernel<Real, Stored, 1>;
  return launch_warps(kernel, pieces(p.N, kRowsPerSum) * pieces(p.V, kWarp * (packed ? kWidth : 1)), problem);
}

template <class Input, class Real, class Stored>
int launch_hidden(const JoinerHidden<Real, Stored>& p) {
  constexpr int kWidth = kRowPack<Stored>;
  const bool packed = fits_packs<kWidth>(p.J, p.am, p.lm, p.hidden);
  if (packed) return launch_warps(joiner_hidden_kernel<Real, Stored, Input, kWidth>, p.N, p);
  return launch_warps(joiner_hidden_kernel<Real, Stored, Input, 1>, p.N, p);
}

template <class Real, class Stored>
int run(const JoinerHiddenOfEither<Real, Stored>& p) {
  return p.inputs_are_stored ? launch_hidden<Stored>(p.rows) : launch_hidden<Real>(p.rows);
}

template <class Real, class Stored>
int run(const JoinerHiddenGrad<Real, Stored>& p) {
  const int64_t tasks = pieces(p.N, kNodesPerRun) * pieces(p.J, kWarp * kColumnsPerLane);
  return launch_warps(joiner_hidden_grad_kernel<Real, Stored>, tasks, p);
}

}  // namespace icefall
