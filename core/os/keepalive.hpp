// Tells whether the node at the other end of a connection can be reached. The two kernels probe
// each other, so a process that is stopped or in a debugger counts as reachable.
#pragma once

#include <cstdint>

#include "os/deadline.hpp"

namespace cohort::detail {

class Keepalive {
 public:
  /// The least `limit`. Probes go at most once a second, so a shorter silence means nothing.
  static constexpr Seconds least_limit{2};

  /// How often to call `look`, at least.
  static Seconds look_period(Seconds limit);

  /// Has the kernel probe the connection, and end it after `limit` without an answer. It borrows
  /// the socket. A connection that is not TCP is always reachable.
  Keepalive(int fd, Seconds limit);

  /// Asks the kernel whether a packet has come since the last call, and updates `silence`.
  void look();

  /// How long no packet has come, if that is too long for a pause between probes; otherwise 0.
  [[nodiscard]] Seconds silence() const;

  /// Whether the connection, which has just ended with this `errno` or 0, did so because the node
  /// could not be reached.
  [[nodiscard]] bool explains_end(int error) const;

 private:
  int fd_;
  Seconds limit_;
  bool is_tcp_;
  std::uint32_t packets_ = 0;
  Seconds silence_{0};
  Deadline last_look_ = Clock::now();
};

}  // namespace cohort::detail
