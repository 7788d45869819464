// The results of every operation on the opencl backend: `cohort check`, and random programs.
#include <numeric>

#include "check/device_memory.hpp"
#include "opencl/on_pocl.hpp"
#include "support/check.hpp"
#include "support/random_programs.hpp"

namespace cohort::test {
namespace {

TEST(OpenclCheck, PassesOnTwoRanks) {
  const Ended ended = run_check("opencl", 2, {"--device"});
  expect_passed(ended, "opencl", 2);
  EXPECT_THAT(
      ended.output,
      AllOf(ContainsRegex("all_to_all_v +native"), ContainsRegex("special_values +passed\n"),
            ContainsRegex("abort +passed"), ContainsRegex("dead_rank +passed")));
}

TEST(OpenclCheck, PassesOnOneRank) {
  expect_passed(run_check("opencl", 1, {"--device"}), "opencl", 1);
}

TEST(OpenclCheck, PassesOnThreeRanks) {
  expect_passed(run_check("opencl", 3, {"--device"}), "opencl", 3);
}

TEST(OpenclCheck, PassesOnCoresFallbacks) {
  expect_passed(run_check("opencl", 2, {"--device", "--fallbacks"}), "opencl", 2);
}

TEST(OpenclCheck, PassesWithHostBuffers) { expect_passed(run_check("opencl", 2), "opencl", 2); }

TEST(OpenclPrograms, AgreeWithTheModel) {
  for (int turn = 0; turn < 4; ++turn) {
    // --gtest_repeat tries further programs.
    static std::uint64_t seed = 0;
    SCOPED_TRACE(++seed);
    Program program(120);
    std::iota(program.begin(), program.end(), seed << 32U);
    const auto run = [&](int) {
      const auto memory = check::make_device_memory();
      Interpreter(*memory).run(program);
    };
    on_ranks("opencl", 2 + static_cast<int>(seed % 3), run,
             {.settings = {{"checks", turn == 3 ? "off" : "on"}}});
  }
}

}  // namespace
}  // namespace cohort::test
