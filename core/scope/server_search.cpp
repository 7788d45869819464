#include "scope/server_search.hpp"

#include <fmt/format.h>
#include <poll.h>

#include <algorithm>
#include <thread>

#include "control/supervisor_link.hpp"
#include "launch/interfaces.hpp"
#include "os/interruption.hpp"
#include "os/stopwatch.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto attempt_time = 3s;
constexpr auto check_period = 10ms;
constexpr auto longest_backoff = 250ms;

}  // namespace

Fd ServerSearch::connect(Rendezvous& rendezvous, Greeting greeting) {
  // The port of a server that has gone may be another job's by now, whose Gloo would take a caller
  // for its peer. This rank then stops connecting, and waits to hear the cause from its supervisor.
  bool has_gone = false;
  for (auto backoff = 1ms;; backoff = std::min(2 * backoff, longest_backoff)) {
    const Endpoint server = rendezvous.locate(deadline_);
    Fd connection;
    if (!has_gone) {
      connection = try_connect(server, std::min(deadline_, deadline_in(attempt_time)), reason_);
      const bool is_refused = !connection && errno == ECONNREFUSED;
      has_gone = is_refused && rendezvous.listens_from_the_start();
      if (is_refused && !server.is_private && !is_loopback(server.host)) reason_ += loopback_hint;
    }
    greeting.rendezvous_id = rendezvous.id();
    if (connection && greet(rendezvous, connection, server, greeting)) {
      if (!server.is_private) local_address_ = local_endpoint(connection.get()).host;
      return connection;
    }
    check_delay(rendezvous);
    const Deadline wake = deadline_in(backoff);
    std::this_thread::sleep_until(wake);
    discount_stopped_time(wake);
  }
}

// Hanging up on a server that is only slow would look like this rank's death, so the wait for an
// answer ends early only if the server turns out to be elsewhere.
bool ServerSearch::greet(Rendezvous& rendezvous, const Fd& connection, const Endpoint& server,
                         const Greeting& greeting) {
  const auto await_input = [&] {
    while (!has_input_soon(rendezvous, connection)) {
      reason_ = "something accepts connections there, but does not answer";
      check_delay(rendezvous);
      if (rendezvous.locate(deadline_) != server || rendezvous.id() != greeting.rendezvous_id)
        return false;
    }
    return true;
  };
  return greet_server(connection, greeting, server.text(), await_input, reason_);
}

// Waits for a second at most.
bool ServerSearch::has_input_soon(const Rendezvous& rendezvous, const Fd& connection) {
  for (const Deadline end = std::min(deadline_, deadline_in(1s));;) {
    const Deadline wake = std::min(end, deadline_in(check_period));
    const bool has_input = wait_for(connection.get(), POLLIN, wake);
    discount_stopped_time(wake);
    if (has_input || Clock::now() >= end) return has_input;
    rendezvous.check();
  }
}

// A wait that ends long after its time means that the process was stopped, as by Ctrl-Z. That time
// does not count toward the timeout.
void ServerSearch::discount_stopped_time(Deadline planned_wake) {
  const auto late = Clock::now() - planned_wake;
  if (late < Stopwatch::period) return;
  deadline_ += late;
  if (warning_at_ != Deadline::max()) warning_at_ += late;
}

// Throws if there is no point in waiting longer, and warns of a stall once.
void ServerSearch::check_delay(const Rendezvous& rendezvous) {
  rendezvous.check();
  InterruptibleStartup::check();
  if (const auto failure = SupervisorLink::find().receive_failure()) failure->raise();
  const auto text = [&](const char* state, Seconds time) {
    return fmt::format("start-up {} {}, waiting for rank 0 {}: {}", state, name_duration(time),
                       rendezvous.describe(), reason_);
  };
  if (Clock::now() >= deadline_)
    throw TimeoutError(text("timed out after", settings_.startup_timeout), 0);
  if (Clock::now() >= warning_at_) {
    settings_.log.warning(text("is stalled after", settings_.stall_warning));
    warning_at_ = Deadline::max();
  }
}

}  // namespace cohort::detail
