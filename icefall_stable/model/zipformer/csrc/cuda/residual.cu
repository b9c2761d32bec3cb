// The stream that a layer's modules add to. It is float32, and the next module reads a `copy` of it in T.
// Its gradient is float32 too, and lacks the share of the module that has just been gone through, which is `pending`.
// A mask `keep` is (N,) and `channels` is (N, width). Masks, copies and pending gradients may all be null.
#include "common.h"

namespace icefall::zipformer {

// out = (x + branch * keep) * channels. `branch` may be null.
template <class T>
struct AddBranch {
  static constexpr int kSums = 0;
  int64_t rows, width, frames;
  const float *x, *keep, *channels;
  const T* branch;
  float* out;
  T* copy;
  int64_t spare;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t at = row * width + column, n = row / frames;
    const Pack added = load_or(branch, at, 0), mask = load_or(channels, n * width + column, 1);
    const float kept = keep ? keep[n] : 1;
    Pack sum = load_pack(x + at);
    FOR_PACK(i) sum[i] = (sum[i] + added[i] * kept) * mask[i];
    store_pack(out + at, sum);
    if (copy) store_pack(copy + at, sum), clear_spare(copy, rows, spare, width, row, column);
  }
};

// `bypassed` is a third share of the gradient. It, `branch_grad` and `sums`, which are the branch's, may be null.
// `x_grad` may be `grad`.
template <class T>
struct AddBranchGradient {
  static constexpr int kSums = 1;
  int64_t rows, width, frames;
  const float *grad, *bypassed, *keep, *channels;
  const T* pending;
  float* x_grad;
  T* branch_grad;
  int64_t spare;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t at = row * width + column, n = row / frames;
    const Pack second = load_or(pending, at, 0), third = load_or(bypassed, at, 0);
    const Pack mask = load_or(channels, n * width + column, 1);
    const float kept = keep ? keep[n] : 1;
    Pack g = load_pack(grad + at);
    FOR_PACK(i) g[i] = (g[i] + second[i] + third[i]) * mask[i];
    store_pack(x_grad + at, g);
    FOR_PACK(i) sum[0][i] += g[i] *= kept;
    if (branch_grad) store_pack(branch_grad + at, g), clear_spare(branch_grad, rows, spare, width, row, column);
  }
};

// out = before + (after - before) * share * keep. Each of the `rows` of `after` stands for `factor` frames.
template <class T>
struct Bypass {
  static constexpr int kSums = 0;
  int64_t rows, width, frames, factor;
  const float *before, *after, *share, *keep;
  float* out;
  T* copy;
  int64_t spare;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t groups = pieces(frames, factor), n = row / groups, first = (row - n * groups) * factor;
    const Pack target = load_pack(after + row * width + column), shares = load_pack(share + column);
    const float kept = keep ? keep[n] : 1;
    for (int64_t t = first; t < smaller(first + factor, frames); ++t) {
      const int64_t at = (n * frames + t) * width + column;
      Pack x = load_pack(before + at);
      FOR_PACK(i) x[i] += (target[i] - x[i]) * (shares[i] * kept);
      store_pack(out + at, x);
      if (copy) store_pack(copy + at, x), clear_spare(copy, rows, spare, width, row, column);
    }
  }
};

// `before_grad` includes what a later bypass has given, unless `bypassed` is null. `sums` are the share's gradient.
// With a factor of 1, `after_grad` may be `grad`.
template <class T>
struct BypassGradient {
  static constexpr int kSums = 1;
  int64_t rows, width, frames, factor;
  const float *before, *after, *share, *keep, *grad, *bypassed;
  const T* pending;
  float *before_grad, *after_grad, *sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t groups = pieces(frames, factor), n = row / groups, first = (row - n * groups) * factor;
    const Pack target = load_pack(after + row * width + column), shares = load_pack(share + column);
    const float kept = keep ? keep[n] : 1;
    Pack through = {};
    for (int64_t t = first; t < smaller(first + factor, frames); ++t) {
      const int64_t at = (n * frames + t) * width + column;
      const Pack x = load_pack(before + at), own = load_pack(grad + at), second = load_or(pending, at, 0);
      Pack around = load_or(bypassed, at, 0);
      FOR_PACK(i) {
        const float g = own[i] + second[i];
        through[i] += g * (shares[i] * kept);
        around[i] += g * (1 - shares[i] * kept);
        sum[0][i] += g * kept * (target[i] - x[i]);
      }
      store_pack(before_grad + at, around);
    }
    store_pack(after_grad + row * width + column, through);
  }
};

// y = x * exp(log_scale) / rms(x - bias).
template <class T>
struct BiasNorm {
  int64_t rows, width;
  const T* x;
  const float *bias, *log_scale;
  float* y;
};

template <class T>
KERNEL bias_norm_kernel(const BiasNorm<T> p) {
  FOR_WARP(row, p.rows) {
    float squares = 0;
    FOR_LANE_PACK(column, p.width) {
      const Pack x = load_pack(p.x + row * p.width + column), bias = load_pack(p.bias + column);
      FOR_PACK(i) squares += (x[i] - bias[i]) * (x[i] - bias[i]);
    }
    const float factor = expf(*p.log_scale) / sqrtf(warp_sum(squares) / p.width);
    FOR_LANE_PACK(column, p.width) {
      Pack x = load_pack(p.x + row * p.width + column);
      FOR_PACK(i) x[i] *= factor;
      store_pack(p.y + row * p.width + column, x);
    }
  }
}

template <class T>
int run(const BiasNorm<T>& p) {
  return launch_warps(bias_norm_kernel<T>, p.rows, p);
}

// With y = x * factor and along = g . y, x's gradient is g * factor - (x - bias) * along / |x - bias|².
// A first kernel leaves `along`, `factor` and that quotient of each row in `work` (3, rows). `sums` are the bias's.
template <class T>
struct BiasNormGradient {
  static constexpr int kSums = 1;
  int64_t rows, width;
  const T* x;
  const float *bias, *log_scale, *grad;
  float* work;
  T* x_grad;
  float *sums, *log_scale_grad;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack values = load_pack(x + row * width + column), biases = load_pack(bias + column);
    const float factor = work[rows + row], pull = work[2 * rows + row];
    Pack g = load_pack(grad + row * width + column);
    FOR_PACK(i) {
      const float through_norm = (values[i] - biases[i]) * pull;
      g[i] = g[i] * factor - through_norm;
      sum[0][i] += through_norm;
    }
    store_pack(x_grad + row * width + column, g);
  }
};

template <class T>
KERNEL bias_norm_rows_kernel(const BiasNormGradient<T> p) {
  FOR_WARP(row, p.rows) {
    float squares = 0, products = 0;
    FOR_LANE_PACK(column, p.width) {
      const int64_t at = row * p.width + column;
      const Pack x = load_pack(p.x + at), g = load_pack(p.grad + at), bias = load_pack(p.bias + column);
      FOR_PACK(i) squares += (x[i] - bias[i]) * (x[i] - bias[i]), products += x[i] * g[i];
    }
    squares = warp_sum(squares);
    const float factor = expf(*p.log_scale) / sqrtf(squares / p.width), along = warp_sum(products) * factor;
    if (threadIdx.x % kWarp == 0)
      p.work[row] = along, p.work[p.rows + row] = factor, p.work[2 * p.rows + row] = along / squares;
  }
}

template <class T>
int run(const BiasNormGradient<T>& p) {
  if (const int status = launch_warps(bias_norm_rows_kernel<T>, p.rows, p)) return status;
  if (const int status = accumulate_columns(p)) return status;
  return run(Total{p.rows, p.work, p.log_scale_grad});
}

// Each of the `rows` of `y` is the weighted sum of `factor` frames. An utterance's last frame fills up its last group.
template <class T>
struct Downsample {
  static constexpr int kSums = 0;
  int64_t rows, width, frames, factor;
  const T* x;
  const float* weights;
  float* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t groups = pieces(frames, factor), n = row / groups, first = (row - n * groups) * factor;
    Pack sum = {};
    for (int64_t k = 0; k < factor; ++k) {
      const Pack values = load_pack(x + (n * frames + smaller(first + k, frames - 1)) * width + column);
      FOR_PACK(i) sum[i] += values[i] * weights[k];
    }
    store_pack(y + row * width + column, sum);
  }
};

// A row of this pass is a whole group, so `sums` (factor, channels) hold the weights' gradient for each channel.
template <class T>
struct DownsampleGradient {
  static constexpr int kSums = 1;
  int64_t rows, width, frames, factor;
  const T* x;
  const float *weights, *grad;
  T* x_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t groups = pieces(frames, factor), channels = width / factor, k = column / channels;
    const int64_t n = row / groups, t = (row - n * groups) * factor + k, channel = column - k * channels;
    const int64_t at = (n * frames + smaller(t, frames - 1)) * channels + channel;
    const Pack values = load_pack(x + at);
    Pack g = load_pack(grad + row * channels + channel);
    FOR_PACK(i) sum[0][i] += g[i] * values[i];
    if (t >= frames) return;
    float weight = weights[k];
    for (int64_t later = k + 1; t == frames - 1 && later < factor; ++later) weight += weights[later];
    FOR_PACK(i) g[i] *= weight;
    store_pack(x_grad + at, g);
  }
};

}  // namespace icefall::zipformer

ZIPFORMER_ENTRY_POINT(add_branch, AddBranch)
ZIPFORMER_ENTRY_POINT(add_branch_gradient, AddBranchGradient)
ZIPFORMER_ENTRY_POINT(bypass, Bypass)
ZIPFORMER_ENTRY_POINT(bypass_gradient, BypassGradient)
ZIPFORMER_ENTRY_POINT(bias_norm, BiasNorm)
ZIPFORMER_ENTRY_POINT(bias_norm_gradient, BiasNormGradient)
ZIPFORMER_ENTRY_POINT(downsample, Downsample)
ZIPFORMER_ENTRY_POINT(downsample_gradient, DownsampleGradient)
