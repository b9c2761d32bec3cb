// What the losses' kernels share: ways to launch them, and to read and write several neighbours of a row at once.
// Narrow loads, one at a time, leave most of the memory's bandwidth unused.
#pragma once

#include "launch.h"

namespace icefall {

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

template <class T, int kWidth>
struct alignas(sizeof(T) * kWidth < 16 ? sizeof(T) * kWidth : 16) Packed {
  T values[kWidth];
};

template <int kWidth, class T>
__device__ Packed<T, kWidth> load(const T* from) {
  return *reinterpret_cast<const Packed<T, kWidth>*>(from);
}

// Writes value(0) to value(kWidth - 1).
template <int kWidth, class T, class Value>
__device__ void store(T* to, const Value& value) {
  Packed<T, kWidth> pack;
  UNROLLED(i, kWidth) pack.values[i] = T(value(i));
  *reinterpret_cast<Packed<T, kWidth>*>(to) = pack;
}

template <class First, class Second>
struct Both {
  First first;
  Second second;
};

template <int kWidth, class First, class Second>
__device__ Both<Packed<First, kWidth>, Packed<Second, kWidth>> load(const First* first, const Second* second) {
  return {load<kWidth>(first), load<kWidth>(second)};
}

// Calls use(i, fetch(i)) where each of this lane's packs of a row begins. Several fetches are under way at once.
template <int kWidth, class Fetch, class Use>
__device__ void for_packs(int64_t count, const Fetch& fetch, const Use& use) {
  constexpr int kAhead = kWidth > 4 ? 2 : 4, kStride = kWarp * kWidth;
  for (int64_t first = threadIdx.x % kWarp * kWidth; first < count; first += kAhead * kStride) {
    decltype(fetch(first)) fetched[kAhead];
    UNROLLED(k, kAhead) if (first + k * kStride < count) fetched[k] = fetch(first + k * kStride);
    UNROLLED(k, kAhead) if (first + k * kStride < count) use(first + k * kStride, fetched[k]);
  }
}

// Whether the rows of `arrays`, of `count` values each, can be read in packs of kWidth.
template <int kWidth, class... T>
bool fits_packs(int64_t count, const T*... arrays) {
  return count % kWidth == 0 && (... && (reinterpret_cast<uintptr_t>(arrays) % alignof(Packed<T, kWidth>) == 0));
}

__device__ inline bool warp_any(bool vote) { return __ballot_sync(kAllLanes, vote) != 0; }

constexpr int kMostSweepThreads = 1024;  // for a block that takes the steps of a recursion
#define SWEEP_KERNEL __global__ void __launch_bounds__(icefall::kMostSweepThreads)

inline int sweep_threads_for(int64_t items) {
  return int(smaller<int64_t>(larger<int64_t>(pieces(items, kWarp), 1) * kWarp, kMostSweepThreads));
}

// Returns the status of a launch that fails.
#define TRY(...) \
  if (const int status = (__VA_ARGS__)) return status

// A thread per item.
#define FOR_ITEM(i, count) \
  for (int64_t i = int64_t(blockIdx.x) * kMaxThreads + threadIdx.x; i < (count); i += int64_t(gridDim.x) * kMaxThreads)

template <class Problem>
int launch_items(void (*kernel)(Problem), int64_t items, const Problem& problem) {
  return launch(kernel, pieces(items, kMaxThreads), kMaxThreads, problem);
}

}  // namespace icefall
