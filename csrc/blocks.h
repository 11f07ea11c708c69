// Reads block formats, and repacks them as kernels/formats.h describes.
#pragma once

#include <vector>

#include "kernels/formats.h"

namespace logitd {

std::vector<WeightFormat> block_formats();
const char* name_of(WeightFormat quantised);

// The grids of IQ1 to IQ3 are ggml's, and come from the `gguf` package. `ranks` has each code of
// each run, as its place among the grid's values. Only the first call for a format counts.
void set_grid(WeightFormat quantised, const std::vector<uint8_t>& ranks);

// Throws unless rows of this depth can be in the format.
void check_rows(WeightFormat format, int depth);

// The bytes that a file takes for a row of `depth` weights.
size_t stored_bytes(WeightFormat quantised, int depth);

// Makes such a row one output of a panel.
void pack_blocks(WeightFormat quantised, const std::byte* row, int depth, std::byte* panel,
                 int lane);

}  // namespace logitd
