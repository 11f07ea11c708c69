// Holds every build that this processor runs against the plain one, kernel by kernel.
#include "blocks.h"
#include "check.h"
#include "isa.h"
#include "trial.h"

namespace {

using namespace logitd;

template <class Work>
void check_builds_agree(const Work& work) {
  std::vector<const Kernels*> builds = supported_builds();
  Trial plain(*builds.back());
  builds.pop_back();
  work(plain);
  for (const Kernels* build : builds) {
    Trial trial(*build);
    work(trial);
    CHECK(trial.same_bits(plain));
  }
}

// Every height of tile, each way of taking panels abreast and leaving some over, and two chains.
// Fewer at the least effort, where the code is not optimised.
void check_products(WeightFormat format, int short_depth, int long_depth) {
  const auto check = [&](Trial::Shape shape) {
    check_builds_agree([&](Trial& trial) {
      for (Dtype dtype : {Dtype::Float32, Dtype::BFloat16}) trial.multiply(format, dtype, shape);
    });
  };
  check({1, short_depth, 3, 2}), check({7, short_depth, 1});
  if (effort == 1) return;
  for (int rows : {1, 2, 3, 4, 5, 6, 7, 9, 23}) {
    for (int panels : {1, 2, 7}) check({rows, short_depth, panels, 1 + rows % 2});
  }
  for (int rows : {1, 3, 6, 11}) check({rows, long_depth, 5});
}

TEST(builds_agree_on_products_of_floats) {
  for (auto format : {WeightFormat::Float32, WeightFormat::Float16, WeightFormat::BFloat16}) {
    check_products(format, 1, 770);
    check_products(format, 19, 1541);
  }
}

TEST(builds_agree_on_products_of_blocks) {
  for (WeightFormat format : block_formats()) {
    const int block = layout_of(format).block;
    check_products(format, block, kBlockChain + block);
  }
}

void check_integer_products(WeightFormat format, int short_depth, int long_depth) {
  const auto check = [&](Trial::Shape shape, int codes = -1) {
    check_builds_agree([&](Trial& trial) {
      for (Dtype dtype : {Dtype::Int8, Dtype::Int16}) {
        trial.multiply_integers(format, dtype, shape, codes);
      }
    });
  };
  check({1, short_depth, 3, 2}), check({7, short_depth, 1});
  if (effort == 1) return;
  for (int rows : {1, 2, 3, 4, 5, 6, 9}) check({rows, short_depth, 5, 1 + rows % 2});
  for (int rows : {1, 7}) check({rows, long_depth, 2});
  // The lowest and the highest code of each width, where a narrow sum would overflow.
  for (int codes : {0x00, 0x55, 0x77, 0x7f, 0x80, 0x88, 0xaa, 0xff}) {
    if (is_quantised(format)) check({2, short_depth, 2}, codes);
  }
}

TEST(builds_agree_on_integer_products) {
  check_integer_products(WeightFormat::Float32, 1, 256 + 192);
  check_integer_products(WeightFormat::Float16, 45, 512 + 128);
  check_integer_products(WeightFormat::BFloat16, 64, 256 + 70);
  for (WeightFormat format : block_formats()) {
    const int block = layout_of(format).block;
    if (!has_float_codes(format)) check_integer_products(format, block, kBlockChain + block);
  }
}

// Builds differ in how many queries they take as few.
TEST(builds_agree_on_integer_attention) {
  for (int rows = 1; rows < 18; rows += effort == 1 ? 8 : 1) {
    check_builds_agree([&](Trial& trial) {
      trial.attend_integers(rows, 1, 7, 135, rows % 2 * 70);
      trial.attend_integers(rows, 3, rows % 2 ? 64 : 40, 20 + rows, rows % 3 * 5);
    });
  }
}

TEST(builds_agree_on_what_is_flushed) {
  for (int rows : {1, 3, 6, 23}) {
    check_builds_agree([&](Trial& trial) {
      trial.multiply(WeightFormat::BFloat16, Dtype::BFloat16, {rows, 7, 5}, Trial::kNearDenormal);
      trial.multiply(WeightFormat::Q4_1, Dtype::BFloat16, {rows, kSlab, 2}, Trial::kNearDenormal);
    });
  }
  check_builds_agree([](Trial& trial) { trial.least_normal_sums(); });
}

TEST(builds_agree_on_rows_of_any_length) {
  for (int n = 1; n < 300; n += n < 50 || n > 250 ? 1 : 67) {
    check_builds_agree([&](Trial& trial) {
      trial.row_functions(n);
      trial.delta_step(1 + n % 7, 1 + n % kDeltaColumns);
    });
  }
}

TEST(a_build_that_differs_is_passed_over) {
  const std::vector<const Kernels*> builds = supported_builds();
  for (const Kernels* build : builds) CHECK(passes_self_test(*build));
  Kernels wrong = *builds.front();
  wrong.name = "wrong", wrong.has_bfloat16_instructions = false;
  wrong.multiply = [](const Multiply& job) {
    supported_builds().front()->multiply(job);
    job.out[0] *= 1.0000002f;
  };
  for (const char* wanted : {"", "wrong"}) {
    const ChosenBuild choice = choose_build({&wrong, builds.back()}, wanted);
    CHECK(choice.build == builds.back() && choice.rejected == std::vector<std::string>{"wrong"});
  }
}

}  // namespace
