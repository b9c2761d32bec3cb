// The Conformer's elementwise chains between matrix products, each as one pass forward and one backward.
// A product leaves its float32 bias to the kernel that reads it. The sums of a backward pass are that bias's gradient.
#include "../../../csrc/cuda/columns.h"

namespace icefall::conformer {

// A dropout mask as a hash of (seed, position), so the backward pass computes it again instead of storing it.
struct Mask {
  double rate;
  int64_t seed;

  // 0 or 1 / (1 - rate) for the pack at element `at`. Multiply by it: selecting would hide a NaN.
  __device__ Pack operator()(int64_t at) const {
    const uint32_t threshold = uint32_t(float(rate) * 65536), key = uint32_t(seed >> 32) + uint32_t(at >> 33);
    const float scale = __fdividef(65536, float(65536 - threshold));
    Pack mask;
    _Pragma("unroll") for (int pair = 0; pair < kPack / 2; ++pair) {  // a hash has 16 bits for each of two
      uint32_t hash = (uint32_t(at >> 1) + pair + uint32_t(seed)) * 0x9e3779b1u;
      hash = (hash ^ (hash >> 16) ^ key) * 0x85ebca6bu;
      hash = (hash ^ (hash >> 13)) * 0xc2b2ae35u;
      hash ^= hash >> 16;
      mask[2 * pair] = (hash & 0xffff) >= threshold ? scale : 0;
      mask[2 * pair + 1] = (hash >> 16) >= threshold ? scale : 0;
    }
    return mask;
  }
};

// Utterance n has `each` rows, of which the first counts[n] are real.
struct RealRows {
  const int64_t* counts;
  int64_t each;

  __device__ bool has(int64_t row) const {
    const int64_t n = row >> 32 ? row / each : uint32_t(row) / uint32_t(each);
    return row - n * each < counts[n];
  }
};

template <class T>
__device__ Pack biased(const T* x, const float* bias, int64_t at, int64_t column) {
  Pack z = load_pack(x + at);
  if (bias) {
    const Pack offsets = load_pack(bias + column);
    FOR_PACK(i) z[i] += offsets[i];
  }
  return z;
}

// The balancer's g - |g| * factor. `factors` is (2, width), for z > 0 and for the rest, or null when it does not act.
__device__ inline void balance(Pack& grad, const Pack& z, const float* factors, int64_t width, int64_t column) {
  if (!factors) return;
  const Pack if_positive = load_pack(factors + column), if_not = load_pack(factors + width + column);
  FOR_PACK(i) grad[i] -= fabsf(grad[i]) * (z[i] > 0 ? if_positive[i] : if_not[i]);
}

// Leaves `ActivationBalancer.factors` of the real rows of x + bias in the first two rows of `sums`.
template <class T>
struct BalancerFactors {
  static constexpr int kSums = 3;  // the positive values, the magnitudes, and all values
  int64_t rows, width;
  const T* x;
  const float* bias;
  RealRows real;
  double min_positive, max_positive, min_abs, max_abs, factor;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    if (!real.has(row)) return;
    const Pack z = biased(x, bias, row * width + column, column);
    FOR_PACK(i) sum[0][i] += z[i] > 0, sum[1][i] += fabsf(z[i]), sum[2][i] += 1;
  }
};

template <class T>
KERNEL factors_of_sums_kernel(const BalancerFactors<T> p) {
  const float low = p.min_positive, high = p.max_positive;
  FOR_THREAD(column, 0, p.width) {
    const float count = larger(p.sums[2 * p.width + column], 1.f);
    const float share = p.sums[column] / count, magnitude = p.sums[p.width + column] / count;
    const float a = share < low ? 1 - share / low : share > high ? (high - share) / (1 - high) : 0;
    const float b = float(magnitude < float(p.min_abs)) - float(magnitude > float(p.max_abs));
    p.sums[column] = float(p.factor) * (a + b);
    p.sums[p.width + column] = float(p.factor) * (a - b);
  }
}

template <class T>
int run(const BalancerFactors<T>& p) {
  if (const int status = launch_columns(p)) return status;
  return launch(factors_of_sums_kernel<T>, 1, kMaxThreads, p);
}

// y = dropout(z * sigmoid(z - 1)), with z = x + bias.
template <class T>
struct Swish {
  static constexpr int kSums = 0;
  int64_t rows, width;
  const T* x;
  const float* bias;
  Mask mask;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t at = row * width + column;
    Pack z = biased(x, bias, at, column);
    const Pack kept = mask(at);
    FOR_PACK(i) z[i] *= sigmoid(z[i] - 1) * kept[i];
    store_pack(y + at, z);
  }
};

// With q = sigmoid(z - 1), the derivative of z * q is z * q * (1 - q) + q. `x_grad` may be `y_grad`.
// It also computes y again, unless that is null, so that y need not be kept.
template <class T>
struct SwishGrad {
  static constexpr int kSums = 1;
  int64_t rows, width;
  const T* x;
  const float* bias;
  Mask mask;
  const float* factors;
  const T* y_grad;
  T *y, *x_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t at = row * width + column;
    const Pack z = biased(x, bias, at, column), kept = mask(at);
    Pack grad = load_pack(y_grad + at), out;
    FOR_PACK(i) {
      const float q = sigmoid(z[i] - 1);
      out[i] = z[i] * q * kept[i];
      grad[i] *= out[i] * (1 - q) + q * kept[i];
    }
    balance(grad, z, factors, width, column);
    if (y) store_pack(y + at, out);
    store_pack(x_grad + at, grad);
    FOR_PACK(i) sum[0][i] += grad[i];
  }
};

// y = value * sigmoid(gate) in real rows and 0 in the others, where value and gate are the halves of a row of x + bias.
template <class T>
struct Glu {
  static constexpr int kSums = 0;
  int64_t rows, width;  // of y
  const T* x;
  const float* bias;
  RealRows real;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t at = 2 * row * width + column;
    Pack value = {};
    if (real.has(row)) {
      value = biased(x, bias, at, column);
      const Pack gate = biased(x, bias, at + width, column + width);
      FOR_PACK(i) value[i] *= sigmoid(gate[i]);
    }
    store_pack(y + row * width + column, value);
  }
};

template <class T>
struct GluGrad {
  static constexpr int kSums = 2;
  int64_t rows, width;
  const T* x;
  const float* bias;
  RealRows real;
  const float* factors;
  const T* y_grad;
  T* x_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t at = 2 * row * width + column;
    Pack value_grad = {}, gate_grad = {};
    if (real.has(row)) {
      const Pack value = biased(x, bias, at, column), gate = biased(x, bias, at + width, column + width);
      value_grad = load_pack(y_grad + row * width + column);
      FOR_PACK(i) {
        const float q = sigmoid(gate[i]);
        value_grad[i] *= q;
        gate_grad[i] = value_grad[i] * value[i] * (1 - q);
      }
      balance(value_grad, value, factors, 2 * width, column);
      balance(gate_grad, gate, factors, 2 * width, column + width);
    }
    store_pack(x_grad + at, value_grad);
    store_pack(x_grad + at + width, gate_grad);
    FOR_PACK(i) sum[0][i] += value_grad[i], sum[1][i] += gate_grad[i];
  }
};

// y = residual + dropout(x + bias) in float32, and `rounded` is its copy for the next product. Only x cannot be null.
template <class T>
struct AddDropout {
  static constexpr int kSums = 0;
  int64_t rows, width;
  const T* x;
  const float* bias;
  Mask mask;
  const float* residual;
  float* y;
  T* rounded;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t at = row * width + column;
    const Pack z = biased(x, bias, at, column), kept = mask(at);
    Pack sum = residual ? load_pack(residual + at) : Pack{};
    FOR_PACK(i) sum[i] += z[i] * kept[i];
    if (y) store_pack(y + at, sum);
    if (rounded) store_pack(rounded + at, sum);
  }
};

// `y_grad` first gets `rounded_grad` added, if there is one. It is then also the gradient of the residual.
template <class T>
struct AddDropoutGrad {
  static constexpr int kSums = 1;
  int64_t rows, width;
  Mask mask;
  const T* rounded_grad;
  float* y_grad;
  T* x_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t at = row * width + column;
    Pack grad = load_pack(y_grad + at);
    if (rounded_grad) {
      const Pack more = load_pack(rounded_grad + at);
      FOR_PACK(i) grad[i] += more[i];
      store_pack(y_grad + at, grad);
    }
    const Pack kept = mask(at);
    FOR_PACK(i) sum[0][i] += grad[i] *= kept[i];
    store_pack(x_grad + at, grad);
  }
};

__device__ inline float warp_dot(const float* a, const float* b, int64_t width) {
  float sum = 0;
  FOR_LANE_PACK(column, width) {
    const Pack left = load_pack(a + column), right = load_pack(b + column);
    FOR_PACK(i) sum += left[i] * right[i];
  }
  return warp_sum(sum);
}

// y = alpha * s * x + (1 - alpha) * source, with s = (mean(x²) + epsilon)^(-1/2). `source` is null when alpha is 1.
template <class>
struct Norm {
  int64_t rows, width;
  const float *x, *log_epsilon;
  double alpha;
  const float* source;
  float* y;
};

template <class T>
KERNEL norm_kernel(const Norm<T> p) {
  const float epsilon = expf(*p.log_epsilon), alpha = p.alpha;
  FOR_WARP(row, p.rows) {
    const int64_t at = row * p.width;
    const float factor = alpha / sqrtf(warp_dot(p.x + at, p.x + at, p.width) / p.width + epsilon);
    FOR_LANE_PACK(column, p.width) {
      Pack y = load_pack(p.x + at + column);
      const Pack source = p.source ? load_pack(p.source + at + column) : Pack{};
      FOR_PACK(i) y[i] = factor * y[i] + (1 - alpha) * source[i];
      store_pack(p.y + at + column, y);
    }
  }
}

// With d = alpha * s³ * (g · x): x's gradient is alpha * s * g - d * x / width, and epsilon's is the sum of -d / 2.
template <class>
struct NormGrad {
  int64_t rows, width;
  const float *x, *log_epsilon;
  double alpha;
  const float *factors, *y_grad;
  float *x_grad, *log_epsilon_grad;
};

constexpr int kRowsPerWarp = 8;  // for one atomic addition

template <class T>
KERNEL norm_grad_kernel(const NormGrad<T> p) {
  const float epsilon = expf(*p.log_epsilon);
  FOR_WARP(task, pieces(p.rows, kRowsPerWarp)) {
    float sum = 0;
    for (int64_t row = task * kRowsPerWarp; row < smaller((task + 1) * kRowsPerWarp, p.rows); ++row) {
      const int64_t at = row * p.width;
      const float s = 1 / sqrtf(warp_dot(p.x + at, p.x + at, p.width) / p.width + epsilon), factor = float(p.alpha) * s;
      const float d = warp_dot(p.y_grad + at, p.x + at, p.width) * factor * s * s, pull = d / p.width;
      sum += d;
      FOR_LANE_PACK(column, p.width) {
        const Pack x = load_pack(p.x + at + column);
        Pack grad = load_pack(p.y_grad + at + column);
        FOR_PACK(i) grad[i] = factor * grad[i] - pull * x[i];
        balance(grad, x, p.factors, p.width, column);
        store_pack(p.x_grad + at + column, grad);
      }
    }
    if (threadIdx.x % kWarp == 0) atomicAdd(p.log_epsilon_grad, -0.5f * epsilon * sum);
  }
}

template <class T>
int run(const Norm<T>& p) {
  return launch_warps(norm_kernel<T>, p.rows, p);
}

template <class T>
int run(const NormGrad<T>& p) {
  if (const int status = clear(p.log_epsilon_grad, 1)) return status;
  return launch_warps(norm_grad_kernel<T>, pieces(p.rows, kRowsPerWarp), p);
}

template <class Pass, int = Pass::kSums>
int run(const Pass& p) {
  return launch_columns(p);
}

}  // namespace icefall::conformer

GPU_ENTRY_POINT(conformer_balancer_factors, conformer::BalancerFactors)
GPU_ENTRY_POINT(conformer_swish, conformer::Swish)
GPU_ENTRY_POINT(conformer_swish_grad, conformer::SwishGrad)
GPU_ENTRY_POINT(conformer_glu, conformer::Glu)
GPU_ENTRY_POINT(conformer_glu_grad, conformer::GluGrad)
GPU_ENTRY_POINT(conformer_add_dropout, conformer::AddDropout)
GPU_ENTRY_POINT(conformer_add_dropout_grad, conformer::AddDropoutGrad)
GPU_ENTRY_POINT(conformer_norm, conformer::Norm)
GPU_ENTRY_POINT(conformer_norm_grad, conformer::NormGrad)
