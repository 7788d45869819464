// The fixture of tests that spawn an elastic job. Its parameter is the backend.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>

#include "elastic/training.hpp"
#include "support/ranks.hpp"

namespace cohort::test {

inline std::vector<std::string> elastic_backends() {
  return has_backend("gloo") ? std::vector<std::string>{"shm", "gloo", "shm+gloo"}
                             : std::vector<std::string>{"shm"};
}

/// An expectation inside a worker. Its exception ends the job.
inline void require(bool holds, int line = __builtin_LINE()) {
  if (!holds) throw std::logic_error("the expectation in line " + std::to_string(line) + " failed");
}

class SpawnedElastic : public testing::TestWithParam<std::string> {
 protected:
  using Point = ExactTraining::Point;
  using Exchange = ExactTraining::Exchange;

  /// What the test and all workers share.
  struct Shared {
    std::atomic<pid_t> pid;
    std::array<std::atomic<int>, 64> counts;
  };

  ~SpawnedElastic() override { ::munmap(shared, sizeof(Shared)); }

  /// True for only one call with this number, in all processes.
  [[nodiscard]] bool is_first(std::uint64_t number) const {
    return shared->counts.at(number)++ == 0;
  }

  /// In generation 0, these ranks get the signal when they come to that point. The barrier lets all
  /// come there before the first dies.
  void kill_at(Point where, std::uint64_t when, const std::vector<int>& victims,
               int signal = SIGKILL) {
    training.hook = [=](Point point, std::uint64_t step) {
      if (point != where || step != when || generation() != 0) return;
      const bool is_victim = std::ranges::count(victims, get_rank()) != 0;
      try {
        if (victims.size() > 1) barrier();
      } catch (const PeerError&) {
        if (!is_victim) throw;
      }
      if (is_victim) std::raise(signal);
    };
  }

  template <class Function>
  std::vector<std::invoke_result_t<Function>> run_function(int ranks, const Function& function) {
    Options options{.nproc_per_node = ranks, .settings = settings};
    options.settings.insert({{"min_ranks", "1"}, {"timeout", "60"}});
    return spawn(GetParam(), [&](int /*local_rank*/) { return function(); }, options);
  }

  std::vector<std::uint64_t> run(int ranks) {
    return run_function(ranks, [&] { return training.run(); });
  }

  void expect_results(std::size_t count, const std::vector<std::uint64_t>& results) const {
    EXPECT_EQ(results, std::vector(count, training.expected(training.steps).digest()));
  }

  ExactTraining training;
  std::map<std::string, std::string> settings;
  Shared* const shared = static_cast<Shared*>(
      ::mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
};

}  // namespace cohort::test
