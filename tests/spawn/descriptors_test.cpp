// Jobs that start with a standard descriptor closed, or with little room for descriptors and
// processes.
#include <unistd.h>

#include "supervised.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

class Descriptors : public SupervisedTest {};

TEST_P(Descriptors, AJobRunsWithStandardStreamsClosed) {
  for (const std::string& backend : transports()) {
    if (uses_mpi(backend) && !is_spawn()) continue;
    for (const char* closing : {" <&-", " >&-", " 2>&-", " <&- >&- 2>&-"}) {
      const Ended ended = run_command(bash(job(backend + " descriptors") + closing));
      EXPECT_EQ(ended.status, 0) << backend << closing << '\n' << ended.output;
    }
  }
}

// Each group takes a socket for each other rank.
TEST_P(Descriptors, TheSoftLimitIsRaisedForGloosGroupsAndTheHardOneIsNamed) {
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const Ended soft = run_command(bash("ulimit -Sn 40; " + job("gloo groups 12", 4)));
  EXPECT_EQ(soft.status, 0) << soft.output;
  const Ended hard = run_command(bash("ulimit -n 40; " + job("gloo groups 12", 4)));
  EXPECT_EQ(hard.status, 1);
  EXPECT_THAT(hard.output, HasSubstr("the limit on open files is 40 (ulimit -n); raise it"));
}

TEST_P(Descriptors, AHardLimitThatStopsTheSupervisorIsNamed) {
  const Ended ended = run_command(bash("ulimit -n 20; " + job("shm none", 24)));
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("the limit on open files is 20 (ulimit -n); raise it"));
}

TEST_P(Descriptors, WhicheverDescriptorAHardLimitRefusesItIsNamed) {
  int limit = 8;
  for (; limit < 64; ++limit) {
    const Ended ended = run_command(bash(fmt::format("ulimit -n {}; {}", limit, job("shm none"))));
    if (ended.status == 0) break;
    EXPECT_THAT(ended.output, HasSubstr(fmt::format("open files is {} (ulimit -n)", limit)));
  }
  EXPECT_THAT(limit, AllOf(testing::Gt(8), testing::Lt(64)));
}

INSTANTIATE_TEST_SUITE_P(, Descriptors, SupervisedTest::supervisors(), backend_name);

TEST(LaunchedDescriptors, AJobRunsWithStandardStreamsClosed) {
  for (const std::string& backend : transports()) {
    const TempDir folder;
    const auto wrapper = folder.path() / "closed";
    std::ofstream(wrapper) << "#!/bin/sh\nexec " << quoted_program("supervised_job")
                           << " \"$@\" <&- >&- 2>&-\n";
    std::filesystem::permissions(wrapper, std::filesystem::perms::owner_all);
    const Ended ended = RunningJob({wrapper, backend, "descriptors"}, Start::launched, 2).wait();
    EXPECT_EQ(ended.status, 0) << backend << '\n' << ended.output;
  }
}

// Root is exempt from the limit on processes, so these jobs run under an id that nothing else has.
// Each higher limit stops a later fork or thread, until the job fits.
using ProcessLimit = SupervisedTest;

TEST_P(ProcessLimit, WhicheverForkOrThreadItStopsItIsNamed) {
  SKIP_UNLESS(::geteuid() == 0 && is_installed("setpriv"), "root and setpriv, to be another user");
  const std::string command = job(has_backend("gloo") ? "gloo none" : "shm none");
  const std::string user =
      fmt::format("setpriv --reuid {} --inh-caps +dac_override --ambient-caps +dac_override",
                  1'000'000'000 + ::getpid());
  int limit = 1;
  for (; limit < 32; ++limit) {
    const Ended ended =
        run_command(bash(fmt::format("{} prlimit --nproc={} {}", user, limit, command)));
    if (ended.status == 0) break;
    EXPECT_EQ(ended.status, 1);
    EXPECT_THAT(ended.output,
                HasSubstr(fmt::format(
                    "the limit on processes and threads is {} (ulimit -u); raise it", limit)));
  }
  EXPECT_THAT(limit, AllOf(testing::Gt(4), testing::Lt(32)));
}

INSTANTIATE_TEST_SUITE_P(, ProcessLimit, testing::Values("run", "fork"), backend_name);

}  // namespace
}  // namespace cohort::test
