// The decisions of the control plane's server. Neither the hub nor its parts have a socket, a
// thread or a clock: events and the time come in as arguments, and decisions go to an `Output`.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "control/closings.hpp"
#include "control/epochs.hpp"
#include "control/inquiries.hpp"
#include "control/roster.hpp"
#include "control/store.hpp"

namespace cohort::detail {

/// Knows who is on each connection, passes each message to the part that it concerns, and decides
/// which of several failures came first.
class Hub {
 public:
  class Output {
   public:
    virtual ~Output() = default;
    /// Queues a frame's body on each connection.
    virtual void send(const std::vector<ConnectionId>& to, const std::string& body) = 0;
    virtual void drop(ConnectionId connection) = 0;
    /// The job's first failure, before any rank is told.
    virtual void failed(const Failure& failure) = 0;
    /// All ranks have left, so the server must stop listening. This comes before they are told, so
    /// that none of them can reach this server in its next scope.
    virtual void finished() = 0;
    /// Only with a shared listener: no more ranks are to be accepted on it.
    virtual void stop_admitting() {}
  };

  Hub(Admission admission, Output& output) : admission_(std::move(admission)), output_(output) {}
  Hub(const Hub&) = delete;
  Hub& operator=(const Hub&) = delete;

  /// `local_address` is this end of the connection. An observer may only ask for the report.
  void connected(ConnectionId connection, std::string local_address, bool is_observer,
                 Deadline now);
  /// The connection of the server rank. It cannot be made again, so it is never dropped as
  /// unauthenticated, however late its `Hello` comes.
  void connected_to_own_rank(ConnectionId connection) { peers_[connection] = {}; }
  /// A message that follows the connection's handshake.
  void received(ConnectionId connection, std::string_view body, Deadline now);
  void disconnected(ConnectionId connection);

  /// Runs what has fallen due.
  void tick(Deadline now);

  /// Lists all connections on which no packet has come for a while, and for how long. The kernel
  /// answers for a process that is stopped, so silence means that a node is down or cut off.
  void set_silences(std::map<ConnectionId, Seconds> silences);

  /// A connection could not be accepted.
  void out_of_descriptors(const std::string& cause, Deadline now);

  /// The server is about to stop.
  void shut_down();

  /// The longest frame that this connection may send.
  [[nodiscard]] std::size_t limit_for(ConnectionId connection) const {
    return unauthenticated_.contains(connection) ? hello_limit : frame_limit;
  }

  /// Whether the job has failed at start-up, and some rank has yet to arrive and learn of it.
  [[nodiscard]] bool has_news_for_latecomers() const {
    return failure_ && roster_.missing() != 0 && !admission_.shares_listener;
  }

 private:
  struct Peer {
    int rank = -1;  ///< -1 until it is admitted.
    bool is_observer = false;
    std::string local_address;
    Deadline since;
  };

  // Each returns false if the message is malformed.
  bool handle(int rank, const Set& set);
  bool handle(int rank, const Get& get);
  bool handle(int rank, const Erase& erase);
  bool handle(int rank, const PassReport& report);
  bool handle(int rank, const Ring& ring);
  bool handle(int rank, Status& status);
  bool handle(int rank, const Close& close);
  bool handle(int rank, const Failed& failed);
  bool open_inquiry(ConnectionId from, int rank, const Inquiry& inquiry, Deadline now);

  void admit(ConnectionId connection, Hello hello);
  void conclude(const Inquiries::Open& asked);
  void limit_unauthenticated();
  bool drop_unauthenticated_before(Deadline time);
  [[nodiscard]] int staying_rank_on(ConnectionId connection) const;
  [[nodiscard]] std::optional<Failure> find_unreachable() const;
  [[nodiscard]] bool is_valid(const CallWait& wait) const;

  /// Fails the job, unless `failure` is none or the job has failed already.
  void fail(const std::optional<Failure>& failure);
  void drop(ConnectionId connection);
  void send(int rank, const Message& message);
  void send_to_all(const Message& message);

  const Admission admission_;
  Output& output_;
  std::map<ConnectionId, Peer> peers_;
  std::set<ConnectionId> unauthenticated_;
  std::map<ConnectionId, Seconds> silences_;
  std::optional<Failure> failure_;
  RankViews ranks_ = RankViews(admission_.world_size);
  Roster roster_{admission_, ranks_};
  Inquiries inquiries_{ranks_, admission_.server_rank};
  Closings closings_;
  Store store_;
  EpochComparison epochs_;
};

}  // namespace cohort::detail
