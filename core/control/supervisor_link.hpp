// A worker's end of its socket to the supervisor that started it.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>

#include "control/failure.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// Holds "<descriptor>:<inode>". The inode tells whether a descendant still has that socket.
inline constexpr const char* link_variable = "COHORT_SUPERVISOR_LINK";

/// The longest task or result, in bytes.
inline constexpr std::size_t link_limit = (std::size_t{1} << 31U) - 1;

/// The first byte of each frame to the supervisor.
enum class LinkFrame : char {
  cause = 'C',
  result = 'R',
  joining = 'J',
  joining_over = 'O',
  lost_output = 'L',
  cannot_execute = 'X',
};

/// It borrows the socket. It does nothing in a process that has no supervisor, and nothing in a
/// fork of the process that found it.
class SupervisorLink {
 public:
  class Joining;

  static SupervisorLink find();

  /// Closes the socket in a child that a rank has forked, which must not speak for that rank.
  static void close_in_child() noexcept;

  /// The value of `link_variable` for a socket.
  static std::string name_of(int fd);

  explicit operator bool() const noexcept;

  /// What to blame if this process ends badly. The first stands, until an empty one takes it back.
  void send_cause(const Failure& failure) const;
  void send_result(const std::string& result) const;

  /// Flushes the standard streams, and fails the job if this process could not write them.
  void report_lost_output() const;

  /// The failure that the supervisor has found while this rank was joining, if it has. Never waits.
  [[nodiscard]] std::optional<Failure> receive_failure() const;

  /// `Child::task`. Throws `Error` if it does not come.
  [[nodiscard]] std::string receive_task() const;

  /// Whether the supervisor has gone.
  [[nodiscard]] bool is_orphaned() const;

 private:
  template <class... Fields>
  void send(LinkFrame kind, const Fields&... fields) const;

  int fd_ = -1;
  pid_t owner_ = -1;
};

/// While it lives, the supervisor knows that this process is waiting for the other ranks to join,
/// so that one which has exited will be missed. It also learns the rank's process and deadlines.
class SupervisorLink::Joining {
 public:
  Joining(int world_size, const Settings& settings);
  Joining(const Joining&) = delete;
  Joining& operator=(const Joining&) = delete;
  ~Joining();

  /// From here on the control plane knows of this rank, and notices by itself if it exits.
  void note_admission() { was_admitted_ = true; }

 private:
  SupervisorLink link_ = find();
  bool was_admitted_ = false;
};

}  // namespace cohort::detail
