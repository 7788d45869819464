// The socket between a worker and the supervisor that started it: its messages, and the worker's
// end of it.
#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "control/failure.hpp"
#include "os/socket.hpp"
#include "settings/settings.hpp"

namespace cohort::detail {

/// Holds "<descriptor>:<inode>". The inode tells whether a descendant still has that socket.
inline constexpr const char* link_variable = "COHORT_SUPERVISOR_LINK";

/// The longest task or result, in bytes.
inline constexpr std::size_t link_limit = (std::size_t{1} << 31U) - 1;

/// The job's first failure, as far as the sender knows. It is sent in both directions. An empty
/// message from a worker withdraws its earlier cause.
struct LinkCause {
  static constexpr char tag = 'C';
  int rank = -1;
  std::string message{};
  auto fields() { return std::tie(rank, message); }
};

/// What the worker's function has returned, encoded.
struct LinkResult {
  static constexpr char tag = 'R';
  std::string bytes{};
  auto fields() { return std::tie(bytes); }
};

/// The process `pid` has begun to join a scope, with these settings.
struct LinkJoining {
  static constexpr char tag = 'J';
  pid_t pid = -1;
  int world_size = 0;
  Seconds stall_warning{};
  Seconds timeout{};
  auto fields() { return std::tie(pid, world_size, stall_warning, timeout); }
};

struct LinkJoiningOver {
  static constexpr char tag = 'O';
  bool was_admitted = false;
  auto fields() { return std::tie(was_admitted); }
};

/// The worker could not write to a standard stream. The text names the stream and the error.
struct LinkLostOutput {
  static constexpr char tag = 'L';
  std::string text{};
  auto fields() { return std::tie(text); }
};

/// The forked child could not execute the worker's program.
struct LinkCannotExecute {
  static constexpr char tag = 'X';
  auto fields() { return std::tie(); }
};

/// Where a worker stands in its elastic job. It is sent with each change.
struct LinkElastic {
  static constexpr char tag = 'E';

  enum class Standing : std::uint8_t {
    starting,  ///< The job has yet to be founded, as far as the worker knows.
    newcomer,  ///< The job runs, and has not admitted it yet.
    member,
    done,            ///< It is a member, and has nothing left to do that another could redo.
    short_of_ranks,  ///< It is a member of a job with too few ranks, and may be saving its state.
    dropped,
    left,
  };

  Standing standing = Standing::starting;
  int replace_ranks = 0;
  // Only of a member.
  std::uint64_t generation = 0;
  int rank = -1;
  int size = 0;
  std::vector<Endpoint> contacts{};  ///< Where a replacement can apply.
  auto fields() { return std::tie(standing, replace_ranks, generation, rank, size, contacts); }
};

/// From a worker to its supervisor. `cohort run` may be of another release than the worker's
/// library, so the tags and fields stay as they are, and an unknown message is ignored.
using LinkMessage = std::variant<LinkCause, LinkResult, LinkJoining, LinkJoiningOver,
                                 LinkLostOutput, LinkCannotExecute, LinkElastic>;

/// The worker's end. It borrows the socket. It does nothing in a process that has no supervisor,
/// and nothing in a fork of the process that found it.
class SupervisorLink {
 public:
  class Joining;

  static SupervisorLink find();

  /// Closes the socket in a child that a rank has forked, so that it cannot report as that rank.
  static void close_in_child() noexcept;

  /// The value of `link_variable` for a socket.
  static std::string name_of(int fd);

  explicit operator bool() const noexcept;

  /// What to blame if this process ends badly. The supervisor keeps the first cause that it gets,
  /// until `clear_cause`.
  void send_cause(const Failure& failure) const;
  void clear_cause() const { send(LinkCause{}); }
  void send_standing(const LinkElastic& standing) const { send(standing); }
  void send_result(const std::string& result) const;

  /// Flushes the standard streams, and fails the job if this process could not write them.
  void report_lost_output() const;

  /// The failure that the supervisor has found while this rank was joining, if it has. Never waits.
  [[nodiscard]] std::optional<Failure> receive_failure() const;

  /// `WorkerSpec::task`. Throws `Error` if it does not come.
  [[nodiscard]] std::string receive_task() const;

  /// Whether the supervisor has gone.
  [[nodiscard]] bool is_orphaned() const;

 private:
  void send(const LinkMessage& message) const;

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
