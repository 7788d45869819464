// What the rows `abort` and `dead_rank` of `cohort check` say of plugins whose calls only `abort`
// can end.
#include <list>

#include "support/check.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

struct AbortCase {
  std::string plugin;
  std::string row;
  int status;
  std::string verdict;
};

// Most of these wait seconds for core to end a process, so they run side by side.
TEST(AbortRows, TellAWorkingAbortFromAMissingAndABrokenOne) {
  const std::string left = "failed: abort left rank 0 in the call, so core ended the process";
  const std::vector<AbortCase> cases{
      {"good_abort", "abort", 0, "passed"},
      {"good_abort", "dead_rank", 0, "passed"},
      {"no_abort", "abort", 0, "core ended the process; the backend has no abort"},
      {"no_abort", "dead_rank", 0, "core ended the process; the backend has no abort"},
      {"old_idle_abort", "abort", 0, "core ended the process; the backend, built for release 1.0"},
      {"idle_abort", "abort", 1, left},
      {"idle_abort", "dead_rank", 1, left},
      {"crashing_abort", "abort", 1, "failed: rank 0 crashed or exited in the call"},
      {"stuck_abort", "abort", 1, "failed: rank 0 hung in the call"}};
  std::list<Process> checks;
  for (const AbortCase& one : cases) {
    const std::string timeout = one.plugin == "stuck_abort" ? "2" : "30";
    checks.emplace_back(Words{program("cohort"), "check", one.plugin, "-n", "2", "--only", one.row,
                              "--timeout", timeout},
                        Environment{{"COHORT_PLUGIN_PATH", test_plugins()},
                                    {"COHORT_STARTUP_TIMEOUT", "60"},
                                    {"COHORT_ABORT_TIMEOUT", "0.1"}});
  }
  for (const AbortCase& one : cases) {
    const Ended ended = checks.front().wait();
    checks.pop_front();
    EXPECT_EQ(ended.status, one.status) << ended.output;
    EXPECT_EQ(ended.survivors, 0) << one.plugin;
    EXPECT_THAT(ended.output, ContainsRegex("(^|\n)" + one.row + " +" + one.verdict));
  }
}

}  // namespace
}  // namespace cohort::test
