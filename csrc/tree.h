#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace logitd {

// A trie of tokens with a fixed number of nodes. A node's number is its slot in the cache.
//
// The nodes form one list by last use, in which a child is always older than its parent, so the
// oldest node is a leaf and can be evicted. Paths that the current batch uses are held: they sit
// at the new end of the list and are safe until `release`.
//
// Paths in different namespaces share the room, and no node. A namespace is any number below 2^62,
// and takes no memory of its own.
class Tree {
 public:
  explicit Tree(int capacity);

  int capacity() const { return capacity_; }
  int size() const { return size_; }
  int held() const { return held_; }

  struct Match {
    int cached;  // leading tokens that have nodes
    int held;    // those of them that are held already
  };
  Match match(const int32_t* tokens, int length, int64_t space = 0) const;

  // Holds the path as far as it is cached, and adds up to `limit` nodes to it, evicting what is
  // not held. Appends the path's slots, and returns how many of them were cached.
  int extend(const int32_t* tokens, int length, int limit, std::vector<int32_t>& slots,
             int64_t space = 0);
  void release();

  // The tokens that most recently followed a node.
  std::vector<int32_t> continuation(int slot, int limit) const;

  // Throws if any invariant is broken.
  void check() const;

 private:
  static constexpr int32_t kNone = -1;

  struct Node {
    int64_t parent;  // for a path's first node, the root's number plus the namespace
    int32_t token, last_child, next_in_bucket, older, newer;
    uint64_t held_in;
  };

  int32_t root() const { return capacity_; }
  int64_t root_of(int64_t space) const;
  int32_t slot_of(int64_t parent) const { return parent < root() ? int32_t(parent) : root(); }
  size_t bucket(int64_t parent, int32_t token) const;
  int32_t child(int64_t parent, int32_t token) const;
  int32_t add(int64_t parent, int32_t token);
  int32_t evict();
  void unlink(int32_t node);
  void link_before_parent(int32_t node);

  int capacity_, size_ = 0, held_ = 0;
  uint64_t batch_ = 1;
  std::vector<Node> nodes_;  // then the root, which closes the list into a ring
  std::vector<int32_t> buckets_;
};

}  // namespace logitd
