// What every CPU library shares: exports, threads and scratch memory. See ../library.py for the calling side.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <new>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __SSE2__
#include <xmmintrin.h>
#endif

#define EXPORT extern "C" __attribute__((visibility("default"), used))

namespace icefall {

enum Status { kOk = 0, kOutOfMemory = 1 };

inline std::atomic<int> thread_count{1};  // torch.get_num_threads(), set before each call
inline std::atomic<bool> poison_scratch{false};

// Treats denormal numbers as zero while it lives; arithmetic on them is many times slower.
class FlushDenormals {
#ifdef __SSE2__
  const unsigned saved_ = _mm_getcsr();

 public:
  FlushDenormals() { _mm_setcsr(saved_ | 0x8040); }
  ~FlushDenormals() { _mm_setcsr(saved_); }
#endif
};

// Runs body(task) for each task in [0, count), handing tasks to threads as they become free.
template <class Body>
int parallel_tasks(int64_t count, const Body& body) {
  std::atomic<int64_t> next{0};
  std::atomic<int> status{kOk};
  // Always the whole team or one thread: a team of another size would make OpenMP rebuild torch's pool.
  [[maybe_unused]] const int threads = count > 1 ? thread_count.load() : 1;
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    [[maybe_unused]] FlushDenormals flush;
    try {
      for (int64_t task = next++; task < count; task = next++) body(task);
    } catch (const std::bad_alloc&) {
      status = kOutOfMemory;
    }
  }
  return status;
}

// Runs body(begin, end) over [0, count) in pieces of `grain`. The pieces do not depend on the number of threads.
template <class Body>
int parallel_for(int64_t count, int64_t grain, const Body& body) {
  grain = std::max<int64_t>(grain, 1);
  return parallel_tasks((count + grain - 1) / grain,
                        [&](int64_t task) { body(task * grain, std::min(count, (task + 1) * grain)); });
}

// An uninitialised, cache-aligned array. In test mode every bit is set, which reads as NaN or -1.
template <class T>
class Scratch {
  static constexpr std::align_val_t kAlignment{64};
  T* const data_;

 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
    if (poison_scratch) std::memset(static_cast<void*>(data_), 0xff, count * sizeof(T));
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }
};

}  // namespace icefall

EXPORT inline void set_thread_count(int count) { icefall::thread_count = count; }

EXPORT inline void set_poison_scratch(int enabled) { icefall::poison_scratch = enabled; }

EXPORT inline const char* describe_status(int status) {
  return status == icefall::kOutOfMemory ? "out of memory" : "failed";
}

EXPORT inline int has_openmp() {
#ifdef _OPENMP
  return 1;
#else
  return 0;
#endif
}

// The widest build that this processor runs: 0 generic, 1 AVX2, 2 AVX-512.
EXPORT inline int vector_level() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") ? 2 : 1;
#else
  return 0;
#endif
}
