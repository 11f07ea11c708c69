#include "attention.h"

#include <algorithm>

namespace logitd {

void Attention::plan(const std::vector<Segment>& segments) {
  plan_.make(segments, heads_, {kTaskQueries, span_step_, kOffsetsPadding, pool_.threads()});
  offsets_.resize(plan_.slots.size());
  for (size_t i = 0; i < offsets_.size(); ++i) offsets_[i] = cache_.offset(plan_.slots[i]);
  int most_rows = 0;
  for (const Bundle& bundle : plan_.bundles) most_rows = std::max(most_rows, bundle.rows);
  reserve(most_rows, *std::max_element(plan_.lengths.begin(), plan_.lengths.end()));
}

}  // namespace logitd
