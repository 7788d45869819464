// Settings from options and from variables.
#include "settings/settings.hpp"
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

TEST(Settings, AnOptionWinsOverItsVariable) {
  const Environment environment{{"COHORT_TIMEOUT", "10m"},
                                {"COHORT_GRACE", "250ms"},
                                {"COHORT_CHECKS", "OFF"},
                                {"COHORT_NNODES", ""}};
  const detail::Settings settings = detail::resolve_settings({.timeout = 1500ms}, environment);
  EXPECT_EQ(settings.timeout, 1500ms);
  EXPECT_EQ(settings.startup_timeout, 1500ms);
  EXPECT_EQ(settings.grace, 250ms);
  EXPECT_FALSE(settings.checks);
  EXPECT_FALSE(settings.nnodes);
  EXPECT_EQ(detail::resolve_settings({}, environment).timeout, 10min);
  EXPECT_THAT(error_of([] { detail::resolve_settings({}, {{"COHORT_TIMEOUT", "5 parsecs"}}); }),
              HasSubstr("COHORT_TIMEOUT is \"5 parsecs\""));
}

TEST(Settings, TheDocsListEveryOne) {
  const std::string page = read_file(source_dir() / "docs/settings.md");
  for (const std::string& name : detail::setting_names())
    EXPECT_THAT(page, HasSubstr("| `" + name + "` |"));
}

TEST(Keepalive, TooShortANodeTimeoutIsRefused) {
  EXPECT_THAT(error_of([] { Parallel("shm", {.settings = {{"node_timeout", "500ms"}}}); }),
              HasSubstr("node_timeout is 0.5 s, but must be at least 2 s"));
}

TEST(Mistakes, AVariableThatIsNearlyRightGetsAWarning) {
  const Ended ended = run_command(fault_job("shm", "none", 0),
                                  {{"COHORT_TIMOUT", "1"}, {"COHORT_OF_A_PLUGIN", "1"}});
  EXPECT_EQ(ended.status, 0);
  EXPECT_EQ(occurrences(ended.output, "warning"), 1) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("did you mean \"COHORT_TIMEOUT\"?"));
}

}  // namespace
}  // namespace cohort::test
