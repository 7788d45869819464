// What the processes of an elastic job tell each other in order to agree on who its ranks are. Each
// `Envelope` is one frame, encoded by os/records.hpp. A change here needs a new `protocol_version`.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "control/failure.hpp"
#include "os/deadline.hpp"
#include "os/socket.hpp"

namespace cohort::detail::membership {

/// A random number that names one process for its whole life. It is never 0.
using ProcessId = std::uint64_t;

/// In both endpoints, an empty host stands for the host of the job's door.
struct Process {
  ProcessId id = 0;
  Endpoint address{};  ///< Where it takes these messages.
  Endpoint server{};   ///< Where it serves the control plane in a generation whose rank 0 it is.
  std::string hostname{};
  std::string node{};  ///< The same for all processes of one node, and for no others.
  int spare = 0;       ///< How many more of the node's workers its supervisor will replace.
  bool is_replacement = false;  ///< Its supervisor started it in the place of a dead worker.
  auto fields() { return std::tie(id, address, server, hostname, node, spare, is_replacement); }
};

/// Why a generation ends.
struct Reason {
  enum class Occasion : std::uint8_t {
    failure,
    commit,        ///< All ranks have stopped at the same commit, so that some can join or leave.
    replacements,  ///< Those that were awaited have come.
    impatience,    ///< They are awaited no longer.
  };

  Occasion occasion = Occasion::failure;
  Failure cause{};  ///< What the generation's calls throw from now on.
  auto fields() { return std::tie(occasion, cause); }
};

/// The ranks of a job between two regroupings. All that know a generation's number hold the same
/// value for it.
struct Generation {
  enum class Shortage : std::uint8_t {
    none,
    awaits_replacements,  ///< It has too few ranks to work, and waits to be succeeded.
    final,                ///< It has too few, or would have once those that want to leave had gone.
  };

  std::uint64_t job = 0;  ///< The id of the process that founded the job.
  std::uint64_t number = 0;
  int min_ranks = 1;               ///< The founder's.
  std::vector<Process> members{};  ///< By rank.
  /// How many of the job's agreements, such as the end of `Elastic::run`, a member has completed.
  std::uint64_t agreements = 0;
  int owed = 0;  ///< How many replacements the supervisors have yet to deliver.
  Shortage shortage = Shortage::none;

  // How it differs from the one before.
  Reason reason{};
  std::vector<int> lost_ranks{};
  std::vector<ProcessId> leavers{};
  int newcomers = 0;

  auto fields() {
    return std::tie(job, number, min_ranks, members, agreements, owed, shortage, reason, lost_ranks,
                    leavers, newcomers);
  }

  [[nodiscard]] int size() const { return static_cast<int>(members.size()); }

  /// -1 if the process is no member.
  [[nodiscard]] int rank_of(ProcessId id) const {
    const auto found = std::ranges::find(members, id, &Process::id);
    return found != members.end() ? static_cast<int>(found - members.begin()) : -1;
  }

  /// More than half of the ranks, or half with rank 0 among them. So any two quorums share a rank.
  [[nodiscard]] bool is_quorum(int count, bool has_rank_0) const {
    return 2 * count > size() || (2 * count == size() && has_rank_0);
  }
};

// Between a process that is no member yet and the others.

/// What a process needs to know about a running job before it is admitted.
struct JobFacts {
  std::string backend{};  ///< Empty until the job has started one.
  bool has_devices = false;
  auto fields() { return std::tie(backend, has_devices); }
};

/// Repeated until the sender is admitted. Answered with `Directions`, `Decided` or `End`.
struct Application {
  Process process{};
  int launch_rank = -1;  ///< As its launcher has numbered it; -1 if it knows that the job runs.
  int launch_size = 0;
  std::string terms{};       ///< The settings that all ranks must share, as text.
  std::string state{};       ///< Describes what it tracks. Empty until it is ready for that state.
  ProcessId heard_from = 0;  ///< If that is the receiver, the two can reach each other.
  std::uint64_t former_job = 0;  ///< One that it has ended, whose ranks may still be listening.
  auto fields() {
    return std::tie(process, launch_rank, launch_size, terms, state, heard_from, former_job);
  }
};

/// Where to apply. Rank 0 also sends it to the job's door, in case a newcomer listens there.
struct Directions {
  std::vector<Endpoint> contacts{};  ///< The first is the one to ask.
  JobFacts facts{};
  auto fields() { return std::tie(contacts, facts); }
};

// Between rank 0 and the other members, until they regroup. A time means something only on the
// clock of the process that first sent it.

struct Beat {
  Deadline sent{};
  Deadline echo{};          ///< The `sent` of the receiver's last `BeatReply`.
  Clock::duration lease{};  ///< What is left of rank 0's. See `Heartbeat`.
  bool wants_pause = false;
  std::uint64_t last_commit = 0;  ///< The generation ends after so many; 0 if that is undecided.
  auto fields() { return std::tie(sent, echo, lease, wants_pause, last_commit); }
};

struct BeatReply {
  Deadline sent{};
  Deadline echo{};  ///< The `sent` of the last `Beat`.
  bool wants_to_leave = false;
  bool has_paused = false;  ///< It goes no further than one commit beyond `commits`.
  std::uint64_t commits = 0;
  auto fields() { return std::tie(sent, echo, wants_to_leave, has_paused, commits); }
};

// Among the members, while they elect the next generation. See `Election`.

struct Ballot {
  std::uint64_t round = 0;  ///< 0 for no ballot.
  int rank = 0;             ///< Of its proposer.
  auto fields() { return std::tie(round, rank); }
  // NOLINTNEXTLINE(modernize-use-nullptr): it takes the 0 that the comparison expands to for one.
  friend auto operator<=>(const Ballot&, const Ballot&) = default;
};

/// Answered with `Present`.
struct RollCall {
  Reason reason{};
  auto fields() { return std::tie(reason); }
};

struct Present {
  auto fields() { return std::tie(); }
};

/// Answered with a `Vote`, as is `Propose`.
struct Prepare {
  Ballot ballot{};
  Reason reason{};
  auto fields() { return std::tie(ballot, reason); }
};

struct Propose {
  Ballot ballot{};
  Generation next{};
  auto fields() { return std::tie(ballot, next); }
};

/// The whole state of a voter.
struct Vote {
  Ballot promised{};  ///< It accepts no proposal of a lower ballot.
  Ballot accepted_in{};
  Generation accepted{};
  bool has_waited = false;  ///< It has been regrouping for as long as a silent rank is awaited.
  std::uint64_t agreements = 0;
  bool wants_to_leave = false;
  auto fields() {
    return std::tie(promised, accepted_in, accepted, has_waited, agreements, wants_to_leave);
  }
};

struct Decided {
  Generation generation{};
  auto fields() { return std::tie(generation); }
};

/// To a member: the job is over. To an applicant: it will not be admitted.
struct End {
  bool has_failed = false;
  Failure failure{};
  auto fields() { return std::tie(has_failed, failure); }
};

using Message = std::variant<Application, Directions, Beat, BeatReply, RollCall, Present, Prepare,
                             Propose, Vote, Decided, End>;

struct Envelope {
  ProcessId from = 0;
  Endpoint reply_to{};
  ProcessId to = 0;  ///< 0 for whoever listens at the address.
  // The sender's, or 0 if it is no member.
  std::uint64_t job = 0;
  std::uint64_t generation = 0;
  Message message{};
  auto fields() { return std::tie(from, reply_to, to, job, generation, message); }
};

}  // namespace cohort::detail::membership
