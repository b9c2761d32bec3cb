// Arcs of the joiner am[t] + lm[s], and their gradient. A thread takes one utterance, a few frames at a time.
//
// With A = exp(am - max am) and L = exp(lm - max lm), the softmax's denominator is the matrix product Z = A L'. For
// W(s, t) = -(px_grad + py_grad) / Z, the softmax's part of the gradient is A * (W' L) for am and L * (W A) for lm.
// Where am and lm favour different tokens so strongly that Z underflows, that one node is computed directly.
#include "problems.h"
#include "runtime.h"
#include "simd.h"
#include "softmax.h"

namespace icefall {
namespace {

constexpr int64_t kTileRows = 6, kFrames = 4 * kTileRows;
template <class Real>
constexpr int64_t kTileColumns = 2 * kLanes<Real>;
template <class Real>
constexpr Real kLeastSum = sizeof(Real) == 4 ? 1e-20 : 1e-200;

// c (rows, columns) += a (rows, depth) b (depth, columns), in whole tiles. b and c have `columns` values per row.
template <class Real>
void multiply_add(const Real* a, int64_t a_row, int64_t a_column, const Real* b, Real* c, int64_t rows, int64_t columns,
                  int64_t depth) {
  for (int64_t column = 0; column < columns; column += kTileColumns<Real>) {
    for (int64_t row = 0; row < rows; row += kTileRows) {
      Vec<Real> low[kTileRows] = {}, high[kTileRows] = {};
      for (int64_t k = 0; k < depth; ++k) {
        const Vec<Real> b_low = load(b + k * columns + column), b_high = load(b + k * columns + column + kLanes<Real>);
#pragma GCC unroll 6
        for (int i = 0; i < kTileRows; ++i) {
          const Real factor = a[(row + i) * a_row + k * a_column];
          low[i] += factor * b_low;
          high[i] += factor * b_high;
        }
      }
#pragma GCC unroll 6
      for (int i = 0; i < kTileRows; ++i) {
        Real* out = c + (row + i) * columns + column;
        store(out, load(out) + low[i]);
        store(out + kLanes<Real>, load(out + kLanes<Real>) + high[i]);
      }
    }
  }
}

// Rows of exp(logits - peak), padded with zeros to whole tiles.
template <class Real>
struct ExpRows {
  const int64_t capacity, V, stride = round_up(V, kTileColumns<Real>);
  Scratch<Real> values{capacity * stride}, peaks{capacity};
  const Real* logits = nullptr;

  ExpRows(int64_t capacity, int64_t V) : capacity(capacity), V(V) {}

  void fill(const Real* first_row, int64_t rows) {
    logits = first_row;
    for (int64_t i = 0; i < rows; ++i) {
      const Real *row = logits + i * V, peak = peaks[i] = row_max(row, V);
      Real* out = values + i * stride;
      for_vectors<Real>(V, [=](int64_t v, int64_t count) { store(out + v, vexp(load(row + v, count) - peak)); });
      std::fill(out + V, out + stride, Real(0));
    }
    std::fill(values + rows * stride, values + capacity * stride, Real(0));
  }

  Real shifted(int64_t i, int64_t v) const { return logits[i * V + v] - peaks[i]; }
};

// What both directions need for one utterance. Positions i and frames j count from the span's and the block's start.
template <class Real>
struct Utterance {
  const SimpleJoiner<Real> p;
  const int64_t b;
  const Span span = p.spans[b];
  const int64_t positions = span.s1 - span.s0 + 1;
  const int64_t* const tokens = p.tokens + p.row(b, span.s0);
  ExpRows<Real> am{kFrames, p.V}, lm{positions, p.V};
  Scratch<Real> joint{p.V};

  Utterance(const SimpleJoiner<Real>& joiner, int64_t b) : p(joiner), b(b) {
    lm.fill(p.lm + p.row(b, span.s0) * p.V, positions);
  }

  const Real* joint_logits(int64_t i, int64_t j) {
    for (int64_t v = 0; v < p.V; ++v) joint[v] = am.shifted(j, v) + lm.shifted(i, v);
    return joint;
  }
};

// A node's normalizer is (shift, 1 / sum(exp(shifted am + shifted lm - shift))); the shift is 0 unless Z underflowed.
template <class Real>
void compute_arcs(const SimpleArcs<Real>& problem, int64_t b) {
  Utterance<Real> u(problem.joiner, b);
  const SimpleJoiner<Real>& p = u.p;
  std::fill_n(problem.px + p.token_arc(b, 0, 0), p.S * p.px_columns, Real(kNever));
  std::fill_n(problem.py + p.blank_arc(b, 0, 0), (p.S + 1) * p.T, Real(kNever));

  const int64_t columns = round_up(u.positions, kTileColumns<Real>);
  Scratch<Real> lm_transposed(p.V * columns), sums(kFrames * columns), log_sums(kFrames * columns);
  for (int64_t v = 0; v < p.V; ++v)
    for (int64_t i = 0; i < columns; ++i)
      lm_transposed[v * columns + i] = i < u.positions ? u.lm.values[i * u.lm.stride + v] : 0;

  const Real scale = p.scale;
  for (int64_t t = u.span.t0; t < u.span.t1; t += kFrames) {
    const int64_t frames = std::min(kFrames, u.span.t1 - t);
    u.am.fill(p.am + (b * p.T + t) * p.V, frames);
    std::fill_n(&sums[0], kFrames * columns, Real(0));
    multiply_add<Real>(u.am.values, u.am.stride, 1, lm_transposed, sums, frames, columns, p.V);
    for (int64_t k = 0; k < frames * columns; k += kLanes<Real>) store(&log_sums[k], vlog(load(&sums[k])));

    for (int64_t i = 0; i < u.positions; ++i) {
      const int64_t s = u.span.s0 + i, token = u.tokens[i], cell = p.blank_arc(b, s, t);
      const Real lm_blank = u.lm.shifted(i, p.blank), lm_token = token >= 0 ? u.lm.shifted(i, token) : 0;
      const Real blank_offset = problem.blank_offset[p.row(b, s)], token_offset = problem.token_offset[p.row(b, s)];
      for (int64_t j = 0; j < frames; ++j) {
        Real shift = 0, sum = sums[j * columns + i], log_sum = log_sums[j * columns + i];
        if (sum < kLeastSum<Real>) {
          shift = row_max(u.joint_logits(i, j), p.V);
          sum = sum_of_exp<Real>(u.joint, p.V, shift);
          log_sum = std::log(sum);
        }
        p.normalizer[2 * (cell + j)] = shift;
        p.normalizer[2 * (cell + j) + 1] = 1 / sum;
        problem.py[cell + j] = scale * (u.am.shifted(j, p.blank) + lm_blank - shift - log_sum) + blank_offset;
        if (token >= 0)
          problem.px[p.token_arc(b, s, t + j)] =
              scale * (u.am.shifted(j, token) + lm_token - shift - log_sum) + token_offset;
      }
    }
  }
}

template <class Real>
void add_product(Real* out, const Real* a, const Real* b, int64_t size) {
  for_vectors<Real>(
      size, [=](int64_t v, int64_t count) { store(out + v, load(out + v, count) + load(a + v) * load(b + v), count); });
}

template <class Real>
void compute_gradients(const SimpleArcsGrad<Real>& problem, int64_t b) {
  Utterance<Real> u(problem.joiner, b);
  const SimpleJoiner<Real>& p = u.p;
  const int64_t V = p.V, stride = u.am.stride, first_row = p.row(b, u.span.s0), padded = u.positions + kTileRows;
  Real* const utterance_am_grad = problem.am_grad + b * p.T * V;
  Real* const lm_grad = problem.lm_grad + first_row * V;
  std::fill(utterance_am_grad, utterance_am_grad + u.span.t0 * V, Real(0));
  std::fill(utterance_am_grad + u.span.t1 * V, utterance_am_grad + p.T * V, Real(0));
  std::fill_n(problem.lm_grad + p.row(b, 0) * V, (p.S + 1) * V, Real(0));
  std::fill_n(problem.token_offset_grad + p.row(b, 0), p.S + 1, Real(0));
  std::fill_n(problem.blank_offset_grad + p.row(b, 0), p.S + 1, Real(0));

  Scratch<Real> weights(padded * kFrames), am_sums(kFrames * stride), lm_sums(padded * stride);
  std::fill_n(&lm_sums[0], padded * stride, Real(0));
  const Real scale = p.scale;
  bool any_gradient = false;
  for (int64_t t = u.span.t0; t < u.span.t1; t += kFrames) {
    const int64_t frames = std::min(kFrames, u.span.t1 - t);
    Real* const am_grad = utterance_am_grad + t * V;
    u.am.fill(p.am + (b * p.T + t) * V, frames);
    std::fill_n(am_grad, frames * V, Real(0));
    std::fill_n(&weights[0], padded * kFrames, Real(0));

    int64_t low = u.positions, high = -1;  // paths cross these few frames at only some positions
    for (int64_t i = 0; i < u.positions; ++i) {
      const int64_t s = u.span.s0 + i, token = u.tokens[i], cell = p.blank_arc(b, s, t);
      Real token_sum = 0, blank_sum = 0;
      for (int64_t j = 0; j < frames; ++j) {
        const Real token_grad = token >= 0 ? problem.px_grad[p.token_arc(b, s, t + j)] : 0;
        const Real blank_grad = problem.py_grad[cell + j];
        if (token_grad == 0 && blank_grad == 0) continue;
        low = std::min(low, i), high = i;
        token_sum += token_grad, blank_sum += blank_grad;
        if (token >= 0) am_grad[j * V + token] += scale * token_grad;
        am_grad[j * V + p.blank] += scale * blank_grad;

        const Real shift = p.normalizer[2 * (cell + j)];
        const Real weight = -scale * (token_grad + blank_grad) * p.normalizer[2 * (cell + j) + 1];
        if (shift == 0) {
          weights[i * kFrames + j] = weight;
          continue;
        }
        const Real* joint = u.joint_logits(i, j);
        for_vectors<Real>(V, [&](int64_t v, int64_t count) {
          const Vec<Real> grad = weight * vexp(load(joint + v, count) - shift);
          for (Real* out : {am_grad + j * V + v, lm_grad + i * V + v}) store(out, load(out, count) + grad, count);
        });
      }
      problem.token_offset_grad[first_row + i] += token_sum;
      problem.blank_offset_grad[first_row + i] += blank_sum;
    }
    if (high < low) continue;

    any_gradient = true;
    const Real* used = weights + low * kFrames;
    std::fill_n(&am_sums[0], kFrames * stride, Real(0));
    multiply_add<Real>(used, 1, kFrames, u.lm.values + low * stride, am_sums, frames, stride, high - low + 1);
    multiply_add<Real>(used, kFrames, 1, u.am.values, lm_sums + low * stride, high - low + 1, stride, frames);
    for (int64_t j = 0; j < frames; ++j)
      add_product<Real>(am_grad + j * V, u.am.values + j * stride, am_sums + j * stride, V);
  }
  if (!any_gradient) return;  // an utterance left out of the loss keeps a zero gradient, even if it holds NaN

  for (int64_t i = 0; i < u.positions; ++i) {
    add_product<Real>(lm_grad + i * V, u.lm.values + i * stride, lm_sums + i * stride, V);
    if (u.tokens[i] >= 0) lm_grad[i * V + u.tokens[i]] += scale * problem.token_offset_grad[first_row + i];
    lm_grad[i * V + p.blank] += scale * problem.blank_offset_grad[first_row + i];
  }
}

template <class Real>
int run(const SimpleArcs<Real>& problem) {
  return parallel_tasks(problem.joiner.B, [&](int64_t b) { compute_arcs(problem, b); });
}

template <class Real>
int run(const SimpleArcsGrad<Real>& problem) {
  return parallel_tasks(problem.joiner.B, [&](int64_t b) { compute_gradients(problem, b); });
}

}  // namespace
}  // namespace icefall

ENTRY_POINT(simple_arcs, SimpleArcs)
ENTRY_POINT(simple_arcs_grad, SimpleArcsGrad)
