// The optimizers' passes over a list of float32 tensors, each in one launch. ../../lists.py makes the table.
// Nothing is added atomically: all ranks must take exactly the same step.
#include "launch.h"

namespace icefall {

constexpr int64_t kChunk = 8192;

// A block takes a chunk of one tensor.
struct Table {
  int64_t count, chunks;
  const int64_t* values;  // each tensor's first chunk, and `chunks`; the sizes; and columns of addresses or offsets

  __device__ int64_t size(int64_t k) const { return values[count + 1 + k]; }
  __device__ int64_t entry(int column, int64_t k) const { return values[(2 + column) * count + 1 + k]; }
  __device__ float* tensor(int column, int64_t k) const { return reinterpret_cast<float*>(entry(column, k)); }

  __device__ int64_t owner(int64_t chunk) const {
    int64_t low = 0, high = count;
    while (high - low > 1) (values[(low + high) / 2] <= chunk ? low : high) = (low + high) / 2;
    return low;
  }
  __device__ int64_t begin(int64_t chunk, int64_t k) const { return (chunk - values[k]) * kChunk; }
  __device__ int64_t end(int64_t chunk, int64_t k) const { return smaller(begin(chunk, k) + kChunk, size(k)); }
};

// sums (3, count) gets each tensor's sums of a², b² and a * b, for the first two columns. A null b counts as zeros.
struct ListSums {
  Table table;
  int64_t has_second;
  float *partial, *sums;  // the first is (3, chunks, warps of a block)
};

constexpr int kWarps = kMaxThreads / kWarp;

KERNEL partial_sums_kernel(const ListSums p) {
  FOR_BLOCK(chunk, p.table.chunks) {
    const int64_t k = p.table.owner(chunk), end = p.table.end(chunk, k);
    const float *const first = p.table.tensor(0, k), *const second = p.has_second ? p.table.tensor(1, k) : nullptr;
    float sums[3] = {};
    FOR_THREAD(i, p.table.begin(chunk, k), end) {
      const float a = first[i], b = second ? second[i] : 0;
      sums[0] += a * a, sums[1] += b * b, sums[2] += a * b;
    }
    for (int kind = 0; kind < 3; ++kind) {
      const float sum = warp_sum(sums[kind]);
      if (threadIdx.x % kWarp == 0) p.partial[(kind * p.table.chunks + chunk) * kWarps + threadIdx.x / kWarp] = sum;
    }
  }
}

KERNEL total_sums_kernel(const ListSums p) {
  FOR_WARP(task, 3 * p.table.count) {
    const int64_t kind = task / p.table.count, k = task % p.table.count, first = p.table.values[k];
    const float* const partial = p.partial + (kind * p.table.chunks + first) * kWarps;
    float sum = 0;
    FOR_LANE(i, (p.table.values[k + 1] - first) * kWarps) sum += partial[i];
    sum = warp_sum(sum);
    if (threadIdx.x % kWarp == 0) p.sums[task] = sum;
  }
}

// The columns are the parameters, their gradients and the two moments. See eve_step in ../eve.cpp.
struct EveStep {
  Table table;
  const float* param_squares;
  double beta1, beta2, step_size, eps, weight_decay, target_rms, scalar_min, scalar_max;
};

KERNEL eve_step_kernel(const EveStep p) {
  const float old1 = p.beta1, new1 = 1 - p.beta1, old2 = p.beta2, new2 = 1 - p.beta2, step = p.step_size, floor = p.eps;
  FOR_BLOCK(chunk, p.table.chunks) {
    const int64_t k = p.table.owner(chunk), size = p.table.size(k), end = p.table.end(chunk, k);
    float *const __restrict__ param = p.table.tensor(0, k), *const __restrict__ grad = p.table.tensor(1, k);
    float *const __restrict__ mean = p.table.tensor(2, k), *const __restrict__ square = p.table.tensor(3, k);
    const float keep = size > 1 && p.param_squares[k] > p.target_rms * p.target_rms * size ? 1 - p.weight_decay : 1;
    const float low = size > 1 ? -INFINITY : p.scalar_min, high = size > 1 ? INFINITY : p.scalar_max;
    FOR_THREAD(i, p.table.begin(chunk, k), end) {
      const float g = grad[i], m = old1 * mean[i] + new1 * g, v = old2 * square[i] + new2 * g * g;
      const float value = keep * param[i] - step * m / (sqrtf(v) + floor);
      mean[i] = m, square[i] = v;
      param[i] = value < low ? low : value > high ? high : value;  // comparisons leave a NaN as it is
    }
  }
}

// The columns are the parameters, their gradients or null, and their starts in `squares` and `deltas`.
// See scaled_adam_update in ../scaled_adam.cpp.
struct ScaledAdamUpdate {
  Table table;
  float *squares, *deltas;
  const float *rates, *growth, *clip;
  double beta1, beta2, eps, scalar_max;
};

KERNEL scaled_adam_update_kernel(const ScaledAdamUpdate p) {
  const float old1 = p.beta1, new1 = 1 - p.beta1, old2 = p.beta2, new2 = 1 - p.beta2, floor = p.eps, clip = *p.clip;
  FOR_BLOCK(chunk, p.table.chunks) {
    const int64_t k = p.table.owner(chunk), start = p.table.entry(2, k), end = p.table.end(chunk, k);
    float *const __restrict__ param = p.table.tensor(0, k), *const grad = clip == 0 ? nullptr : p.table.tensor(1, k);
    float *const __restrict__ square = p.squares + start, *const __restrict__ delta = p.deltas + start;
    const float rate = new1 * p.rates[k], grow = p.growth ? new1 * p.growth[k] : 0;
    const float limit = p.table.size(k) > 1 ? INFINITY : p.scalar_max;
    FOR_THREAD(i, p.table.begin(chunk, k), end) {
      const float g = grad ? clip * grad[i] : 0, v = old2 * square[i] + new2 * g * g;
      const float change = old1 * delta[i] + rate * g / (sqrtf(v) + floor) + grow * param[i], value = param[i] + change;
      square[i] = v, delta[i] = change;
      param[i] = value < -limit ? -limit : value > limit ? limit : value;
    }
  }
}

inline int run(const ListSums& p) {
  if (const int status = launch(partial_sums_kernel, p.table.chunks, kMaxThreads, p)) return status;
  return launch_warps(total_sums_kernel, 3 * p.table.count, p);
}
inline int run(const EveStep& p) { return launch(eve_step_kernel, p.table.chunks, kMaxThreads, p); }
inline int run(const ScaledAdamUpdate& p) {
  return launch(scaled_adam_update_kernel, p.table.chunks, kMaxThreads, p);
}

}  // namespace icefall

GPU_EXPORT int list_sums(const char* bytes, int64_t size) {
  return icefall::run_call<icefall::ListSums>(bytes, size);
}
GPU_EXPORT int eve_step(const char* bytes, int64_t size) {
  return icefall::run_call<icefall::EveStep>(bytes, size);
}
GPU_EXPORT int scaled_adam_update(const char* bytes, int64_t size) {
  return icefall::run_call<icefall::ScaledAdamUpdate>(bytes, size);
}
