// Runs every test that was linked in. The one argument, if any, is the effort.
#include "check.h"

int main(int count, char** arguments) {
  if (count > 1) effort = std::atoi(arguments[1]);
  for (const Test& test : all_tests) test.run();
  std::printf("%zu passed\n", all_tests.size());
}
