#include "pages.h"

#include <sys/mman.h>

#include <new>
#include <utility>

namespace logitd {

#ifdef __SANITIZE_ADDRESS__
// AddressSanitizer watches the bounds of the heap's blocks, and not those of a mapping.
Pages::Pages(size_t bytes) : data_(new std::byte[bytes]()), size_(bytes) {}
Pages::~Pages() { delete[] data_; }
constexpr size_t kSpareQuarters = 0;
#else
Pages::Pages(size_t bytes) : size_(bytes ? bytes : 1) {
  void* data = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  madvise(data, size_, MADV_HUGEPAGE);
#endif
  data_ = static_cast<std::byte*>(data);
}

Pages::~Pages() {
  if (data_) munmap(data_, size_);
}

constexpr size_t kSpareQuarters = 1;
#endif

float* Pages::reserve_floats(size_t count) {
  const size_t bytes = count * sizeof(float);
  if (bytes > size_) *this = Pages(bytes + bytes / 4 * kSpareQuarters);
  return floats();
}

void Pages::swap(Pages& other) noexcept {
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
}

}  // namespace logitd
