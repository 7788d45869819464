// A worker's end of its socket to the supervisor that started it.
#pragma once

#include <string>

#include "control/failure.hpp"

namespace cohort::detail {

/// Holds "<descriptor>:<inode>". The inode tells whether a descendant still has that socket.
inline constexpr const char* link_variable = "COHORT_SUPERVISOR_LINK";

/// The longest task or result, in bytes.
inline constexpr std::size_t link_limit = (std::size_t{1} << 31U) - 1;

/// The first byte of each frame to the supervisor.
enum class LinkFrame : char { cause = 'C', result = 'R' };

/// It borrows the socket, and does nothing in a process that has no supervisor.
class SupervisorLink {
 public:
  static SupervisorLink find();

  /// The value of `link_variable` for a socket.
  static std::string name_of(int fd);

  explicit operator bool() const noexcept { return fd_ >= 0; }

  /// What to blame if this process ends badly. The first stands, until an empty one takes it back.
  void send_cause(const Failure& failure) const;
  void send_result(const std::string& result) const;

  /// `Child::task`. Throws `Error` if it does not come.
  [[nodiscard]] std::string receive_task() const;

  /// Whether the supervisor has gone.
  [[nodiscard]] bool is_orphaned() const;

 private:
  int fd_ = -1;
};

}  // namespace cohort::detail
