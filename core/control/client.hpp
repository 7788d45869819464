// A rank's connection to the control plane.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "control/failure_latch.hpp"
#include "control/messages.hpp"
#include "os/frames.hpp"
#include "os/keepalive.hpp"
#include "os/log.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

/// How long a rank waits for a verdict: well above the time that the server gives the ranks to
/// answer its poll.
inline constexpr std::chrono::seconds server_patience{2};

/// Reads the answer to `hello`. False, with a reason, if it is worth trying again; throws if the
/// rank is refused for good.
bool is_admitted(const Fd& connection, const Hello& hello, const std::string& server,
                 Deadline deadline, std::string& reason);

/// Any thread may use it. A thread of its own reads the connection and calls the observer.
class Client {
 public:
  class Observer {
   public:
    virtual ~Observer() = default;
    /// About every 50 ms.
    virtual void tick() = 0;
    /// The server wants a `Status` with this poll number.
    virtual void polled(std::uint64_t poll) = 0;
    /// The job has failed, and the latch is about to be set. `speaks` says that the server could
    /// not print the cause, and that this is the rank to do so in its place.
    virtual void failed(const Failure& failure, bool speaks) = 0;
  };

  /// It sets `failure` when the job fails. The world outside any scope never connects its client.
  explicit Client(FailureLatch& failure) : failure_(failure) {}
  Client(const Client&) = delete;
  Client& operator=(const Client&) = delete;
  ~Client();

  /// Takes the admitted connection of this rank, and starts the thread. The observer must outlive
  /// `stop`.
  void start(Fd connection, int rank, Seconds node_timeout, Log log, Observer& observer);
  /// Ends the thread and the connection.
  void stop();

  /// Never throws: a broken connection shows as the job's failure.
  void send(Message message);

  /// Throws the job's failure instead, if there is one.
  Welcome await_welcome();

  /// A number for a message that is answered with a `Reply`.
  std::uint64_t new_request();
  /// The reply. None at the deadline, or once the job has failed or the server has retired.
  std::optional<std::string> await_reply(std::uint64_t request, Deadline deadline);
  /// Gives up a request whose reply is no longer wanted.
  void forget(std::uint64_t request);

  /// Sends a message that must end in the job's failure. If the server does not answer in time,
  /// `fallback` is taken as the cause.
  void send_fatal(Message message, Failure fallback);
  /// Waits until the latch is set, which follows `send_fatal`.
  const Failure& await_failure();

  [[nodiscard]] FailureLatch& failure() const noexcept { return failure_; }
  [[nodiscard]] bool has_started() const noexcept { return observer_ != nullptr; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] bool is_retired() const noexcept { return retired_.load(); }

  /// Closes the connection in a forked child, where it would hide the parent's death.
  void close_in_child() noexcept { connection_.reset(); }

 private:
  void serve();
  bool read_messages();
  void handle(Message& message);
  void look_at_server();
  void lose_server(bool is_unreachable);
  void set_failure(const Failure& failure, bool speaks);

  FailureLatch& failure_;
  Fd connection_;
  int rank_ = 0;
  Seconds node_timeout_{};
  std::optional<Keepalive> keepalive_;
  Log log_;
  Observer* observer_ = nullptr;
  FrameReader input_{frame_limit};
  // For the day that rank 0's node is lost.
  std::vector<int> ranks_with_server_{0};
  std::string server_host_ = "of rank 0";
  bool is_first_on_node_ = false;

  std::mutex sending_;
  std::string unsent_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Welcome> welcome_;
  std::uint64_t last_request_ = 0;
  std::map<std::uint64_t, std::optional<std::string>> replies_;
  std::optional<std::pair<Deadline, Failure>> fallback_;
  std::atomic<bool> retired_ = false;
  std::atomic<bool> stopping_ = false;
  Fd wake_;
  std::thread thread_;
};

}  // namespace cohort::detail
