#include "support/running_job.hpp"

#include "support/ranks.hpp"

namespace cohort::test {

using namespace std::chrono_literals;

bool uses_mpi(const std::string& backend) { return backend == "mpi" || backend == "horovod"; }

std::vector<std::string> transports_and_nccl() {
  std::vector<std::string> names = transports();
  if (std::filesystem::exists(standin_folder() / "libnccl.so.2")) names.emplace_back("nccl");
  return names;
}

bool can_make_namespaces() {
  return is_installed("ip") && run_command({"unshare", "--net", "--mount", "true"}).status == 0;
}

Words fault_job(const std::string& backend, const std::string& scenario, int victim) {
  return {program("fault_job"), backend, scenario, std::to_string(victim)};
}

RunningJob::RunningJob(const std::vector<std::string>& command, Start start, int ranks,
                       Environment environment, const std::string& redirections) {
  const auto add = [&](Words words, const Environment& variables) {
    words.insert(words.end(), command.begin(), command.end());
    if (!redirections.empty())
      words.insert(words.begin(), {"sh", "-c", "exec \"$@\" " + redirections, "sh"});
    processes_.emplace_back(words, variables);
  };
  environment["TMPDIR"] = scratch_.path();
  environment["OMPI_MCA_btl_vader_backing_directory"] = scratch_.path();
  if (command[1] == "nccl") environment["LD_LIBRARY_PATH"] = standin_folder();
  if (start == Start::spawned) {
    environment["COHORT_NPROC_PER_NODE"] = std::to_string(ranks);
    add({}, environment);
  } else if (start == Start::supervised) {
    add({program("cohort"), "run", "-n", std::to_string(ranks), "--"}, environment);
  } else if (uses_mpi(command[1])) {
    add({"mpirun", "-n", std::to_string(ranks), "--bind-to", "none", "--mca", "pml", "ob1", "--mca",
         "btl", "self,vader"},
        environment);
  } else {
    environment["COHORT_TOKEN"] = scratch_.path();
    const int port = free_port();
    for (int rank = 0; rank < ranks; ++rank)
      add({}, rank_variables(rank, ranks, port, environment));
  }
}

Process& RunningJob::process(int rank) {
  return *std::next(processes_.begin(), processes_.size() == 1 ? 0 : rank);
}

bool RunningJob::wait_for_output(const std::string& text, int times) {
  const auto has_appeared = [&] {
    int seen = 0;
    for (const Process& process : processes_) seen += occurrences(process.output(), text);
    return seen >= times;
  };
  return comes_true(has_appeared, 60s);
}

Ended RunningJob::wait(int stopped) {
  Ended all;
  Process* last = stopped >= 0 && processes_.size() > 1 ? &process(stopped) : nullptr;
  for (Process& process : processes_) {
    if (&process == last) continue;
    const Ended one = process.wait(40s);
    all.status = std::max(all.status, one.status);
    all.output += one.output;
    all.timed_out = all.timed_out || one.timed_out;
    all.survivors += one.survivors;
  }
  if (last != nullptr) all.output += last->wait(0s).output;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(scratch_.path())) {
    if (entry.is_directory()) continue;
    ++all.survivors;
    all.output += "left behind: " + entry.path().string() + '\n';
  }
  return all;
}

Ended RunningJob::finish(int stopped) {
  Ended ended = wait(stopped);
  EXPECT_FALSE(ended.timed_out) << ended.output;
  EXPECT_EQ(ended.survivors, 0) << ended.output;
  return ended;
}

}  // namespace cohort::test
