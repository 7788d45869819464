// What the ranks and the control plane's server say to each other. Each message is one frame: a
// byte for its type, and then its fields through their codecs. Ranks here are world ranks.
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
#include "cohort/types.hpp"
#include "control/failure.hpp"

namespace cohort::detail {

/// Raise it with any change below, or in what ranks send each other through a backend.
inline constexpr std::uint32_t protocol_version = 3;

/// The longest frame from a stranger, and from a rank.
inline constexpr std::size_t hello_limit = 64 << 10;
inline constexpr std::size_t frame_limit = COHORT_STORE_VALUE_LIMIT + (64 << 10);

/// What a rank's final gather is called, which tells that its function has returned.
inline constexpr std::string_view results_call = "run";

/// Whom a server admits.
struct Admission {
  int world_size = 1;
  std::string meeting{};  ///< Tells this server from an earlier one at the same address.
  std::string token{};
  std::string terms{};  ///< Rank 0's. Another rank's hello may arrive before its own.
  Seconds node_timeout{60};
  /// How many connections may be silent at once, beyond one for each rank that has yet to arrive.
  std::size_t spare_strangers = 256;
};

/// One entry of a flight recorder.
struct PastCall {
  std::uint64_t number = 0;
  std::string name{};       ///< "all_reduce"
  std::string arguments{};  ///< "1000 float32 (sum)"
  std::string where{};      ///< "train.cpp:40"
  auto fields() { return std::tie(number, name, arguments, where); }
};

/// A call that has not returned.
struct Wait {
  enum class Kind : std::uint8_t { collective, send, recv, start, leave };

  Kind kind = Kind::collective;
  std::string group{};
  std::vector<int> members{};  ///< Empty for the world.
  int peer = -1;               ///< Of a send or recv.
  PastCall call{};
  double seconds = 0;
  std::string group_name{};  ///< What the application calls the group, if anything.
  auto fields() { return std::tie(kind, group, members, peer, call, seconds, group_name); }
};

/// How many calls a rank has begun in one queue: a communicator's collectives, or its messages in
/// one direction with one peer.
struct Position {
  std::string group{};
  Wait::Kind kind = Wait::Kind::collective;
  int peer = -1;
  std::uint64_t calls = 0;
  auto fields() { return std::tie(group, kind, peer, calls); }
};

/// What a coordinator is waiting for.
struct NamedWait {
  Wait wait{};  ///< With its tensors as the name of the call, whose number is 0.
  /// The lowest hashes of its tensors' names, ascending. Empty if it waits in `join`.
  std::vector<std::uint64_t> names{};
  auto fields() { return std::tie(wait, names); }
};

/// A rank is blocked while a thread of the application waits in cohort and no call begins or ends.
/// Only the answer to a `Poll` has more than `seconds`.
struct Blocked {
  double seconds = 0;          ///< 0 if it is not blocked, or not for long yet.
  std::uint64_t progress = 0;  ///< Changes when a call begins or ends.
  std::uint64_t sleeps = 0;    ///< Changes when one of the application's sleeping threads runs.
  int free_threads = 0;        ///< The application's other threads that may yet make a call.
  bool unwinding = false;      ///< It waits in a destructor that an exception runs.
  std::vector<Position> positions{};
  std::vector<NamedWait> named{};
  auto fields() {
    return std::tie(seconds, progress, sleeps, free_threads, unwinding, positions, named);
  }
};

/// A rank's last collectives on one communicator, oldest first.
struct History {
  std::string group{};
  std::vector<PastCall> calls{};
  auto fields() { return std::tie(group, calls); }
};

// From a rank to the server.

/// The first message. It and `Refusal` keep their type bytes and `version` its place for good, so
/// that any two releases can tell each other apart.
struct Hello {
  std::uint32_t version = protocol_version;
  std::string meeting{};
  std::string token{};
  int rank = 0;
  int world_size = 1;
  std::string host{};
  int launcher_node = -1;
  std::string terms{};                  ///< Settings that all ranks must share, as text.
  std::vector<std::string> backends{};  ///< For "auto": what this rank can run.
  std::vector<int> cpus{};
  double cpu_quota = 0;
  int launcher_local_rank = -1;
  auto fields() {
    return std::tie(version, meeting, token, rank, world_size, host, launcher_node, terms, backends,
                    cpus, cpu_quota, launcher_local_rank);
  }
};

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
/// made, and for a `Poll`.
struct Status {
  std::uint64_t poll = 0;
  std::vector<History> changed{};
  std::vector<Wait> waits{};
  Blocked blocked{};
  auto fields() { return std::tie(poll, changed, waits, blocked); }
};

struct Traffic {
  int peer = 0;
  std::uint64_t sent = 0;
  std::uint64_t received = 0;
  auto fields() { return std::tie(peer, sent, received); }
};

/// This rank will make no more calls on a communicator. Closing the world is leaving. Answered with
/// a `Reply` once all members have closed it.
struct Close {
  std::uint64_t request = 0;
  std::string group{};
  int size = 0;
  std::uint64_t collectives = 0;
  std::vector<Traffic> traffic{};
  auto fields() { return std::tie(request, group, size, collectives, traffic); }
};

/// Something that the server should look into with all ranks' help.
struct Inquiry {
  enum class Reason : std::uint8_t {
    report,    ///< Answered with a `Reply`.
    deadlock,  ///< The server's own, when all ranks are blocked.
    stall,     ///< Answered with a `Warning`, unless another rank has had the same one.
    timeout,   ///< These three end in `Failed`.
    mismatch,
    transport,  ///< A backend failed, which is most often the echo of something else.
  };

  Reason reason = Reason::report;
  std::uint64_t request = 0;
  Wait wait{};
  std::string text{};
  auto fields() { return std::tie(reason, request, wait, text); }
};

// In both directions.

/// From a rank, a cause that it knows. From the server, the first one.
struct Failed {
  Failure failure{};
  auto fields() { return std::tie(failure); }
};

/// A pass over a data loader, for `EpochComparison`.
struct PassReport {
  std::uint64_t loader = 0;  ///< A digest of the sampler's options.
  std::uint64_t moment = 0;  ///< A digest of the collectives made before the pass.
  std::uint64_t epoch = 0;
  std::uint64_t first_batch = 0;
  bool is_quiet = false;  ///< It reached the end of the data without a collective.
  auto fields() { return std::tie(loader, moment, epoch, first_batch, is_quiet); }
};

// From the server to a rank.

struct Refusal {
  bool retry = false;  ///< This server's job is over; the next one's will take its place.
  std::string reason{};
  auto fields() { return std::tie(retry, reason); }
};

struct Admitted {
  auto fields() { return std::tie(); }
};

/// All ranks have arrived.
struct Welcome {
  std::vector<int> nodes{};             ///< Of each rank.
  std::vector<int> crowded_nodes{};     ///< Those with more ranks than CPUs.
  std::vector<std::string> backends{};  ///< What all ranks can run.
  std::string master_address{};         ///< Where another node reached rank 0.
  std::string master_host{};
  /// Those on which the launcher has given two ranks the same local rank.
  std::vector<int> nodes_with_repeats{};
  auto fields() {
    return std::tie(nodes, crowded_nodes, backends, master_address, master_host,
                    nodes_with_repeats);
  }
};

struct Reply {
  std::uint64_t request = 0;
  std::string value{};
  auto fields() { return std::tie(request, value); }
};

struct Poll {
  std::uint64_t number = 0;
  auto fields() { return std::tie(number); }
};

struct Warning {
  std::string text{};
  auto fields() { return std::tie(text); }
};

/// Rank 0 has left, and has stopped waiting for the others to.
struct Retired {
  auto fields() { return std::tie(); }
};

using Message = std::variant<Hello, Refusal, Admitted, Welcome, Set, Get, Erase, Reply, Status,
                             Poll, Close, Inquiry, Warning, Failed, Retired, PassReport>;

/// A frame's body.
std::string encode_message(const Message& message);

/// None if the bytes are not a message. A `Hello` of another version has only its version set.
std::optional<Message> decode_message(std::string_view bytes);

}  // namespace cohort::detail
