// Reads block formats, and repacks them as kernels/formats.h describes.
#pragma once

#include <vector>

#include "kernels/formats.h"

namespace logitd {

std::vector<WeightFormat> block_formats();
const char* name_of(WeightFormat quantised);

// The bytes that a file takes for a row of `depth` weights.
size_t stored_bytes(WeightFormat quantised, int depth);

// Makes such a row one output of a panel.
void pack_blocks(WeightFormat quantised, const std::byte* row, int depth, std::byte* panel,
                 int lane);

}  // namespace logitd
