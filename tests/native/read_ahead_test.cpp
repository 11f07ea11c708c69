#include "read_ahead.h"

#include "check.h"

namespace {

using namespace logitd;

size_t bites_of_all_workers(const ReadAhead& ahead, int threads) {
  size_t bites = 0;
  for (int worker = 0; worker + 1 < threads; ++worker) {
    for (ReadAhead::Reader reader(ahead, worker, threads); reader.read_some();) ++bites;
  }
  return bites;
}

// Nothing is mapped at these addresses, as when a model has just been closed.
TEST(workers_share_what_is_read_ahead_and_stop_at_the_limit) {
  const Extent extents[] = {{4096, 1 << 16}, {0, 1 << 18}, {8192, size_t(1) << 32}};
  ReadAhead ahead;
  CHECK(bites_of_all_workers(ahead, 2) == 0);
  for (int threads : {2, 3, 8}) {
    ahead.expect(extents, 2);
    CHECK(bites_of_all_workers(ahead, threads) * ReadAhead::kBite == 5 << 16);
    ahead.expect(extents, 3);
    CHECK(bites_of_all_workers(ahead, threads) * ReadAhead::kBite == ReadAhead::kMostBytes);
  }
}

}  // namespace
