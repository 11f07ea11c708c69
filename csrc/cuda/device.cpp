#include "device.h"

#include <dlfcn.h>

#include <algorithm>
#include <stdexcept>

namespace logitd::cuda {
namespace {

// NVRTC 13 makes code for drivers from CUDA 13.0 on, and the tensor cores' instruction needs 8.0.
constexpr int kLeastVersion = 13000, kLeastCapability = 80;
constexpr size_t kSlab = 256 << 20, kAlignment = 256;

std::string decimal(int whole, int tenths) {
  return std::to_string(whole) + "." + std::to_string(tenths);
}

Driver load_driver(const std::string& name) {
  // It is never closed, as the driver's own threads outlive any use of it.
  void* library = dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw std::runtime_error(std::string("there is no NVIDIA driver: ") + dlerror());
  Driver driver;
  const char* missing = nullptr;
#define LOGITD_FIND(call, ...)                                                  \
  driver.call = reinterpret_cast<decltype(driver.call)>(dlsym(library, #call)); \
  if (!driver.call) missing = #call;
  LOGITD_DRIVER_CALLS(LOGITD_FIND)
#undef LOGITD_FIND
  int version = 0;
  if (driver.cuDriverGetVersion && !driver.cuDriverGetVersion(&version) &&
      version < kLeastVersion) {
    throw std::runtime_error("the NVIDIA driver is for CUDA " +
                             decimal(version / 1000, version % 1000 / 10) +
                             ", and 13.0 is needed. Install a driver of release 580 or later");
  }
  if (missing) throw std::runtime_error(std::string("the NVIDIA driver lacks ") + missing);
  return driver;
}

}  // namespace

// Makes the device this thread's for a while, and then leaves the thread as another library had it.
class Device::Current {
 public:
  explicit Current(const Device& device)
      : driver_(device.driver_), is_pushed_(!driver_.cuCtxPushCurrent_v2(device.context_)) {}
  ~Current() {
    CUctx_st* popped;
    if (is_pushed_) driver_.cuCtxPopCurrent_v2(&popped);
  }

 private:
  const Driver& driver_;
  const bool is_pushed_;  // otherwise the call that needs it fails, and says why
};

Device::Device(const std::string& library, int number) : driver_(load_driver(library)) {
  int count = 0;
  check(driver_.cuInit(0), "starting");
  check(driver_.cuDeviceGetCount(&count), "counting GPUs");
  if (number >= count) {
    throw std::runtime_error("there is no GPU " + std::to_string(number) + ", as the driver sees " +
                             std::to_string(count));
  }
  check(driver_.cuDeviceGet(&handle_, number), "finding the GPU");
  char name[256] = {};
  check(driver_.cuDeviceGetName(name, sizeof name - 1, handle_), "naming the GPU");
  const auto attribute = [&](int which) {
    int value = 0;
    check(driver_.cuDeviceGetAttribute(&value, which, handle_), "describing the GPU");
    return value;
  };
  name_ = name, multiprocessors_ = attribute(kMultiprocessors);
  capability_ = 10 * attribute(kMajorCapability) + attribute(kMinorCapability);
  if (capability_ < kLeastCapability) {
    throw std::runtime_error(name_ + " has compute capability " +
                             decimal(capability_ / 10, capability_ % 10) + ", and 8.0 is needed");
  }
  check(driver_.cuDevicePrimaryCtxRetain(&context_, handle_), "opening the GPU");
}

Device::~Device() {
  if (const Current current(*this); module_) driver_.cuModuleUnload(module_);
  driver_.cuDevicePrimaryCtxRelease_v2(handle_);
}

void Device::check(int result, const char* doing) const {
  if (result == 0) return;
  if (result == kOutOfMemory) throw std::bad_alloc();
  const char* cause = nullptr;
  driver_.cuGetErrorString(result, &cause);
  throw std::runtime_error(std::string("the NVIDIA driver failed in ") + doing + ": " +
                           (cause ? cause : "error " + std::to_string(result)));
}

size_t Device::free_memory() const {
  const Current current(*this);
  size_t free = 0, total = 0;
  check(driver_.cuMemGetInfo_v2(&free, &total), "measuring memory");
  return free;
}

void Device::load(const void* cubin) {
  const Current current(*this);
  check(driver_.cuModuleLoadData(&module_, cubin), "loading the kernels");
}

std::vector<std::string> Device::kernels_used() const {
  std::vector<std::string> names;
  for (const auto& [name, kernel] : kernels_) names.emplace_back(name);
  return names;
}

Memory Device::allocate(size_t bytes) {
  if (bytes == 0) return nullptr;
  const Current current(*this);
  Address address = 0;
  check(driver_.cuMemAlloc_v2(&address, bytes), "allocating");
  return {reinterpret_cast<std::byte*>(address), [self = shared_from_this(), address](std::byte*) {
            const Current current(*self);
            // A kernel may still use it, and the driver does not promise to wait.
            self->driver_.cuStreamSynchronize(nullptr);
            self->driver_.cuMemFree_v2(address);
          }};
}

Memory Device::take_from_slab(size_t bytes) {
  // The driver packs small blocks itself, and loses little on large ones.
  if (bytes < kSlab / 256 || bytes > kSlab / 16) return allocate(bytes);
  Memory slab = slab_.lock();
  if (!slab || slab_used_ + bytes > kSlab) slab_ = slab = allocate(kSlab), slab_used_ = 0;
  const Memory taken(slab, slab.get() + slab_used_);
  slab_used_ += round_up(bytes, kAlignment);
  return taken;
}

void Device::upload(void* to, const void* from, size_t bytes) const {
  const Current current(*this);
  if (bytes) check(driver_.cuMemcpyHtoD_v2(Address(to), from, bytes), "a kernel or a copy");
}

void Device::copy_to_host(void* to, const void* from, size_t bytes) const {
  const Current current(*this);
  if (bytes) check(driver_.cuMemcpyDtoH_v2(to, Address(from), bytes), "a kernel or a copy");
}

void Device::launch(const char* name, Grid grid, int threads, const void* job) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  const Current current(*this);
  CUfunc_st*& kernel = kernels_[name];
  if (!kernel) check(driver_.cuModuleGetFunction(&kernel, module_, name), name);
  void* arguments[] = {const_cast<void*>(job)};
  check(driver_.cuLaunchKernel(kernel, grid.x, grid.y, grid.z, threads, 1, 1, 0, nullptr, arguments,
                               nullptr),
        name);
}

std::byte* Scratch::reserve_bytes(size_t bytes) {
  if (bytes > size_) {
    // Growing waits for the device, so it should be rare.
    const size_t size = std::max(bytes, size_ + size_ / 4);
    release();
    memory_ = device_->allocate(size), size_ = size;
  }
  return memory_.get();
}

const float* Constants::operator()(const std::vector<float>& values) {
  if (values.empty()) return nullptr;
  Memory& copy = copies_[values.data()];
  if (!copy) {
    copy = device_.allocate(values.size() * sizeof(float));
    device_.upload(copy.get(), values.data(), values.size() * sizeof(float));
  }
  return reinterpret_cast<const float*>(copy.get());
}

}  // namespace logitd::cuda
