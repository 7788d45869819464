// The messages between the ranks and the control plane's server. Each is one frame, whose body is a
// `Message` as os/records.hpp encodes it. Ranks here are world ranks, and a `group` is the id of a
// communicator.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "call/topology.hpp"
#include "cohort/plugin.h"
#include "control/failure.hpp"
#include "control/membership.hpp"

namespace cohort::detail {

/// Raise it with any change below, or in what ranks send each other through a backend.
inline constexpr std::uint32_t protocol_version = 6;

/// The longest frame on a connection before its rank is admitted, and after.
inline constexpr std::size_t hello_limit = 64 << 10;
inline constexpr std::size_t frame_limit = COHORT_STORE_VALUE_LIMIT + (64 << 10);

enum class CallKind : std::uint8_t {
  collective,
  send,
  recv,
  start,     ///< The beginning of a scope.
  leave,     ///< Its end.
  recv_any,  ///< A receive from any source. The wait's `members` are the possible senders.
  meeting,   ///< The making of a group by its members alone. The wait names the new group.
};

/// One entry of a flight recorder.
struct PastCall {
  std::uint64_t number = 0;
  std::string name{};       ///< "all_reduce"
  std::string arguments{};  ///< "1000 float32 (sum)"
  std::string call_site{};  ///< "train.cpp:40"
  /// Whether it is the gather of results that follows the return of the rank's function.
  bool gathers_results = false;
  auto fields() { return std::tie(number, name, arguments, call_site, gathers_results); }
};

/// A rank's wait in a call that has not returned.
struct CallWait {
  CallKind kind = CallKind::collective;
  std::string group{};
  std::vector<int> members{};  ///< Empty for the world.
  int peer = -1;               ///< Of a send or recv.
  PastCall call{};
  double seconds = 0;
  std::string group_name{};  ///< What the application calls the group, if anything.
  std::string subject{};     ///< What the call is for, if cohort makes it on a user's behalf.
  auto fields() { return std::tie(kind, group, members, peer, call, seconds, group_name, subject); }
};

/// How many calls a rank has begun in one queue: a communicator's collectives, or its messages in
/// one direction with one peer.
struct CallCount {
  std::string group{};
  CallKind kind = CallKind::collective;
  int peer = -1;
  std::uint64_t calls = 0;
  auto fields() { return std::tie(group, kind, peer, calls); }
};

/// A `Coordinator`'s wait for the other ranks to submit the same tensors.
struct CoordinatorWait {
  CallWait wait{};  ///< The name of its call lists the tensors, and the number is 0.
  /// The lowest hashes of the tensors' names, ascending. Empty if it waits in `join`.
  std::vector<std::uint64_t> name_hashes{};
  auto fields() { return std::tie(wait, name_hashes); }
};

/// A rank is blocked while a thread of the application waits in cohort and no call begins or ends.
/// Only the answer to a `Poll` fills the fields after `progress`.
struct Blocked {
  double seconds = 0;          ///< 0 if it is not blocked, or not for long yet.
  std::uint64_t progress = 0;  ///< Changes when a call begins or ends.
  std::uint64_t wakeups = 0;   ///< Changes when one of the application's sleeping threads runs.
  int free_threads = 0;        ///< The application's other threads that may yet make a call.
  bool unwinding = false;      ///< It waits in a destructor that an exception runs.
  std::vector<CallCount> counts{};
  std::vector<CoordinatorWait> coordinators{};
  auto fields() {
    return std::tie(seconds, progress, wakeups, free_threads, unwinding, counts, coordinators);
  }
};

/// A rank's last collectives on one communicator, oldest first.
struct History {
  std::string group{};
  std::vector<PastCall> calls{};
  auto fields() { return std::tie(group, calls); }
};

// From a rank to the server.

/// The first message after the handshake of control/handshake.hpp.
struct Hello {
  // These are compared with the server's `Admission`.
  std::uint64_t generation = 0;
  int rank = 0;
  int world_size = 1;
  std::string shared_settings{};
  // The server makes the `Membership` from these.
  std::string hostname{};
  int launcher_node = -1;
  int launcher_local_rank = -1;
  std::vector<std::string> backends{};  ///< For "auto": those that this rank can run.
  std::vector<int> cpus{};
  double cpu_quota = 0;
  auto fields() {
    return std::tie(generation, rank, world_size, shared_settings, hostname, launcher_node,
                    launcher_local_rank, backends, cpus, cpu_quota);
  }
};

/// `Set`, `Get` and `Erase` use the job's key-value store.
struct Set {
  std::string key{};
  std::string value{};
  auto fields() { return std::tie(key, value); }
};

/// Answered with a `Reply` once the key exists.
struct Get {
  std::uint64_t request = 0;
  std::string key{};
  auto fields() { return std::tie(request, key); }
};

struct Erase {
  std::string key{};
  auto fields() { return std::tie(key); }
};

/// Sent when a call starts to wait or the rank is blocked, about once a second while calls are
/// made, and in answer to a `Poll`.
struct Status {
  std::uint64_t poll = 0;  ///< The number of the poll that it answers, or 0.
  std::vector<History> changed{};
  std::vector<CallWait> waits{};
  Blocked blocked{};
  auto fields() { return std::tie(poll, changed, waits, blocked); }
};

/// How many point-to-point messages a rank has exchanged with one peer.
struct Traffic {
  int peer = 0;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  auto fields() { return std::tie(peer, sent, received); }
};

/// The rank will make no more calls on a communicator. A rank that closes the world has left.
/// Answered with a `Reply` once all `size` members have closed it.
struct Close {
  std::uint64_t request = 0;
  std::string group{};
  int size = 0;
  std::uint64_t collectives = 0;
  std::vector<Traffic> traffic{};
  auto fields() { return std::tie(request, group, size, collectives, traffic); }
};

/// Asks the server to poll all ranks, and to explain something from their answers.
struct Inquiry {
  enum class Reason : std::uint8_t {
    report,     ///< What every rank is doing. Answered with a `Reply`.
    deadlock,   ///< Only the server opens this one, when all ranks are blocked.
    stall,      ///< Answered with a `Warning`, unless another rank has had the same one.
    timeout,    ///< Ends in `Failed`.
    mismatch,   ///< Ends in `Failed`.
    transport,  ///< A backend failed, most often because of another failure. Ends in `Failed`.
  };

  Reason reason = Reason::report;
  std::uint64_t request = 0;
  CallWait wait{};
  std::string text{};  ///< The backend's error.
  auto fields() { return std::tie(reason, request, wait, text); }
};

/// A pass over a data loader, for `EpochComparison`.
struct PassReport {
  std::uint64_t loader = 0;      ///< A digest of the sampler's options.
  std::uint64_t sync_point = 0;  ///< A digest of the collectives made before the pass.
  std::uint64_t epoch = 0;
  std::uint64_t first_batch = 0;
  bool is_local = false;  ///< It reached the end of the data without a collective.
  auto fields() { return std::tie(loader, sync_point, epoch, first_batch, is_local); }
};

// In both directions.

/// From a rank, a cause that it knows. From the server, the job's first failure.
struct Failed {
  Failure failure{};
  auto fields() { return std::tie(failure); }
};

/// Passes through the server from one rank to another; see `Doorbells`. `peer` is first the
/// addressee, and then the origin.
struct Ring {
  int peer = 0;
  std::string group{};
  std::uint64_t messages = 0;  ///< How many have been sent to the addressee. 0 asks to be told.
  auto fields() { return std::tie(peer, group, messages); }
};

// From the server to a rank.

/// A `Hello` is answered with `Refusal`, `Admitted` or `Failed`.
struct Refusal {
  bool retry = false;  ///< This server is out of date, and the right one may yet take its address.
  std::string reason{};
  auto fields() { return std::tie(retry, reason); }
};

struct Admitted {
  auto fields() { return std::tie(); }
};

/// All ranks have arrived.
struct Welcome {
  Membership membership{};
  auto fields() { return std::tie(membership); }
};

struct Reply {
  std::uint64_t request = 0;
  std::string value{};
  auto fields() { return std::tie(request, value); }
};

/// Asks for a `Status`.
struct Poll {
  std::uint64_t number = 0;
  auto fields() { return std::tie(number); }
};

struct Warning {
  std::string text{};
  auto fields() { return std::tie(text); }
};

/// The server rank has left its scope and waits no longer for the others. Nothing has failed, so
/// the end of the connection that follows is not a death.
struct ServerLeft {
  auto fields() { return std::tie(); }
};

using Message = std::variant<Hello, Refusal, Admitted, Welcome, Set, Get, Erase, Reply, Status,
                             Poll, Close, Inquiry, Warning, Failed, ServerLeft, PassReport, Ring>;

/// Returns a frame's body.
std::string encode_message(const Message& message);

/// None if the bytes are not a message.
std::optional<Message> decode_message(std::string_view bytes);

}  // namespace cohort::detail
