#include "tree.h"

#include <stdexcept>

namespace logitd {

Tree::Tree(int capacity) : capacity_(capacity) {
  if (capacity < 1) throw std::invalid_argument("a tree needs room for a node");
  nodes_.resize(size_t(capacity) + 1);
  nodes_[root()] = {kNone, 0, kNone, kNone, root(), root(), 0};
  buckets_.assign(capacity, kNone);
}

int64_t Tree::root_of(int64_t space) const {
  if (space < 0 || space >= int64_t(1) << 62) throw std::out_of_range("no such namespace");
  return root() + space;
}

size_t Tree::bucket(int64_t parent, int32_t token) const {
  uint64_t hash = (uint64_t(parent) ^ uint64_t(token) << 32) * 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 32) * 0x9E3779B97F4A7C15;
  return (hash >> 32) * buckets_.size() >> 32;
}

int32_t Tree::child(int64_t parent, int32_t token) const {
  int32_t node = nodes_[slot_of(parent)].last_child;
  if (node != kNone && nodes_[node].parent == parent && nodes_[node].token == token) return node;
  node = buckets_[bucket(parent, token)];
  while (node != kNone && (nodes_[node].parent != parent || nodes_[node].token != token)) {
    node = nodes_[node].next_in_bucket;
  }
  return node;
}

Tree::Match Tree::match(const int32_t* tokens, int length, int64_t space) const {
  Match found{0, 0};
  for (int64_t node = root_of(space); found.cached < length; ++found.cached) {
    node = child(node, tokens[found.cached]);
    if (node == kNone) break;
    found.held += nodes_[node].held_in == batch_;
  }
  return found;
}

int Tree::extend(const int32_t* tokens, int length, int limit, std::vector<int32_t>& slots,
                 int64_t space) {
  int cached = 0;
  int64_t parent = root_of(space);
  for (int i = 0; i < length; ++i) {
    int32_t node = cached == i ? child(parent, tokens[i]) : kNone;
    if (node != kNone) {
      ++cached;
    } else if (i - cached < limit && held_ < capacity_) {
      node = add(parent, tokens[i]);
    } else {
      break;
    }
    if (nodes_[node].held_in != batch_) {
      if (i < cached) unlink(node);
      link_before_parent(node);
      nodes_[node].held_in = batch_;
      ++held_;
    }
    nodes_[slot_of(parent)].last_child = node;
    slots.push_back(node);
    parent = node;
  }
  return cached;
}

void Tree::release() {
  ++batch_;
  held_ = 0;
}

int32_t Tree::add(int64_t parent, int32_t token) {
  const int32_t node = size_ < capacity_ ? size_++ : evict();
  int32_t& first = buckets_[bucket(parent, token)];
  nodes_[node] = {parent, token, kNone, first, kNone, kNone, 0};
  return first = node;
}

int32_t Tree::evict() {
  const int32_t oldest = nodes_[root()].newer;
  const Node& node = nodes_[oldest];
  unlink(oldest);
  Node& parent = nodes_[slot_of(node.parent)];
  if (parent.last_child == oldest) parent.last_child = kNone;
  int32_t* link = &buckets_[bucket(node.parent, node.token)];
  while (*link != oldest) link = &nodes_[*link].next_in_bucket;
  *link = node.next_in_bucket;
  return oldest;
}

void Tree::unlink(int32_t node) {
  nodes_[nodes_[node].older].newer = nodes_[node].newer;
  nodes_[nodes_[node].newer].older = nodes_[node].older;
}

void Tree::link_before_parent(int32_t node) {
  const int32_t above = slot_of(nodes_[node].parent);
  Node& parent = nodes_[above];
  nodes_[node].older = parent.older;
  nodes_[node].newer = above;
  nodes_[parent.older].newer = node;
  parent.older = node;
}

std::vector<int32_t> Tree::continuation(int slot, int limit) const {
  if (slot < 0 || slot >= size_) throw std::out_of_range("no such node");
  std::vector<int32_t> tokens;
  while (int(tokens.size()) < limit && (slot = nodes_[slot].last_child) != kNone) {
    tokens.push_back(nodes_[slot].token);
  }
  return tokens;
}

void Tree::check() const {
  auto expect = [](bool holds, const char* what) {
    if (!holds) throw std::logic_error(what);
  };
  std::vector<bool> seen(nodes_.size());
  seen[root()] = true;
  int count = 0;
  for (int32_t at = nodes_[root()].older; at != root(); at = nodes_[at].older, ++count) {
    const Node& node = nodes_[at];
    expect(!seen[at] && nodes_[node.newer].older == at, "the list is broken");
    expect(seen[slot_of(node.parent)], "a node is newer than its parent");
    expect((node.held_in == batch_) == (count < held_), "the held nodes are not the newest");
    expect(child(node.parent, node.token) == at, "a node cannot be found");
    expect(node.last_child == kNone || nodes_[node.last_child].parent == at, "a stale child");
    seen[at] = true;
  }
  expect(count == size_, "a node is missing from the list");
}

}  // namespace logitd
