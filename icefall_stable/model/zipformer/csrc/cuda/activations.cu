// Swoosh, the gates and what else lies between a module's products. Some of these products want each utterance's
// `frames` followed by zeros, up to `padded` frames.
#include "common.h"

namespace icefall::zipformer {

template <class T>
struct AddBias {
  static constexpr int kSums = 0;
  int64_t rows, width;
  const T* x;
  const float* bias;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const Pack biases = load_pack(bias + column);
    Pack values = load_pack(x + row * width + column);
    FOR_PACK(i) values[i] += biases[i];
    store_pack(y + row * width + column, values);
  }
};

constexpr float kSwooshSlope = 0.08f;

// softplus(x - shift) - 0.08 x - offset, from e = exp(-|x - shift|), which is at most 1.
__device__ inline float swoosh(float x, float shift, float offset, float& e) {
  e = __expf(-fabsf(x - shift));
  return larger(x - shift, 0.f) + __logf(1 + e) - (kSwooshSlope * x + offset);
}

// y = swoosh(x) * mask. The mask is (N, width), or null.
template <class T>
struct Swoosh {
  static constexpr int kSums = 0;
  int64_t rows, width, frames;
  double shift, offset;
  const T* x;
  const float* mask;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const Pack kept = load_or(mask, row / frames * width + column, 1);
    Pack values = load_pack(x + row * width + column), e;
    FOR_PACK(i) values[i] = swoosh(values[i], shift, offset, e[i]) * kept[i];
    store_pack(y + row * width + column, values);
  }
};

// `x_grad` may be `grad`. Unless `y` is null it gets the output again, so that this need not be kept.
template <class T>
struct SwooshGradient {
  static constexpr int kSums = 1;
  int64_t rows, width, frames;
  double shift, offset;
  const T* x;
  const float* mask;
  const T* grad;
  T *x_grad, *y;
  int64_t spare;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t at = row * width + column;
    const Pack values = load_pack(x + at), kept = load_or(mask, row / frames * width + column, 1);
    Pack g = load_pack(grad + at), output;
    FOR_PACK(i) {
      float e;
      output[i] = swoosh(values[i], shift, offset, e) * kept[i];
      sum[0][i] += g[i] *= (__fdividef(values[i] > float(shift) ? 1 : e, 1 + e) - kSwooshSlope) * kept[i];
    }
    store_pack(x_grad + at, g);
    if (y) store_pack(y + at, output), clear_spare(y, rows, spare, width, row, column);
  }
};

// A row of x is (values, gate) in a convolution module, and (gate, values, output gate) in the non-linear attention.
// The first takes the sigmoid s of its gate. The second takes tanh(x) = 2 s(2 x) - 1.
struct GateLayout {
  int64_t frames, padded, is_tanh;

  __device__ float slope() const { return is_tanh ? 2 : 1; }
  __device__ int64_t gate(int64_t row, int64_t width) const { return (is_tanh ? 3 * row : 2 * row + 1) * width; }
  __device__ int64_t values(int64_t row, int64_t width) const { return (is_tanh ? 3 * row + 1 : 2 * row) * width; }
};

// The gated values, in `rows` that are padded. They are also zero where `padding` (N, frames) is true, if it is given.
template <class T>
struct Gate {
  static constexpr int kSums = 0;
  int64_t rows, width;
  GateLayout layout;
  const T* x;
  const bool* padding;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t n = row / layout.padded, t = row - n * layout.padded, source = n * layout.frames + t;
    Pack gated = {};
    if (t < layout.frames && !(padding && padding[source])) {
      const Pack gate = load_pack(x + layout.gate(source, width) + column);
      const float slope = layout.slope();
      gated = load_pack(x + layout.values(source, width) + column);
      FOR_PACK(i) gated[i] *= slope * sigmoid(slope * gate[i]) - (slope - 1);
    }
    store_pack(y + row * width + column, gated);
  }
};

// Over the `rows` of x. `grad` is padded, and `sums` are in x's order.
template <class T>
struct GateGradient {
  static constexpr int kSums = 2;
  int64_t rows, width;
  GateLayout layout;
  const T* x;
  const bool* padding;
  const T* grad;
  T* x_grad;
  int64_t spare;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t at = (row + row / layout.frames * (layout.padded - layout.frames)) * width + column;
    const int64_t at_gate = layout.gate(row, width) + column, at_values = layout.values(row, width) + column;
    const Pack own = load_pack(grad + at);
    const float slope = layout.slope();
    const bool is_padding = padding && padding[row];
    Pack gate = load_pack(x + at_gate), values = load_pack(x + at_values);
    FOR_PACK(i) {
      const float g = is_padding ? 0 : own[i], s = sigmoid(slope * gate[i]);
      gate[i] = g * values[i] * (slope * slope * s * (1 - s));
      values[i] = g * (slope * s - (slope - 1));
      sum[0][i] += layout.is_tanh ? gate[i] : values[i];
      sum[1][i] += layout.is_tanh ? values[i] : gate[i];
    }
    store_pack(x_grad + at_gate, gate);
    store_pack(x_grad + at_values, values);
    for (int64_t parts = layout.is_tanh ? 3 : 2, part = 0; part < parts; ++part)
      clear_spare(x_grad, rows, spare, parts * width, row, part * width + column);
  }
};

// y = the padded `attended`, times the last third of each of the `rows` of x.
template <class T>
struct OutputGate {
  static constexpr int kSums = 0;
  int64_t rows, width, frames, padded;
  const T *x, *attended;
  T* y;
  int64_t spare;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const Pack gate = load_pack(x + (3 * row + 2) * width + column);
    Pack values = load_pack(attended + (row + row / frames * (padded - frames)) * width + column);
    FOR_PACK(i) values[i] *= gate[i];
    store_pack(y + row * width + column, values);
    clear_spare(y, rows, spare, width, row, column);
  }
};

// Over the padded `rows`. It writes the last third of `x_grad`, and `sums` are of that.
template <class T>
struct OutputGateGradient {
  static constexpr int kSums = 1;
  int64_t rows, width, frames, padded;
  const T *x, *attended, *grad;
  T *x_grad, *attended_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t n = row / padded, t = row - n * padded, source = n * frames + t;
    Pack through = {};
    if (t < frames) {
      const Pack g = load_pack(grad + source * width + column), gate = load_pack(x + (3 * source + 2) * width + column);
      Pack values = load_pack(attended + row * width + column);
      FOR_PACK(i) through[i] = g[i] * gate[i], sum[0][i] += values[i] *= g[i];
      store_pack(x_grad + (3 * source + 2) * width + column, values);
    }
    store_pack(attended_grad + row * width + column, through);
  }
};

// The `factors` (rows, width) of a chunk of `rows` frames, from the tables `scales` (2, width, kernel) of its edges.
template <class T>
struct EdgeFactors {
  static constexpr int kSums = 0;
  int64_t rows, width, kernel;
  const float* scales;
  float* factors;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t from_end = row + kernel - rows;
    Pack factor;
    FOR_PACK(i) {
      const float *left = scales + (column + i) * kernel, *right = left + width * kernel;
      factor[i] = 1 + (row < kernel ? left[row] : 0) + (from_end >= 0 ? right[from_end] : 0);
    }
    store_pack(factors + row * width + column, factor);
  }
};

// It writes only those entries of `scales_grad` that a chunk reaches.
struct EdgeFactorsGradient {
  static constexpr int kSums = 0;
  int64_t rows, width, kernel;
  const float* grad;
  float* scales_grad;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t from_end = row + kernel - rows;
    const Pack g = load_pack(grad + row * width + column);
    FOR_PACK(i) {
      float *left = scales_grad + (column + i) * kernel, *right = left + width * kernel;
      if (row < kernel) left[row] = g[i];
      if (from_end >= 0) right[from_end] = g[i];
    }
  }
};

// y = causal + inside * factors, where the first two are padded to whole chunks. `rows` are those of y.
template <class T>
struct JoinChunks {
  static constexpr int kSums = 0;
  int64_t rows, width, frames, padded, chunk;
  const T *causal, *inside;
  const float* factors;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int64_t source = row + row / frames * (padded - frames);
    const Pack factor = load_pack(factors + source % chunk * width + column);
    const Pack added = load_pack(inside + source * width + column);
    Pack values = load_pack(causal + source * width + column);
    FOR_PACK(i) values[i] += added[i] * factor[i];
    store_pack(y + row * width + column, values);
  }
};

// A row of this pass is a whole chunk, so `sums` (chunk, channels) are the factors' gradient. They are only work space.
template <class T>
struct JoinChunksGradient {
  static constexpr int kSums = 1;
  int64_t rows, width, frames, padded, chunk, kernel;
  const T *inside, *grad;
  const float* factors;
  T *causal_grad, *inside_grad;
  float *sums, *scales_grad;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int64_t channels = width / chunk, at = row * width + column, n = row / (padded / chunk);
    const bool is_frame = at - n * padded * channels < frames * channels;
    const Pack values = load_pack(inside + at), factor = load_pack(factors + column);
    Pack g = load_or(is_frame ? grad : nullptr, at - n * (padded - frames) * channels, 0);
    store_pack(causal_grad + at, g);
    FOR_PACK(i) sum[0][i] += g[i] * values[i], g[i] *= factor[i];
    store_pack(inside_grad + at, g);
  }
};

template <class T>
int run(const JoinChunksGradient<T>& p) {
  if (const int status = launch_columns(p)) return status;
  return run(EdgeFactorsGradient{p.chunk, p.width / p.chunk, p.kernel, p.sums, p.scales_grad});
}

}  // namespace icefall::zipformer

ZIPFORMER_ENTRY_POINT(add_bias, AddBias)
ZIPFORMER_ENTRY_POINT(swoosh, Swoosh)
ZIPFORMER_ENTRY_POINT(swoosh_gradient, SwooshGradient)
ZIPFORMER_ENTRY_POINT(gate, Gate)
ZIPFORMER_ENTRY_POINT(gate_gradient, GateGradient)
ZIPFORMER_ENTRY_POINT(output_gate, OutputGate)
ZIPFORMER_ENTRY_POINT(output_gate_gradient, OutputGateGradient)
ZIPFORMER_ENTRY_POINT(edge_factors, EdgeFactors)
ZIPFORMER_ENTRY_POINT(join_chunks, JoinChunks)
ZIPFORMER_ENTRY_POINT(join_chunks_gradient, JoinChunksGradient)
