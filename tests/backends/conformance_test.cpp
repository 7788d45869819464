// `cohort check` on every backend.
#include <sstream>

#include "support/test_plugins.hpp"

namespace cohort::test {
namespace {

using testing::ContainsRegex;
using testing::HasSubstr;
using testing::Not;

Ended check(const std::string& backend, int ranks, const std::vector<std::string>& more = {}) {
  std::vector<std::string> command{program("cohort"), "check", backend, "-n",
                                   std::to_string(ranks)};
  command.insert(command.end(), more.begin(), more.end());
  return run_command(command, {{"COHORT_PLUGIN_PATH", test_plugins()}}, std::chrono::seconds(170));
}

void expect_passed(const Ended& ended, const std::string& backend, int ranks) {
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr(backend + " with " + std::to_string(ranks) + " rank"));
  EXPECT_THAT(ended.output, testing::EndsWith(": passed\n"));
  EXPECT_THAT(ended.output, Not(HasSubstr("not run")));
  EXPECT_EQ(occurrences(ended.output, "unsupported"), backend == "template" ? 3 : 0);
}

class Conformance : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Conformance, testing::ValuesIn(backends_and_template()), backend_name);

TEST_P(Conformance, HoldsWithOneTwoThreeAndFiveRanks) {
  for (const int ranks : {1, 2, 3, 5}) expect_passed(check(GetParam(), ranks), GetParam(), ranks);
}

class Fallbacks : public testing::TestWithParam<std::string> {};
INSTANTIATE_TEST_SUITE_P(, Fallbacks, testing::ValuesIn(backends()), backend_name);

TEST_P(Fallbacks, HoldWhenForced) {
  const Ended ended = check(GetParam(), 3, {"--fallbacks"});
  expect_passed(ended, GetParam(), 3);
  EXPECT_THAT(ended.output, ContainsRegex("all_reduce +native"));
  EXPECT_THAT(ended.output, ContainsRegex("broadcast +derived"));
  EXPECT_THAT(ended.output, ContainsRegex("all_to_all_v +derived"));
}

// A sanitizer's shadow memory would multiply the huge buffers.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
// One test for all, so that parallel tests never need the memory twice.
TEST(HugeCounts, GiveTheRightTailOnEveryTransport) {
  std::istringstream memory(read_file("/proc/meminfo"));
  std::string word;
  while (memory >> word && word != "MemAvailable:") continue;
  std::uint64_t kibibytes = 0;
  memory >> kibibytes;
  SKIP_UNLESS(kibibytes > 5U << 20U, "5 GiB of free memory");
  for (const std::string& backend : transports()) {
    const Ended ended = check(backend, 2, {"--huge", "--only", "huge_counts"});
    expect_passed(ended, backend, 2);
    EXPECT_THAT(ended.output, ContainsRegex("huge_counts +passed"));
  }
}
#endif

TEST(Check, PassesOnTheSerialBackend) {
  const Ended ended = run_command({program("cohort"), "check", "serial"});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("serial with 1 rank: passed"));
}

TEST(Check, JoinsMpirunsJobAndPrintsOneTable) {
  SKIP_UNLESS(has_backend("mpi") && is_installed("mpirun"), "MPI");
  const Ended ended = run_command({"mpirun", "-n", "2", program("cohort"), "check", "mpi"});
  expect_passed(ended, "mpi", 2);
  EXPECT_EQ(occurrences(ended.output, "all_to_all_v"), 1);
}

TEST(Check, RefusesAnUnknownRow) {
  const Ended ended = check("shm", 2, {"--only", "brodcast"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("no row \"brodcast\".*broadcast"));
}

}  // namespace
}  // namespace cohort::test
