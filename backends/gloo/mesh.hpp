// A connected Gloo context that can be aborted, which Gloo's own cannot.
#pragma once

#include <gloo/context.h>

#include <csignal>
#include <memory>

#include "cohort/host.hpp"

namespace cohort::gloo_backend {

class Mesh final : public gloo::Context {
 public:
  /// Collective. A group shares its parent's device, and with it the thread that serves the
  /// sockets.
  static std::shared_ptr<Mesh> connect(const Host& host, Mesh* parent);

  using Context::Context;

  /// Makes every wait on this mesh throw, now and later, and closes its connections.
  void abort() noexcept;

 private:
  class AbortableTransport;
  std::shared_ptr<AbortableTransport> abortable_;
};

/// Gloo writes to its sockets in a way that raises SIGPIPE. While this lives, that signal is held
/// back from this thread, and from the threads that it starts; one that Gloo raised is discarded.
class QuietPipes {
 public:
  QuietPipes();
  QuietPipes(const QuietPipes&) = delete;
  QuietPipes& operator=(const QuietPipes&) = delete;
  ~QuietPipes();

 private:
  sigset_t pipe_{};
  sigset_t previous_{};
};

}  // namespace cohort::gloo_backend
