#include "spawn/mpi_launcher.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"
#include "os/process.hpp"
#include "os/socket.hpp"
#include "os/stopwatch.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "plugin/folders.hpp"
#include "spawn/stub_message.hpp"

namespace cohort::detail {
namespace {

constexpr std::size_t output_limit = 16 << 10;

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

// Whether a variable is a batch scheduler's. Workers keep these, for the application's use.
bool is_scheduler_variable(std::string_view name) {
  // clang-format off
  return starts_with_any(name, {
      "SLURM_", "SLURMD_",
      "SGE_", "PE_HOSTFILE",                   // Grid Engine
      "PBS_",                                  // PBS and Torque
      "LSB_", "LSF_", "JSM_", "CSM_",          // LSF and its jsrun
      "FLUX_",
      "PALS_",
      "ALPS_", "BASIL_", "BATCH_PARTITION_ID", // Cray's aprun
      "COBALT_",
      "LOADL_", "MP_CHILD",                    // LoadLeveler and its poe
      "NB_PARALLEL_JOB_HOSTS",                 // Netbatch
      "PJM_"});                                // Fujitsu
  // clang-format on
}

// Whether a variable tells an MPI launcher where and how to start ranks, or an MPI library how to
// reach its launcher.
bool is_mpi_job_variable(std::string_view name) {
  // These describe the installation, or ask for diagnostics.
  if (starts_with_any(name, {"PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX", "PMIX_DESTDIR",
                             "HYDRA_DEBUG", "I_MPI_HYDRA_DEBUG", "I_MPI_HYDRA_TOPOLIB"})) {
    return false;
  }
  // clang-format off
  return starts_with_any(name, {
      "PMI_", "PMIX_",
      // Open MPI, and PRRTE, which is its launcher from version 5
      "OMPI_COMM_", "OMPI_UNIVERSE", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix",
      "OMPI_MCA_plm", "OMPI_MCA_prte_", "OMPI_MCA_ras", "OMPI_MCA_rmaps",
      "PRTE_LAUNCHED", "PRTE_MCA_ess", "PRTE_MCA_plm", "PRTE_MCA_prte_", "PRTE_MCA_ras",
      "PRTE_MCA_rmaps",
      // Hydra, the launcher of MPICH
      "HYDRA_", "HYDI_", "MPI_LOCAL",
      // Intel MPI
      "I_MPI_HYDRA_", "I_MPI_PMI", "I_MPI_PERHOST", "I_MPI_INFO_", "I_MPI_PIN_INFO",
      "I_MPI_PIN_MAPPING",
      // MVAPICH's mpirun_rsh
      "MV2_COMM_WORLD_", "MVP_COMM_WORLD_", "MPIRUN_", "MPISPAWN_"});
  // clang-format on
}

// The launcher must start a job of its own on this node, whatever job this process is part of.
Environment launcher_environment() {
  Environment environment = current_environment();
  std::erase_if(environment, [](const auto& variable) {
    return is_scheduler_variable(variable.first) || is_mpi_job_variable(variable.first);
  });
  return environment;
}

}  // namespace

MpiLauncher::MpiLauncher(const Backend& backend, int nproc)
    : nproc_(nproc), socket_name_("cohort-stub-" + random_token()) {
  cohort_text command{};
  cohort_text error{};
  if (backend.table.launch_command != nullptr)
    backend.table.launch_command(nproc, &command, &error);
  command_ = split(command.text, '\n');
  if (command_.empty()) {
    throw Error(
        fmt::format("the backend {} cannot spawn; start the program with its own launcher. {}",
                    quote(backend.name), error.text));
  }
  const std::string stub = library_folder() / "cohort_launch_stub";
  if (::access(stub.c_str(), X_OK) != 0) throw_errno("spawning with MPI needs the program " + stub);
  program_ = command_[0];
  command_.insert(command_.end(), {stub, socket_name_});
  command_.insert(command_.begin(), {stub, socket_name_});
}

std::string MpiLauncher::explain_failure(bool has_joined) {
  std::string limits = name_limits_near_mpi(nproc_);
  if (!limits.empty()) limits.insert(0, "; ");
  // MPI tells the launcher why it cannot start. Of later failures the launcher knows little.
  if (has_joined || is_first_cause_) return limits;
  stop();
  while (read_output() > 0) {
  }
  return limits + quote_output();
}

void MpiLauncher::stop() noexcept {
  // Closing is not enough: a child that the application has forked may hold a copy.
  if (stubs_listener_ && ::shutdown(stubs_listener_.get(), SHUT_RDWR) == 0) {
    while (const Fd stub{::accept4(stubs_listener_.get(), nullptr, nullptr, SOCK_CLOEXEC)})
      ::shutdown(stub.get(), SHUT_RDWR);
  }
  stubs_listener_.reset();
  if (pid_ > 0) TEMP_FAILURE_RETRY(::waitpid(pid_, nullptr, 0));
  pid_ = -1;
}

ssize_t MpiLauncher::read_output() {
  std::array<char, 4096> chunk{};
  const ssize_t got = ::recv(output_socket_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (got > 0 && output_.size() < output_limit) output_.append(chunk.data(), got);
  return got;
}

std::string MpiLauncher::quote_output() const {
  if (output_.empty()) return "";
  return fmt::format("\n{} said:\n{}", program_,
                     output_.substr(0, output_.find_last_not_of('\n') + 1));
}

Fd MpiLauncher::listen_for_stub(int rank) const {
  return listen_on(Endpoint::private_socket(fmt::format("{}-{}", socket_name_, rank)));
}

void MpiLauncher::start(Supervisor& supervisor) {
  // The stubs' connections are left unaccepted, so the end of this process resets them all.
  stubs_listener_ = listen_on(Endpoint::private_socket(socket_name_));
  auto [ours, theirs] = socket_pair();
  const ProcessImage image(command_, launcher_environment());
  pid_ = ::fork();
  if (pid_ < 0) throw_errno("cannot start " + program_);
  if (pid_ == 0) {
    // The launcher has files to remove, so it must survive the terminal's signals, the end of this
    // process, and the loss of the reader of its output.
    ::setsid();
    std::signal(SIGPIPE, SIG_IGN);
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    ::dup2(theirs.get(), STDOUT_FILENO);
    ::dup2(theirs.get(), STDERR_FILENO);
    ::_exit(image.exec());
  }
  output_socket_ = std::move(ours);
  supervisor.watch(output_socket_.get(), [this, &supervisor] {
    if (read_output() != 0) return true;
    is_first_cause_ =
        supervisor.fail(-1, program_ + " ended before the workers did" + quote_output());
    return false;
  });
}

void adopt_stub_environment(const Fd& listener, Seconds timeout) {
  Fd stub;
  Stopwatch().wait(timeout, [&](Deadline until) {
    stub = accept_from(listener.get(), until);
    return stub.get() >= 0;
  });
  auto message = stub ? receive_stub_message(stub, deadline_in(timeout)) : std::nullopt;
  if (!message)
    throw TimeoutError("start-up timed out, waiting for the MPI launcher to start its ranks");
  for (const auto& [name, value] : current_environment()) {
    if (is_mpi_job_variable(name)) ::unsetenv(name.c_str());
  }
  // MPI owns the socket from here on.
  if (message->pmi_socket)
    message->environment[pmi_socket_variable] = std::to_string(message->pmi_socket.release());
  for (const auto& [name, value] : message->environment) {
    if (name == "TMPDIR") continue;  // That folder is removed when the launcher ends.
    // Only MPI's variables replace those that this worker has already.
    const bool is_mpi = name.find("MPI") != name.npos || name.starts_with("PMI");
    ::setenv(name.c_str(), value.c_str(), is_mpi ? 1 : 0);
  }
}

}  // namespace cohort::detail
