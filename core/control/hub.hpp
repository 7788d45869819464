// The decisions of the control plane's server, with no socket, thread or clock of its own.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "control/deadlock.hpp"
#include "control/epochs.hpp"
#include "control/messages.hpp"
#include "control/report.hpp"
#include "control/store.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {

/// Admits the ranks, serves the store, and decides which of several failures came first.
class Hub {
 public:
  using Connection = std::uint64_t;

  /// Where the hub's decisions go.
  class Output {
   public:
    virtual ~Output() = default;
    /// Queues a frame's body on each connection.
    virtual void send(const std::vector<Connection>& to, const std::string& body) = 0;
    /// Ends a connection after what is queued on it.
    virtual void drop(Connection connection) = 0;
    /// The job's first failure, before any rank is told.
    virtual void failed(const Failure& failure) = 0;
    /// Nobody else can join. Called before the last ranks are told, so that none of them can come
    /// back to this server for its next scope.
    virtual void finished() = 0;
  };

  Hub(Admission admission, Output& output);

  /// `local_address` is this end of the connection. An `observer` may only ask for the report.
  void connected(Connection connection, std::string local_address, bool observer, Deadline now);
  /// The connection of the rank that hosts the server. It cannot be made again, so it is never
  /// dropped as a stranger's, however late its hello comes.
  void connected_to_own_rank(Connection connection);
  void received(Connection connection, std::string_view body, Deadline now);
  void disconnected(Connection connection);

  /// Runs what has fallen due.
  void tick(Deadline now);

  /// For each connection on which no packet has come for a while, how long that is. The kernel
  /// answers for a process that is stopped, so this means that its node is down or cut off. It
  /// replaces the last such list.
  void unheard(std::map<Connection, Seconds> silences);

  /// A connection could not be accepted.
  void out_of_descriptors(const std::string& cause, Deadline now);

  /// Tells the remaining ranks that the server is going, though nothing has failed.
  void retire();

  /// The longest frame that this connection may send.
  [[nodiscard]] std::size_t limit_for(Connection connection) const;

  /// Whether some rank has yet to hear of a failure at start-up.
  [[nodiscard]] bool has_news_for_latecomers() const { return failure_ && arrived_ < size(); }

 private:
  struct Peer {
    int rank = -1;
    bool observer = false;
    std::string local_address;
    Deadline since;
  };
  struct Member {
    std::optional<Connection> connection;
    Hello hello;
    std::string reached_at;
    std::uint64_t answered_poll = 0;
  };
  struct Closing {
    std::map<int, Close> closed;
    int earliest = -1;  ///< The rank that made the fewest collectives.
  };
  struct OpenInquiry {
    Connection from;
    int rank;
    Inquiry inquiry;
    std::uint64_t poll;
    Deadline due;
  };

  [[nodiscard]] int size() const { return static_cast<int>(members_.size()); }
  [[nodiscard]] bool is_valid(const Wait& wait) const;

  void greet(Connection connection, Hello hello);
  [[nodiscard]] std::optional<Failure> objection_to(const Hello& hello) const;
  void welcome();
  void limit_strangers();
  void fail_for_unreachable_nodes();

  bool handle(int rank, const Set& set);
  bool handle(int rank, const Get& get);
  bool handle(int rank, const Erase& erase);
  bool handle(int rank, const PassReport& report);
  bool handle(int rank, Status& status);
  bool handle(int rank, const Close& close);
  bool handle(int rank, const Failed& failed);

  void release(const std::string& group);
  void fail_if_hopeless(int rank, const Wait& wait);
  bool open_inquiry(Connection from, int rank, const Inquiry& inquiry, Deadline now);
  void poll_for(Connection from, int rank, const Inquiry& inquiry, Deadline now);
  [[nodiscard]] bool is_answered(const OpenInquiry& open) const;
  void conclude(const OpenInquiry& open);
  void let_leave(int rank, const Inquiry& inquiry);
  void conclude_deadlock();

  void fail(const Failure& failure);
  void refuse(Connection connection, bool retry, const std::string& reason);
  void drop(Connection connection);
  void send(int rank, const Message& message);
  void send_to_all(const Message& message);

  Admission admission_;
  Output& output_;
  std::map<Connection, Peer> peers_;
  std::set<Connection> strangers_;  ///< Those not admitted yet, oldest first.
  std::vector<Member> members_;
  RankViews views_;
  int arrived_ = 0;
  Store store_;
  EpochComparison epochs_;
  std::map<std::string, Closing> closing_;
  std::vector<OpenInquiry> inquiries_;
  std::uint64_t poll_ = 0;
  std::ptrdiff_t awaited_answers_ = 0;  ///< Connected ranks that have not answered the last poll.
  std::set<std::string> warned_;
  std::set<int> saw_mismatch_;
  DeadlockDetector deadlocks_;
  std::map<Connection, Seconds> silences_;
  std::optional<Failure> failure_;
};

}  // namespace cohort::detail
