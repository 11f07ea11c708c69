#include "mapped_table.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "blocks.h"
#include "matrix.h"
#include "require.h"

namespace logitd {

MappedTable::MappedTable(int depth, WeightFormat format)
    : depth_(depth), format_(format), row_bytes_(stored_row_bytes(format, depth)) {
  check_rows(format, depth);
}

MappedTable::MappedTable(int depth, std::vector<float> values)
    : depth_(depth), values_(std::move(values)), row_bytes_(depth) {
  require(depth > 0 && values_.size() == 256, "a table of bytes needs a value for each");
}

void MappedTable::add(const std::string& path, size_t offset, int rows) {
  require(0 < rows && rows <= INT32_MAX - rows_, "a table has too few or too many rows");
  const size_t skipped = offset % size_t(sysconf(_SC_PAGESIZE));
  const size_t bytes = skipped + rows * row_bytes_;
  const int file = open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (file < 0) throw std::system_error(errno, std::generic_category(), path);
  const bool is_whole = lseek(file, 0, SEEK_END) >= off_t(offset - skipped + bytes);
  void* mapping = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, file, off_t(offset - skipped));
  const int error = errno;
  close(file);
  if (mapping == MAP_FAILED) throw std::system_error(error, std::generic_category(), path);
  const std::shared_ptr<void> owner(mapping, [bytes](void* start) { munmap(start, bytes); });
  require(is_whole, "a table's file ends before its rows do");
  madvise(mapping, bytes, MADV_RANDOM);
  shards_.push_back({rows_, {owner, static_cast<const std::byte*>(mapping) + skipped}});
  rows_ += rows;
}

void MappedTable::read_row(int row, float* out) const {
  const auto begun = [row](const Shard& shard) { return shard.first <= row; };
  const Shard& shard = std::partition_point(shards_.begin(), shards_.end(), begun)[-1];
  const std::byte* from = shard.data.get() + (row - shard.first) * row_bytes_;
  if (values_.empty()) return widen_stored_row(from, format_, depth_, out);
  for (int i = 0; i < depth_; ++i) out[i] = values_[size_t(from[i])];
}

}  // namespace logitd
