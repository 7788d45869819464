// A rank's connection to the control plane's server.
#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>

#include "control/doorbells.hpp"
#include "control/failure_latch.hpp"
#include "control/messages.hpp"
#include "os/frames.hpp"
#include "os/keepalive.hpp"
#include "os/printing.hpp"
#include "os/socket.hpp"

namespace cohort::detail {

/// How long a rank waits for the server to answer an inquiry. It is well above the time that the
/// server gives the ranks to answer its poll.
inline constexpr std::chrono::seconds server_answer_timeout{2};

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
    /// The job has failed, and the latch is about to be set. `must_print` says that the server
    /// could not print the cause, and that this rank is the one to do so.
    virtual void failed(const Failure& failure, bool must_print) = 0;
  };

  /// It sets `failure` when the job fails. The world outside any scope never connects its client.
  explicit Client(FailureLatch& failure) : failure_(failure) {}
  ~Client();

  /// Takes the admitted connection of this rank, and starts the thread. The observer must outlive
  /// `stop`.
  void start(Fd connection, int rank, int server_rank, Seconds node_timeout, Log log,
             Observer& observer);
  /// Ends the thread and the connection.
  void stop();

  /// Never throws: a broken connection shows as the job's failure.
  void send(const Message& message);

  /// Waits until all ranks have arrived. Throws the job's failure if that comes first.
  std::shared_ptr<const Membership> await_membership();

  /// A number for a message that is answered with a `Reply`.
  std::uint64_t new_request();
  /// The reply. None at the deadline, or once the job has failed or the server rank has left.
  std::optional<std::string> await_reply(std::uint64_t request, Deadline deadline);
  /// Gives up a request whose reply is no longer wanted.
  void forget(std::uint64_t request);

  /// Sends a message that must end in the job's failure. If the server does not answer in time,
  /// `fallback` is taken as the cause. It does nothing once the job has failed.
  void send_fatal(const Message& message, Failure fallback);
  /// Waits until the latch is set, which follows `send_fatal`.
  const Failure& await_failure();

  /// Has the client's thread set the latch to a cause that the server need not know. It does not
  /// wait, and may come before `start`.
  void interrupt(const Failure& cause);

  [[nodiscard]] FailureLatch& failure() const noexcept { return failure_; }
  [[nodiscard]] bool has_started() const noexcept { return observer_ != nullptr; }
  [[nodiscard]] int rank() const noexcept { return rank_; }
  [[nodiscard]] int server_rank() const noexcept { return server_rank_; }
  /// Whether the server has stopped without a failure, because its rank has left the scope.
  [[nodiscard]] bool has_server_left() const noexcept { return has_server_left_; }

  /// Closes the connection in a forked child, where it would hide the parent's death.
  void close_in_child() noexcept { connection_.reset(); }

  Doorbells doorbells{[this](const Ring& ring) { send(ring); }};

 private:
  void run();
  bool read_messages();
  void handle(Message& message);
  void obey_interruption();
  void check_server();
  void lose_server(bool is_unreachable);
  void set_failure(const Failure& failure, bool must_print);

  FailureLatch& failure_;
  Fd connection_;
  int rank_ = 0;
  int server_rank_ = 0;
  Seconds node_timeout_{};
  std::optional<Keepalive> keepalive_;
  Log log_;
  Observer* observer_ = nullptr;
  FrameReader input_{frame_limit};

  std::mutex sending_;  // Guards `output_`, and `wake_` against other threads.
  FrameWriter output_;

  std::mutex mutex_;  // Guards the fields down to `fallback_`.
  std::condition_variable changed_;
  std::shared_ptr<const Membership> membership_;
  std::uint64_t last_request_ = 0;
  std::map<std::uint64_t, std::optional<std::string>> replies_;
  std::optional<Failure> interruption_;
  std::optional<std::pair<Deadline, Failure>> fallback_;
  std::atomic<bool> has_server_left_ = false;
  std::atomic<bool> stopping_ = false;
  Fd wake_;
  std::thread thread_;
};

}  // namespace cohort::detail
