#include "support/launching.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>

#include "os/socket.hpp"
#include "os/text.hpp"

namespace cohort::test {
namespace {

std::string torch_prefix() { return detail::current_environment()["COHORT_TEST_TORCH_PREFIX"]; }

Words cluster_command(bool with_slurm) {
  Words command{source_dir() / "tests/launch/with-cluster"};
  if (with_slurm) command.emplace_back("--slurm");
  command.insert(command.end(),
                 {"bash", "-c", "export -p >/run/cluster/variables; echo ready; sleep infinity"});
  return command;
}

}  // namespace

Words shell(const std::string& line) {
  constexpr const char* preamble = R"(
    set -e
    export PATH="$1:$PATH${2:+:$2/bin}" PYTHON="$2/bin/python"
    export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
    export OMPI_MCA_rmaps_base_oversubscribe=1 OMPI_MCA_mpi_yield_when_idle=1
    export OMPI_MCA_hwloc_base_binding_policy=none OMPI_MCA_pml=ob1
    both() { local status=0; eval "$1" & eval "$2" || status=$?; wait $! && return $status; }
  )";
  return {"bash", "-c", preamble + line, "bash", build_dir() / "bin", torch_prefix()};
}

Words run_script(const std::string& flags, const std::string& script) {
  Words command = detail::split(flags, ' ');
  command.insert(command.begin(), {program("cohort"), "run"});
  command.insert(command.end(), {"--", "sh", "-c", script});
  return command;
}

Words lines_of(const Words& command, const Environment& environment) {
  const Ended ended = run_command(command, environment);
  EXPECT_EQ(ended.status, 0) << ended.output;
  return detail::split(ended.output, '\n');
}

void expect_job(const Ended& ended, const std::string& backends, const std::vector<int>& nodes,
                int times) {
  const auto size = std::ssize(nodes);
  const int node_count = *std::max_element(nodes.begin(), nodes.end()) + 1;
  std::string wrong;
  for (const std::string& backend : detail::split(backends, ',')) {
    for (int rank = 0; rank < size; ++rank) {
      const int node = nodes[rank];
      const std::string line = fmt::format(
          "backend={} rank={}/{} local={}/{} node={}/{} sum={};", backend, rank, size,
          std::count(nodes.begin(), nodes.begin() + rank, node),
          std::count(nodes.begin(), nodes.end(), node), node, node_count, size * (size + 1) / 2);
      if (occurrences(ended.output, line) != times) wrong += line + '\n';
    }
  }
  EXPECT_TRUE(ended.status == 0 && wrong.empty())
      << "status " << ended.status << "; expected " << times << " each of:\n"
      << wrong << "in:\n"
      << ended.output;
}

void expect_refusal(const Ended& ended, const Words& phrases) {
  EXPECT_NE(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, Not(HasSubstr(" sum=")));
  for (const std::string& phrase : phrases) EXPECT_THAT(ended.output, HasSubstr(phrase));
}

ProbeJob::ProbeJob(int size, Words arguments, int port)
    : size_(size), port_(port), arguments_(std::move(arguments)) {
  arguments_.insert(arguments_.begin(), program("launch_probe"));
}

Process& ProbeJob::start(int rank, const Environment& environment) {
  return ranks_.emplace_back(arguments_, rank_variables(rank, size_, port_, environment));
}

ProbeJob& ProbeJob::start_all(const Environment& environment) {
  for (int rank = size_ - 1; rank >= 0; --rank) start(rank, environment);
  return *this;
}

detail::Fd ProbeJob::connect() const {
  const auto deadline = detail::deadline_in(std::chrono::seconds(30));
  std::string reason;
  detail::Fd fd;
  const auto connects = [&] {
    fd = detail::try_connect({"127.0.0.1", port_}, deadline, reason);
    return static_cast<bool>(fd);
  };
  if (!comes_true(connects)) throw std::runtime_error("rank 0 does not listen: " + reason);
  return fd;
}

Ended ProbeJob::wait() {
  Ended all;
  for (Process& process : ranks_) {
    const Ended ended = process.wait();
    EXPECT_FALSE(ended.timed_out) << ended.output;
    EXPECT_EQ(ended.survivors, 0) << ended.output;
    all.status = std::max(all.status, ended.status);
    all.output += ended.output;
  }
  ranks_.clear();
  return all;
}

bool has_mpich() {
  return has_backend("gloo") && is_installed("mpiexec.mpich") &&
         std::filesystem::exists(build_dir() / "lib/mpich/libcohort_mpi.so");
}

bool has_torchrun() {
  return !torch_prefix().empty() && ::access((torch_prefix() + "/bin/torchrun").c_str(), X_OK) == 0;
}

std::string Cluster::missing(bool with_slurm) {
  if (::geteuid() != 0) return "root, to make network namespaces";
  if (run_command({"unshare", "--net", "--mount", "--pid", "--fork", "true"}).status != 0) {
    return "the right to make namespaces";
  }
  const std::string programs = with_slurm ? "ip munged slurmctld slurmd srun" : "ip";
  if (run_command(shell("PATH=$PATH:/usr/sbin:/sbin; hash " + programs)).status != 0) {
    return "these programs: " + programs;
  }
  return has_backend("gloo") ? "" : "the gloo backend";
}

Cluster::Cluster(bool with_slurm) : process_(cluster_command(with_slurm)) {
  if (!process_.wait_for_output("ready\n")) {
    throw std::runtime_error("the cluster did not start:\n" + process_.output());
  }
}

Ended Cluster::run(const std::string& line, Seconds limit) {
  const std::string pid = std::to_string(process_.pid());
  Words command{"nsenter",
                "--target",
                pid,
                "--net",
                "--mount",
                "--uts",
                "--root",  // Joining a mount namespace would otherwise leave a chroot.
                "--wd",
                "--pid=/proc/" + pid + "/ns/pid_for_children",
                "bash",
                "-c",
                R"(. /run/cluster/variables; cd "$TMPDIR"; exec "$@")",
                "bash"};
  for (const std::string& word : shell(line)) command.push_back(word);
  return run_command(command, {}, limit);
}

}  // namespace cohort::test
