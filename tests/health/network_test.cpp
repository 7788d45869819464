// Nodes that cannot be reached, in network namespaces.
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class CutLink : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_UNLESS(can_make_namespaces(), "root and iproute2, to make network namespaces");
    SKIP_UNLESS(has_backend("gloo"), "Gloo");
  }

  // The ranks reduce until they get SIGTERM, which comes after the event.
  static Ended run(const std::string& event, int seconds, const std::string& backend,
                   const std::string& node_timeout) {
    return run_command({source_dir() / "tests/support/lose-node", event, std::to_string(seconds),
                        program("fault_job"), backend, "preempt", "0"},
                       {{"COHORT_NODE_TIMEOUT", node_timeout}}, 120s);
  }

  static void expect_lost(const Ended& ended) {
    SCOPED_TRACE(ended.output);
    EXPECT_EQ(ended.status, 1);
    for (const int rank : {0, 1, 2, 3}) {
      const std::string lost = rank < 2 ? "2 at [0-9]+: cohort: rank 2 and rank 3"
                                        : "0 at [0-9]+: cohort: rank 0 and rank 1";
      EXPECT_THAT(ended.output,
                  ContainsRegex("worker " + std::to_string(rank) + " caught PeerError blaming " +
                                lost + " have been unreachable for [^\n]*node_timeout"));
    }
    EXPECT_EQ(occurrences('\n' + ended.output, "\ncohort: rank "), 2);
  }

  static void expect_survived(const Ended& ended) {
    EXPECT_EQ(ended.status, 0) << ended.output;
    EXPECT_EQ(occurrences(ended.output, "stopped at step"), 4) << ended.output;
  }
};

TEST_F(CutLink, BothSidesNameTheRanksOfTheOther) { expect_lost(run("cut1", 40, "gloo", "3")); }

TEST_F(CutLink, SoDoTheyIfRankZerosLinkIsDown) { expect_lost(run("cut0", 40, "shm+gloo", "3")); }

TEST_F(CutLink, FiveSecondsAreSurvived) { expect_survived(run("cut1", 5, "gloo", "60")); }

TEST_F(CutLink, AStoppedRankIsReachable) { expect_survived(run("stop", 5, "gloo", "2")); }

TEST(Stalls, ACutLinkIsNamedOnBothSides) {
  SKIP_UNLESS(can_make_namespaces(), "root and iproute2, to make network namespaces");
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const Ended ended = run_command({source_dir() / "tests/health/cut-link", program("fault_job")});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("worker 0 caught TimeoutError blaming 1"));
  EXPECT_THAT(ended.output, HasSubstr("rank 1: is not responding (stopped or cut off)"));
  EXPECT_THAT(ended.output, HasSubstr("worker 1 caught TimeoutError blaming 0"));
}

}  // namespace
}  // namespace cohort::test
