// Injects one seeded fault into each of many jobs. CHAOS_RUNS sets how many, and CHAOS_SEED the
// first seed; a run that fails is repeated with its seed and CHAOS_RUNS=1.
#include <algorithm>
#include <cmath>
#include <csignal>
#include <random>
#include <regex>
#include <thread>

#include "faults/jobs.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

int variable(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

struct Plan {
  explicit Plan(unsigned seed) {
    std::mt19937 random(seed);
    const auto one_of = [&](const std::vector<std::string>& all) {
      return all[random() % all.size()];
    };
    backend = one_of(transports());
    fault = one_of({"kill", "kill", "kill", "kill", "stop", "throw", "exit", "leave", "mismatch",
                    "kill_parent", "interrupt"});
    ranks = 3 + static_cast<int>(random() % 2);
    victim = static_cast<int>(random() % ranks);
    // What mpirun does when a rank goes missing inside MPI_Init or MPI_Finalize is its own affair.
    const bool needs_parent =
        fault == "kill_parent" || fault == "interrupt" || (uses_mpi(backend) && is_timed());
    start = needs_parent || random() % 2 == 0 ? Start::spawned : Start::launched;
    // From before the first instruction to after the last, with as many early moments as late ones.
    const double lifetime = uses_mpi(backend) ? 400e3 : backend == "gloo" ? 250e3 : 60e3;
    const double share = static_cast<double>(random()) / std::mt19937::max();
    moment = is_timed() ? std::lround(lifetime * share * share) : static_cast<long>(random() % 24);
  }

  [[nodiscard]] bool hits_parent() const { return fault == "kill_parent" || fault == "interrupt"; }
  [[nodiscard]] bool is_timed() const {
    return fault == "kill" || fault == "stop" || hits_parent();
  }

  std::string backend;
  std::string fault;
  int ranks;
  int victim;
  Start start;
  long moment;
};

Ended run(const Plan& plan) {
  // Only a stop, or a death before the rank has met the others, may need a timeout.
  const Environment environment{
      {"COHORT_TIMEOUT", plan.fault == "stop" ? "2" : "600"},
      {"COHORT_STARTUP_TIMEOUT", plan.is_timed() && !plan.hits_parent() ? "3" : "600"}};
  RunningJob job({program("chaos_job"), plan.backend, plan.hits_parent() ? "none" : plan.fault,
                  std::to_string(plan.victim), std::to_string(plan.moment)},
                 plan.start, plan.ranks, environment);
  if (plan.hits_parent()) {
    std::this_thread::sleep_for(std::chrono::microseconds(plan.moment));
    ::kill(job.process().pid(), plan.fault == "interrupt" ? SIGINT : SIGKILL);
  }
  return job.wait(plan.fault == "stop" ? plan.victim : -1);
}

// Checks whom each error blames, and adds the seconds that workers took to hear of the fault.
void check_blame(const Plan& plan, const std::string& output, std::vector<double>& delays) {
  std::smatch struck;
  const bool has_time = std::regex_search(output, struck, std::regex("fault at (\\d+)"));
  const std::regex caught("(\\w+) caught (\\w+) blaming (-?\\d+) at (\\d+)");
  for (std::sregex_iterator error(output.begin(), output.end(), caught), end; error != end;
       ++error) {
    EXPECT_EQ(std::stoi((*error)[3]), plan.victim);
    if (has_time && (*error)[1] == "worker" && plan.fault != "stop") {
      delays.push_back(static_cast<double>(std::stol((*error)[4]) - std::stol(struck[1])) / 1e6);
    }
  }
}

TEST(Chaos, NoHangNoWrongValueNoWrongCulpritAndNoOrphan) {
  const int first = variable("CHAOS_SEED", 1);
  const int runs = variable("CHAOS_RUNS", 24);
  std::vector<double> delays;
  int failed_jobs = 0;
  for (int seed = first; seed < first + runs; ++seed) {
    const Plan plan(seed);
    const Ended ended = run(plan);
    SCOPED_TRACE(testing::Message()
                 << "seed " << seed << ": " << plan.fault << " rank " << plan.victim << " of "
                 << plan.ranks << " on " << plan.backend << " at " << plan.moment
                 << (plan.start == Start::spawned ? ", spawned\n" : ", launched\n")
                 << ended.output);
    EXPECT_FALSE(ended.timed_out);
    EXPECT_EQ(ended.survivors, 0);
    EXPECT_EQ(occurrences(ended.output, "WRONG"), 0);
    failed_jobs += ended.status != 0 ? 1 : 0;
    if (plan.hits_parent()) continue;
    check_blame(plan, ended.output, delays);
    // A timed fault may come after the end. Any other must fail the job, and be named.
    if (plan.is_timed()) continue;
    EXPECT_NE(ended.status, 0);
    EXPECT_THAT(ended.output, testing::HasSubstr("rank " + std::to_string(plan.victim)));
  }
  std::sort(delays.begin(), delays.end());
  std::cout << runs << " runs, of which the fault ended " << failed_jobs << '\n';
  if (delays.empty()) return;
  std::cout << delays.size() << " survivors heard of it after " << delays[delays.size() / 2]
            << " s at the median and " << delays.back() << " s at most\n";
}

}  // namespace
}  // namespace cohort::test
