#pragma once

#include "vec.h"

namespace logitd {
namespace {

// Cuts rows into tiles of nearly equal height, since a short tile leaves the multipliers idle.
struct RowTiles {
  explicit RowTiles(int rows, int tallest = kTileRows)
      : count((rows + tallest - 1) / tallest), least(rows / count), taller(rows % count) {}
  int first(int tile) const { return tile * least + lesser(tile, taller); }
  int height(int tile) const { return least + (tile < taller); }
  int count, least, taller;
};

}  // namespace
}  // namespace logitd
