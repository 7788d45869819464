#include "support/check.hpp"

#include "support/matchers.hpp"

namespace cohort::test {

Ended run_check(const std::string& backend, int ranks, const Words& more) {
  Words command{program("cohort"), "check", backend, "-n", std::to_string(ranks)};
  command.insert(command.end(), more.begin(), more.end());
  const Environment environment{{"COHORT_PLUGIN_PATH", test_plugins()},
                                {"COHORT_STARTUP_TIMEOUT", "60"}};
  return run_command(command, environment, std::chrono::seconds(170));
}

void expect_passed(const Ended& ended, const std::string& backend, int ranks) {
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr(backend + " with " + std::to_string(ranks) + " rank"));
  EXPECT_THAT(ended.output, testing::EndsWith(": passed\n"));
  EXPECT_THAT(ended.output, Not(HasSubstr("not run")));
  EXPECT_EQ(occurrences(ended.output, "unsupported"), backend == "template" ? 3 : 0);
}

}  // namespace cohort::test
