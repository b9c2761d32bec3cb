// Launching on the caller's stream and device. No function of a CUDA library allocates memory or waits for the GPU.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cmath>
#include <cstring>

#include "anywhere.h"

namespace icefall {

constexpr int kWarp = 32;
constexpr int kMaxThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;  // kernels loop over their tasks, so a grid limit is no limit on size

// Set for each call. Autograd calls from a thread of its own for each device.
inline thread_local cudaStream_t current_stream = nullptr;

ANYWHERE int64_t pieces(int64_t count, int64_t size) { return (count + size - 1) / size; }

// Whole warps, enough for one thread per item where the block's size allows.
inline int threads_for(int64_t items) {
  return kWarp * int(larger<int64_t>(1, smaller<int64_t>(pieces(items, kWarp), kMaxThreads / kWarp)));
}

// Returns the launch's own status, which is 0 for success.
template <class Problem>
int launch(void (*kernel)(Problem), int64_t tasks, int threads, Problem problem) {
  if (tasks == 0) return cudaSuccess;
  void* arguments[] = {&problem};
  return cudaLaunchKernel(kernel, dim3(unsigned(smaller(tasks, kMaxBlocks))), dim3(threads), arguments, 0,
                          current_stream);
}

#define KERNEL __global__ void __launch_bounds__(icefall::kMaxThreads)
// The tasks of this block, and the items of this thread.
#define FOR_BLOCK(task, count) for (int64_t task = blockIdx.x; task < (count); task += gridDim.x)
#define FOR_THREAD(item, first, stop) for (int64_t item = (first) + threadIdx.x; item < (stop); item += blockDim.x)

// A warp takes a row, so all its lanes reach each shuffle together.
constexpr int kRowsPerBlock = 4;
constexpr unsigned kAllLanes = 0xffffffffu;
#define FOR_WARP(n, count)                                                                 \
  for (int64_t n = int64_t(blockIdx.x) * kRowsPerBlock + threadIdx.x / kWarp; n < (count); \
       n += int64_t(gridDim.x) * kRowsPerBlock)
#define FOR_LANE(i, count) for (int64_t i = threadIdx.x % kWarp; i < (count); i += kWarp)

template <class Problem>
int launch_warps(void (*kernel)(Problem), int64_t rows, Problem problem) {
  return launch(kernel, pieces(rows, kRowsPerBlock), kRowsPerBlock * kWarp, problem);
}

template <class Real>
__device__ Real warp_max(Real value) {
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) value = larger(value, __shfl_xor_sync(kAllLanes, value, lanes));
  return value;
}

template <class Real>
__device__ Real warp_sum(Real value) {
  for (int lanes = kWarp / 2; lanes > 0; lanes /= 2) value += __shfl_xor_sync(kAllLanes, value, lanes);
  return value;
}

__device__ inline float real_exp(float x) { return expf(x); }
__device__ inline double real_exp(double x) { return exp(x); }
__device__ inline float real_log(float x) { return logf(x); }
__device__ inline double real_log(double x) { return log(x); }
__device__ inline float real_log1p(float x) { return log1pf(x); }
__device__ inline double real_log1p(double x) { return log1p(x); }
__device__ inline float real_tanh(float x) { return tanhf(x); }
__device__ inline double real_tanh(double x) { return tanh(x); }

// What `native.gpu.launch` sends before a problem's own fields.
struct Call {
  int64_t dtype, device;
  cudaStream_t stream;
};

// A library has its own copy of the CUDA runtime, which shares torch's primary context, and so its current device.
template <class Problem>
int run_call(const char* bytes, int64_t size) {
  if (size != sizeof(Call) + sizeof(Problem)) return kWrongArguments;
  Call call;
  Problem problem;
  std::memcpy(&call, bytes, sizeof call);
  std::memcpy(&problem, bytes + sizeof call, sizeof problem);
  current_stream = call.stream;
  int before = 0;
  if (const int status = cudaGetDevice(&before)) return status;
  if (before == call.device) return run(problem);
  if (const int status = cudaSetDevice(int(call.device))) return status;
  const int status = run(problem);
  cudaSetDevice(before);
  return status;
}

}  // namespace icefall

#define GPU_EXPORT extern "C" __attribute__((visibility("default"), used))

// Exports `name`, which gives Problem<T> to its `run`, for tensors of float32, float16 or bfloat16.
#define GPU_ENTRY_POINT(name, Problem)                                            \
  GPU_EXPORT int name(const char* bytes, int64_t size) {                          \
    using namespace icefall;                                                      \
    int64_t dtype = -1;                                                           \
    if (size >= int64_t(sizeof dtype)) std::memcpy(&dtype, bytes, sizeof dtype);  \
    if (dtype == kFloat32) return run_call<Problem<float>>(bytes, size);          \
    if (dtype == kFloat16) return run_call<Problem<__half>>(bytes, size);         \
    if (dtype == kBfloat16) return run_call<Problem<__nv_bfloat16>>(bytes, size); \
    return kWrongArguments;                                                       \
  }

GPU_EXPORT inline const char* describe_status(int status) {
  return status == icefall::kWrongArguments ? "wrong arguments" : cudaGetErrorString(cudaError_t(status));
}
