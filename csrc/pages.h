#pragma once

#include <cstddef>

namespace logitd {

// Zeroed, page-aligned memory that takes up room only once it is touched.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);
  Pages(Pages&& other) noexcept { swap(other); }
  Pages& operator=(Pages&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Pages();

  std::byte* bytes() const { return data_; }
  float* floats() const { return reinterpret_cast<float*>(data_); }

  // At least `count` floats. What they held is lost if that takes more room.
  float* reserve_floats(size_t count);

 private:
  void swap(Pages& other) noexcept;

  std::byte* data_ = nullptr;
  size_t size_ = 0;
};

}  // namespace logitd
