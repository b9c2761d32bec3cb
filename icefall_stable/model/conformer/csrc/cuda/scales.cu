// y = w * exp(s) for all the weights w of a layer, with their log-scales s. Then dw = dy * exp(s), and ds = Σ dw * w.
#include "../../../csrc/cuda/columns.h"

namespace icefall::conformer {

constexpr int kMatrices = 9, kWeights = 21;  // the matrices come first, and their y and dy hold T, not float
constexpr int64_t kChunk = 2048;

// The weights are cut into chunks, which are numbered through.
struct Chunks {
  int64_t sizes[kWeights];

  ANYWHERE int64_t count() const {
    int64_t count = 0;
    for (int k = 0; k < kWeights; ++k) count += pieces(sizes[k], kChunk);
    return count;
  }

  // Returns the weight that `chunk` is part of, and leaves its number within that weight.
  __device__ int locate(int64_t& chunk) const {
    int k = 0;
    for (; chunk >= pieces(sizes[k], kChunk); ++k) chunk -= pieces(sizes[k], kChunk);
    return k;
  }
};

template <class T>
struct ScaleWeights {
  Chunks chunks;
  const float *weights[kWeights], *log_scales[kWeights];
  void* scaled[kWeights];
};

template <class T>
KERNEL scale_weights_kernel(const ScaleWeights<T> p) {
  int64_t chunk = blockIdx.x;
  const int k = p.chunks.locate(chunk);
  const float gain = expf(*p.log_scales[k]);
  FOR_THREAD(i, chunk * kChunk, smaller((chunk + 1) * kChunk, p.chunks.sizes[k])) {
    const float value = p.weights[k][i] * gain;
    if (k < kMatrices) static_cast<T*>(p.scaled[k])[i] = T(value);
    if (k >= kMatrices) static_cast<float*>(p.scaled[k])[i] = value;
  }
}

template <class T>
struct ScaleWeightsGrad {
  Chunks chunks;
  const float *weights[kWeights], *log_scales[kWeights];
  const void* scaled_grads[kWeights];
  float* weight_grads[kWeights];
  float* log_scale_grads;  // (kWeights,)
};

template <class T>
KERNEL scale_weights_grad_kernel(const ScaleWeightsGrad<T> p) {
  int64_t chunk = blockIdx.x;
  const int k = p.chunks.locate(chunk);
  const float gain = expf(*p.log_scales[k]);
  float sum = 0;
  FOR_THREAD(i, chunk * kChunk, smaller((chunk + 1) * kChunk, p.chunks.sizes[k])) {
    const void* const from = p.scaled_grads[k];
    const float grad = gain * (k < kMatrices ? float(static_cast<const T*>(from)[i]) : static_cast<const float*>(from)[i]);
    p.weight_grads[k][i] = grad;
    sum += grad * p.weights[k][i];
  }
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) atomicAdd(p.log_scale_grads + k, sum);
}

// A layer has far fewer chunks than a grid may have blocks.
template <class T>
int run(const ScaleWeights<T>& p) {
  return p.chunks.count() > kMaxBlocks ? kWrongArguments : launch(scale_weights_kernel<T>, p.chunks.count(), kMaxThreads, p);
}

template <class T>
int run(const ScaleWeightsGrad<T>& p) {
  if (const int status = clear(p.log_scale_grads, kWeights)) return status;
  return launch(scale_weights_grad_kernel<T>, p.chunks.count(), kMaxThreads, p);
}

}  // namespace icefall::conformer

GPU_ENTRY_POINT(conformer_scale_weights, conformer::ScaleWeights)
GPU_ENTRY_POINT(conformer_scale_weights_grad, conformer::ScaleWeightsGrad)
