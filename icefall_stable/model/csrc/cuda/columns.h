// What the encoders' CUDA kernels share: one pass over a matrix, eight columns at a time, with sums for each column.
// Tensors hold T, which is float, __half or __nv_bfloat16, and the arithmetic is float.
#pragma once

#include "launch.h"

namespace icefall {

constexpr int kPack = 8;  // widths are multiples of this, so that every load has 16 aligned bytes or more

#define FOR_PACK(i) _Pragma("unroll") for (int i = 0; i < kPack; ++i)
// The packs of a row that a warp takes.
#define FOR_LANE_PACK(column, width) \
  for (int column = threadIdx.x % kWarp * kPack; column < (width); column += kWarp * kPack)

struct Pack {
  float values[kPack];
  __device__ float& operator[](int i) { return values[i]; }
  __device__ float operator[](int i) const { return values[i]; }
};

template <class T>
struct alignas(16) StoredPack {
  T values[kPack];
};

template <class T>
__device__ Pack load_pack(const T* from) {
  const StoredPack<T> stored = *reinterpret_cast<const StoredPack<T>*>(from);
  Pack pack;
  FOR_PACK(i) pack[i] = float(stored.values[i]);
  return pack;
}

template <class T>
__device__ void store_pack(T* to, const Pack& pack) {
  StoredPack<T> stored;
  FOR_PACK(i) stored.values[i] = T(pack[i]);
  *reinterpret_cast<StoredPack<T>*>(to) = stored;
}

// exp overflows to infinity, where this division gives 0.
__device__ inline float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

inline int clear(float* values, int64_t count) {
  return cudaMemsetAsync(values, 0, count * sizeof(float), current_stream);
}

// A pass is a struct with `rows`, `width`, `kSums` and
//   __device__ void visit(int64_t row, int64_t column, Pack* sums) const;
// which does columns [column, column + 8) of one row. If kSums is not 0, it also has `float* sums`, (kSums, width),
// which gets the column sums of what `visit` adds to sums[0] to sums[kSums - 1].
//
// The threads lie along the rows, end to end, and each keeps its columns. So loads are coalesced for any width.
template <class Pass>
KERNEL columns_kernel(const Pass p) {
  constexpr int kSums = Pass::kSums;
  const unsigned packs = unsigned(p.width / kPack), thread = blockIdx.x * blockDim.x + threadIdx.x;
  const unsigned row_step = gridDim.x * blockDim.x / packs, column = thread % packs * kPack;
  Pack sums[kSums ? kSums : 1] = {};
  if (thread < row_step * packs)
    for (int64_t row = thread / packs; row < p.rows; row += row_step) p.visit(row, column, sums);
  if constexpr (kSums > 0) {
    if (!p.sums) return;
    __shared__ float shared[kSums][kMaxThreads * kPack];
    _Pragma("unroll") for (int k = 0; k < kSums; ++k) FOR_PACK(i) shared[k][threadIdx.x * kPack + i] = sums[k][i];
    __syncthreads();
    const unsigned width = packs * kPack, held = blockDim.x * kPack, first = blockIdx.x * blockDim.x % packs * kPack;
    for (int k = 0; k < kSums; ++k)
      for (unsigned item = threadIdx.x; item < smaller(width, held); item += blockDim.x) {
        float sum = 0;
        for (unsigned same = item; same < held; same += width) sum += shared[k][same];
        atomicAdd(p.sums + k * width + (first + item) % width, sum);
      }
  }
}

// Adds to what `sums` holds. That may be null, if nobody wants the sums.
template <class Pass>
int accumulate_columns(const Pass& p) {
  // Each block ends with an atomic addition for each of its columns, so a pass with sums has fewer.
  constexpr int64_t kMostBlocks = Pass::kSums ? 1024 : 8192, kLeastRows = Pass::kSums ? 8 : 2;
  if (p.width <= 0 || p.width % kPack) return kWrongArguments;
  const int64_t packs = p.width / kPack, wanted = pieces(pieces(p.rows, kLeastRows) * packs, kMaxThreads);
  return launch(columns_kernel<Pass>, larger(smaller(wanted, kMostBlocks), pieces(packs, kMaxThreads)), kMaxThreads, p);
}

template <class Pass>
int launch_columns(const Pass& p) {
  if constexpr (Pass::kSums > 0)
    if (const int status = clear(p.sums, Pass::kSums * p.width)) return status;
  return accumulate_columns(p);
}

}  // namespace icefall

// Exports `name`, for a pass over columns.
#define COLUMNS_ENTRY_POINT(name, Pass) \
  namespace icefall {                   \
  template <class T>                    \
  int run(const Pass<T>& p) {           \
    return launch_columns(p);           \
  }                                     \
  }                                     \
  GPU_ENTRY_POINT(name, Pass)
