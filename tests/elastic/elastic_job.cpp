// An elastic job for tests that start it in various ways, and disturb it from outside:
//
//     elastic_job BACKEND [NAME=VALUE...]
//
// nproc spawns. steps, weights and exchange (0 to 2) shape the training, and pace is the
// microseconds that a step sleeps. While the file `hold` names exists, each step takes 50 ms, so
// that the job lasts. With fork=1 each rank forks a child that outlives it. scopes is how often all
// of this is done.
#include <unistd.h>

#include <cstdio>
#include <filesystem>
#include <map>
#include <thread>

#include "elastic/training.hpp"

namespace {

using cohort::test::ExactTraining;
using Point = ExactTraining::Point;

struct Arguments {
  std::map<std::string, std::string> values;

  [[nodiscard]] std::uint64_t number(const std::string& name, std::uint64_t otherwise) const {
    return values.contains(name) ? std::stoull(values.at(name)) : otherwise;
  }
};

void say(const std::string& line) { cohort::force_print(line); }

std::string describe_rank(std::uint64_t step) {
  using std::to_string;
  return "process " + to_string(::getpid()) + " is rank " + to_string(cohort::get_rank()) + " of " +
         to_string(cohort::get_world_size()) + " on " + cohort::backend() + " in generation " +
         to_string(cohort::generation()) + " at step " + to_string(step);
}

std::uint64_t train(ExactTraining training, const Arguments& arguments) {
  if (arguments.number("fork", 0) != 0 && ::fork() == 0) {
    ::sleep(120);
    ::_exit(0);
  }
  const std::chrono::microseconds pace(arguments.number("pace", 0));
  const std::string hold = arguments.values.contains("hold") ? arguments.values.at("hold") : "";
  std::uint64_t begun = 0;
  std::uint64_t repeated = 0;
  training.hook = [&](Point point, std::uint64_t step) {
    if (point == Point::entry) say(describe_rank(step));
    if (point != Point::compute) return;
    repeated += step < std::exchange(begun, step + 1) ? 1 : 0;
    std::this_thread::sleep_for(pace);
    if (!hold.empty() && std::filesystem::exists(hold))
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
  };
  say("process " + std::to_string(::getpid()) + " is waiting to run");
  const std::uint64_t digest = training.run();
  say("process " + std::to_string(::getpid()) + " has finished with " +
      (digest == training.expected(training.steps).digest() ? "the right" : "a WRONG") +
      " state, and has repeated " + std::to_string(repeated) + " steps");
  return digest;
}

}  // namespace

int main(int argc, char** argv) try {
  Arguments arguments;
  for (const std::string& word : std::vector<std::string>(argv + 2, argv + argc))
    arguments.values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  const ExactTraining training{
      arguments.number("steps", 20), arguments.number("weights", 1000),
      static_cast<ExactTraining::Exchange>(arguments.number("exchange", 0))};
  cohort::Options options;
  if (const auto nproc = arguments.number("nproc", 0)) options.nproc_per_node = nproc;
  for (std::uint64_t scope = 0; scope < arguments.number("scopes", 1); ++scope) {
    cohort::Parallel parallel(argv[1], options);
    const auto results =
        parallel.run([&](int /*local_rank*/) { return train(training, arguments); });
    const bool are_right =
        std::ranges::count(results, training.expected(training.steps).digest()) ==
        std::ssize(results);
    say("run has returned " + std::to_string(results.size()) + (are_right ? " right" : " WRONG") +
        " results");
  }
} catch (const cohort::LeftJob& left) {
  say(left.what());
} catch (const std::exception& error) {
  say(std::string("main caught ") + error.what());
  return 1;
}
