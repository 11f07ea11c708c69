#include "pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

#include "kernels/kernels.h"

namespace logitd {
namespace {

constexpr size_t kSmallPage = 4096;

}  // namespace

#ifdef __SANITIZE_ADDRESS__
// AddressSanitizer watches the bounds of the heap's blocks, and not those of a mapping.
Pages::Pages(size_t bytes) : data_(new std::byte[bytes]()), size_(bytes) {}
Pages::~Pages() { delete[] data_; }
constexpr size_t kSpareQuarters = 0, kSlabBytes = 0;
#else
static size_t room_to_align(size_t bytes) { return bytes < kHugePage ? 0 : kHugePage; }

Pages::Pages(size_t bytes) : size_(bytes ? bytes : 1) {
  const size_t spare = room_to_align(size_);
  void* mapping =
      mmap(nullptr, size_ + spare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  data_ = mapping_ = static_cast<std::byte*>(mapping);
  const auto address = reinterpret_cast<uintptr_t>(mapping);
  if (spare) data_ += round_up(address, kHugePage) - address;
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);
#endif
}

Pages::~Pages() {
  if (mapping_) munmap(mapping_, size_ + room_to_align(size_));
}

constexpr size_t kSpareQuarters = 1, kSlabBytes = 64 * kHugePage;
#endif

float* Pages::reserve_floats(size_t count) {
  const size_t bytes = count * sizeof(float);
  if (bytes > size_) *this = Pages(bytes + bytes / 4 * kSpareQuarters);
  return floats();
}

void Pages::touch(size_t begin, size_t bytes) {
  const size_t end = std::min(begin + bytes, size_);
  for (size_t at = begin; at < end; at += kSmallPage) data_[at] = std::byte{};
}

void Pages::swap(Pages& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
}

std::shared_ptr<std::byte> take_from_slab(size_t bytes) {
  if (bytes >= kSlabBytes / 8) {
    const auto own = std::make_shared<Pages>(bytes);
    return {own, own->bytes()};
  }
  thread_local std::weak_ptr<Pages> latest;
  thread_local size_t taken;
  std::shared_ptr<Pages> slab = latest.lock();
  if (!slab || taken + bytes > kSlabBytes) {
    latest = slab = std::make_shared<Pages>(kSlabBytes);
    taken = 0;
  }
  std::byte* block = slab->bytes() + taken;
  taken += round_up(bytes, kSmallPage);
  return {slab, block};
}

}  // namespace logitd
