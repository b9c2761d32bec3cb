// The balancer, the whitening and `keep_within` of regularisers.py, which has the mathematics. All change a gradient in
// place. It and the activations `x` may be some columns of a wider matrix, whose rows are `stride` apart.
#include "common.h"

namespace icefall::zipformer {

// sums (2, width): those of x - x[0] and of its square. The shift keeps a small variance exact.
template <class T>
struct Moments {
  static constexpr int kSums = 2;
  int64_t rows, width, stride;
  const T* x;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack values = load_pack(x + row * stride + column), first = load_pack(x + column);
    FOR_PACK(i) sum[0][i] += values[i] - first[i], sum[1][i] += (values[i] - first[i]) * (values[i] - first[i]);
  }
  __device__ float mean(int64_t column) const { return float(x[column]) + sums[column] / rows; }
  __device__ float variance(int64_t column) const {
    const float shift = sums[column] / rows;
    return larger(sums[width + column] / rows - shift * shift, 0.f);
  }
};

// grad += |grad| * (offset + slope * (x - mean)). Those three are kept in `work` (3, width), over the moments.
// `sums` get the change, since a bias's gradient already holds the rest.
template <class T>
struct Balance {
  static constexpr int kSums = 1;
  int64_t rows, width, stride;
  const T* x;
  T* grad;
  double least_ratio, most_ratio, least_rms, most_rms, strength;
  float *work, *sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack values = load_pack(x + row * stride + column), mean = load_pack(work + column);
    const Pack offset = load_pack(work + width + column), slope = load_pack(work + 2 * width + column);
    Pack g = load_pack(grad + row * stride + column);
    FOR_PACK(i) {
      const float change = fabsf(g[i]) * (offset[i] + slope[i] * (values[i] - mean[i]));
      g[i] += change, sum[0][i] += change;
    }
    store_pack(grad + row * stride + column, g);
  }
};

template <class T>
KERNEL balance_columns_kernel(const Balance<T> p) {
  const Moments<T> moments{p.rows, p.width, p.stride, p.x, p.work};
  FOR_THREAD(column, 0, p.width) {
    const float mean = moments.mean(column), true_std = sqrtf(moments.variance(column));
    const float std = larger(true_std, 1e-10f), ratio = mean / std, rms = hypotf(mean, std);
    const float skewed = sign_of_excess(ratio, p.least_ratio, p.most_ratio);
    const float pull = sign_of_excess(rms, p.least_rms, p.most_rms) * std / (rms * rms);
    const float offset = skewed + pull * mean, slope = pull - skewed * ratio / std;
    const float scale = float(p.strength) / larger(hypotf(offset, slope * true_std), 1e-20f);
    p.work[column] = mean, p.work[p.width + column] = offset * scale, p.work[2 * p.width + column] = slope * scale;
  }
}

template <class T>
int run(const Balance<T>& p) {
  if (const int status = launch_columns(Moments<T>{p.rows, p.width, p.stride, p.x, p.work})) return status;
  if (const int status = launch(balance_columns_kernel<T>, 1, kMaxThreads, p)) return status;
  return accumulate_columns(p);
}

// The whitening is three calls with a product between each two. They share `work` (kWhitenRows, width).
enum WhitenRow { kMeans, kVariances, kCovarianceSquares, kGradSquares, kDirectionSquares, kTotals, kWhitenRows };
constexpr float kNorm = 32;

struct WhitenWork {
  int64_t width;
  float* values;

  ANYWHERE float* row(WhitenRow which) const { return values + which * width; }
  __device__ float total(WhitenRow which) const { return row(kTotals)[which]; }
  __device__ float metric() const { return total(kCovarianceSquares) * (width / (kNorm * kNorm * kNorm * kNorm)); }
  Total adding_up(WhitenRow which) const { return {width, row(which), row(kTotals) + which}; }
};

// centred = (x - mean) * kNorm / |x - mean|.
template <class T>
struct Centre {
  static constexpr int kSums = 0;
  int64_t rows, width, stride;
  const T* x;
  T* centred;
  int64_t spare;
  WhitenWork work;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const float scale = kNorm / larger(sqrtf(work.total(kVariances) * rows), 1e-20f);
    const Pack mean = load_pack(work.row(kMeans) + column);
    Pack values = load_pack(x + row * stride + column);
    FOR_PACK(i) values[i] = (values[i] - mean[i]) * scale;
    store_pack(centred + row * width + column, values);
    clear_spare(centred, rows, spare, width, row, column);
  }
};

template <class T>
KERNEL mean_and_variance_kernel(const Moments<T> p) {
  FOR_THREAD(column, 0, p.width) {
    const float mean = p.mean(column), variance = p.variance(column);
    p.sums[column] = mean, p.sums[p.width + column] = variance;
  }
}

template <class T>
int run(const Centre<T>& p) {
  const Moments<T> moments{p.rows, p.width, p.stride, p.x, p.work.values};
  if (const int status = clear(p.work.values, kWhitenRows * p.width)) return status;
  if (const int status = run(moments)) return status;
  if (const int status = launch(mean_and_variance_kernel<T>, 1, kMaxThreads, moments)) return status;
  if (const int status = run(p.work.adding_up(kVariances))) return status;
  return accumulate_columns(p);
}

// Clears the covariance between channels of different groups, and sums the squares of the rest.
template <class T>
struct KeepGroups {
  static constexpr int kSums = 1;
  int64_t rows, width, group_size;
  T* covariance;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t first = row / group_size * group_size;
    Pack values = load_pack(covariance + row * width + column);
    FOR_PACK(i) {
      if (column + i < first || column + i >= first + group_size) values[i] = 0;
      sum[0][i] += values[i] * values[i];
    }
    store_pack(covariance + row * width + column, values);
  }
};

// From the covariance C of all channels to C - |C|² / trace C in each group.
template <class T>
struct ShiftCovariance {
  int64_t group_size;
  T* covariance;
  WhitenWork work;
};

template <class T>
KERNEL shift_diagonal_kernel(const ShiftCovariance<T> p) {
  const float shift = p.work.metric() * (kNorm * kNorm / p.work.width);
  FOR_THREAD(column, 0, p.work.width) {
    T& entry = p.covariance[column * (p.work.width + 1)];
    entry = T(float(entry) - shift);
  }
}

template <class T>
int run(const ShiftCovariance<T>& p) {
  const KeepGroups<T> groups{p.work.width, p.work.width, p.group_size, p.covariance, p.work.row(kCovarianceSquares)};
  if (const int status = run_all(groups, p.work.adding_up(kCovarianceSquares))) return status;
  return launch(shift_diagonal_kernel<T>, 1, kMaxThreads, p);
}

template <class T>
struct SumSquares {
  static constexpr int kSums = 2;
  int64_t rows, width, stride;
  const T *grad, *direction;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack g = load_pack(grad + row * stride + column), h = load_pack(direction + row * width + column);
    FOR_PACK(i) sum[0][i] += g[i] * g[i], sum[1][i] += h[i] * h[i];
  }
};

// grad += strength |grad| direction / |direction| over the limit. Each column of the direction sums to 0, so no bias's
// gradient changes.
template <class T>
struct Whiten {
  static constexpr int kSums = 0;
  int64_t rows, width, stride;
  T* grad;
  const T* direction;
  double limit, strength;
  WhitenWork work;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const float size = float(work.metric() >= float(limit)) * sqrtf(work.total(kGradSquares));
    const float scale = float(strength) * size / larger(sqrtf(work.total(kDirectionSquares)), 1e-20f);
    const Pack h = load_pack(direction + row * width + column);
    Pack g = load_pack(grad + row * stride + column);
    FOR_PACK(i) g[i] += h[i] * scale;
    store_pack(grad + row * stride + column, g);
  }
};

template <class T>
int run(const Whiten<T>& p) {
  const SumSquares<T> squares{p.rows, p.width, p.stride, p.grad, p.direction, p.work.row(kGradSquares)};
  const int status = run_all(squares, p.work.adding_up(kGradSquares), p.work.adding_up(kDirectionSquares));
  return status ? status : accumulate_columns(p);
}

// Reverses the gradient of each value that it would push further out of range.
template <class T>
struct TurnBack {
  int64_t count;
  const T* x;
  T* grad;
  double low, high;
};

template <class T>
KERNEL turn_back_kernel(const TurnBack<T> p) {
  FOR_THREAD(i, 0, p.count) {
    if (sign_of_excess(float(p.x[i]), p.low, p.high) * float(p.grad[i]) < 0) p.grad[i] = T(-float(p.grad[i]));
  }
}

template <class T>
int run(const TurnBack<T>& p) {
  return launch(turn_back_kernel<T>, 1, threads_for(p.count), p);
}

}  // namespace icefall::zipformer

ZIPFORMER_ENTRY_POINT(balance, Balance)
ZIPFORMER_ENTRY_POINT(centre, Centre)
ZIPFORMER_ENTRY_POINT(shift_covariance, ShiftCovariance)
ZIPFORMER_ENTRY_POINT(whiten, Whiten)
ZIPFORMER_ENTRY_POINT(turn_back, TurnBack)
