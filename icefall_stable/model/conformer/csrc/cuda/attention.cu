// What lies between the matrix products of attention with relative positions, for M = N T rows and H heads of width d.
#include "../../../csrc/cuda/columns.h"

namespace icefall::conformer {

// Four tensors (H, M, d): the queries for content and for position, the keys and the values.
template <class T>
struct Heads {
  T* values;
  int64_t head_dim;

  // Calls body(i, address) for the columns of a pack, which span two heads or more where d is no multiple of 8.
  template <class Body>
  __device__ void each(int64_t rows, int64_t dim, int part, int64_t row, unsigned column, const Body& body) const {
    const unsigned d = unsigned(head_dim);
    T* const first = values + part * rows * dim + row * d;
    FOR_PACK(i) body(i, first + (column + i) / d * rows * d + (column + i) % d);
  }

  __device__ T* pack_at(int64_t rows, int64_t dim, int part, int64_t row, unsigned column) const {
    const unsigned d = unsigned(head_dim);
    return values + part * rows * dim + (column / d * rows + row) * d + column % d;
  }

  __device__ void store(int64_t rows, int64_t dim, int part, int64_t row, unsigned column, const Pack& pack) const {
    if (head_dim % kPack == 0) return store_pack(pack_at(rows, dim, part, row, column), pack);
    each(rows, dim, part, row, column, [&](int i, T* place) { *place = T(pack[i]); });
  }

  __device__ Pack load(int64_t rows, int64_t dim, int part, int64_t row, unsigned column) const {
    if (head_dim % kPack == 0) return load_pack(pack_at(rows, dim, part, row, column));
    Pack pack;
    each(rows, dim, part, row, column, [&](int i, T* place) { pack[i] = float(*place); });
    return pack;
  }
};

// From (q, k, v) = x + bias, which is (M, 3 H d), to q / √d + u, q / √d + v, k and v.
template <class T>
struct SplitHeads {
  static constexpr int kSums = 0;
  int64_t rows, width;
  const T* x;
  const float *bias, *u, *v;
  Heads<T> heads;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const unsigned dim = unsigned(width) / 3, part = unsigned(column) / dim, own = unsigned(column) % dim;
    const Pack offsets = load_pack(bias + column);
    Pack z = load_pack(x + row * width + column);
    FOR_PACK(i) z[i] += offsets[i];
    if (part) return heads.store(rows, dim, part + 1, row, own, z);
    const float scale = 1 / sqrtf(float(heads.head_dim));
    Pack content = load_pack(u + own), position = load_pack(v + own);
    FOR_PACK(i) content[i] += scale * z[i], position[i] += scale * z[i];
    heads.store(rows, dim, 0, row, own, content);
    heads.store(rows, dim, 1, row, own, position);
  }
};

// The sums are the gradient of the bias, and in the first H d columns of two more rows, those of u and v.
template <class T>
struct SplitHeadsGrad {
  static constexpr int kSums = 3;
  int64_t rows, width;
  Heads<T> heads_grad;
  T* x_grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const unsigned dim = unsigned(width) / 3, part = unsigned(column) / dim, own = unsigned(column) % dim;
    Pack grad = heads_grad.load(rows, dim, part + 1, row, own);
    if (!part) {
      const float scale = 1 / sqrtf(float(heads_grad.head_dim));
      const Pack content = heads_grad.load(rows, dim, 0, row, own);
      FOR_PACK(i) sum[1][i] += content[i], sum[2][i] += grad[i], grad[i] = scale * (grad[i] + content[i]);
    }
    store_pack(x_grad + row * width + column, grad);
    FOR_PACK(i) sum[0][i] += grad[i];
  }
};

// Turns `scores` (H, N, T, T) into softmax over the real keys j of scores(i, j) + by_offset(i, T - 1 - i + j), where
// `by_offset` is (H, N, T, 2 T). T is a multiple of 8. A warp takes a row. Without real keys, its weights are 0.
template <class T>
struct RelativeSoftmax {
  int64_t rows, utterances, frames;
  const int64_t* lengths;
  const T* by_offset;
  T* scores;
};

template <class T>
KERNEL relative_softmax_kernel(const RelativeSoftmax<T> p) {
  constexpr float kLowest = -3e38f;
  FOR_WARP(row, p.rows) {
    const int frames = int(p.frames), keys = int(p.lengths[row / frames % p.utterances]);
    T* const scores = p.scores + row * frames;
    const T* const by_key = p.by_offset + 2 * row * frames + (frames - 1 - row % frames);
    const auto summed = [&](int j) {
      Pack sum = load_pack(scores + j);
      FOR_PACK(i) sum[i] = j + i < keys ? sum[i] + float(by_key[j + i]) : -INFINITY;
      return sum;
    };
    float peak = kLowest, total = 0;
    FOR_LANE_PACK(j, keys) {
      const Pack sum = summed(j);
      const float before = peak;
      FOR_PACK(i) peak = larger(peak, sum[i]);  // skips a NaN, which then spoils the total
      total *= __expf(before - peak);
      FOR_PACK(i) total += __expf(sum[i] - peak);
    }
    const float highest = warp_max(peak), share = 1 / warp_sum(total * __expf(peak - highest));
    FOR_LANE_PACK(j, frames) {
      Pack weights = {};
      if (j < keys) {
        weights = summed(j);
        FOR_PACK(i) weights[i] = __expf(weights[i] - highest) * share;
      }
      store_pack(scores + j, weights);
    }
  }
}

// The gradient of a score is w * (g - w · g), from the weights w and their gradient g.
template <class T>
struct RelativeSoftmaxGrad {
  int64_t rows, frames;
  const T *weights, *weights_grad;
  T *scores_grad, *by_offset_grad;
};

template <class T>
KERNEL relative_softmax_grad_kernel(const RelativeSoftmaxGrad<T> p) {
  FOR_WARP(row, p.rows) {
    const int frames = int(p.frames), shift = frames - 1 - int(row % frames);
    const T *const weights = p.weights + row * frames, *const grad = p.weights_grad + row * frames;
    float mean = 0;
    FOR_LANE_PACK(j, frames) {
      const Pack w = load_pack(weights + j), g = load_pack(grad + j);
      FOR_PACK(i) mean += w[i] * g[i];
    }
    mean = warp_sum(mean);
    FOR_LANE_PACK(j, frames) {
      Pack w = load_pack(weights + j);
      const Pack g = load_pack(grad + j);
      FOR_PACK(i) w[i] *= g[i] - mean;
      store_pack(p.scores_grad + row * frames + j, w);
    }
    FOR_LANE_PACK(column, 2 * frames) {
      Pack shifted;
      FOR_PACK(i) {
        const int j = column + i - shift;
        shifted[i] = j >= 0 && j < frames ? float(weights[j]) * (float(grad[j]) - mean) : 0;
      }
      store_pack(p.by_offset_grad + 2 * row * frames + column, shifted);
    }
  }
}

template <class T>
int run(const RelativeSoftmax<T>& p) {
  return launch_warps(relative_softmax_kernel<T>, p.rows, p);
}

template <class T>
int run(const RelativeSoftmaxGrad<T>& p) {
  return launch_warps(relative_softmax_grad_kernel<T>, p.rows, p);
}

template <class T>
int run(const SplitHeads<T>& p) {
  return launch_columns(p);
}

template <class T>
int run(const SplitHeadsGrad<T>& p) {
  return launch_columns(p);
}

}  // namespace icefall::conformer

GPU_ENTRY_POINT(conformer_split_heads, conformer::SplitHeads)
GPU_ENTRY_POINT(conformer_split_heads_grad, conformer::SplitHeadsGrad)
GPU_ENTRY_POINT(conformer_softmax, conformer::RelativeSoftmax)
GPU_ENTRY_POINT(conformer_softmax_grad, conformer::RelativeSoftmaxGrad)
