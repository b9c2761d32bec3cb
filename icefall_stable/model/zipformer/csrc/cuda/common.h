// What the Zipformer's CUDA kernels share. A matrix has a row for each frame of each utterance, padding included.
// Each `sums` is added to, so that the gradients of a whole stack's biases are cleared at once.
#pragma once

#include "../../../csrc/cuda/columns.h"

namespace icefall::zipformer {

// For all problems but those that have a `run` of their own.
template <class Pass>
int run(const Pass& p) {
  return accumulate_columns(p);
}

// `otherwise` stands for each value of a tensor that is null.
template <class T>
__device__ Pack load_or(const T* tensor, int64_t at, float otherwise) {
  if (tensor) return load_pack(tensor + at);
  Pack pack;
  FOR_PACK(i) pack[i] = otherwise;
  return pack;
}

// The rows of a product's factors are rounded up (see `gpu.rounded`). A weight's gradient sums over them all, so
// whoever writes a factor clears its `spare` rows. They are fewer than the `rows`, and each visit does its share.
template <class T>
__device__ void clear_spare(T* matrix, int64_t rows, int64_t spare, int64_t width, int64_t row, int64_t column) {
  if (row < spare) store_pack(matrix + (rows + row) * width + column, Pack{});
}

__device__ inline float sign_of_excess(float x, float low, float high) { return float(x > high) - float(x < low); }

// Adds up `count` values.
struct Total {
  static constexpr int kValuesPerWarp = 1024;
  int64_t count;
  const float* values;
  float* total;
};

template <class Problem>
KERNEL total_kernel(const Problem p) {
  FOR_WARP(part, pieces(p.count, p.kValuesPerWarp)) {
    const int64_t first = part * p.kValuesPerWarp;
    float sum = 0;
    FOR_LANE(i, smaller<int64_t>(p.count - first, p.kValuesPerWarp)) sum += p.values[first + i];
    sum = warp_sum(sum);
    if (threadIdx.x % kWarp == 0) atomicAdd(p.total, sum);
  }
}

inline int run(const Total& p) { return launch_warps(total_kernel<Total>, pieces(p.count, p.kValuesPerWarp), p); }

// One after the other, up to the first that fails.
template <class... Problems>
int run_all(const Problems&... problems) {
  int status = 0;
  ((status = status ? status : run(problems)), ...);
  return status;
}

}  // namespace icefall::zipformer

#define ZIPFORMER_ENTRY_POINT(name, Problem) GPU_ENTRY_POINT(zipformer_##name, zipformer::Problem)
