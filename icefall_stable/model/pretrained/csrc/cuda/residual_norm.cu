// A step of a float32 residual stream and the LayerNorm after it. A warp takes a row.
//
//   s = x + a branch      z = (s - mean(s)) / deviation(s)      y = gain z + shift
//   ds = ds' + (g - mean(g) - z mean(g z)) / deviation, where g = gain dy, and ds' comes from the stream's later uses
//
// y and the branch may have spare rows, up to `all_rows`. Those are never read, and are written as zeros.
#include "../../../csrc/cuda/columns.h"

namespace icefall {
namespace residual_norm {

struct Statistics {
  float mean, inverse_deviation;

  __device__ float normalised(float s) const { return (s - mean) * inverse_deviation; }
};

// y and its gradient hold T, or float32 where y goes on as the stream.
template <class T>
struct Output {
  int64_t is_float;
  void* values;

  __device__ Pack load(int64_t at) const {
    return is_float ? load_pack(static_cast<float*>(values) + at) : load_pack(static_cast<T*>(values) + at);
  }
  __device__ void store(int64_t at, const Pack& pack) const {
    is_float ? store_pack(static_cast<float*>(values) + at, pack) : store_pack(static_cast<T*>(values) + at, pack);
  }
};

template <class T>
struct Forward {
  int64_t all_rows, rows, width;
  double weight, epsilon;
  const float *x, *gain, *shift;
  const T* branch;  // if null, `s` is `x`
  float* s;
  Statistics* statistics;
  Output<T> y;
};

template <class T>
KERNEL forward_kernel(const Forward<T> p) {
  FOR_WARP(row, p.all_rows) {
    const int64_t first = row * p.width;
    if (row >= p.rows) {
      FOR_LANE_PACK(column, p.width) p.y.store(first + column, Pack{});
      continue;
    }
    float sum = 0, squares = 0;
    FOR_LANE_PACK(column, p.width) {
      Pack s = load_pack(p.x + first + column);
      if (p.branch) {
        const Pack branch = load_pack(p.branch + first + column);
        FOR_PACK(i) s[i] += float(p.weight) * branch[i];
        store_pack(p.s + first + column, s);
      }
      FOR_PACK(i) sum += s[i];
    }
    const float mean = warp_sum(sum) / float(p.width);
    FOR_LANE_PACK(column, p.width) {
      const Pack s = load_pack(p.s + first + column);
      FOR_PACK(i) squares += (s[i] - mean) * (s[i] - mean);
    }
    const Statistics statistics{mean, 1 / sqrtf(warp_sum(squares) / float(p.width) + float(p.epsilon))};
    if (threadIdx.x % kWarp == 0) p.statistics[row] = statistics;
    FOR_LANE_PACK(column, p.width) {
      const Pack gain = load_pack(p.gain + column), shift = load_pack(p.shift + column);
      Pack y = load_pack(p.s + first + column);
      FOR_PACK(i) y[i] = gain[i] * statistics.normalised(y[i]) + shift[i];
      p.y.store(first + column, y);
    }
  }
}

template <class T>
struct Backward {
  int64_t all_rows, rows, width;
  const float* s;
  const Statistics* statistics;
  Output<T> of_y;
  double weight;
  const float *gain, *of_s;  // the second may be null
  float* of_x;
  T* of_branch;  // may be null
};

template <class T>
KERNEL backward_kernel(const Backward<T> p) {
  FOR_WARP(row, p.all_rows) {
    const int64_t first = row * p.width;
    if (row >= p.rows) {
      FOR_LANE_PACK(column, p.width) store_pack(p.of_branch + first + column, Pack{});
      continue;
    }
    const Statistics statistics = p.statistics[row];
    float sum = 0, product = 0;
    FOR_LANE_PACK(column, p.width) {
      const Pack s = load_pack(p.s + first + column), dy = p.of_y.load(first + column);
      const Pack gain = load_pack(p.gain + column);
      FOR_PACK(i) sum += gain[i] * dy[i], product += gain[i] * dy[i] * statistics.normalised(s[i]);
    }
    sum = warp_sum(sum) / float(p.width), product = warp_sum(product) / float(p.width);
    FOR_LANE_PACK(column, p.width) {
      const Pack s = load_pack(p.s + first + column), dy = p.of_y.load(first + column);
      const Pack gain = load_pack(p.gain + column);
      Pack ds = p.of_s ? load_pack(p.of_s + first + column) : Pack{};
      FOR_PACK(i) {
        ds[i] += (gain[i] * dy[i] - sum - statistics.normalised(s[i]) * product) * statistics.inverse_deviation;
      }
      store_pack(p.of_x + first + column, ds);
      FOR_PACK(i) ds[i] *= float(p.weight);
      if (p.of_branch) store_pack(p.of_branch + first + column, ds);
    }
  }
}

template <class T>
int run(const Forward<T>& p) {
  return p.width % kPack ? kWrongArguments : launch_warps(forward_kernel<T>, p.all_rows, p);
}

template <class T>
int run(const Backward<T>& p) {
  return p.width % kPack ? kWrongArguments : launch_warps(backward_kernel<T>, p.all_rows, p);
}

}  // namespace residual_norm

template <class T>
struct ResidualNormSums {
  static constexpr int kSums = 2;  // the gradients of gain and shift
  int64_t rows, width;
  const float* s;
  const residual_norm::Statistics* statistics;
  residual_norm::Output<T> of_y;
  float* sums;

  __device__ void visit(int64_t row, int64_t column, Pack* sum) const {
    const Pack values = load_pack(s + row * width + column), dy = of_y.load(row * width + column);
    FOR_PACK(i) sum[0][i] += dy[i] * statistics[row].normalised(values[i]), sum[1][i] += dy[i];
  }
};

}  // namespace icefall

GPU_ENTRY_POINT(residual_norm_forward, residual_norm::Forward)
GPU_ENTRY_POINT(residual_norm_backward, residual_norm::Backward)
COLUMNS_ENTRY_POINT(residual_norm_sums, ResidualNormSums)
