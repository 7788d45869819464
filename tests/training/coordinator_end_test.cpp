// What becomes of a Coordinator's pending work when its scope, or the Coordinator itself, ends.
#include <sys/wait.h>
#include <unistd.h>

#include <thread>

#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

// A rank's state that outlives its scope. It is never destroyed, so nothing else waits for it.
struct Outliving {
  Coordinator coordinator;
  std::array<int, 1> value{get_rank() + 1};
  Work work;
};

Outliving& submit_and_keep(const std::string& name) {
  static auto* const kept = new Outliving;
  if (get_rank() == 1) std::this_thread::sleep_for(50ms);
  kept->work = kept->coordinator.all_reduce(name, kept->value);
  return *kept;
}

// The timeout is longer than the test's own, so a failure must come without it.
std::string cause_of_end(const std::function<void(int)>& body) {
  return failure_of("shm", 2, body, {.timeout = 1000s});
}

class CoordinatorEndOn : public testing::TestWithParam<std::string> {};

TEST_P(CoordinatorEndOn, FinalizeFinishesPendingWork) {
  const auto body = [](int /*rank*/) {
    Outliving& kept = submit_and_keep("x");
    finalize();
    if (!kept.work.done() || kept.value[0] != 3) throw Error("the sum is unfinished");
    kept.work.wait();
  };
  EXPECT_NO_THROW(spawn(GetParam(), body, {.nproc_per_node = 2, .timeout = 60s}));
}

INSTANTIATE_TEST_SUITE_P(Each, CoordinatorEndOn, testing::ValuesIn(transports()), backend_name);

// Rank 0 goes on while a round is under way in the background. Returns whether rank 1 got its sum.
bool only_rank_1_waits() {
  Outliving& kept = submit_and_keep("x");
  if (get_rank() == 0) {
    std::this_thread::sleep_for(10ms);
    return true;
  }
  kept.work.wait();
  return kept.value[0] == 3;
}

TEST(CoordinatorEnd, ARankThatEndsFirstStillTakesPart) {
  on_ranks("shm", 2, [](int /*rank*/) { EXPECT_TRUE(only_rank_1_waits()); });
}

// A spawned worker must not exit, so each has a child that joins a job of its own.
TEST(CoordinatorEnd, ExitInsideTheScopeFinishesPendingWork) {
  on_ranks("shm", 2, [](int /*rank*/) {
    finalize();
    const pid_t child = ::fork();
    if (child == 0) {
      ::alarm(60);
      initialize("shm");
      std::exit(only_rank_1_waits() ? 0 : 1);
    }
    int status = -1;
    ::waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  });
}

TEST(CoordinatorEnd, ANameThatNoOtherRankSubmitsFailsTheJob) {
  const auto body = [](int rank) {
    static auto* const kept = new Outliving;
    if (rank == 0) kept->work = kept->coordinator.all_reduce("lonely", kept->value);
  };
  EXPECT_THAT(cause_of_end(body), AllOf(HasSubstr("\"lonely\""), HasSubstr("can never finish")));
}

TEST(CoordinatorEnd, CrossedNamesFailTheJobAtOnce) {
  const auto crossed = ContainsRegex("tensor \"(0|1)\", which rank . submitted, can never finish");
  EXPECT_THAT(cause_of_end([](int rank) { submit_and_keep(std::to_string(rank)); }), crossed);

  // Both names are in the cache, and only one rank drops its Coordinator.
  const auto dropped = [](int rank) {
    std::array value{1};
    Work work;
    Coordinator coordinator;
    for (const char* name : {"0", "1"}) coordinator.all_reduce(name, value).wait();
    if (rank == 1) std::this_thread::sleep_for(50ms);
    work = coordinator.all_reduce(std::to_string(rank), value);
    if (rank == 1) work.wait();
  };
  EXPECT_THAT(cause_of_end(dropped), AllOf(crossed, HasSubstr("rank 0 left its scope or dropped")));
}

TEST(CoordinatorEnd, AFailureThatNobodyWaitedForFailsTheScope) {
  const auto body = [](int rank) {
    static auto* const kept = new Outliving;
    kept->work = kept->coordinator.all_reduce("x", kept->value, rank == 0 ? Op::sum : Op::max);
    while (!kept->work.done()) std::this_thread::sleep_for(1ms);
  };
  EXPECT_THAT(cause_of_end(body), HasSubstr("tensor \"x\" differs"));
}

TEST(CoordinatorEnd, AForkedChildDropsPendingWorkWithoutWaiting) {
  on_ranks("shm", 2, [](int rank) {
    std::array value{1};
    std::optional<Coordinator> coordinator(std::in_place);
    if (rank == 1) barrier();
    Work work = coordinator->all_reduce("x", value);
    if (rank == 0) {
      std::this_thread::sleep_for(10ms);
      const pid_t child = ::fork();
      if (child == 0) {
        ::alarm(30);
        coordinator.reset();
        work = Work();
        ::_exit(0);
      }
      int status = -1;
      ::waitpid(child, &status, 0);
      EXPECT_EQ(status, 0);
      barrier();
    }
    work.wait();
    EXPECT_EQ(value[0], 2);
  });
}

}  // namespace
}  // namespace cohort::test
