#include "tree.h"

#include <random>

#include "check.h"

namespace {

TEST(a_slot_holds_the_prefix_that_was_last_put_there) {
  std::mt19937 random(1);
  for (int capacity : {1, 2, 7, 40}) {
    logitd::Tree tree(capacity);
    std::vector<std::vector<int32_t>> contents(capacity);
    for (int round = 0; round < 300 * effort; ++round) {
      std::vector<int32_t> path(1 + random() % 9), slots;
      for (int32_t& token : path) token = random() % 3;
      const int space = random() % 3;
      const int known = tree.match(path.data(), int(path.size()), space).cached;
      CHECK(tree.extend(path.data(), int(path.size()), random() % 9, slots, space) == known);
      for (int i = 0; i < int(slots.size()); ++i) {
        std::vector<int32_t> prefix(path.begin(), path.begin() + i + 1);
        prefix.push_back(space);
        CHECK(i >= known || contents[slots[i]] == prefix);
        contents[slots[i]] = prefix;
      }
      if (slots.size() > 1) CHECK(tree.continuation(slots[0], 1).at(0) == path[1]);
      tree.check();
      if (random() % 3 == 0) tree.release();
    }
  }
}

}  // namespace
