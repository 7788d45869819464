#include "spawn/worker_process.hpp"

#include <fmt/format.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <utility>
#include <variant>

#include "cohort/detail/limits.hpp"
#include "control/supervisor_link.hpp"
#include "os/records.hpp"
#include "os/signals.hpp"

namespace cohort::detail {
namespace {

void take_link_message(WorkerProcess& worker, LinkMessage& message) {
  if (auto* result = std::get_if<LinkResult>(&message)) {
    worker.result = std::move(result->bytes);
  } else if (const auto* cause = std::get_if<LinkCause>(&message)) {
    if (worker.cause.message.empty() || cause->message.empty())
      worker.cause = {.rank = cause->rank, .message = cause->message};
  } else if (const auto* joining = std::get_if<LinkJoining>(&message)) {
    worker.rank_pid = joining->pid;
    // A scope of another size is not this job, but one that the worker has set up by itself.
    worker.joining = joining->world_size == worker.world_size ? std::optional(worker.scopes_joined)
                                                              : std::nullopt;
    worker.stall_warning = joining->stall_warning;
    worker.timeout = joining->timeout;
  } else if (const auto* over = std::get_if<LinkJoiningOver>(&message)) {
    if (over->was_admitted && worker.joining) ++worker.scopes_joined;
    worker.joining.reset();
  } else if (const auto* loss = std::get_if<LinkLostOutput>(&message)) {
    if (!worker.lost_output) worker.lost_output = loss->text;
  } else if (std::holds_alternative<LinkCannotExecute>(message)) {
    worker.cannot_execute = true;
  } else if (auto* elastic = std::get_if<LinkElastic>(&message)) {
    if (elastic->rank >= 0) worker.rank = elastic->rank;
    if (elastic->standing == LinkElastic::Standing::done) worker.has_ended_a_run = true;
    worker.elastic = std::move(*elastic);
    worker.has_reported_standing = true;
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

bool WorkerProcess::has_failed() const {
  return status && (*status != 0 || (must_send_result && !result) || lost_output);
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
  if (must_send_result && !result) {
    return fmt::format("rank {} exited with status 0 before its function returned", rank);
  }
  if (lost_output) return fmt::format("rank {} could not write to {}", rank, *lost_output);
  return fmt::format("rank {} exited with status 0 {}", rank,
                     elastic.rank >= 0 ? "inside its scope" : "before joining the job");
}

void WorkerProcess::send_signal(int signal) const {
  if (status) return;
  // Just after the fork it may not have its session yet.
  if (!own_session || ::kill(-pid, signal) != 0) ::kill(pid, signal);
}

void WorkerProcess::read_link() {
  auto read = FrameReader::Read::some;
  while (link && read == FrameReader::Read::some) read = input.read_from(link.get());
  if (read == FrameReader::Read::ended) link.reset();
  while (const auto body = input.next()) {
    if (auto message = decode_record<LinkMessage>(*body)) take_link_message(*this, *message);
  }
}

bool WorkerProcess::reap(int options) {
  siginfo_t info{};
  if (status) return false;
  const bool lost = ::waitid(P_PID, pid, &info, WEXITED | WNOWAIT | options) != 0;
  if (lost ? errno == EINTR : info.si_pid == 0) return false;
  // A zombie's id cannot be reused, so this kills only the processes that the worker left behind.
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
