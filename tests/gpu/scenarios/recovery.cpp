// The scenario of a rank that is killed while the others' kernels wait for it. They must get their
// GPU back, and then work in a new scope, without that rank.
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "scenarios.hpp"

namespace scenarios {
namespace {

using Clock = std::chrono::steady_clock;

void join_job(int rank, int ranks, const std::string& file) {
  for (const char* name : {"RANK", "LOCAL_RANK"}) ::setenv(name, std::to_string(rank).c_str(), 1);
  ::setenv("WORLD_SIZE", std::to_string(ranks).c_str(), 1);
  cohort::initialize("nccl", {.init_method = "file://" + file});
}

void reduce_and_verify(Workbench& bench, cohort::Buffer data) {
  bench.write(data, input_of(bench.rank, bench.ranks));
  cohort::all_reduce(data, cohort::Op::sum, bench.on_stream());
  bench.expect("all_reduce", data, sum_of_all(bench.ranks));
  bench.verify();
}

// Returns the time of the last call.
Clock::time_point lose_last_rank(Workbench& bench) {
  const cohort::Buffer data = bench.floats(bench.large);
  reduce_and_verify(bench, data);
  const int victim = bench.ranks - 1;
  const auto start = Clock::now();
  try {
    // The barrier lets no rank die before all have verified.
    cohort::barrier();
    if (bench.rank == victim) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
      std::raise(SIGKILL);
    }
    cohort::all_reduce(data, cohort::Op::sum, bench.on_stream());
    // Only NCCL's abort ends the wait for the stream, and the failure is thrown after it.
    bench.verify();
    require(false, "all_reduce worked without a rank");
  } catch (const cohort::PeerError& error) {
    require(error.rank() == victim, std::string("another rank was blamed: ") + error.what());
  }
  return start;
}

int run_rank(int rank, int ranks, bool is_quick, const std::string& folder) try {
  join_job(rank, ranks, folder + "/first");
  Clock::time_point start;
  {
    Workbench bench(is_quick);
    start = lose_last_rank(bench);
  }
  cohort::finalize();
  const cohort::Seconds took = Clock::now() - start;

  join_job(rank, ranks - 1, folder + "/second");
  {
    Workbench bench(is_quick);
    reduce_and_verify(bench, bench.floats(bench.large));
  }
  cohort::finalize();
  if (rank == 0) {
    std::printf("result: the failed scope had ended %.2f s after its last call\n", took.count());
  }
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
  return 1;
}

}  // namespace

void recovery(int ranks, bool is_quick) {
  std::string folder = std::filesystem::temp_directory_path() / "cohort-recovery-XXXXXX";
  require(::mkdtemp(folder.data()) != nullptr, "cannot make the folder " + folder);
  std::vector<pid_t> processes;
  for (int rank = 0; rank < ranks; ++rank) {
    const pid_t pid = ::fork();
    require(pid >= 0, "cannot start a rank");
    if (pid == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      std::exit(run_rank(rank, ranks, is_quick, folder));
    }
    processes.push_back(pid);
  }
  std::string wrong;
  for (int rank = 0; rank < ranks; ++rank) {
    int status = 0;
    ::waitpid(processes[rank], &status, 0);
    const int code = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
    if (code == (rank == ranks - 1 ? 128 + SIGKILL : 0) || !wrong.empty()) continue;
    wrong = "rank " + std::to_string(rank) + " ended with status " + std::to_string(code);
  }
  std::filesystem::remove_all(folder);
  require(wrong.empty(), wrong);
}

}  // namespace scenarios
