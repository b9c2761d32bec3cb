// What lies between the products of a FastConformer's layer. See fastconformer_gpu.py for the shapes.
#include "../../../csrc/cuda/columns.h"

namespace icefall {
namespace fastconformer {

// The queries for the keys, q + u, and those for the positions, (q + v) scale.
template <class T>
struct Queries {
  static constexpr int kSums = 0;
  int64_t rows, width;
  double scale;
  const T* qkv;
  const float *u, *v;
  T *for_keys, *for_positions;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const Pack q = load_pack(qkv + 3 * row * width + column);
    Pack a = load_pack(u + column), b = load_pack(v + column);
    FOR_PACK(i) a[i] += q[i], b[i] = (b[i] + q[i]) * float(scale);
    store_pack(for_keys + row * width + column, a);
    store_pack(for_positions + row * width + column, b);
  }
};

// The gradient of qkv from those of its four parts. The sums are the gradients of u and v.
template <class T>
struct JoinGradients {
  static constexpr int kSums = 2;
  int64_t rows, width, real_rows, head_width;
  double scale;
  const T *for_keys, *for_positions, *keys, *values;  // the second is (H, rows, d), the others (real_rows, H, d)
  T* qkv;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t head = unsigned(column) / unsigned(head_width), at = row * width + column;
    T* to = qkv + 3 * row * width + column;
    if (row >= real_rows) {
      for (int part = 0; part < 3; ++part) store_pack(to + part * width, Pack{});
      return;
    }
    Pack a = load_pack(for_keys + at);
    const Pack b = load_pack(for_positions + (head * (rows - 1) + row) * head_width + column);
    const auto key = *reinterpret_cast<const StoredPack<T>*>(keys + at);
    const auto value = *reinterpret_cast<const StoredPack<T>*>(values + at);
    FOR_PACK(i) sum[0][i] += a[i], sum[1][i] += b[i] * float(scale);
    FOR_PACK(i) a[i] += b[i] * float(scale);
    store_pack(to, a);
    *reinterpret_cast<StoredPack<T>*>(to + width) = key;
    *reinterpret_cast<StoredPack<T>*>(to + 2 * width) = value;
  }
};

// bias[n, h, i, j] = scores[h, n, i, reach - 1 - i + j], or `masked` where hidden[n, i, j]. A warp takes a row.
template <class T>
struct Shift {
  int64_t count, heads, frames, reach, is_backward;
  double masked;
  const bool* hidden;
  int64_t scores_per_head, hidden_strides[2], bias_strides[3];
  T *scores, *bias;  // the backward pass reads the second's gradient, and writes the first's
};

template <class T>
KERNEL shift_kernel(const Shift<T> p) {
  FOR_WARP(row, p.heads * p.count * p.frames) {
    const unsigned frames = unsigned(p.frames), count = unsigned(p.count), sequence = unsigned(row) / frames;
    const int64_t i = unsigned(row) % frames, n = sequence % count, h = sequence / count, first = p.reach - 1 - i;
    const bool* __restrict__ hidden = p.hidden + n * p.hidden_strides[0] + i * p.hidden_strides[1];
    T* __restrict__ bias = p.bias + n * p.bias_strides[0] + h * p.bias_strides[1] + i * p.bias_strides[2];
    T* __restrict__ scores = p.scores + h * p.scores_per_head + (n * p.frames + i) * 2 * p.reach;
    if (p.is_backward) {
      FOR_LANE(offset, 2 * p.reach) {
        const int64_t j = offset - first;
        scores[offset] = j >= 0 && j < p.frames && !hidden[j] ? bias[j] : T(0.f);
      }
    } else {
      FOR_LANE(j, p.bias_strides[2]) bias[j] = j < p.frames && !hidden[j] ? scores[first + j] : T(float(p.masked));
    }
  }
}

template <class T>
int run(const Shift<T>& p) {
  const int64_t rows = p.heads * p.count * p.frames;
  return rows >> 32 ? kWrongArguments : launch_warps(shift_kernel<T>, rows, p);
}

// y = a sigmoid(b) for the two halves of x, and 0 in the rows of padding.
template <class T>
struct Gate {
  static constexpr int kSums = 0;
  int64_t rows, width, real_rows;
  const bool* padding;
  const T *x, *of_y;  // with the second, the result is the gradient of x
  T* result;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t at = row * width + column, in_x = at + row * width;
    Pack a = load_pack(x + in_x), b = load_pack(x + in_x + width);
    const bool is_padding = row >= real_rows || padding[row];
    if (!of_y) {
      FOR_PACK(i) a[i] = is_padding ? 0 : a[i] * sigmoid(b[i]);
      return store_pack(result + at, a);
    }
    const Pack dy = is_padding ? Pack{} : load_pack(of_y + at);
    FOR_PACK(i) {
      const float gate = sigmoid(b[i]);
      b[i] = dy[i] * a[i] * gate * (1 - gate), a[i] = dy[i] * gate;
    }
    store_pack(result + in_x, a);
    store_pack(result + in_x + width, b);
  }
};

// y = silu(gain z + shift), where z = (x - mean) / sqrt(variance + epsilon) with a BatchNorm's stored statistics.
// The sums are the gradients of gain and shift.
template <class T>
struct NormSilu {
  static constexpr int kSums = 2;
  int64_t rows, width;
  double epsilon;
  const float *mean, *variance, *gain, *shift;
  const T *x, *of_y;  // with the second, the result is the gradient of x
  T* result;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack means = load_pack(mean + column), variances = load_pack(variance + column);
    const Pack gains = load_pack(gain + column), shifts = load_pack(shift + column);
    const Pack dy = of_y ? load_pack(of_y + row * width + column) : Pack{};
    Pack values = load_pack(x + row * width + column);
    FOR_PACK(i) {
      const float inverse = __fdividef(1, sqrtf(variances[i] + float(epsilon)));
      const float z = (values[i] - means[i]) * inverse;
      const float a = gains[i] * z + shifts[i], gate = sigmoid(a), da = dy[i] * gate * (1 + a * (1 - gate));
      values[i] = of_y ? da * gains[i] * inverse : a * gate;
      sum[0][i] += da * z, sum[1][i] += da;
    }
    store_pack(result + row * width + column, values);
  }
};

// Sums are wanted only for weights that are trained. They start as zeros.
template <class Pass>
int run(const Pass& p) {
  return accumulate_columns(p);
}

}  // namespace fastconformer
}  // namespace icefall

GPU_ENTRY_POINT(fastconformer_queries, fastconformer::Queries)
GPU_ENTRY_POINT(fastconformer_join, fastconformer::JoinGradients)
GPU_ENTRY_POINT(fastconformer_shift, fastconformer::Shift)
GPU_ENTRY_POINT(fastconformer_gate, fastconformer::Gate)
GPU_ENTRY_POINT(fastconformer_norm_silu, fastconformer::NormSilu)
