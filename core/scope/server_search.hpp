// Finds the control plane's server, which may not be listening yet, and has this rank admitted.
#pragma once

#include <string>

#include "control/greeting.hpp"
#include "launch/rendezvous.hpp"

namespace cohort::detail {

class ServerSearch {
 public:
  /// The start-up timeout and the time to the stall warning run from here.
  explicit ServerSearch(const Settings& settings) : settings_(settings) {}

  /// Tries until this rank is admitted, and returns the connection. Throws `TimeoutError`, or the
  /// reason why the server or this process's supervisor has given up.
  Fd connect(Rendezvous& rendezvous, Greeting greeting);

  [[nodiscard]] Deadline deadline() const { return deadline_; }

  /// This end of the connection, if that is TCP: an address of this node that the server can reach.
  [[nodiscard]] const std::string& local_address() const { return local_address_; }

 private:
  bool greet(Rendezvous& rendezvous, const Fd& connection, const Endpoint& server,
             const Greeting& greeting);
  bool has_input_soon(const Rendezvous& rendezvous, const Fd& connection);
  void discount_stopped_time(Deadline planned_wake);
  void check_delay(const Rendezvous& rendezvous);

  const Settings& settings_;
  Deadline deadline_ = deadline_in(settings_.startup_timeout);
  Deadline warning_at_ = deadline_in(settings_.stall_warning);
  std::string reason_ = "there was no time to try";  ///< Why the last attempt failed.
  std::string local_address_;
};

}  // namespace cohort::detail
