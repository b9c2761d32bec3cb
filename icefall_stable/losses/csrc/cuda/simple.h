// Arcs of the joiner am[t] + lm[s], and their gradient. A GPU has exponentials to spare, so each node takes a softmax
// of its own, which cannot underflow as a product of exponentials does. A node's normalizer is its largest logit and
// 1 / sum(exp(logit - largest)).
#pragma once

#include "launch.h"

namespace icefall {

constexpr int kTile = 16;   // a block takes kTile positions by kTile frames, with a thread for each node
constexpr int kSlice = 32;  // and holds this much of the vocabulary in shared memory at a time
static_assert(kTile * kTile == kMaxThreads);

// Sums exp(am + lm - peak) over the vocabulary for this thread's node of the tile at (first_s, first_t).
template <class Real>
__device__ void sum_over_vocabulary(const SimpleJoiner<Real>& p, int64_t b, const Span& span, int64_t first_s,
                                    int64_t first_t, Real& peak, Real& sum) {
  __shared__ Real am[kTile][kSlice + 1], lm[kTile][kSlice + 1];  // the extra column avoids bank conflicts
  const int position = threadIdx.x / kTile, frame = threadIdx.x % kTile;
  peak = Real(kNever), sum = 0;
  for (int64_t first_v = 0; first_v < p.V; first_v += kSlice) {
    for (int i = threadIdx.x; i < kTile * kSlice; i += kTile * kTile) {
      const int row = i / kSlice, column = i % kSlice;
      const int64_t v = first_v + column, s = first_s + row, t = first_t + row;
      am[row][column] = v < p.V && span.has_frame(t) ? p.am[(b * p.T + t) * p.V + v] : Real(kNever);
      lm[row][column] = v < p.V && span.has_position(s) ? p.lm[p.row(b, s) * p.V + v] : Real(kNever);
    }
    __syncthreads();
    Real logits[kSlice], new_peak = peak;
#pragma unroll
    for (int k = 0; k < kSlice; ++k) {
      logits[k] = am[frame][k] + lm[position][k];
      new_peak = larger(new_peak, logits[k]);
    }
    const Real shift = new_peak == Real(kNever) ? 0 : new_peak;  // a whole slice may be impossible tokens
    Real slice_sum = 0;
#pragma unroll
    for (int k = 0; k < kSlice; ++k) slice_sum += real_exp(logits[k] - shift);
    sum = sum * real_exp(peak - shift) + slice_sum;
    peak = new_peak;
    __syncthreads();
  }
}

template <class Real>
KERNEL simple_arcs_kernel(const SimpleArcs<Real> problem) {
  const SimpleJoiner<Real>& p = problem.joiner;
  const int64_t tile_rows = pieces(p.S + 1, kTile), tile_columns = pieces(p.px_columns, kTile);
  FOR_BLOCK(tile, p.B * tile_rows * tile_columns) {
    const int64_t b = tile / (tile_rows * tile_columns);
    const int64_t first_s = tile / tile_columns % tile_rows * kTile, first_t = tile % tile_columns * kTile;
    const int64_t s = first_s + threadIdx.x / kTile, t = first_t + threadIdx.x % kTile;
    const Span span = p.spans[b];
    Real peak = 0, sum = 1, token_arc = Real(kNever), blank_arc = Real(kNever);
    if (first_s <= span.s1 && first_t < span.t1) sum_over_vocabulary(p, b, span, first_s, first_t, peak, sum);
    if (span.has_position(s) && span.has_frame(t)) {
      const int64_t row = p.row(b, s), token = p.tokens[row];
      const Real *am = p.am + (b * p.T + t) * p.V, *lm = p.lm + row * p.V;
      const Real scale = p.scale, log_sum = real_log(sum);
      if (token >= 0) token_arc = scale * (am[token] + lm[token] - peak - log_sum) + problem.token_offset[row];
      blank_arc = scale * (am[p.blank] + lm[p.blank] - peak - log_sum) + problem.blank_offset[row];
      p.normalizer[2 * p.blank_arc(b, s, t)] = peak;
      p.normalizer[2 * p.blank_arc(b, s, t) + 1] = 1 / sum;
    }
    if (s < p.S && t < p.px_columns) problem.px[p.token_arc(b, s, t)] = token_arc;
    if (s <= p.S && t < p.T) problem.py[p.blank_arc(b, s, t)] = blank_arc;
  }
}

// A block takes one row of am (kByFrame) or of lm, and sums over the nodes that use it, so nothing is added atomically.
// The block first gathers a slice of those nodes into shared memory. Few have any gradient, and all threads skip the
// rest.
template <class Real, bool kByFrame>
KERNEL simple_arcs_grad_kernel(const SimpleArcsGrad<Real> problem) {
  __shared__ Real token_grads[kMaxThreads], blank_grads[kMaxThreads];
  const SimpleJoiner<Real>& p = problem.joiner;
  const int64_t rows = kByFrame ? p.T : p.S + 1;
  FOR_BLOCK(task, p.B * rows) {
    const int64_t b = task / rows, row = task % rows;
    const Span span = p.spans[b];
    const bool real = kByFrame ? span.has_frame(row) : span.has_position(row);
    const int64_t first = kByFrame ? span.s0 : span.t0, stop = !real ? first : kByFrame ? span.s1 + 1 : span.t1;
    Real* const out = (kByFrame ? problem.am_grad : problem.lm_grad) + task * p.V;
    FOR_THREAD(v, 0, p.V) out[v] = 0;
    Real token_sum = 0, blank_sum = 0;

    for (int64_t slice = first; slice < stop; slice += blockDim.x) {
      const int count = int(smaller<int64_t>(blockDim.x, stop - slice));
      FOR_THREAD(i, 0, count) {
        const int64_t s = kByFrame ? slice + i : row, t = kByFrame ? row : slice + i;
        token_grads[i] = s < span.s1 ? problem.px_grad[p.token_arc(b, s, t)] : 0;
        blank_grads[i] = problem.py_grad[p.blank_arc(b, s, t)];
      }
      __syncthreads();
      FOR_THREAD(v, 0, p.V) {
        Real grad = 0;
        for (int i = 0; i < count; ++i) {
          const Real token_grad = token_grads[i], blank_grad = blank_grads[i];
          if (token_grad == 0 && blank_grad == 0) continue;
          const int64_t s = kByFrame ? slice + i : row, t = kByFrame ? row : slice + i;
          const Real* normalizer = p.normalizer + 2 * p.blank_arc(b, s, t);
          const Real logit = p.am[(b * p.T + t) * p.V + v] + p.lm[p.row(b, s) * p.V + v];
          grad += (v == p.tokens[p.row(b, s)] ? token_grad : 0) + (v == p.blank ? blank_grad : 0) -
                  (token_grad + blank_grad) * real_exp(logit - normalizer[0]) * normalizer[1];
        }
        out[v] += Real(p.scale) * grad;
      }
      if (!kByFrame && threadIdx.x == 0)
        for (int i = 0; i < count; ++i) token_sum += token_grads[i], blank_sum += blank_grads[i];
      __syncthreads();
    }
    if (!kByFrame && threadIdx.x == 0)
      problem.token_offset_grad[task] = token_sum, problem.blank_offset_grad[task] = blank_sum;
  }
}

template <class Real>
int run(const SimpleArcs<Real>& problem) {
  const SimpleJoiner<Real>& p = problem.joiner;
  return launch(simple_arcs_kernel<Real>, p.B * pieces(p.S + 1, kTile) * pieces(p.px_columns, kTile), kTile * kTile,
                problem);
}

template <class Real>
int run(const SimpleArcsGrad<Real>& problem) {
  const SimpleJoiner<Real>& p = problem.joiner;
  const int status = launch(simple_arcs_grad_kernel<Real, true>, p.B * p.T, threads_for(p.V), problem);
  return status ? status : launch(simple_arcs_grad_kernel<Real, false>, p.B * (p.S + 1), threads_for(p.V), problem);
}

}  // namespace icefall
