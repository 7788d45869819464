// Runs one scenario of scripts/test-gpu on the nccl backend, or describes the machine.
//
//   gpu_scenarios SCENARIO RANKS [quick]
//   gpu_scenarios machine
//
// It uses only cohort's public headers and the CUDA runtime, and launches no kernel of its own, so
// it also runs on the stand-in. A line that starts with "result: " is a measurement.
#include <cstdio>
#include <cstdlib>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "scenarios.hpp"

namespace {

using namespace scenarios;

// Throws, with the remedy, if nccl cannot run here.
void describe_machine(int /*local_rank*/) {
  int gpus = 0;
  int driver = 0;
  int runtime = 0;
  check(cudaGetDeviceCount(&gpus), "cudaGetDeviceCount");
  check(cudaDriverGetVersion(&driver), "cudaDriverGetVersion");
  check(cudaRuntimeGetVersion(&runtime), "cudaRuntimeGetVersion");
  std::printf("GPUs: %d%s\n", gpus, is_standin() ? ", of the stand-in" : "");
  std::printf("cohort: %s\n", cohort::version().c_str());
  std::printf("CUDA: driver %d.%d, runtime %d.%d\n", driver / 1000, driver % 1000 / 10,
              runtime / 1000, runtime % 1000 / 10);
  for (const cohort::BackendInfo& info : cohort::describe_backends()) {
    if (info.name == "nccl") std::printf("nccl: %s\n", info.version.c_str());
  }
}

void run_command_line(const std::vector<std::string>& words) {
  if (words == std::vector<std::string>{"machine"}) {
    return cohort::spawn("nccl", describe_machine, {.nproc_per_node = 1});
  }
  const std::map<std::string, void (*)(Workbench&)> spawned{
      {"allocation", allocation}, {"average-tail", average_tail}, {"graphs", graphs},
      {"groups", groups},         {"training", training},         {"transfers", transfers}};
  const bool is_quick = words.size() == 3 && words[2] == "quick";
  char* end = nullptr;
  const long ranks = words.size() == 2 || is_quick ? std::strtol(words[1].c_str(), &end, 10) : 0;
  if (end == nullptr || *end != '\0' || ranks > 16 ||
      ranks < (words[0] == "average-tail" ? 1 : 2)) {
    throw std::runtime_error("usage: gpu_scenarios SCENARIO RANKS (2 to 16) [quick]");
  }
  if (words[0] == "recovery") return recovery(static_cast<int>(ranks), is_quick);
  require(spawned.contains(words[0]), "there is no scenario " + words[0]);
  const auto run = [&](int /*local_rank*/) {
    Workbench bench(is_quick);
    spawned.at(words[0])(bench);
  };
  cohort::spawn("nccl", run, {.nproc_per_node = static_cast<int>(ranks)});
}

}  // namespace

int main(int argc, char** argv) try {
  run_command_line({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
