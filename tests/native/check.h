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

#define TEST(name)                                                           \
  static void name();                                                        \
  static const bool name##_added = (all_tests.push_back({#name, name}), true); \
  static void name()

#define CHECK(condition)                                                           \
  ((condition) ? void()                                                            \
               : (std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition), std::abort()))
