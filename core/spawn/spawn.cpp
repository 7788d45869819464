#include "spawn/spawn.hpp"

#include <dlfcn.h>
#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>
#include <tuple>

#include "cohort/codec.hpp"
#include "control/supervisor_link.hpp"
#include "device/cuda.hpp"
#include "os/signals.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"
#include "plugin/folders.hpp"
#include "spawn/binding.hpp"
#include "spawn/mpi_launcher.hpp"
#include "spawn/supervisor.hpp"

namespace cohort::detail {
namespace {

// Set in a fresh copy of the program, which is to run a task instead of the rest of `main`.
constexpr const char* worker_variable = "COHORT_WORKER";

// What a fresh copy receives: the task, its sockets, and the parent's working directory.
using WorkerMessage = std::tuple<std::string, WorkerSockets, std::string>;

constexpr const char* advice_against_fork =
    "run a cohort::Worker instead, which starts fresh copies of the program";

bool mpi_has_started() {
  int started = 0;
  void* query = ::dlsym(RTLD_DEFAULT, "MPI_Initialized");
  return query != nullptr && reinterpret_cast<int (*)(int*)>(query)(&started) == 0 && started != 0;
}

void refuse_unsafe_fork() {
  const auto refuse = [](const std::string& what) {
    throw Error(
        fmt::format("cannot fork workers after {} has started in this process; spawn before "
                    "that, or {}",
                    what, advice_against_fork));
  };
  if (mpi_has_started()) refuse("MPI");
  if (cuda_has_started()) refuse("CUDA");
  for (const Backend& backend : loaded_backends()) {
    if (backend.has(COHORT_FORK_UNSAFE)) refuse("the backend " + quote(backend.name));
  }
}

// Called after the fork, because libraries that are ready for one, such as OpenBLAS, have stopped
// their threads by then.
void warn_of_threads(const Log& log) {
  static std::atomic<bool> warned = false;
  if (warned || thread_count() <= 1) return;
  // A thread stays listed for a moment after it has been joined.
  std::this_thread::sleep_for(std::chrono::milliseconds(5));
  const int others = thread_count() - 1;
  if (others <= 0 || warned.exchange(true)) return;
  log.warning(
      fmt::format("forked workers from a process with {} other thread{}, whose locks stay "
                  "locked in them; if they hang, {}",
                  others, others == 1 ? "" : "s", advice_against_fork));
}

std::vector<std::string> own_command() {
  std::vector<std::string> command;
  std::ifstream arguments("/proc/self/cmdline");
  for (std::string argument; std::getline(arguments, argument, '\0');) command.push_back(argument);
  command.resize(std::max<std::size_t>(command.size(), 1));
  // The file's own name looks better in ps, but only the link still works if the file is replaced.
  std::error_code ignored;
  const std::filesystem::path link = "/proc/self/exe";
  const std::filesystem::path file = std::filesystem::read_symlink(link, ignored);
  command[0] = std::filesystem::equivalent(link, file, ignored) ? file : link;
  return command;
}

// The ranks of a one-node job find each other at a socket that is open before any of them starts.
Fd listen_for_ranks(NodePlan& plan) {
  Fd listener = listen_on({plan.master_addr == "::1" ? "::1" : "127.0.0.1", plan.master_port});
  const Endpoint bound = local_endpoint(listener.get());
  plan.master_addr = bound.host;
  plan.master_port = bound.port;
  plan.job_id = random_token();
  return listener;
}

WorkerSpec describe_worker(const WorkerProgram& program, const NodePlan& plan, int local_rank,
                           WorkerSockets sockets) {
  WorkerSpec spec{.rank = plan.first_rank() + local_rank,
                  .environment = worker_environment(plan, local_rank),
                  .inherits = {sockets.server, sockets.stub},
                  .must_send_result = true,
                  .is_newcomer = plan.elastic.is_newcomer};
  if (program.body) {
    spec.body = [&program, sockets] { return program.body(sockets); };
    return spec;
  }
  spec.command = chosen_worker_command().empty() ? own_command() : chosen_worker_command();
  spec.environment[worker_variable] = "1";
  // The copy starts in the folder where this program did, so that a relative rpath or
  // LD_LIBRARY_PATH holds, and then moves to the present one.
  std::error_code ignored;
  const std::string present_folder = std::filesystem::current_path(ignored);
  if (!present_folder.empty()) spec.folder = starting_folder();
  spec.task = encode(WorkerMessage(program.task, sockets, present_folder));
  return spec;
}

JobOutcome start_and_wait(const WorkerProgram& program, const NodePlan& plan,
                          const Settings& settings, Fd listener, std::optional<MpiLauncher>& mpi) {
  const Binding binding(settings, plan.nproc_per_node);
  Supervisor supervisor(settings, plan);
  const auto start = [&](const NodePlan& its_plan, int local_rank) {
    // Each socket is closed here once its worker has it, so that no later worker inherits it.
    const Fd server = std::exchange(listener, {});
    const Fd stub = mpi ? mpi->listen_for_stub(local_rank) : Fd();
    WorkerSpec worker = describe_worker(program, its_plan, local_rank, {server.get(), stub.get()});
    binding.apply(local_rank, worker);
    supervisor.start(worker);
  };
  for (int local_rank = 0; local_rank < plan.nproc_per_node; ++local_rank) start(plan, local_rank);
  supervisor.on_replace([&](int rank, const ElasticLaunch& launch) {
    NodePlan later = plan;
    later.elastic = launch;
    start(later, rank - plan.first_rank());
  });
  if (mpi) mpi->start(supervisor);
  if (program.body) warn_of_threads(settings.log);
  return supervisor.wait();
}

}  // namespace

std::vector<std::string>& chosen_worker_command() {
  static std::vector<std::string> command;
  return command;
}

std::vector<std::string> spawn_workers(const WorkerProgram& program, NodePlan plan,
                                       const Settings& settings,
                                       const std::optional<Backend>& mpi_backend) {
  if (program.body) refuse_unsafe_fork();
  reserve_descriptors(plan.nproc_per_node);
  Fd listener = plan.nnodes == 1 ? listen_for_ranks(plan) : Fd();
  // The ranks of an elastic job meet at a private socket, which any of them can take over.
  if (settings.min_ranks) listener.reset();
  std::optional<MpiLauncher> mpi;
  if (mpi_backend) mpi.emplace(*mpi_backend, plan.nproc_per_node);
  JobOutcome outcome = start_and_wait(program, plan, settings, std::move(listener), mpi);
  if (mpi && outcome.failure) outcome.failure->message += mpi->explain_failure(outcome.has_joined);
  mpi.reset();
  // Workers may take SIGTERM as a request to save and stop, and succeed.
  if (outcome.signal != 0 && (outcome.failure || outcome.signal != SIGTERM)) {
    // This reaches the application's own handler, or ends the process if it has none.
    std::raise(outcome.signal);
    throw SpawnError("the job was interrupted by " + name_signal(outcome.signal));
  }
  if (outcome.failure) throw SpawnError(outcome.failure->message, outcome.failure->rank);
  if (outcome.results.empty()) throw LeftJob("this node is no longer part of its elastic job");
  return std::move(outcome.results);
}

std::optional<std::pair<std::string, WorkerSockets>> receive_worker_task() {
  if (std::getenv(worker_variable) == nullptr) return std::nullopt;
  ::unsetenv(worker_variable);
  auto [task, sockets, folder] = decode<WorkerMessage>(SupervisorLink::find().receive_task());
  if (!folder.empty()) std::ignore = ::chdir(folder.c_str());
  return std::pair(std::move(task), sockets);
}

}  // namespace cohort::detail
