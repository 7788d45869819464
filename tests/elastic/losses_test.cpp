// Spawned elastic jobs in which ranks die at chosen points.
#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "elastic/spawned.hpp"
#include "support/command.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class Losses : public SpawnedElastic {};

TEST_P(Losses, AnExitWithStatusZeroIsOneToo) {
  training.hook = [](Point point, std::uint64_t step) {
    if (point == Point::compute && step == 5 && generation() == 0 && get_rank() == 1) std::exit(0);
  };
  expect_results(2, run(3));
}

TEST_P(Losses, SilenceFollowsRankZero) {
  kill_at(Point::compute, 5, {0});
  const TempDir folder;
  const auto is_heard = run_function(3, [&] {
    require(std::freopen((folder.path() / std::to_string(get_rank())).c_str(), "w", stdout) !=
            nullptr);
    const SilenceOtherRanks silence;
    std::ignore = training.run();
    return std::filesystem::read_symlink("/proc/self/fd/1") != "/dev/null" ? 1 : 0;
  });
  EXPECT_THAT(is_heard, testing::ElementsAre(1, 0));
}

TEST_P(Losses, AnUndisturbedJobNeverRegroups) {
  training.hook = [](Point /*point*/, std::uint64_t /*step*/) { require(generation() == 0); };
  expect_results(3, run(3));
}

TEST_P(Losses, AnyRankMayDieAtAnyPointOfAStep) {
  const std::uint64_t last = training.steps - 1;
  for (const auto& [point, step] : {std::pair(Point::entry, std::uint64_t{0}),
                                    {Point::compute, 5},
                                    {Point::apply, 5},
                                    {Point::compute, last},
                                    {Point::apply, last},
                                    {Point::end, last + 1}}) {
    for (const int victim : {0, 2}) {
      SCOPED_TRACE(testing::Message() << "rank " << victim << " at step " << step);
      kill_at(point, step, {victim});
      expect_results(2, run(3));
    }
  }
}

TEST_P(Losses, AllButOneMayDieAtOnce) {
  kill_at(Point::compute, 5, {0, 1, 3});
  expect_results(1, run(4));
}

TEST_P(Losses, RankZeroMayDieInEveryGeneration) {
  training.hook = [](Point point, std::uint64_t step) {
    if (point == Point::apply && step >= 3 * generation() && get_rank() == 0 &&
        get_world_size() > 1)
      std::raise(SIGKILL);
  };
  expect_results(1, run(4));
}

TEST_P(Losses, GradientSyncAndTheCoordinatorWorkInsideRun) {
  for (const auto exchange : {Exchange::gradient_sync, Exchange::coordinator}) {
    training.exchange = exchange;
    kill_at(Point::compute, 9, {1});
    expect_results(2, run(3));
  }
}

TEST_P(Losses, ARankMayDieBeforeRun) {
  expect_results(2, run_function(3, [&] {
                   if (get_rank() == 0 && generation() == 0) std::raise(SIGKILL);
                   return training.run();
                 }));
}

TEST_P(Losses, ARankMayDieAfterRunAndHasNoResult) {
  expect_results(2, run_function(3, [&] {
                   const bool is_victim = get_rank() == 0;
                   const std::uint64_t digest = training.run();
                   if (is_victim) std::raise(SIGKILL);
                   return digest;
                 }));
}

TEST_P(Losses, ReplacementsRestoreAJobThatNeedsAllItsRanks) {
  settings = {{"min_ranks", "3"}, {"replace_ranks", "2"}};
  training.hook = [&](Point point, std::uint64_t step) {
    require(get_world_size() == 3 && get_local_rank() == get_rank());
    if (point == Point::compute && get_rank() == 0 && (step == 4 || step == 11) && is_first(step))
      std::raise(SIGKILL);
  };
  expect_results(3, run(3));
}

INSTANTIATE_TEST_SUITE_P(Elastic, Losses, testing::ValuesIn(elastic_backends()), backend_name);

// These do not depend on the backend.
class OtherLosses : public SpawnedElastic {};

TEST_P(OtherLosses, ACrashOrAnExitIsADeath) {
  for (void (*const die)() : {+[] { std::abort(); }, +[] { std::exit(3); }, +[] { ::_exit(0); }}) {
    training.hook = [&](Point point, std::uint64_t step) {
      if (point == Point::compute && step == 3 && generation() == 0 && get_rank() == 1) die();
    };
    expect_results(2, run(3));
  }
}

TEST_P(OtherLosses, AStoppedRankIsKilledAfterTheTimeoutEvenWithoutAMajority) {
  settings["timeout"] = "1";
  settings["startup_timeout"] = "60";
  kill_at(Point::compute, 5, {0}, SIGSTOP);
  expect_results(1, run(2));
}

TEST_P(OtherLosses, ARankThatHangsIsDroppedAfterTheTimeout) {
  settings.insert({{"timeout", "1"}, {"startup_timeout", "60"}, {"grace", "100ms"}});
  training.hook = [](Point point, std::uint64_t step) {
    if (point == Point::compute && step == 5 && generation() == 0 && get_rank() == 0) ::pause();
  };
  expect_results(2, run(3));
}

// Rank 1 alone has made a commit when rank 0 dies. The other two get its weights in memory that
// faults halfway, and the first fault kills rank 1.
TEST_P(OtherLosses, TheOnlyRankThatIsAheadMayDieWhileItHandsOverTheState) {
  const auto results = run_function(4, [&] {
    static constexpr std::size_t bytes = 16 << 20;
    static auto* const weights = static_cast<std::uint8_t*>(
        ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    static const Shared* const donor = shared;
    Elastic elastic;
    elastic.track("weights", {weights, bytes});
    elastic.run([&] {
      if (generation() != 0) return;
      if (get_rank() == 1) {
        shared->pid = ::getpid();
        elastic.commit([&] { std::fill_n(weights, bytes, 1); });
      } else {
        std::signal(SIGSEGV, [](int /*signal*/) {
          if (weights[0] == 1) ::kill(donor->pid, SIGKILL);
          ::mprotect(weights, bytes, PROT_READ | PROT_WRITE);
        });
        ::mprotect(weights + (bytes / 2), 1, PROT_READ);
      }
      barrier();
      if (get_rank() == 0) std::raise(SIGKILL);
      barrier();
    });
    return std::pair(elastic.step(), std::count(weights, weights + bytes, 1));
  });
  EXPECT_THAT(results, testing::ElementsAre(std::pair(0U, 0), std::pair(0U, 0)));
}

TEST_P(OtherLosses, RanksThatAreBehindTakeTheStateOfOneThatIsAheadAndSkipItsStep) {
  const auto results = run_function(3, [&] {
    std::string log;
    Elastic elastic;
    elastic.track_value("log", log);
    elastic.run([&] {
      // With no collective in a step, the ranks can be any number of steps apart.
      const int commits = generation() == 0 ? 2 * get_rank() : 0;
      for (int i = 0; i < commits; ++i)
        elastic.commit([&] { log += std::to_string(elastic.step()); });
      barrier();
      if (generation() == 0 && get_rank() == 0) std::raise(SIGKILL);
      barrier();
    });
    return log + " " + std::to_string(elastic.step());
  });
  EXPECT_THAT(results, testing::ElementsAre("0123 4", "0123 4"));
}

TEST_P(OtherLosses, ANewcomersOwnStateNeverCounts) {
  settings = {{"min_ranks", "2"}, {"replace_ranks", "1"}};
  const auto results = run_function(2, [&] {
    const bool is_replacement = shared->pid != 0;
    int value = is_replacement ? -1 : 7;
    Elastic elastic(is_replacement ? 1000 : 3);
    elastic.track_value("value", value);
    if (!is_replacement) barrier();
    if (!is_replacement && get_rank() == 0) {
      std::this_thread::sleep_for(50ms);
      shared->pid = ::getpid();
      std::raise(SIGKILL);
    }
    elastic.run([] {});
    return std::pair(value, elastic.step());
  });
  EXPECT_THAT(results, testing::ElementsAre(std::pair(7, 3U), std::pair(7, 3U)));
}

TEST_P(OtherLosses, ASecondRunSurvivesToo) {
  const auto results = run_function(3, [&] {
    ExactTraining::State state = training.initial_state();
    Elastic elastic;
    training.track(elastic, state);
    ExactTraining first = training;
    first.steps = 8;
    elastic.run([&] { first.loop(elastic, state); });
    kill_at(Point::apply, 12, {0});
    elastic.run([&] { training.loop(elastic, state); });
    return state.digest();
  });
  expect_results(2, results);
}

TEST_P(OtherLosses, OlderHandlesThrowAndTheGettersFollowTheGeneration) {
  const auto results = run_function(3, [&] {
    const Communicator first = world();
    const Communicator group = first.split(0).value();
    Elastic elastic;
    elastic.run([&] {
      barrier();
      if (generation() == 0 && get_rank() == 0) std::raise(SIGKILL);
      barrier();
    });
    for (const Communicator& old : {first, group})
      require(error_of([&] { old.barrier(); }).find("regrouped") != std::string::npos);
    return std::vector{get_rank(),
                       get_local_rank(),
                       get_world_size(),
                       get_nproc_per_node(),
                       static_cast<int>(elastic.generation()),
                       all_reduce_value(1)};
  });
  EXPECT_THAT(results,
              testing::ElementsAre(std::vector{0, 0, 2, 2, 1, 2}, std::vector{1, 1, 2, 2, 1, 2}));
}

INSTANTIATE_TEST_SUITE_P(Elastic, OtherLosses, testing::Values("shm"), backend_name);

}  // namespace
}  // namespace cohort::test
