#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "driver.h"
#include "jobs.h"

namespace logitd::cuda {

// In the device's memory.
using Memory = std::shared_ptr<std::byte>;

struct Grid {
  int x, y = 1, z = 1;
};

// One GPU, with the kernels loaded. All work goes to its default stream, and so runs in order. A
// launch does not wait, and a copy waits for what came before it.
//
// A full device throws `std::bad_alloc`, and any other failure `std::runtime_error`.
class Device : public std::enable_shared_from_this<Device> {
 public:
  // `library` is the driver's.
  Device(const std::string& library, int number);
  ~Device();
  Device(const Device&) = delete;

  const std::string& name() const { return name_; }
  int capability() const { return capability_; }  // 90 for 9.0
  int multiprocessors() const { return multiprocessors_; }
  size_t free_memory() const;

  void load(const void* cubin);
  // Those that have been launched.
  std::vector<std::string> kernels_used() const;

  Memory allocate(size_t bytes);
  // For weights, which are many and go together. The driver would round each up to 2 MB.
  Memory take_from_slab(size_t bytes);
  void upload(void* to, const void* from, size_t bytes) const;
  template <class T>
  void download(T* to, const T* from, size_t count) const {
    copy_to_host(to, from, count * sizeof(T));
  }

  template <class Job>
  void launch(Grid grid, const Job& job) {
    launch(Job::kName, grid, Job::kThreads, &job);
  }
  // With a thread for each column of each row.
  template <class Job>
  void launch_columns(int rows, int columns, const Job& job) {
    launch({rows, divide_up(columns, Job::kThreads)}, job);
  }

 private:
  class Current;

  void check(int result, const char* doing) const;
  void copy_to_host(void* to, const void* from, size_t bytes) const;
  void launch(const char* kernel, Grid grid, int threads, const void* job);

  Driver driver_;
  int handle_ = 0, capability_ = 0, multiprocessors_ = 0;
  std::string name_;
  CUctx_st* context_ = nullptr;
  CUmod_st* module_ = nullptr;
  std::map<std::string_view, CUfunc_st*> kernels_;
  std::weak_ptr<std::byte> slab_;
  size_t slab_used_ = 0;
};

// Room that grows as it is needed. What it held is then lost.
class Scratch {
 public:
  explicit Scratch(Device& device) : device_(&device) {}

  template <class T>
  T* reserve(size_t count) {
    return reinterpret_cast<T*>(reserve_bytes(count * sizeof(T)));
  }
  Rows rows(size_t count, size_t width) {
    return {reserve<float>(count * round_up(width, 4)), round_up(width, 4)};
  }
  template <class T>
  T* upload(const T* from, size_t count) {
    T* to = reserve<T>(count);
    device_->upload(to, from, count * sizeof(T));
    return to;
  }
  template <class T>
  T* upload(const std::vector<T>& from) {
    return upload(from.data(), from.size());
  }
  void release() { memory_ = nullptr, size_ = 0; }

 private:
  std::byte* reserve_bytes(size_t bytes);

  Device* device_;
  Memory memory_;
  size_t size_ = 0;
};

// The device's copies of a graph's short vectors. Each is made when it is first used.
class Constants {
 public:
  explicit Constants(Device& device) : device_(device) {}

  // Null if it is empty. The vector must stay where it is.
  const float* operator()(const std::vector<float>& values);

 private:
  Device& device_;
  std::map<const float*, Memory> copies_;
};

}  // namespace logitd::cuda
