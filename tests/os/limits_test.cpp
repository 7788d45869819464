// Limits on threads, address space and file size, wherever in a job's life they strike.
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>

#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

using testing::HasSubstr;

// The limit on threads counts by user, and does not bind root.
void allow_no_more_threads() {
  const rlimit one{1, 1};
  ASSERT_EQ(::setrlimit(RLIMIT_NPROC, &one), 0);
  if (::geteuid() == 0) {
    ASSERT_EQ(::setuid(65534), 0);
  }
}

TEST(ThreadLimits, AnAsyncCallNamesTheLimitAndTheScopeStaysUsable) {
  on_ranks("shm", 2, [](int rank) {
    allow_no_more_threads();
    float value = 1;
    EXPECT_THAT(error_of([&] { all_reduce_async({&value, 1}).wait(); }),
                HasSubstr("the limit on processes and threads is 1 (ulimit -u); raise it"));
    EXPECT_THAT(error_of([] { const Coordinator coordinator; }), HasSubstr("ulimit -u"));
    EXPECT_EQ(all_reduce_value(rank + 1), 3);
  });
}

std::unique_ptr<Process> start_with_address_space(int kib) {
  return std::make_unique<Process>(
      std::vector<std::string>{"bash", "-c", R"(ulimit -s 8192 -v "$0"; exec "$@")",
                               std::to_string(kib), program("fault_job"), "shm", "splits", "0"},
      Environment{{"COHORT_NPROC_PER_NODE", "2"}});
}

void expect_limit_named(const Ended& ended, int kib) {
  EXPECT_EQ(std::tuple(ended.status, ended.survivors), std::tuple(1, 0)) << ended.output;
  EXPECT_THAT(ended.output, HasSubstr("the limit on address space is " + std::to_string(kib) +
                                      " KiB (ulimit -v)"));
}

TEST(ThreadLimits, EveryLimitOnAddressSpaceIsNamedOrEnough) {
  int failures = 0;
  for (int kib = 16 << 10;; kib += 6 << 10) {
    ASSERT_LT(kib, 1 << 20);
    const Ended ended = start_with_address_space(kib)->wait();
    if (ended.status == 0) break;
    ++failures;
    expect_limit_named(ended, kib);
  }
  EXPECT_GT(failures, 0);
}

// A group maps 1.8 MB, so one of these limits lies just above the end of a mapping.
TEST(ThreadLimits, AddressSpaceThatAMappingWouldJustFillIsNamed) {
  std::map<int, std::unique_ptr<Process>> jobs;
  for (int kib = 32'000; kib < 34'000; kib += 100) jobs[kib] = start_with_address_space(kib);
  for (const auto& [kib, job] : jobs) expect_limit_named(job->wait(), kib);
}

TEST(MpiLimits, ASpawnNamesALimitThatKeepsMpiFromStarting) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Ended ended = run_command(
      {"bash", "-c", R"(ulimit -c 0 -f 1024; exec "$0" mpi none)", program("supervised_job")},
      {{"COHORT_NPROC_PER_NODE", "2"}, {"COHORT_STARTUP_TIMEOUT", "5"}});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, testing::ContainsRegex("main caught .*a file is 1024 KiB .ulimit -f"));
}

}  // namespace
}  // namespace cohort::test
