// Keeps the backend's threads and an OpenCL driver away from the signals that are sent to the
// process, such as a launcher's request to stop.
#pragma once

#include <pthread.h>

#include <array>
#include <csignal>
#include <cstddef>

namespace cohort::opencl {

inline constexpr std::array application_signals{SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1,
                                                SIGUSR2, SIGPIPE, SIGALRM, SIGXCPU, SIGXFSZ};

/// Threads that this thread starts while it lives never receive those signals.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int signal : application_signals) sigaddset(&blocked, signal);
    ::pthread_sigmask(SIG_BLOCK, &blocked, &before_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { ::pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

/// Puts their handlers back at its end. As PoCL starts it installs LLVM's, which swallow SIGUSR1
/// and the first SIGQUIT.
class KeptHandlers {
 public:
  KeptHandlers() {
    for (std::size_t i = 0; i < kept_.size(); ++i)
      ::sigaction(application_signals[i], nullptr, &kept_[i]);
  }
  KeptHandlers(const KeptHandlers&) = delete;
  KeptHandlers& operator=(const KeptHandlers&) = delete;
  ~KeptHandlers() {
    for (std::size_t i = 0; i < kept_.size(); ++i)
      ::sigaction(application_signals[i], &kept_[i], nullptr);
  }

 private:
  std::array<struct sigaction, application_signals.size()> kept_{};
};

}  // namespace cohort::opencl
