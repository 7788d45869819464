// Limits on threads, address space and open files, wherever in a job's life they strike.
#include <fmt/format.h>
#include <sys/resource.h>
#include <unistd.h>

#include <map>
#include <memory>

#include "os/fd.hpp"
#include "support/ranks.hpp"
#include "support/resources.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

// The limit on threads counts by user, and does not bind root.
void allow_no_more_threads() {
  set_limit(RLIMIT_NPROC, 1);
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

TEST(Mistakes, TooLowALimitOfOpenFilesIsNamed) {
  const Ended ended = run_command({program("cohort"), "run", "-n", "24", "--", "bash", "-c",
                                   R"([ "$RANK" != 0 ] || ulimit -n 24; exec "$0" shm none 0)",
                                   program("fault_job")});
  EXPECT_NE(ended.status, 0);
  EXPECT_THAT(ended.output, HasSubstr("rank 0 has too many open files"));
}

// This runs in a child with one thread. During such a burst, Linux can hold another thread back and
// then refuse its descriptor by the limit as it was before, which UBSan reports as a wrong type.
TEST(ReservedDescriptors, TheSoftLimitFollowsTheDescriptorsInUse) {
  const auto open_many = [] {
    rlimit limit{};
    ::getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = 1024;
    ::setrlimit(RLIMIT_NOFILE, &limit);
    detail::reserve_descriptors(16);
    const long limit_while_far = ::sysconf(_SC_OPEN_MAX);
    int opened = 0;
    for (int group = 0; group < 80; ++group) {
      detail::reserve_descriptors(16);
      for (int peer = 0; peer < 16; ++peer) opened += ::dup(STDERR_FILENO) >= 0 ? 1 : 0;
    }
    fmt::print(stderr, "limit {}, then opened {}", limit_while_far, opened);
    std::_Exit(0);
  };
  EXPECT_EXIT(open_many(), testing::ExitedWithCode(0), testing::Eq("limit 1024, then opened 1280"));
}

}  // namespace
}  // namespace cohort::test
