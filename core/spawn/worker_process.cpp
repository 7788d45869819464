#include "spawn/worker_process.hpp"

#include <fmt/format.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "cohort/codec.hpp"
#include "cohort/detail/limits.hpp"
#include "control/supervisor_link.hpp"
#include "os/signals.hpp"
#include "os/socket.hpp"

namespace cohort::detail {
namespace {

void take_link_frame(WorkerProcess& worker, std::string_view frame) {
  Decoder in(frame);
  switch (in.get<LinkFrame>()) {
    case LinkFrame::result:
      worker.result = frame.substr(1);
      break;
    case LinkFrame::cause: {
      const JobFailure told{in.get<int>(), in.get<std::string>()};
      if (worker.cause.message.empty() || told.message.empty()) worker.cause = told;
      break;
    }
    case LinkFrame::joining:
      worker.rank_pid = in.get<pid_t>();
      // A scope of another size is one that the worker has arranged for itself.
      worker.joining =
          in.get<int>() == worker.world_size ? std::optional(worker.admissions) : std::nullopt;
      worker.stall_warning = Seconds(in.get<Seconds::rep>());
      worker.timeout = Seconds(in.get<Seconds::rep>());
      break;
    case LinkFrame::joining_over:
      if (in.get<bool>() && worker.joining) ++worker.admissions;
      worker.joining.reset();
      break;
    case LinkFrame::lost_output:
      if (!worker.lost_output) worker.lost_output = in.get<std::string>();
      break;
    case LinkFrame::cannot_execute:
      worker.cannot_execute = true;
      break;
  }
}

// The limit that this signal enforces, as the workers have inherited it, and the remedy.
std::string limit_behind(int signal) {
  if (signal == SIGXFSZ) return name_limit(EFBIG);
  if (signal != SIGXCPU) return "";
  const std::string limit = name_ulimit(RLIMIT_CPU, "seconds of CPU time", 't', false);
  return limit.empty() ? "" : limit + "; raise it";
}

}  // namespace

bool WorkerProcess::is_stopped() const {
  siginfo_t info{};
  return !status && ::waitid(P_PID, pid, &info, WSTOPPED | WNOHANG | WNOWAIT) == 0 &&
         info.si_pid != 0;
}

bool WorkerProcess::has_failed() const {
  return status && (*status != 0 || (owes_result && !result) || lost_output);
}

int WorkerProcess::exit_status() const {
  return WIFSIGNALED(*status) ? 128 + WTERMSIG(*status) : std::max(WEXITSTATUS(*status), 1);
}

std::string WorkerProcess::describe_end() const {
  if (WIFSIGNALED(*status)) {
    const std::string limit = limit_behind(WTERMSIG(*status));
    return fmt::format("rank {} was killed by {}{}{}", rank, name_signal(WTERMSIG(*status)),
                       limit.empty() ? "" : "; ", limit);
  }
  if (*status != 0) return fmt::format("rank {} exited with status {}", rank, WEXITSTATUS(*status));
  if (owes_result && !result) {
    return fmt::format("rank {} exited with status 0 before its function returned", rank);
  }
  if (lost_output) return fmt::format("rank {} could not write to {}", rank, *lost_output);
  return fmt::format("rank {} exited with status 0 before joining the job", rank);
}

void WorkerProcess::send_signal(int signal) const {
  if (status) return;
  // Just after the fork it may not have its session yet.
  if (!own_session || ::kill(-pid, signal) != 0) ::kill(pid, signal);
}

void WorkerProcess::send_failure(const JobFailure& failure) const {
  Encoder out;
  out.put(failure.rank, failure.message);
  send_all(link.get(), make_frame(out.take()), Clock::now());
}

void WorkerProcess::read_link() {
  std::array<char, 65536> chunk;
  ssize_t got = 0;
  while (link && (got = ::recv(link.get(), chunk.data(), chunk.size(), MSG_DONTWAIT)) > 0) {
    input.append(chunk.data(), got);
  }
  if (got == 0 || (errno != EAGAIN && errno != EINTR)) link.reset();
  std::uint32_t size = 0;
  while (input.size() > sizeof size) {
    std::memcpy(&size, input.data(), sizeof size);
    if (input.size() < sizeof size + size) break;
    take_link_frame(*this, std::string_view(input).substr(sizeof size, size));
    input.erase(0, sizeof size + size);
  }
}

bool WorkerProcess::reap(int options) {
  siginfo_t info{};
  if (status) return false;
  const bool lost = ::waitid(P_PID, pid, &info, WEXITED | WNOWAIT | options) != 0;
  if (lost ? errno == EINTR : info.si_pid == 0) return false;
  // While it is a zombie its id cannot be reused, so this reaches only what it left behind.
  const bool has_succeeded = info.si_code == CLD_EXITED && info.si_status == 0;
  if (own_session && !lost && !has_succeeded) ::kill(-pid, SIGKILL);
  // LLVM's OpenMP, which some builds of libtorch use, makes this file in each process that uses it.
  // It removes the file only in `exit`, which a forked or killed worker does not call.
  if (!lost) ::unlink(fmt::format("/dev/shm/__KMP_REGISTERED_LIB_{}_{}", pid, ::getuid()).c_str());
  int found = 0;
  ::waitpid(pid, &found, 0);
  status = found;
  read_link();
  return true;
}

}  // namespace cohort::detail
