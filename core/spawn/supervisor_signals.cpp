#include "spawn/supervisor_signals.hpp"

#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "os/socket.hpp"

namespace cohort::detail {
namespace {

std::atomic<int> signal_queue = -1;
std::atomic<int> stop_signal = 0;

void queue_signal(int signal, siginfo_t* /*info*/, void* /*context*/) {
  const int saved = errno;
  const auto code = static_cast<char>(signal);
  ::send(signal_queue, &code, 1, MSG_DONTWAIT | MSG_NOSIGNAL);
  errno = saved;
}

// A stop signal from the terminal is kept as it is, because the kernel then drops it if no shell
// could continue the job. One sent with kill becomes SIGSTOP: its sender can send SIGCONT too.
void note_job_control(int signal, siginfo_t* info, void* context) {
  stop_signal = signal == SIGCONT ? 0 : info->si_code == SI_KERNEL ? signal : SIGSTOP;
  queue_signal(SIGCHLD, info, context);
}

}  // namespace

SupervisorSignals::SupervisorSignals() : queue_(socket_pair()) {
  stop_signal = 0;
  signal_queue = queue_.second.get();
  handlers_.install(SIGCHLD, queue_signal);
  for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGQUIT}) also_catch(signal);
  // An application that handles these does its own job control, and so do its workers.
  for (const int signal : {SIGTSTP, SIGTTIN, SIGCONT}) {
    if (handler_of(signal) == SIG_DFL) handlers_.install(signal, note_job_control);
  }
}

SupervisorSignals::~SupervisorSignals() {
  release();
  obey_pending_stop();
  ::kill(::getpid(), SIGCHLD);
}

void SupervisorSignals::also_catch(int signal) {
  if (handler_of(signal) != SIG_IGN) handlers_.install(signal, queue_signal);
}

std::optional<int> SupervisorSignals::next() {
  for (unsigned char code = 0; ::recv(fd(), &code, 1, MSG_DONTWAIT) == 1;) {
    if (code != SIGCHLD) return code;
  }
  return std::nullopt;
}

int SupervisorSignals::pending_stop() { return stop_signal; }

void SupervisorSignals::obey_pending_stop() {
  if (const int signal = stop_signal.exchange(0)) stop_this_process(signal);
}

void SupervisorSignals::release() noexcept {
  handlers_.restore();
  signal_queue = -1;
  queue_ = {};
}

}  // namespace cohort::detail
