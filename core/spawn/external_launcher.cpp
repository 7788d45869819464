#include "spawn/external_launcher.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "cohort/error.hpp"
#include "os/process.hpp"
#include "os/stopwatch.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "spawn/handover.hpp"
#include "spawn/outer_job.hpp"

namespace cohort::detail {
namespace {

constexpr std::size_t output_limit = 16 << 10;

// The launcher must start a job of its own on this node, whatever job this process is part of.
Environment launcher_environment() {
  Environment environment = current_environment();
  std::erase_if(environment, [](const auto& variable) {
    return is_scheduler_variable(variable.first) || is_mpi_job_variable(variable.first);
  });
  return environment;
}

}  // namespace

ExternalLauncher::ExternalLauncher(const Backend& backend, int nproc)
    : name_("cohort-stub-" + random_token()) {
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
  launcher_ = command_[0];
  command_.insert(command_.end(), {stub, name_});
  command_.insert(command_.begin(), {stub, name_});
}

ExternalLauncher::~ExternalLauncher() { stop(); }

std::string ExternalLauncher::finish() {
  stop();
  while (read_output() > 0) {
  }
  return quote_output();
}

void ExternalLauncher::stop() noexcept {
  // Closing is not enough: a child that the application has forked may hold a copy.
  if (lifeline_ && ::shutdown(lifeline_.get(), SHUT_RDWR) == 0) {
    while (const Fd stub{::accept4(lifeline_.get(), nullptr, nullptr, SOCK_CLOEXEC)})
      ::shutdown(stub.get(), SHUT_RDWR);
  }
  lifeline_.reset();
  while (pid_ > 0 && ::waitpid(pid_, nullptr, 0) < 0 && errno == EINTR) {
  }
  pid_ = -1;
}

ssize_t ExternalLauncher::read_output() {
  std::array<char, 4096> chunk{};
  const ssize_t got = ::recv(output_.get(), chunk.data(), chunk.size(), MSG_DONTWAIT);
  if (got > 0 && said_.size() < output_limit) said_.append(chunk.data(), got);
  return got;
}

std::string ExternalLauncher::quote_output() const {
  if (said_.empty()) return "";
  return fmt::format("\n{} said:\n{}", launcher_,
                     said_.substr(0, said_.find_last_not_of('\n') + 1));
}

Fd ExternalLauncher::listen_for_stub(int rank) const {
  return listen_on(Endpoint::private_socket(fmt::format("{}-{}", name_, rank)));
}

void ExternalLauncher::start(Supervisor& supervisor) {
  // The stubs connect and are left in the queue, so the end of this process resets them all.
  lifeline_ = listen_on(Endpoint::private_socket(name_));
  auto [ours, theirs] = socket_pair();
  const ProcessImage image(command_, launcher_environment());
  pid_ = ::fork();
  if (pid_ < 0) throw_errno("cannot start " + launcher_);
  if (pid_ == 0) {
    // Out of the terminal's reach, and not killed with this process: it has files to remove. For
    // the same reason, nobody reading its output must not end it.
    ::setsid();
    std::signal(SIGPIPE, SIG_IGN);
    ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
    ::dup2(theirs.get(), STDOUT_FILENO);
    ::dup2(theirs.get(), STDERR_FILENO);
    image.exec();
  }
  output_ = std::move(ours);
  supervisor.watch(output_.get(), [this, &supervisor] {
    if (read_output() != 0) return true;
    supervisor.fail({-1, launcher_ + " ended before the workers did" + quote_output()});
    return false;
  });
}

void adopt_stub_environment(const Fd& listener, Seconds timeout) {
  Fd stub;
  Stopwatch().wait(timeout, [&](Deadline until) {
    stub = accept_from(listener.get(), until);
    return stub.get() >= 0;
  });
  auto handover = stub ? receive_handover(stub, deadline_in(timeout)) : std::nullopt;
  if (!handover)
    throw TimeoutError("start-up timed out, waiting for the MPI launcher to start its ranks");
  for (const auto& [name, value] : current_environment()) {
    if (is_mpi_job_variable(name)) ::unsetenv(name.c_str());
  }
  // MPI owns the socket from here on.
  if (handover->pmi_socket)
    handover->environment[pmi_socket_variable] = std::to_string(handover->pmi_socket.release());
  for (const auto& [name, value] : handover->environment) {
    if (name == "TMPDIR") continue;  // The launcher's own, which goes away with it.
    // What cohort told this worker stands, whatever the launcher inherited.
    const bool is_mpi = name.find("MPI") != name.npos || name.starts_with("PMI");
    ::setenv(name.c_str(), value.c_str(), is_mpi ? 1 : 0);
  }
}

}  // namespace cohort::detail
