// What the CPU's and the GPU's kernels have in common.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define ANYWHERE __host__ __device__ inline
#else
#define ANYWHERE inline
#endif

namespace icefall {

constexpr int kWrongArguments = -1;
enum Dtype : int64_t { kFloat32, kFloat64, kFloat16, kBfloat16 };

template <class T>
ANYWHERE T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
ANYWHERE T larger(T a, T b) {
  return b > a ? b : a;
}

}  // namespace icefall
