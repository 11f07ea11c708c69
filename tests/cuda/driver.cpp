// A stand-in for NVIDIA's driver. It is compiled against the real cuda.h, and refuses what the
// documentation of each call forbids.
#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <type_traits>

#include "blocks.h"
#include "cuda/driver.h"

// What the tests set and read. See stand_in.py.
struct Settings {
  int version = 13000, devices = 1, capability = 90, order = 0;
  size_t memory = size_t(8) << 30, used = 0;
  char broken[32] = {};  // a kernel that loses its first block
  char faulty[32] = {};  // one that fails the driver for good
  // A burst is a run of launches with no wait among them.
  int launches = 0, bursts = 0;
} settings;

namespace {

template <class T>
using Plain = std::conditional_t<std::is_enum_v<T>, int, T>;
template <class Result, class... Arguments>
constexpr auto plain(Result (*)(Arguments...)) -> Plain<Result> (*)(Plain<Arguments>...);

#define SAME_TYPE(call, ...) \
  static_assert(std::is_same_v<decltype(plain(call)), int (*)(__VA_ARGS__)>, #call);
LOGITD_DRIVER_CALLS(SAME_TYPE)
static_assert(logitd::cuda::kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY &&
              logitd::cuda::kMultiprocessors == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT &&
              logitd::cuda::kMajorCapability == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR &&
              logitd::cuda::kMinorCapability == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);

// A context takes some memory of its own.
constexpr size_t kContextBytes = 1 << 20;

std::mutex mutex;
std::map<CUdeviceptr, size_t> allocations;
bool is_started, is_busy;
int retained;
const char* failure;
thread_local int pushed;

bool is_allocated(CUdeviceptr address, size_t bytes) {
  auto after = allocations.upper_bound(address);
  return after != allocations.begin() && address + bytes <= (--after)->first + after->second;
}

CUresult valid_if(bool is_valid) { return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE; }

CUresult copy(void* to, const void* from, CUdeviceptr on_device, size_t bytes) {
  is_busy = false;
  return valid_if(is_allocated(on_device, bytes) && std::memcpy(to, from, bytes));
}

}  // namespace

#define STARTED                         \
  const std::lock_guard lock(mutex);    \
  if (!is_started) return CUDA_ERROR_NOT_INITIALIZED
#define IN_CONTEXT                                              \
  STARTED;                                                      \
  if (!pushed || !retained) return CUDA_ERROR_INVALID_CONTEXT;  \
  if (failure) return CUDA_ERROR_LAUNCH_FAILED

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
          : error == CUDA_ERROR_LAUNCH_FAILED ? failure
                                              : nullptr;
  return valid_if(*text);
}

CUresult cuDriverGetVersion(int* version) { return *version = settings.version, CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
  if (!settings.devices) return CUDA_ERROR_NO_DEVICE;
  return is_started = true, valid_if(flags == 0);
}

CUresult cuDeviceGetCount(int* count) {
  STARTED;
  return *count = settings.devices, CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int number) {
  STARTED;
  return *device = number, valid_if(0 <= number && number < settings.devices);
}

CUresult cuDeviceGetName(char* name, int room, CUdevice) {
  STARTED;
  return valid_if(std::strncpy(name, "a stand-in", room));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  STARTED;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return *value = 1, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return *value = settings.capability / 10, CUDA_SUCCESS;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
      return *value = settings.capability % 10, CUDA_SUCCESS;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  STARTED;
  if (settings.memory < kContextBytes) return CUDA_ERROR_OUT_OF_MEMORY;
  return *context = CUcontext(&retained), ++retained, CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice) {
  STARTED;
  return valid_if(retained-- > 0);
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return valid_if(context == CUcontext(&retained) && ++pushed);
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return *context = CUcontext(&retained), valid_if(pushed-- > 0);
}

CUresult cuStreamSynchronize(CUstream stream) {
  IN_CONTEXT;
  return is_busy = false, valid_if(!stream);
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  IN_CONTEXT;
  return *module = CUmodule(&allocations), valid_if(!std::memcmp(image, "\177ELF", 4));
}

CUresult cuModuleUnload(CUmodule module) {
  IN_CONTEXT;
  return valid_if(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  IN_CONTEXT;
  *function = CUfunction(stand_in::find_kernel(name));
  return module && *function ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned threads,
                        unsigned high, unsigned deep, unsigned shared, CUstream stream,
                        void** arguments, void** extra) {
  IN_CONTEXT;
  const auto& kernel = *reinterpret_cast<stand_in::Kernel*>(function);
  const bool fits = x - 1 < (1u << 31) - 1 && y - 1 < 65535 && z - 1 < 65535;
  if (!fits || threads != kernel.threads || high * deep != 1 || shared || stream || extra) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  ++settings.launches, settings.bursts += !is_busy, is_busy = true;
  // A real launch would report a failure only later, too.
  failure = stand_in::run_grid(kernel, {x, y, z}, arguments[0], stand_in::Order(settings.order),
                               kernel.name == settings.broken);
  if (kernel.name == settings.faulty) failure = "an illegal memory access was encountered";
  return CUDA_SUCCESS;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  IN_CONTEXT;
  *total = settings.memory, *free = *total > settings.used ? *total - settings.used : 0;
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  IN_CONTEXT;
  void* memory;
  if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
  if (settings.used + bytes > settings.memory || posix_memalign(&memory, 256, bytes)) {
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  // As a float this is not a number, so that whatever relies on it shows.
  std::memset(memory, 0xff, bytes);
  settings.used += allocations[*address = CUdeviceptr(memory)] = bytes;
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  IN_CONTEXT;
  if (!allocations.count(address)) return CUDA_ERROR_INVALID_VALUE;
  settings.used -= allocations.extract(address).mapped();
  return std::free(reinterpret_cast<void*>(address)), CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t bytes) {
  IN_CONTEXT;
  return copy(reinterpret_cast<void*>(to), from, to, bytes);
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t bytes) {
  IN_CONTEXT;
  return copy(to, reinterpret_cast<void*>(from), from, bytes);
}
