// Eve's step for float32 tensors on the CPU: one pass over each tensor for its size, and one to update it.
#include "runtime.h"
#include "simd.h"

using namespace icefall;

namespace {

struct Entry {
  float* param;
  const float* grad;
  float *mean, *square;
  int64_t size;
};

double sum_of_squares(const float* x, int64_t size) {
  constexpr int64_t kPiece = 256;  // short enough for float32 sums, and for the next piece to start meanwhile
  double total = 0;
  for (int64_t begin = 0; begin < size; begin += kPiece) {
    Floats sum{};
    for_vectors<float>(std::min(kPiece, size - begin), [&](int64_t i, int64_t n) {
      const Floats value = load(x + begin + i, n);
      sum += value * value;
    });
    total += sum_lanes(sum);
  }
  return total;
}

}  // namespace

// `step_size` and `eps` already include Adam's bias corrections.
EXPORT int eve_step(const Entry* entries, int64_t count, double beta1, double beta2, double step_size, double eps,
                    double weight_decay, double target_rms, double scalar_min, double scalar_max) {
  return parallel_tasks(count, [&](int64_t index) {
    const Entry& entry = entries[index];
    float *param = entry.param, *mean = entry.mean, *square = entry.square;
    const float* grad = entry.grad;
    const int64_t size = entry.size;
    const bool large = size > 1 && sum_of_squares(param, size) > target_rms * target_rms * size;
    const float keep = large ? 1 - weight_decay : 1, step = step_size, floor = eps;
    const float old1 = beta1, new1 = 1 - beta1, old2 = beta2, new2 = 1 - beta2;
#pragma omp simd
    for (int64_t i = 0; i < size; ++i) {
      const float g = grad[i], m = old1 * mean[i] + new1 * g, v = old2 * square[i] + new2 * g * g;
      mean[i] = m, square[i] = v;
      param[i] = keep * param[i] - step * m / (std::sqrt(v) + floor);
    }
    if (size == 1 && *param < scalar_min) *param = scalar_min;  // comparisons leave a NaN as it is
    if (size == 1 && *param > scalar_max) *param = scalar_max;
  });
}
