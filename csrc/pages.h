#pragma once

#include <cstddef>
#include <memory>

namespace logitd {

constexpr size_t kHugePage = 2 << 20;

// Zeroed memory that takes up room only once it is touched. It begins at a page, and at a huge
// page if it can fill one.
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
  // Makes a range that is still zero take up its room now. It may run past the end.
  void touch(size_t begin, size_t bytes);

 private:
  void swap(Pages& other) noexcept;

  std::byte *mapping_ = nullptr, *data_ = nullptr;
  size_t size_ = 0;
};

// Zeroed memory. A small block follows the one that this thread took last, so that they share huge
// pages, and a slab of such neighbours is given back when the last of them goes.
std::shared_ptr<std::byte> take_from_slab(size_t bytes);

}  // namespace logitd
