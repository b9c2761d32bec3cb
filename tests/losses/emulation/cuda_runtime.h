// Stands in for CUDA's header, so that the kernels' own source compiles as C++ and runs on the CPU.
//
// Blocks run one after another, and each thread is a coroutine that runs alone until it waits at a barrier or shuffle.
// That is the least forgiving schedule: whichever thread goes first sees none of the others' writes since the last
// barrier, and they see all of its. `set_schedule` varies the order, so that a missing barrier changes a result.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)

struct dim3 {
  unsigned x;
  dim3(unsigned x = 0) : x(x) {}
};
using cudaStream_t = void*;
enum cudaError_t : int { cudaSuccess, cudaErrorInvalidConfiguration, cudaErrorDeadlock };

inline dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace emulation {

enum Order { kAscending, kDescending, kShuffled };
enum State { kReady, kAtBarrier, kAtShuffle, kFinished };
constexpr unsigned kWarp = 32, kMostThreads = 1024, kStackBytes = 64 << 10;

inline Order order = kAscending;
inline std::mt19937 random_numbers;
inline unsigned most_blocks = 1u << 31;  // a small limit makes blocks loop over several tasks
inline int64_t exponentials = 0;         // in float32, since the library was loaded
inline std::string ignored_barrier;      // "file:line" of one to leave out, to show that the tests notice

struct Thread {
  ucontext_t context;
  jmp_buf jump;
  std::unique_ptr<char[]> stack;
  State state;
  int line;      // of the barrier that it waits at
  double value;  // what it brings to a barrier or shuffle, and then what it gets
  unsigned partner;
};
inline Thread threads[kMostThreads], scheduler;
inline std::function<void()> kernel;

// swapcontext makes a system call each time; _longjmp does not, but AddressSanitizer cannot follow it between stacks.
inline void switch_to(Thread& from, Thread& to) {
#ifdef __SANITIZE_ADDRESS__
  swapcontext(&from.context, &to.context);
#else
  if (!_setjmp(from.jump)) _longjmp(to.jump, 1);
#endif
}

inline double wait(State state, int line, double value) {
  Thread& self = threads[threadIdx.x];
  self.state = state, self.line = line, self.value = value;
  switch_to(self, scheduler);
  return self.value;
}

inline void thread_main() {
  for (;; wait(kFinished, 0, 0)) kernel();
}

inline void resume(unsigned index) {
  Thread& thread = threads[index];
  threadIdx = index;
  if (thread.stack) return switch_to(scheduler, thread);
  thread.stack.reset(new char[kStackBytes]);
  getcontext(&thread.context);
  thread.context.uc_stack.ss_sp = thread.stack.get();
  thread.context.uc_stack.ss_size = kStackBytes;
  makecontext(&thread.context, thread_main, 0);
  if (!_setjmp(scheduler.jump)) swapcontext(&scheduler.context, &thread.context);
}

inline std::vector<unsigned> in_order(unsigned count) {
  std::vector<unsigned> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == kDescending) std::reverse(indices.begin(), indices.end());
  if (order == kShuffled) std::shuffle(indices.begin(), indices.end(), random_numbers);
  return indices;
}

inline bool all_wait_at(State state, Thread* first, unsigned count) {
  return std::all_of(first, first + count, [&](Thread& t) { return t.state == state && t.line == first->line; });
}

// Lets complete warps past their shuffle, or the complete block past its barrier. Returns whether any thread may go on.
inline bool release() {
  bool released = false;
  for (Thread* warp = threads; warp + kWarp <= threads + blockDim.x; warp += kWarp) {
    if (!all_wait_at(kAtShuffle, warp, kWarp)) continue;
    double values[kWarp];
    for (unsigned lane = 0; lane < kWarp; ++lane) values[lane] = warp[warp[lane].partner].value;
    for (unsigned lane = 0; lane < kWarp; ++lane) warp[lane].value = values[lane], warp[lane].state = kReady;
    released = true;
  }
  if (released || !all_wait_at(kAtBarrier, threads, blockDim.x)) return released;
  const bool any = std::any_of(threads, threads + blockDim.x, [](Thread& t) { return t.value != 0; });
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].value = any, threads[i].state = kReady;
  return true;
}

inline bool run_block() {
  for (unsigned i = 0; i < blockDim.x; ++i) threads[i].state = kReady;
  do {
    for (unsigned index : in_order(blockDim.x))
      if (threads[index].state == kReady) resume(index);
  } while (release());
  if (all_wait_at(kFinished, threads, blockDim.x)) return true;
  for (Thread& thread : threads) thread.stack.reset();
  return false;
}

inline bool barrier(const char* file, int line, bool value) {
  if (!ignored_barrier.empty() && ignored_barrier == file + (":" + std::to_string(line))) return value;
  return wait(kAtBarrier, line, value) != 0;
}

}  // namespace emulation

#define expf(x) (++emulation::exponentials, std::exp(float(x)))
#define __expf(x) expf(x)
#define __logf(x) std::log(float(x))
#define __syncthreads() emulation::barrier(__FILE__, __LINE__, false)
#define __syncthreads_or(value) emulation::barrier(__FILE__, __LINE__, value)

template <class T>
T __shfl_sync(unsigned, T value, unsigned lane) {
  emulation::threads[threadIdx.x].partner = lane % emulation::kWarp;
  return T(emulation::wait(emulation::kAtShuffle, 0, value));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int lanes) {
  return __shfl_sync(mask, value, threadIdx.x ^ lanes);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned lanes) {
  return __shfl_sync(mask, value, threadIdx.x - (threadIdx.x % emulation::kWarp < lanes ? 0 : lanes));
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  unsigned votes = unsigned(vote) << threadIdx.x % emulation::kWarp;
  for (unsigned lanes = 1; lanes < emulation::kWarp; lanes *= 2) votes |= __shfl_xor_sync(mask, votes, lanes);
  return votes;
}

inline void __syncwarp() { __shfl_sync(~0u, 0, 0); }

template <class T>
void atomicAdd(T* address, T value) {
  *address += value;
}

template <class Argument>
cudaError_t cudaLaunchKernel(void (*kernel)(Argument), dim3 grid, dim3 block, void** arguments, size_t, cudaStream_t) {
  if (grid.x == 0 || block.x == 0 || block.x > emulation::kMostThreads) return cudaErrorInvalidConfiguration;
  gridDim = std::min(grid.x, emulation::most_blocks), blockDim = block;
  emulation::kernel = [=] { kernel(*static_cast<Argument*>(arguments[0])); };
  for (unsigned index : emulation::in_order(gridDim.x)) {
    blockIdx = index;
    if (!emulation::run_block()) return cudaErrorDeadlock;
  }
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
inline cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) {
  return std::memset(to, value, size), cudaSuccess;
}
inline float __fdividef(float a, float b) { return a / b; }

inline const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorDeadlock ? "threads of a block wait at different barriers" : "invalid launch configuration";
}

#define EMULATION_EXPORT extern "C" __attribute__((visibility("default"), used)) inline

EMULATION_EXPORT int set_schedule(int64_t order, int64_t seed, int64_t most_blocks) {
  emulation::order = emulation::Order(order);
  emulation::random_numbers.seed(seed);
  emulation::most_blocks = unsigned(most_blocks);
  return 0;
}

EMULATION_EXPORT int64_t count_exponentials() { return emulation::exponentials; }

EMULATION_EXPORT void ignore_barrier(const char* place) { emulation::ignored_barrier = place; }
