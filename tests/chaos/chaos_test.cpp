// Injects one seeded fault into each of many jobs. CHAOS_RUNS sets how many, and CHAOS_SEED the
// first seed; a run that fails is repeated with its seed and CHAOS_RUNS=1.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <random>
#include <regex>
#include <thread>

#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

struct Fault {
  enum Flags : unsigned {
    timed = 1,             ///< It strikes at any moment, which may be after the job's end.
    hits_parent = 2,       ///< The test signals the parent or `cohort run`.
    needs_supervisor = 4,  ///< A spawning parent or `cohort run`.
    needs_joining = 8,     ///< Anything but a spawn.
    blames_victim = 16,
    is_harmless = 32,  ///< The job must end well.
  };

  std::string name;
  int weight;
  unsigned flags;
  std::string says{};  ///< What the output must hold.
  std::vector<std::string> backends = transports();
};

std::vector<Fault> faults() {
  using enum Fault::Flags;
  std::vector<std::string> no_mpi = transports();
  std::erase_if(no_mpi, uses_mpi);
  std::vector<Fault> all{
      {"kill", 8, timed | blames_victim},
      {"stop", 2, timed | blames_victim},
      {"throw", 2, blames_victim},
      {"exit", 2, blames_victim},
      {"leave", 2, blames_victim},
      {"mismatch", 2, blames_victim},
      {"kill_parent", 2, timed | hits_parent | needs_supervisor},
      {"interrupt", 2, timed | hits_parent | needs_supervisor},
      {"suspend", 1, timed | hits_parent | needs_supervisor | is_harmless},
      {"unseen", 2, needs_joining | blames_victim, "differs between ranks"},
      {"cross", 2, blames_victim, "deadlock: every rank is waiting"},
      {"rescue", 1, is_harmless},
      {"absent", 2, needs_supervisor | blames_victim},
      {"stop_all", 1, needs_supervisor, "has been stopped for"},
      {"full", 1, needs_supervisor},
      {"limit", 2, blames_victim, "(ulimit -n)", no_mpi},
  };
  if (has_backend("mpi"))
    all.push_back({"outstay", 1, blames_victim, "not begun to exit", {"mpi"}});
  if (has_backend("gloo") && can_make_namespaces()) {
    all.push_back({"cut", 1, 0, "have been unreachable", {"gloo", "shm+gloo"}});
  }
  return all;
}

struct Plan {
  Plan(unsigned seed, const std::vector<Fault>& all) {
    std::mt19937 random(seed);
    const auto one_of = [&](const auto& choices) { return choices[random() % choices.size()]; };
    std::vector<Fault> weighted;
    for (const Fault& each : all) weighted.insert(weighted.end(), each.weight, each);
    fault = one_of(weighted);
    backend = one_of(fault.backends);
    ranks = 3 + static_cast<int>(random() % 2);
    victim = static_cast<int>(random() % ranks);

    std::vector<Start> starts;
    if (!is(Fault::needs_joining)) starts.push_back(Start::spawned);
    if (!uses_mpi(backend)) starts.push_back(Start::supervised);
    // What mpirun does when a rank goes missing inside MPI_Init is its own affair.
    if (!is(Fault::needs_supervisor) && !(uses_mpi(backend) && is(Fault::timed))) {
      starts.push_back(Start::launched);
    }
    start = one_of(starts);
    has_helpers = random() % 3 == 0 && start != Start::launched && fault.name != "cut";
    redirections = fault.name == "full"                           ? ">/dev/full"
                   : random() % 4 == 0 && start == Start::spawned ? "<&- 2>&-"
                                                                  : "";
    // From before the first instruction to after the last, with as many early moments as late ones.
    const double lifetime = uses_mpi(backend) ? 400e3 : backend == "gloo" ? 250e3 : 60e3;
    const double share = static_cast<double>(random()) / std::mt19937::max();
    moment =
        is(Fault::timed) ? std::lround(lifetime * share * share) : static_cast<long>(random() % 24);
  }

  [[nodiscard]] bool is(Fault::Flags flag) const { return (fault.flags & flag) != 0; }

  [[nodiscard]] std::string describe() const {
    constexpr std::array starts{"spawned", "launched", "under cohort run"};
    return fmt::format("{} rank {} of {} on {} at {}, {}{} {}", fault.name, victim, ranks, backend,
                       moment, starts.at(static_cast<std::size_t>(start)),
                       has_helpers ? ", with helpers" : "", redirections);
  }

  Fault fault;
  std::string backend;
  int ranks;
  int victim;
  Start start;
  bool has_helpers;
  std::string redirections;
  long moment;
};

Ended run(const Plan& plan) {
  const std::string& fault = plan.fault.name;
  // Only a rank that stays away, or a death before the rank has met the others, may need a timeout.
  const bool stays_away = fault == "stop" || fault == "stop_all" || fault == "outstay";
  Environment environment{
      {"COHORT_TIMEOUT", stays_away ? "2" : "600"},
      {"COHORT_STARTUP_TIMEOUT", fault == "kill" || fault == "stop" ? "3" : "600"},
      {"COHORT_NODE_TIMEOUT", "2"}};
  if (plan.has_helpers) environment["HELPERS"] = "1";
  std::vector<std::string> command{program("chaos_job"), plan.backend,
                                   plan.is(Fault::hits_parent) ? "none" : fault,
                                   std::to_string(plan.victim), std::to_string(plan.moment)};
  if (fault == "cut") {
    command.insert(command.begin(), {source_dir() / "tests/support/lose-node",
                                     "cut" + std::to_string(plan.victim % 2), "30"});
    return Process(command, environment).wait();
  }
  RunningJob job(command, plan.start, plan.ranks, environment, plan.redirections);
  if (plan.is(Fault::hits_parent)) {
    const pid_t parent = job.process().pid();
    std::this_thread::sleep_for(std::chrono::microseconds(plan.moment));
    ::kill(parent, fault == "interrupt" ? SIGINT : fault == "suspend" ? SIGTSTP : SIGKILL);
    if (fault == "suspend") {
      std::this_thread::sleep_for(std::chrono::milliseconds(300));
      ::kill(parent, SIGCONT);
    }
  }
  return job.wait(fault == "stop" ? plan.victim : -1);
}

// Checks whom each error blames, and adds the seconds that workers took to hear of the fault.
void check_blame(const Plan& plan, const std::string& output, std::vector<double>& delays) {
  std::smatch struck;
  const bool has_time = std::regex_search(output, struck, std::regex("fault at (\\d+)"));
  const std::regex caught("(main|worker(\\d)) caught \\w+ blaming (-?\\d+) at (\\d+)");
  for (std::sregex_iterator error(output.begin(), output.end(), caught), end; error != end;
       ++error) {
    const bool is_worker = (*error)[2].matched;
    const int blamed = std::stoi((*error)[3]);
    if (plan.is(Fault::blames_victim)) {
      EXPECT_EQ(blamed, plan.victim);
    } else if (plan.fault.name == "cut" && is_worker) {
      EXPECT_EQ(blamed, std::stoi((*error)[2]) < 2 ? 2 : 0);
    }
    if (has_time && is_worker && plan.fault.name != "stop") {
      delays.push_back(static_cast<double>(std::stol((*error)[4]) - std::stol(struck[1])) / 1e6);
    }
  }
}

TEST(Chaos, NoHangNoWrongValueNoWrongCulpritAndNoOrphan) {
  const int first = number_in_variable("CHAOS_SEED", 1);
  const int runs = number_in_variable("CHAOS_RUNS", 32);
  const std::vector<Fault> all = faults();
  std::vector<double> delays;
  int failed_jobs = 0;
  for (int seed = first; seed < first + runs; ++seed) {
    const Plan plan(seed, all);
    const Ended ended = run(plan);
    SCOPED_TRACE(fmt::format("seed {}: {}\n{}", seed, plan.describe(), ended.output));
    EXPECT_FALSE(ended.timed_out);
    EXPECT_EQ(ended.survivors, 0);
    EXPECT_EQ(occurrences(ended.output, "WRONG"), 0);
    EXPECT_THAT(ended.output, HasSubstr(plan.fault.says));
    failed_jobs += ended.status != 0 ? 1 : 0;
    check_blame(plan, ended.output, delays);
    // A timed fault may come after the end. Any other that does harm must fail the job.
    if (plan.is(Fault::is_harmless)) {
      EXPECT_EQ(ended.status, 0);
    } else if (!plan.is(Fault::timed)) {
      EXPECT_NE(ended.status, 0);
    }
    if (plan.is(Fault::blames_victim) && !plan.is(Fault::timed)) {
      EXPECT_THAT(ended.output, HasSubstr("rank " + std::to_string(plan.victim)));
    }
  }
  std::sort(delays.begin(), delays.end());
  std::cout << runs << " runs, of which the fault ended " << failed_jobs << '\n';
  if (delays.empty()) return;
  std::cout << delays.size() << " survivors heard of it after " << delays[delays.size() / 2]
            << " s at the median and " << delays.back() << " s at most\n";
}

}  // namespace
}  // namespace cohort::test
