// The joiner's row-by-row work: listing its nodes, and its activation and log-softmax, each with its gradient.
#include <sys/mman.h>

#include "problems.h"
#include "runtime.h"
#include "simd.h"
#include "softmax.h"

namespace icefall {
namespace {

constexpr int64_t kValuesPerTask = 1 << 15;

int64_t rows_per_task(int64_t width) { return kValuesPerTask / std::max<int64_t>(width, 1); }

template <class Real>
int run(const BandNodes<Real>& p) {
  return parallel_tasks(p.B, [p](int64_t b) {
    for (int64_t n = p.starts[b]; n < p.starts[b + 1]; ++n) p.write(b, n);
  });
}

template <class Real>
int run(const RowArcs<Real>& p) {
  return parallel_for(p.N, rows_per_task(p.V), [p](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      p.token_arc[n] = p.blank_arc[n] = kNever;
      p.normalizer[2 * n] = p.normalizer[2 * n + 1] = 0;
      if (p.tokens[n] == kPadding) continue;
      const Real* row = p.logits + n * p.V;
      const Real peak = row_max(row, p.V), sum = sum_of_exp(row, p.V, peak), log_sum = std::log(sum);
      if (p.tokens[n] != kNoToken) p.token_arc[n] = (row[p.tokens[n]] - peak) - log_sum;
      p.blank_arc[n] = (row[p.blank] - peak) - log_sum;
      p.normalizer[2 * n] = peak;
      p.normalizer[2 * n + 1] = 1 / sum;
    }
  });
}

// d log_softmax(x)[k] / dx = onehot(k) - softmax(x)
template <class Real>
int run(const RowArcsGrad<Real>& p) {
  return parallel_for(p.N, rows_per_task(p.V), [p](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      Real* out = p.logits_grad + n * p.V;
      const Real token_grad = p.tokens[n] >= 0 ? p.token_grad[n] : 0;
      const Real blank_grad = p.tokens[n] != kPadding ? p.blank_grad[n] : 0;
      if (token_grad == 0 && blank_grad == 0) {
        std::fill_n(out, p.V, Real(0));
        continue;
      }
      const int64_t source = p.source ? p.source[n] : n;
      const Real* row = p.logits + source * p.V;
      const Real peak = p.normalizer[2 * source], factor = -(token_grad + blank_grad) * p.normalizer[2 * source + 1];
      for_vectors<Real>(p.V, [=](int64_t v, int64_t count) {
        const Vec<Real> weight = vexp(load(row + v, count) - peak);
        store(out + v, (weight < least_probability<Real>() ? Vec<Real>{} : weight) * factor, count);
      });
      if (p.tokens[n] >= 0) out[p.tokens[n]] += token_grad;
      out[p.blank] += blank_grad;
    }
  });
}

template <class Real>
int run(const JoinerHidden<Real>& p) {
  return parallel_for(p.N, rows_per_task(p.J), [p](int64_t begin, int64_t end) {
    for (int64_t n = begin; n < end; ++n) {
      Real* out = p.hidden + n * p.J;
      if (p.am_rows[n] < 0) {
        std::fill_n(out, p.J, Real(0));
        continue;
      }
      const Real *am = p.am + p.am_rows[n] * p.J, *lm = p.lm + p.lm_rows[n] * p.J;
      for_vectors<Real>(p.J, [=](int64_t j, int64_t count) {
        const Vec<Real> sum = load(am + j, count) + load(lm + j, count);
        store(out + j, p.activation == kTanh ? vtanh(sum) : (sum < 0 ? Vec<Real>{} : sum), count);  // NaN stays NaN
      });
    }
  });
}

// Many rows add to the same gradient row, so threads share out columns: no locks, and one order of summation.
template <class Real>
int run(const JoinerHiddenGrad<Real>& p) {
  const int64_t threads = std::clamp<int64_t>(p.N * p.J / kValuesPerTask, 1, thread_count);
  return parallel_for(p.J, round_up((p.J + threads - 1) / threads, 16), [p](int64_t begin, int64_t end) {
    for (int64_t n = 0; n < p.N; ++n) {
      if (p.am_rows[n] < 0) continue;
      const Real *hidden = p.hidden + n * p.J + begin, *hidden_grad = p.hidden_grad + n * p.J + begin;
      Real *am_grad = p.am_grad + p.am_rows[n] * p.J + begin, *lm_grad = p.lm_grad + p.lm_rows[n] * p.J + begin;
      for_vectors<Real>(end - begin, [=](int64_t j, int64_t count) {
        const Vec<Real> h = load(hidden + j, count), h_grad = load(hidden_grad + j, count);
        const Vec<Real> grad = p.activation == kTanh ? h_grad * (1 - h * h) : (h <= 0 ? Vec<Real>{} : h_grad);
        store(am_grad + j, load(am_grad + j, count) + grad, count);
        store(lm_grad + j, load(lm_grad + j, count) + grad, count);
      });
    }
  });
}

}  // namespace
}  // namespace icefall

ENTRY_POINT(band_nodes, BandNodes)
ENTRY_POINT(row_arcs, RowArcs)
ENTRY_POINT(row_arcs_grad, RowArcsGrad)
ENTRY_POINT(joiner_hidden, JoinerHidden)
ENTRY_POINT(joiner_hidden_grad, JoinerHiddenGrad)

// Faulting in a fresh gradient 4 KB at a time takes longer than computing it. This is only advice, and may be refused.
EXPORT int advise_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr int64_t kHugePage = 1 << 21;
  const int64_t skipped = -reinterpret_cast<uintptr_t>(data) % kHugePage;
  if (bytes - skipped >= kHugePage) madvise(data + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
  return 0;
}
