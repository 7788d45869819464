// Matches one communicator's tagged receives with the messages that its peers send.
//
// Each peer's messages come in order, so the inbox takes them one at a time, each in a "read". A
// read begins only when a message is sure to be needed or to come, since a backend cannot take a
// receive back: when a receive names that peer, or when one takes any source and the peer has rung
// (see `Doorbells`). A message that no receive wants yet is kept until one does.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "group/job.hpp"
#include "group/pending_call.hpp"

namespace cohort::detail {

/// Any thread may use it.
class Inbox final : MessageSink {
 public:
  /// Starts an async receive of the request, which has a `sink`.
  using StartRead = std::function<PendingCall::Ptr(Request&)>;

  /// Borrows the first three. `funnel` is the backend's, or null.
  Inbox(Job& job, const Topology& topology, Funnel* funnel, StartRead start_read);

  /// Begins a valid receive. `sender` may be null. The call holds `owner`, which must keep this
  /// object alive.
  PendingCall::Ptr post(const Request& request, int* sender, std::shared_ptr<void> owner);

  /// Finishes the receives, and refuses later ones. It must come before the destructor.
  void close() noexcept;

  /// How many messages from this peer have been read, but not received.
  [[nodiscard]] std::size_t unclaimed(int peer);

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Read = std::shared_ptr<PendingCall>;
  class Receive;

  struct Message {
    int peer;
    int tag;
    std::size_t count;
    DataType type;
    std::string call_site{};
    std::unique_ptr<std::byte[]> bytes{};
  };

  struct Peer {
    std::uint64_t announced = 0;  ///< Its messages, as far as it has rung.
    std::uint64_t reads = 0;      ///< Those begun.
    bool is_reading = false;
    std::weak_ptr<PendingCall> read{};  ///< The present one, once it has started.
    // Where the present read puts its message, once it has the envelope: one or the other.
    Receive* receive = nullptr;
    std::optional<Message> early{};
  };

  Buffer place(int peer, const Header& header) override;
  void serve_doorbell() noexcept;
  void listen_for_doorbell();

  // These need the mutex. Those that take the lock may release it for a while.
  [[nodiscard]] Receive* take_receive_for(int peer, int tag);
  [[nodiscard]] std::optional<MismatchError> compare(const Message& message,
                                                     const Receive& receive) const;
  void deliver(Lock& lock, Receive& receive, const Message& message) noexcept;
  void complete(Lock& lock, Receive& receive, int peer, std::exception_ptr error) noexcept;
  void fail_posted(Lock& lock, const std::exception_ptr& error) noexcept;
  [[nodiscard]] std::optional<Request> choose_read();
  void start_reads(Lock& lock) noexcept;
  void start_read(Lock& lock, Request& request) noexcept;
  void end_read(Lock& lock, int rank, const std::exception_ptr& error) noexcept;
  void show_wait_for_any_source() noexcept;
  template <class Condition>
  void wait_until(Lock& lock, int source, Condition condition) noexcept;

  Job& job_;
  const Topology& topology_;
  Funnel* funnel_;
  StartRead start_read_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Receive*> posted_;  ///< Those that have no message yet, oldest first.
  std::list<Message> early_;    ///< Those that have no receive yet, oldest first.
  std::map<int, Peer> peers_;
  std::list<Read>
      reads_;           ///< They stay until they have ended, since a hook cannot release its own.
  int unfinished_ = 0;  ///< Receives, reads, and threads that are starting a read.
  int last_served_ = -1;
  bool is_closed_ = false;
  bool has_ended_ = false;

  // From the first receive from any source on.
  std::once_flag listens_;
  Recorder any_source_;  ///< Shows the oldest such receive to the watchdog.
  const Receive* shown_ = nullptr;
  std::atomic<int> shown_tag_ = 0;
  Registration watched_;
  Registration woken_by_failure_;
  bool has_news_ = false;
  std::condition_variable rung_;
  std::thread doorman_;
};

}  // namespace cohort::detail
