#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/formats.h"

namespace logitd {

// A table that stays in its files, since a token looks up only a few of its rows. The system keeps
// those in use in its page cache, so the table may be larger than memory.
class MappedTable {
 public:
  MappedTable(int depth, WeightFormat format);
  // A table of bytes, of which each stands for one of 256 values.
  MappedTable(int depth, std::vector<float> values);

  // Appends rows that lie one after another in a file.
  void add(const std::string& path, size_t offset, int rows);

  int rows() const { return rows_; }
  int depth() const { return depth_; }
  // Widens a row exactly, whatever the dtype.
  void read_row(int row, float* out) const;

 private:
  struct Shard {
    int first;
    std::shared_ptr<const std::byte> data;
  };

  int depth_, rows_ = 0;
  WeightFormat format_ = WeightFormat::Float32;
  std::vector<float> values_;
  size_t row_bytes_;
  std::vector<Shard> shards_;
};

}  // namespace logitd
