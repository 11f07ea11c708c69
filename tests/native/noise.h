// Made-up numbers that are the same on every machine.
#pragma once

#include "blocks.h"
#include "distribution.h"
#include "matrix.h"

inline const bool kHasGrids = [] {
  for (logitd::WeightFormat format : logitd::block_formats()) {
    const logitd::Grid& grid = layout_of(format).grid;
    std::vector<uint8_t> ranks;
    for (int i = 0; i < grid.run << grid.index_bits; ++i) {
      ranks.push_back(int(logitd::uniform(2, i, 0) * (grid.run == 4 ? 8 : 3)));
    }
    if (grid.run) set_grid(format, ranks);
  }
  return true;
}();

struct Noise {
  uint64_t counter = 0;

  std::vector<float> numbers(int count) {
    std::vector<float> values(count);
    for (float& value : values) value = float(2 * logitd::uniform(1, counter++, 0) - 1);
    return values;
  }

  logitd::Weights matrix(int outputs, int depth, logitd::WeightFormat format,
                         logitd::Numerics numerics = {}) {
    using logitd::WeightFormat;
    auto weights = std::make_shared<logitd::Matrix>(outputs, depth, format, numerics);
    if (is_quantised(format)) {
      std::vector<uint8_t> bytes;
      // Without their second bit, float16s are below 2 and MXFP4's scales are finite.
      for (float value : numbers(outputs * weights->row_elements())) {
        bytes.push_back(int(value * 128) & 0xbf);
      }
      weights->fill(0, outputs, bytes.data(), weights->row_elements(), 1);
      return weights;
    }
    const std::vector<float> full = numbers(outputs * depth);
    std::vector<uint16_t> halves;
    for (float value : full) {
      // Every float16 below a half, subnormal ones too; or bfloat16 from 1/128 to a half.
      const int size = format == WeightFormat::Float16 ? int(value * value * 0x3800)
                                                       : 0x3c00 + int(value * value * 0x300);
      halves.push_back(uint16_t(size | (value < 0) << 15));
    }
    if (format == WeightFormat::Float32) weights->fill(0, outputs, full.data(), depth, 1);
    else weights->fill(0, outputs, halves.data(), depth, 1);
    return weights;
  }
};
