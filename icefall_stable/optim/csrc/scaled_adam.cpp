// ScaledAdam's two passes over float32 tensors on the CPU. ../flat.py has the same in tensor code.
#include "runtime.h"
#include "simd.h"

using namespace icefall;

namespace {

struct Slot {
  float* param;
  const float* grad;  // null counts as zero
  int64_t start, size;  // in the running averages
};

}  // namespace

// sums (3, count) gets each tensor's sums of param², grad² and param * grad.
EXPORT int scaled_adam_measure(const Slot* slots, int64_t count, float* sums) {
  return parallel_tasks(count, [&](int64_t index) {
    constexpr int64_t kPiece = 1024;  // short enough for float32 sums
    const Slot& slot = slots[index];
    double totals[3] = {};
    for (int64_t begin = 0; begin < slot.size; begin += kPiece) {
      Floats params{}, grads{}, products{};
      for_vectors<float>(std::min(kPiece, slot.size - begin), [&](int64_t i, int64_t n) {
        const Floats p = load(slot.param + begin + i, n), g = slot.grad ? load(slot.grad + begin + i, n) : Floats{};
        params += p * p, grads += g * g, products += p * g;
      });
      totals[0] += sum_lanes(params), totals[1] += sum_lanes(grads), totals[2] += sum_lanes(products);
    }
    for (int kind = 0; kind < 3; ++kind) sums[kind * count + index] = totals[kind];
  });
}

// `rates` and `eps` already include the bias correction. `growth` may be null.
EXPORT int scaled_adam_update(const Slot* slots, int64_t count, float* squares, float* deltas, const float* rates,
                              const float* growth, double clip, double beta1, double beta2, double eps,
                              double scalar_max) {
  return parallel_tasks(count, [&](int64_t index) {
    const Slot& slot = slots[index];
    float *param = slot.param, *square = squares + slot.start, *delta = deltas + slot.start;
    const float old1 = beta1, old2 = beta2, new2 = 1 - beta2, floor = eps, factor = clip;
    const float rate = (1 - beta1) * rates[index], grow = growth ? (1 - beta1) * growth[index] : 0;
    const int64_t size = slot.size;
    const auto run = [&](const auto& gradient) {
#pragma omp simd
      for (int64_t i = 0; i < size; ++i) {
        const float g = gradient(i), v = old2 * square[i] + new2 * g * g;
        const float change = old1 * delta[i] + rate * g / (std::sqrt(v) + floor) + grow * param[i];
        square[i] = v, delta[i] = change, param[i] += change;
      }
    };
    if (const float* grad = slot.grad; grad && factor != 0) {
      run([=](int64_t i) { return factor * grad[i]; });
    } else {
      run([](int64_t) { return 0.f; });
    }
    if (size == 1 && std::fabs(*param) > scalar_max) *param = std::copysign(scalar_max, *param);
  });
}
