// `cohort report`, which asks a running job what its ranks are doing.
#include <unistd.h>

#include <csignal>

#include "control/server.hpp"
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

TEST(Stalls, ARunningJobCanBeAskedForItsReport) {
  RunningJob job(fault_job("shm", "hang", 1), Start::spawned, 3);
  ASSERT_TRUE(job.wait_for_output("is ready", 3));
  const std::string waiting = "rank 0 and rank 2: is waiting in all_reduce #3 at fault_job.cpp:";
  Ended report;
  for (int attempts = 0; attempts < 100 && report.output.find(waiting) == std::string::npos;
       ++attempts) {
    report = run_command({program("cohort"), "report", std::to_string(job.process().pid())});
  }
  EXPECT_EQ(report.status, 0);
  EXPECT_THAT(report.output, HasSubstr(waiting));
  EXPECT_THAT(report.output,
              HasSubstr("rank 1: is busy outside cohort; its last known call was broadcast #2"));
  const std::string pid = std::to_string(job.process().pid());
  ::kill(job.process().pid(), SIGTERM);
  EXPECT_EQ(job.finish().status, 128 + SIGTERM);
  EXPECT_EQ(run_command({program("cohort"), "report", pid}).status, 1);
}

TEST(Stalls, AJobThatEndsWhileItIsAskedForItsReportIsNotCalledUnresponsive) {
  const detail::Fd listener = detail::listen_on(detail::report_endpoint(::getpid()));
  Process report({program("cohort"), "report", std::to_string(::getpid())});
  EXPECT_TRUE(detail::accept_from(listener.get(), detail::deadline_in(Seconds(60))));
  const Ended ended = report.wait();
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("no job of this user"));
}

}  // namespace
}  // namespace cohort::test
