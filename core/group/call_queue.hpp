// Keeps calls in first-in, first-out order, and lets one run at a time. A communicator has one
// queue for its collectives, and one for each peer and direction of its transfers.
//
// A blocking call waits for its turn and then runs on its caller's thread. An async call is run by
// any thread that is waiting on this queue or, if none is, by the queue's background thread.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "call/request.hpp"
#include "group/pending_call.hpp"
#include "group/standby.hpp"
#include "health/watchdog.hpp"
#include "plugin/funnel.hpp"

namespace cohort::detail {

class CallQueue {
 public:
  /// Runs an async call, and throws its error.
  using Perform = std::function<void(CallQueue&, Request&, DeviceWork*)>;

  /// While it lives, the calling thread has the queue to itself.
  class Turn {
   public:
    /// Waits for the calls before it. Throws if the queue is closed.
    explicit Turn(CallQueue& queue) : queue_(queue) {
      if (!queue.try_take_turn()) queue.wait_for_turn();
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { queue_.give_up_turn(); }

   private:
    CallQueue& queue_;
  };

  /// `identity` and `name` are for the recorder. `funnel` is the backend's, or null.
  CallQueue(CallWait identity, const GroupName& name, Watchdog& watchdog, Funnel* funnel,
            Perform perform);
  ~CallQueue();

  /// Takes the turn if the queue is empty and open. Any thread may then give it up.
  [[nodiscard]] bool try_take_turn() noexcept {
    unsigned idle = 0;
    return gate_.compare_exchange_strong(idle, in_use, std::memory_order_acquire);
  }
  void give_up_turn() noexcept {
    unsigned alone = in_use;
    if (!gate_.compare_exchange_strong(alone, 0, std::memory_order_release)) end_turn();
  }
  /// For the holder of a turn from `try_take_turn`: whether anything waits for its end.
  [[nodiscard]] bool has_waiting_calls() const noexcept { return gate_ != in_use; }

  /// Queues a copy of the request. The call holds `owner`, which must keep this queue alive.
  PendingCall::Ptr push(const Request& request, DeviceWork::Ptr device_work,
                        std::shared_ptr<void> owner);
  /// For a call whose host part has run already, and of which only `device_work` is left.
  PendingCall::Ptr wrap(DeviceWork::Ptr device_work, std::shared_ptr<void> owner);

  /// `push` does this too. Throws `Error` if there can be no more threads.
  void start_background_thread();

  /// Finishes what is queued. Later calls throw.
  void close() noexcept;

  /// Whether no call is running or queued.
  [[nodiscard]] bool is_empty() const noexcept { return gate_ == 0; }

  // The turn protects these two.
  Recorder recorder;
  SenderFile sender_file;

 private:
  using Lock = std::unique_lock<std::mutex>;
  class AsyncCall;

  // A position in the queue: an async call, or a thread that waits for its `Turn`.
  struct Node {
    AsyncCall* call = nullptr;
    Node* next = nullptr;
  };

  // The bits of `gate_`, which lets a `Turn` on an empty queue skip the mutex.
  static constexpr unsigned in_use = 1;       // A turn that skipped the mutex is running.
  static constexpr unsigned needs_mutex = 2;  // Something is queued, or the queue is closed.

  void wait_for_turn();
  void end_turn() noexcept;
  void work() noexcept;

  // These need the mutex.
  void ensure_thread();
  AsyncCall& take_spare(DeviceWork::Ptr device_work, std::shared_ptr<void> owner);
  void require_mutex() noexcept;
  void append(Node& node) noexcept;
  [[nodiscard]] bool can_run_async_call() const noexcept;
  void run_next(Lock& lock) noexcept;
  void become_idle() noexcept;
  void hand_over(Lock& lock, std::size_t site) noexcept;
  template <class Condition>
  void run_calls_until(Lock& lock, Condition condition) noexcept;

  Watchdog& watchdog_;
  Registration watched_;
  Funnel* funnel_;
  Perform perform_;
  std::atomic<unsigned> gate_ = 0;
  std::atomic<bool> is_offered_ = false;  // The standby may have left the thread asleep.

  std::mutex mutex_;
  std::condition_variable call_ended_;  // For waiting threads.
  Standby standby_;                     // For the background thread.
  int waiting_threads_ = 0;
  bool is_running_ = false;  // Valid while `needs_mutex` is set.
  bool is_closed_ = false;
  Node* first_ = nullptr;
  Node* last_ = nullptr;
  Node* spare_ = nullptr;  // Async calls are reused, so the steady state allocates nothing.
  std::vector<std::unique_ptr<AsyncCall>> all_calls_;
  std::thread thread_;
};

}  // namespace cohort::detail
