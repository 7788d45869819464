// The setting bind, on this machine's CPUs.
#include <fmt/format.h>

#include <future>

#include "os/capacity.hpp"
#include "os/system.hpp"
#include "spawn/binding.hpp"
#include "support/capture.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

// Narrows the test to at most two CPUs, on different cores of one cache, so that the expected
// shares do not depend on the machine. With only one such CPU, it is both the first and the second.
class Bound : public testing::Test {
 protected:
  void SetUp() override {
    const auto cpus = detail::read_cpu_topology(original_);
    const detail::Cpu& first = cpus.front();
    first_ = second_ = first.id;
    for (const detail::Cpu& cpu : cpus) {
      if (cpu.cache == first.cache && cpu.numa_node == first.numa_node &&
          cpu.is_slow == first.is_slow && cpu.core != first.core)
        second_ = cpu.id;
    }
    ASSERT_TRUE(detail::set_allowed_cpus({first_, second_}));
    both_ = detail::allowed_cpus();
  }

  void TearDown() override { detail::set_allowed_cpus(original_); }

  const std::vector<int> original_ = detail::allowed_cpus();
  int first_ = 0;
  int second_ = 0;
  std::vector<int> both_;
};

std::vector<int> cpus_of_a_new_thread(int /*local_rank*/) {
  return std::async(std::launch::async, detail::allowed_cpus).get();
}

const Worker cpu_reporter("cpu_reporter", cpus_of_a_new_thread);

Options bound_to(const char* value, int ranks) {
  return {.nproc_per_node = ranks, .settings = {{"bind", value}}};
}

constexpr const char* print_cpus = "echo $(grep Cpus_allowed_list /proc/self/status | cut -f2)";

TEST_F(Bound, ForksAndFreshCopiesGetTheirOwnCoresAndTheParentKeepsAll) {
  const std::vector<std::vector<int>> expected{{first_}, {second_}};
  Parallel parallel("shm", bound_to("cores", 2));
  EXPECT_EQ(parallel.run(cpus_of_a_new_thread), expected);
  EXPECT_EQ(parallel.run(cpu_reporter), expected);
  EXPECT_EQ(detail::allowed_cpus(), both_);
}

TEST_F(Bound, MpiLeavesItsRanksWhereTheyWereBound) {
  SKIP_UNLESS(has_backend("mpi"), "the mpi backend");
  EXPECT_EQ(spawn("mpi", cpus_of_a_new_thread, bound_to("cores", 2)),
            (std::vector<std::vector<int>>{{first_}, {second_}}));
}

TEST_F(Bound, NoRankLeavesTheAffinityOfItsParent) {
  EXPECT_EQ(spawn("shm", cpus_of_a_new_thread, bound_to("numa", 2)), std::vector(2, both_));
  detail::set_allowed_cpus({second_});
  for (const char* value : {"cores", "numa"}) {
    EXPECT_THAT(spawn("shm", cpus_of_a_new_thread, bound_to(value, 1)),
                ElementsAre(ElementsAre(second_)));
  }
}

TEST_F(Bound, MoreRanksThanCpusShareThemWithOneWarning) {
  const std::string printed = stderr_of([&] {
    EXPECT_EQ(spawn("shm", cpus_of_a_new_thread, bound_to("cores", 3)), std::vector(3, both_));
  });
  EXPECT_EQ(occurrences(printed, "warning: bind is cores, but 3 ranks have only"), 1) << printed;
  EXPECT_THAT(printed, Not(HasSubstr("no effect")));
}

TEST_F(Bound, AWorkerHasAThreadForEachCoreOfItsOwn) {
  const auto threads = [](const char* value, int workers) {
    const auto settings = detail::resolve_settings(bound_to(value, workers), {});
    return detail::Binding(settings, workers).threads_per_worker();
  };
  const bool has_time_for_two = detail::cpu_quota() == 0 || detail::cpu_quota() >= 2;
  EXPECT_EQ(threads("cores", 1), has_time_for_two ? std::ssize(both_) : 1);
  EXPECT_EQ(threads("cores", static_cast<int>(both_.size())), 1);
  EXPECT_FALSE(threads("numa", 1));
  EXPECT_FALSE(threads("none", 1));
}

TEST_F(Bound, CohortRunBindsEachAttemptAndLogsIt) {
  // The first attempt fails, and the flag overrules the variable.
  const Words lines =
      lines_of(run_script("-n 2 --bind Core --max-restarts 1",
                          fmt::format("[ $TORCHELASTIC_RESTART_COUNT = 1 ] && {}", print_cpus)),
               {{"COHORT_BIND", "none"}, {"COHORT_LOG", "debug"}});
  EXPECT_THAT(lines, testing::IsSupersetOf({fmt::format("[rank 0] {}", first_),
                                            fmt::format("[rank 1] {}", second_)}));
  const auto logged = HasSubstr(fmt::format("binding rank 1 to CPU {}", second_));
  EXPECT_THAT(lines, testing::Contains(logged).Times(2));
}

TEST_F(Bound, CohortRunBindsOnlyIfAsked) {
  EXPECT_THAT(lines_of(run_script("-n 2 --no-prefix", print_cpus)),
              Words(2, detail::format_ranges(both_)));
  EXPECT_THAT(lines_of(run_script("-n 2", print_cpus), {{"COHORT_BIND", "on"}}),
              testing::Contains(fmt::format("[rank 1] {}", second_)));
}

TEST_F(Bound, ARankThatWasStartedUnboundWarnsOnceForItsJob) {
  const auto warnings = [](const Ended& ended) {
    expect_job(ended, "shm", {0, 0});
    return occurrences(ended.output, "warning: the setting bind has no effect");
  };
  EXPECT_EQ(warnings(ProbeJob(2).start_all({{"COHORT_BIND", "cores"}}).wait()), 1);
  EXPECT_EQ(warnings(run_command(shell("cohort run -n 2 env COHORT_BIND=on launch_probe shm"))), 1);
  EXPECT_EQ(warnings(run_command(shell("cohort run -n 2 --bind cores launch_probe shm"))), 0);
}

}  // namespace
}  // namespace cohort::test
