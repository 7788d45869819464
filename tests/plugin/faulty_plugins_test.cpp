// Plugins with one fault each, which `cohort check` must find and name.
#include "support/check.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

// `detail` is a pattern for the rest of the row.
void expect_failure(const std::string& backend, const std::string& row, const std::string& detail,
                    const std::vector<std::string>& more = {}) {
  const Ended ended = run_check(backend, 3, more);
  EXPECT_EQ(ended.status, 1) << ended.output;
  EXPECT_THAT(ended.output, ContainsRegex("(^|\n)" + row + " +failed: [^\n]*" + detail));
  EXPECT_THAT(ended.output, HasSubstr(backend + " with 3 ranks: failed " + row));
}

TEST(FaultyPlugin, WithAWrongLastElementFailsAllReduce) {
  expect_failure("last_element", "all_reduce", "9 float32.*on rank 2, element 8 of the output");
}

TEST(FaultyPlugin, WithAWrongLastElementFailsBatch) {
  expect_failure("last_element", "batch", "in a batch: on rank 2, element", {"--only", "batch"});
}

TEST(FaultyPlugin, ThatIsWrongOnlyForLargeBuffersFailsAllReduce) {
  expect_failure("large_only", "all_reduce", "on rank 2, element [0-9]{5}",
                 {"--only", "all_reduce"});
}

TEST(FaultyPlugin, ThatWritesPastTheOutputFailsAllReduce) {
  expect_failure("overruns", "all_reduce", "element 9 .*beyond its bounds",
                 {"--only", "all_reduce"});
}

TEST(FaultyPlugin, WithABarrierThatDoesNotWaitFailsBarrier) {
  expect_failure("no_wait", "barrier", "returned before rank [02] had entered");
}

TEST(FaultyPlugin, ThatGathersOutOfOrderFailsAllGather) {
  expect_failure("out_of_order", "all_gather", "element 0 of the output");
}

TEST(FaultyPlugin, ThatHangsFailsAtItsDeadline) {
  expect_failure("hangs", "all_reduce", "all_reduce", {"--timeout", "2", "--only", "all_reduce"});
}

TEST(FaultyPlugin, ThatCrashesFailsTheRowItWasIn) {
  expect_failure("crashes", "all_reduce", "rank 2.*SIGKILL");
}

TEST(FaultyPlugin, ThatReportsAnErrorHasItShown) {
  expect_failure("gives_up", "all_reduce", "the wire is cut");
}

TEST(FaultyPlugin, ThatCannotFinalizeFails) {
  const Ended ended = run_check("bad_end", 3, {"--only", "values"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("failed; the job ended: .*did not finalize.*no way out"));
}

TEST(FaultyPlugin, WithAWrongLocalRankFails) {
  const Ended ended = run_check("bad_local_rank", 3);
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("(local rank 0), but it is"));
}

TEST(FaultyPlugin, WhoseInstancesCannotRunAtOnceFailsThreads) {
  expect_failure("one_at_a_time", "threads", "", {"--only", "threads"});
}

TEST(FaultyPlugin, FailsOnEveryRankOfALaunchersJob) {
  const Ended ended = run_command({program("cohort"), "run", "-n", "2", "--", program("cohort"),
                                   "check", test_plugins() + "/libcohort_last_element.so"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("all_reduce +failed: [^\n]*on rank 1, element 8"));
}

}  // namespace
}  // namespace cohort::test
