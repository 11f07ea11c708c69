// Just enough of a test framework to need no Python, so that the tests can run under a sanitizer
// or an emulator.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <vector>

struct Test {
  const char* name;
  void (*run)();
};

inline std::vector<Test> all_tests;
// Multiplies the repeats of the tests that look for races.
inline int effort = 1;

#define TEST(name)                                                             \
  static void name();                                                          \
  static const bool name##_added = (all_tests.push_back({#name, name}), true); \
  static void name()

inline void check_at(bool holds, const char* file, int line, const char* condition) {
  if (holds) return;
  std::fprintf(stderr, "%s:%d: %s\n", file, line, condition);
  std::abort();
}

#define CHECK(condition) check_at(condition, __FILE__, __LINE__, #condition)
