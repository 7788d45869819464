// Connects the ranks of a communicator through Gloo, in a way that can be aborted.
#pragma once

#include <gloo/context.h>

#include <csignal>
#include <memory>

#include "cohort/host.hpp"

namespace cohort::gloo_backend {

/// A Gloo context with a connection between every two ranks. Unlike Gloo's own, it can be aborted.
class Mesh final : public gloo::Context {
 public:
  /// Collective. `parent` is null for the world. A group shares its parent's Gloo device, and so
  /// the thread that serves the sockets. Throws if connecting fails or the job does.
  static std::shared_ptr<Mesh> connect(const Host& host, Mesh* parent);

  using Context::Context;

  /// Makes every wait on this mesh throw, now and later, and closes its connections.
  void abort() noexcept;

 private:
  class AbortableTransport;
  std::shared_ptr<AbortableTransport> abortable_;
};

/// Gloo's writes to a closed socket raise SIGPIPE, which would end the process. While this object
/// lives, that signal is blocked on this thread and on the threads that it starts. The destructor
/// discards a SIGPIPE that is pending.
class SigpipeBlocker {
 public:
  SigpipeBlocker();
  SigpipeBlocker(const SigpipeBlocker&) = delete;
  SigpipeBlocker& operator=(const SigpipeBlocker&) = delete;
  ~SigpipeBlocker();

 private:
  sigset_t sigpipe_{};
  sigset_t previous_{};
};

}  // namespace cohort::gloo_backend
