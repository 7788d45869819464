// Disturbs each of many elastic jobs at random moments, from outside. Every one must end with the
// bits of an undisturbed run. CHAOS_RUNS sets how many there are, and CHAOS_SEED the first seed.
#include <csignal>
#include <random>
#include <set>
#include <thread>

#include "elastic/held_job.hpp"
#include "elastic/spawned.hpp"
#include "os/process.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class ChaosRun {
 public:
  explicit ChaosRun(int seed) : random_(seed) {
    const std::vector<std::string> backends = elastic_backends();
    const std::string& backend = backends[below(backends.size())];
    stops_ = below(40) == 0;
    // Without a supervisor, a stopped rank is dropped only by a majority.
    const int ranks = stops_ ? 4 + below(2) : 2 + below(4);
    start_ = std::array{Start::spawned, Start::launched, Start::supervised}[below(3)];
    const int replacements = start_ == Start::launched ? 0 : below(3) * 3;
    faults_ = stops_ ? 1 : 1 + below(ranks - 1 + replacements);
    const Words command{program("elastic_job"),
                        backend,
                        "steps=60",
                        "pace=1000",
                        fmt::format("exchange={}", below(3)),
                        fmt::format("weights={}", below(3) == 0 ? 1'000'000 : 1000)};
    environment_ = {{"COHORT_MIN_RANKS", "1"},
                    {"COHORT_REPLACE_RANKS", std::to_string(replacements)},
                    {"COHORT_TIMEOUT", stops_ ? "3" : "600"},
                    {"COHORT_STARTUP_TIMEOUT", stops_ ? "10" : "600"}};
    description = fmt::format("seed {}: {} ranks, start {}, {} replacements, {}:", seed, ranks,
                              static_cast<int>(start_), replacements, fmt::join(command, " "));
    launch(command, ranks);
    comes_true([&] { return std::ssize(entries_in(output())) >= ranks; }, 60s);
  }

  // Faults come in bursts too, so that they strike regroupings and the handing over of the state.
  void disturb() {
    for (int fault = 0; fault < faults_; ++fault) {
      const int longest = std::array{1, 3000, 20'000, 120'000}[below(4)];
      std::this_thread::sleep_for(std::chrono::microseconds(below(longest)));
      const pid_t victim = choose_victim();
      if (victim == 0) continue;
      const int signal = stops_ ? SIGSTOP : below(6) == 0 ? SIGTERM : SIGKILL;
      struck.insert(victim);
      ::kill(victim, signal);
      description += fmt::format(" signal {} to {}", signal, victim);
    }
  }

  void check() {
    std::string all;
    for (Process& process : processes_) {
      const bool is_struck = struck.contains(process.pid());
      if (is_struck && stops_) continue;
      const Ended ended = process.wait();
      EXPECT_FALSE(ended.timed_out);
      EXPECT_EQ(ended.survivors, 0);
      EXPECT_TRUE(ended.status == 0 || is_struck) << ended.status;
      all += ended.output;
    }
    for (Process& process : processes_) {
      if (!stops_ || !struck.contains(process.pid())) continue;
      ::kill(process.pid(), SIGCONT);
      const Ended woken = process.wait();
      EXPECT_FALSE(woken.timed_out);
      EXPECT_EQ(entries_in(woken.output).size(), 1U) << woken.output;
    }
    EXPECT_THAT(all, ContainsRegex("run has returned [1-9] right results"));
    EXPECT_EQ(occurrences(all, "WRONG"), 0);
    for (const Entry& entry : entries_in(all))
      generations = std::max(generations, entry.generation);
    description += '\n' + all;
  }

  std::string description;
  std::set<pid_t> struck;
  int generations = 0;

 private:
  int below(std::size_t limit) { return static_cast<int>(random_() % limit); }

  void launch(Words command, int ranks) {
    if (start_ == Start::spawned) command.push_back(fmt::format("nproc={}", ranks));
    if (start_ == Start::supervised)
      command.insert(command.begin(), {program("cohort"), "run", "-n", std::to_string(ranks)});
    if (start_ != Start::launched)
      return static_cast<void>(processes_.emplace_back(command, environment_));
    static const int port = free_port();
    for (int rank = 0; rank < ranks; ++rank)
      processes_.emplace_back(command, rank_variables(rank, ranks, port, environment_));
  }

  [[nodiscard]] std::string output() const {
    std::string all;
    for (const Process& process : processes_) all += process.output();
    return all;
  }

  // Any worker, a replacement that has yet to join too, but never the last that has held the state.
  pid_t choose_victim() {
    std::set<pid_t> holders;
    std::vector<pid_t> workers;
    for (const Entry& entry : entries_in(output())) {
      if (!struck.contains(entry.pid)) holders.insert(entry.pid);
    }
    for (const Process& process : processes_) {
      for (const pid_t pid : process.descendants()) {
        const bool is_worker = start_ == Start::launched ? pid == process.pid()
                                                         : detail::parent_of(pid) == process.pid();
        const bool is_guard = read_file(fmt::format("/proc/{}/comm", pid)) == "cohort-guard\n";
        const bool is_last_holder = holders == std::set{pid};
        if (is_worker && !is_guard && !is_last_holder && !struck.contains(pid))
          workers.push_back(pid);
      }
    }
    return workers.empty() ? 0 : workers[below(workers.size())];
  }

  std::mt19937 random_;
  Start start_;
  bool stops_;
  int faults_;
  Environment environment_;
  std::list<Process> processes_;
};

TEST(ElasticChaos, EveryJobEndsWithTheBitsOfAnUndisturbedRun) {
  const int first = number_in_variable("CHAOS_SEED", 1);
  const int runs = number_in_variable("CHAOS_RUNS", 24);
  std::size_t faults = 0;
  int regrouped = 0;
  for (int seed = first; seed < first + runs; ++seed) {
    const auto failures = [] {
      return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
    };
    const int earlier = failures();
    ChaosRun run(seed);
    run.disturb();
    run.check();
    if (failures() != earlier) std::cout << run.description << '\n';
    faults += run.struck.size();
    regrouped += run.generations != 0 ? 1 : 0;
  }
  std::cout << runs << " runs with " << faults << " faults; " << regrouped
            << " regrouped inside run\n";
  EXPECT_GE(2 * regrouped, runs - 1) << "the faults come too late to matter";
}

}  // namespace
}  // namespace cohort::test
