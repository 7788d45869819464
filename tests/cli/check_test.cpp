// `cohort check` as a command. Its verdicts are tested with the backends and the plugins.
#include "support/check.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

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

TEST(Check, SaysWhyARowCannotRun) {
  const Words rows{"--only", "abort", "dead_rank", "allocate_device"};
  const Ended alone = run_check("shm", 1, rows);
  expect_passed(alone, "shm", 1);
  EXPECT_EQ(occurrences(alone.output, "skipped: it needs two ranks"), 2);
  EXPECT_THAT(alone.output, ContainsRegex("allocate_device +skipped: it needs --device"));

  const Ended launched = run_command({program("cohort"), "run", "-n", "2", "--", program("cohort"),
                                      "check", "shm", "--only", "abort", "dead_rank"});
  expect_passed(launched, "shm", 2);
  EXPECT_EQ(occurrences(launched.output, "skipped: it needs a job of its own"), 2);
}

TEST(Check, RefusesAnUnknownRow) {
  const Ended ended = run_check("shm", 2, {"--only", "brodcast"});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, ContainsRegex("no row \"brodcast\".*broadcast"));
}

}  // namespace
}  // namespace cohort::test
