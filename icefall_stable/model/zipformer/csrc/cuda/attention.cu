// What lies between the attention's products. These are by head, (H, N, padded, ...), with the frames and a head's
// width padded to multiples of 8, without which cuBLAS takes kernels that are several times slower.
#include <cfloat>

#include "common.h"

namespace icefall::zipformer {

// The first H * dim columns of a matrix (N * frames, stride), and the same as (H, N, padded, padded_dim).
struct Heads {
  int64_t batch, frames, padded, dim, stride;

  __device__ int padded_dim() const { return int(pieces(dim, kPack)) * kPack; }
};

// Over the padded `rows`, which are H * padded_dim wide. The padding gets zeros.
template <class T>
struct SplitHeads {
  static constexpr int kSums = 0;
  int64_t rows, width;
  Heads heads;
  const T* x;
  T* y;

  __device__ void visit(int64_t row, int64_t column, Pack*) const {
    const int size = heads.padded_dim(), head = int(column) / size, first = int(column) % size;
    const int64_t n = row / heads.padded, t = row - n * heads.padded;
    Pack values = {};
    if (t < heads.frames) {
      const T* from = x + (n * heads.frames + t) * heads.stride + head * heads.dim + first;
      if (size == heads.dim) {
        values = load_pack(from);
      } else {
        FOR_PACK(i) if (first + i < heads.dim) values[i] = float(from[i]);
      }
    }
    store_pack(y + (head * rows + row) * size + first, values);
  }
};

// Over the `rows` of x, of which it writes the first `width` columns.
template <class T>
struct MergeHeads {
  static constexpr int kSums = 1;
  int64_t rows, width;
  Heads heads;
  const T* y;
  T* x;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int size = heads.padded_dim(), dim = int(heads.dim);
    const int64_t head_size = heads.batch * heads.padded * size;
    const T* from = y + (row + row / heads.frames * (heads.padded - heads.frames)) * size;
    Pack values;
    if (size == dim) {
      values = load_pack(from + int(column) / dim * head_size + int(column) % dim);
    } else {
      FOR_PACK(i) values[i] = float(from[(int(column) + i) / dim * head_size + (int(column) + i) % dim]);
    }
    FOR_PACK(i) sum[0][i] += values[i];
    store_pack(x + row * heads.stride + column, values);
  }
};

constexpr int kPositionDim = 4;

struct alignas(kPack) Flags {
  bool values[kPack];
};

// Scores are (H, N, padded, padded). `hidden` is (N, frames, padded), or (N, 1, padded) if `hidden_rows` is 1.
// The position queries are the last H * 4 columns of `projected` (N * frames, stride). Column 0 of `table`
// (H, 4, 2 * padded) is the offset 1 - frames. Without a table there is no position term.
template <class T>
struct ScoreRows {
  int64_t heads, batch, frames, padded, stride, hidden_rows;
  const T *projected, *table;
  const bool* hidden;

  ANYWHERE int64_t count() const { return heads * batch * padded; }
  __device__ int64_t asker(int64_t head, int64_t frame) const {
    return (frame + 1) * stride - (heads - head) * kPositionDim;
  }
};

// One query's row of the scores.
template <class T>
struct Query {
  bool is_padding;
  int keys;
  int64_t asker, table_width;
  const T* positions;  // by key, in 4 rows
  const Flags* flags;

  __device__ Query(const ScoreRows<T>& rows, int64_t row) {
    const int64_t pair = row / rows.padded, i = row - pair * rows.padded, head = pair / rows.batch;
    const int64_t n = pair - head * rows.batch;
    is_padding = i >= rows.frames, keys = int(rows.frames);
    asker = rows.asker(head, n * rows.frames + i), table_width = 2 * rows.padded;
    positions = rows.table && !is_padding ? rows.table + head * kPositionDim * table_width + keys - 1 - i : nullptr;
    const int64_t hidden_row = n * rows.hidden_rows + smaller(i, rows.hidden_rows - 1);
    flags = reinterpret_cast<const Flags*>(rows.hidden + hidden_row * rows.padded);
  }
};

#define FOR_POSITION(d) _Pragma("unroll") for (int d = 0; d < kPositionDim; ++d)

// Adds the position term to `scores`, and writes the weights, which may take their place. Padding gets zeros.
template <class T>
struct Softmax {
  ScoreRows<T> rows;
  double hidden_score;
  T *scores, *weights;
};

template <class T>
KERNEL softmax_kernel(const Softmax<T> p) {
  FOR_WARP(row, p.rows.count()) {
    const Query<T> query(p.rows, row);
    T *scores = p.scores + row * p.rows.padded, *weights = p.weights + row * p.rows.padded;
    if (query.is_padding) {
      FOR_LANE_PACK(first, p.rows.padded) store_pack(weights + first, Pack{});
      continue;
    }
    const auto masked = [&](Pack score, int first) {
      const Flags hidden = query.flags[first / kPack];
      FOR_PACK(i) score[i] = first + i >= query.keys ? -INFINITY : hidden.values[i] ? float(p.hidden_score) : score[i];
      return score;
    };
    float asker[kPositionDim], top = -FLT_MAX, total = 0;
    FOR_POSITION(d) asker[d] = float(p.rows.projected[query.asker + d]);
    FOR_LANE_PACK(first, p.rows.padded) {
      Pack score = load_pack(scores + first);
      if (query.positions) {
        FOR_POSITION(d) FOR_PACK(i) score[i] += asker[d] * float(query.positions[d * query.table_width + first + i]);
        store_pack(scores + first, score);
        FOR_PACK(i) score[i] = float(T(score[i]));  // as the second loop will read it
      }
      score = masked(score, first);
      const float old_top = top;
      FOR_PACK(i) top = larger(top, score[i]);
      total *= __expf(old_top - top);
      FOR_PACK(i) total += __expf(score[i] - top);
    }
    const float row_top = warp_max(top), share = 1 / warp_sum(total * __expf(top - row_top));
    FOR_LANE_PACK(first, p.rows.padded) {
      Pack score = masked(load_pack(scores + first), first);
      FOR_PACK(i) score[i] = __expf(score[i] - row_top) * share;
      store_pack(weights + first, score);
    }
  }
}

template <class T>
int run(const Softmax<T>& p) {
  return launch_warps(softmax_kernel<T>, p.rows.count(), p);
}

// Turns `grad` from the weights' into the scores', and writes the position queries' columns of `projected_grad`.
// Unless `scores` is null, those beyond ±limit also get the gradient ±penalty. `table_grad` is (4, H, 2 * padded).
template <class T>
struct SoftmaxGradient {
  ScoreRows<T> rows;
  const T *weights, *scores;
  double limit, penalty;
  T *grad, *projected_grad;
  float* table_grad;
};

template <class T>
KERNEL softmax_gradient_kernel(const SoftmaxGradient<T> p) {
  FOR_WARP(row, p.rows.count()) {
    const Query<T> query(p.rows, row);
    const int64_t at = row * p.rows.padded;
    if (query.is_padding) {
      FOR_LANE_PACK(first, p.rows.padded) store_pack(p.grad + at + first, Pack{});
      continue;
    }
    float mean = 0, asker_grad[kPositionDim] = {};
    FOR_LANE_PACK(first, p.rows.padded) {
      const Pack weight = load_pack(p.weights + at + first), g = load_pack(p.grad + at + first);
      FOR_PACK(i) mean += weight[i] * g[i];
    }
    mean = warp_sum(mean);
    FOR_LANE_PACK(first, p.rows.padded) {
      const Pack weight = load_pack(p.weights + at + first), score = load_or(p.scores, at + first, 0);
      const Flags hidden = query.flags[first / kPack];
      Pack g = load_pack(p.grad + at + first);
      FOR_PACK(i) {
        g[i] = hidden.values[i] ? 0 : weight[i] * (g[i] - mean);
        if (p.scores) g[i] += float(p.penalty) * sign_of_excess(score[i], -p.limit, p.limit);
        if (first + i >= query.keys) g[i] = 0;
      }
      store_pack(p.grad + at + first, g);
      if (query.positions)
        FOR_POSITION(d) FOR_PACK(i) asker_grad[d] += g[i] * float(query.positions[d * query.table_width + first + i]);
    }
    FOR_POSITION(d) {
      const float total = warp_sum(asker_grad[d]);
      if (threadIdx.x % kWarp == 0) p.projected_grad[query.asker + d] = T(total);
    }
  }
}

// Sums along the diagonals of the scores' gradient. A row of this pass is a query, and a column a head and an offset.
template <class T>
struct TableGradient {
  static constexpr int kSums = kPositionDim;
  int64_t rows, width;
  ScoreRows<T> scores;
  const T* grad;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const int frames = int(scores.frames), table_width = 2 * int(scores.padded), head = int(column) / table_width;
    const int64_t n = row / frames;
    const int query = int(row - n * frames), first = int(column) % table_width - (frames - 1 - query);
    if (first <= -kPack || first >= frames) return;
    const T* from = grad + ((head * scores.batch + n) * scores.padded + query) * scores.padded;
    Pack g;
    FOR_PACK(i) g[i] = first + i >= 0 && first + i < frames ? float(from[first + i]) : 0;
    FOR_POSITION(d) {
      const float asker = float(scores.projected[scores.asker(head, row) + d]);
      FOR_PACK(i) sum[d][i] += asker * g[i];
    }
  }
};

template <class T>
int run(const SoftmaxGradient<T>& p) {
  const ScoreRows<T>& rows = p.rows;
  const int status = launch_warps(softmax_gradient_kernel<T>, rows.count(), p);
  if (status || !rows.table) return status;
  return launch_columns(
      TableGradient<T>{rows.batch * rows.frames, rows.heads * 2 * rows.padded, rows, p.grad, p.table_grad});
}

}  // namespace icefall::zipformer

ZIPFORMER_ENTRY_POINT(split_heads, SplitHeads)
ZIPFORMER_ENTRY_POINT(merge_heads, MergeHeads)
ZIPFORMER_ENTRY_POINT(softmax, Softmax)
ZIPFORMER_ENTRY_POINT(softmax_gradient, SoftmaxGradient)
