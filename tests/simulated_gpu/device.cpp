// Lets a CPU build of torch accept tensors that claim to be on cuda:0, autograd included, and pin memory for them.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <mutex>
#include <set>

using namespace c10;

namespace {

struct Guard : impl::NoOpDeviceGuardImpl<DeviceType::CUDA> {
  static Device gpu() { return Device(DeviceType::CUDA, 0); }
  static Stream stream() { return Stream(Stream::DEFAULT, gpu()); }
  Device exchangeDevice(Device) const override { return gpu(); }
  Device getDevice() const override { return gpu(); }
  Stream getStream(Device) const noexcept override { return stream(); }
  Stream getDefaultStream(Device) const override { return stream(); }
  Stream exchangeStream(Stream) const noexcept override { return stream(); }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
};

// Ordinary memory, remembered so that `is_pinned` can answer.
struct PinnedMemory : Allocator {
  static inline auto& mutex = *new std::mutex;
  static inline auto& blocks = *new std::set<const void*>;

  static void release(void* block) {
    std::lock_guard lock(mutex);
    blocks.erase(block);
    std::free(block);
  }
  DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    void* block = std::aligned_alloc(64, bytes / 64 * 64 + 64);
    blocks.insert(block);
    return {block, block, release, Device(DeviceType::CPU)};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} pinned_memory;

}  // namespace

C10_REGISTER_GUARD_IMPL(CUDA, Guard);

namespace at {

struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* block) const override {
    std::lock_guard lock(PinnedMemory::mutex);
    return PinnedMemory::blocks.count(block);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);

}  // namespace at
