// The calls that we make of NVIDIA's driver, which is loaded at run time. So the build needs no
// toolkit. A test holds these names, types and numbers against NVIDIA's cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUfunc_st;
struct CUmod_st;
struct CUstream_st;

namespace logitd::cuda {

using Address = unsigned long long;

constexpr int kOutOfMemory = 2;
constexpr int kMultiprocessors = 16, kMajorCapability = 75, kMinorCapability = 76;

// Each returns 0, or the number of an error. An enum of cuda.h is an int here.
#define LOGITD_DRIVER_CALLS(X)                                                                  \
  X(cuGetErrorString, int, const char**)                                                        \
  X(cuDriverGetVersion, int*)                                                                   \
  X(cuInit, unsigned)                                                                           \
  X(cuDeviceGetCount, int*)                                                                     \
  X(cuDeviceGet, int*, int)                                                                     \
  X(cuDeviceGetName, char*, int, int)                                                           \
  X(cuDeviceGetAttribute, int*, int, int)                                                       \
  X(cuDevicePrimaryCtxRetain, CUctx_st**, int)                                                  \
  X(cuDevicePrimaryCtxRelease_v2, int)                                                          \
  X(cuCtxPushCurrent_v2, CUctx_st*)                                                             \
  X(cuCtxPopCurrent_v2, CUctx_st**)                                                             \
  X(cuStreamSynchronize, CUstream_st*)                                                          \
  X(cuModuleLoadData, CUmod_st**, const void*)                                                  \
  X(cuModuleUnload, CUmod_st*)                                                                  \
  X(cuModuleGetFunction, CUfunc_st**, CUmod_st*, const char*)                                   \
  X(cuLaunchKernel, CUfunc_st*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,     \
    unsigned, CUstream_st*, void**, void**)                                                     \
  X(cuMemGetInfo_v2, size_t*, size_t*)                                                          \
  X(cuMemAlloc_v2, logitd::cuda::Address*, size_t)                                              \
  X(cuMemFree_v2, logitd::cuda::Address)                                                        \
  X(cuMemcpyHtoD_v2, logitd::cuda::Address, const void*, size_t)                                \
  X(cuMemcpyDtoH_v2, void*, logitd::cuda::Address, size_t)

struct Driver {
#define LOGITD_MEMBER(name, ...) int (*name)(__VA_ARGS__) = nullptr;
  LOGITD_DRIVER_CALLS(LOGITD_MEMBER)
#undef LOGITD_MEMBER
};

}  // namespace logitd::cuda
