// The control plane's server: the sockets and the thread around a `Hub`. It runs in the process of
// one rank, the server rank.
#pragma once

#include <sys/types.h>

#include <functional>
#include <memory>

#include "control/roster.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

class Server {
 public:
  /// `listener` may be empty in a world of one. `on_failure` runs on the server's thread, before
  /// any rank is told.
  Server(Fd listener, const Admission& admission, std::function<void(const Failure&)> on_failure);

  /// Delivers what is queued, within a short time, and closes every connection.
  ~Server();

  /// The server rank's own connection, which needs no listener. Call it once.
  Fd take_own_connection();

  /// In a forked child: closes its copies of the sockets, which would hide this process's death.
  void close_in_child() noexcept;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

/// Where the server in process `pid` answers requests for its report.
Endpoint report_endpoint(pid_t pid);

}  // namespace cohort::detail
