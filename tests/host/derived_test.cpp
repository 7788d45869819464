// The operations that core derives from a backend's mandatory ones, as `cohort check` judges them.
#include "support/check.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

class Fallbacks : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Fallbacks, testing::ValuesIn(backends()), backend_name);

TEST_P(Fallbacks, HoldWhenForced) {
  const Ended ended = run_check(GetParam(), 3, {"--fallbacks"});
  expect_passed(ended, GetParam(), 3);
  EXPECT_THAT(ended.output, ContainsRegex("all_reduce +native"));
  EXPECT_THAT(ended.output, ContainsRegex("broadcast +derived"));
  EXPECT_THAT(ended.output, ContainsRegex("all_to_all_v +derived"));
}

}  // namespace
}  // namespace cohort::test
