// Runs a communicator's async sends and receives, for all peers, on a backend that can poll them.
//
// A thread that waits for one of them advances them all. While none waits, one background thread
// does. The poller holds the turn of each queue for which it has calls, which orders those with the
// queue's other calls.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "group/polled_transfer.hpp"
#include "group/standby.hpp"

namespace cohort::detail {

class TransferPoller {
 public:
  /// Borrows both until `close`.
  TransferPoller(Job& job, const BackendInstance& instance);
  ~TransferPoller();

  /// Starts a copy of the request, whose buffer is host memory. The call holds `owner`, which must
  /// keep the poller and the queue alive. Returns null, having done nothing, if the queue has calls
  /// that are not the poller's, since the new one must then wait behind those.
  PendingCall::Ptr try_push(const Request& request, CallQueue& queue,
                            const std::shared_ptr<void>& owner);

  /// `try_push` does this too. Throws `Error` if there can be no more threads.
  void start_background_thread();

  /// Finishes the calls. Later ones throw.
  void close() noexcept;

  [[nodiscard]] bool is_idle() const noexcept { return is_idle_.load(std::memory_order_relaxed); }

 private:
  using Lock = std::unique_lock<std::mutex>;
  class Call;

  // The calls of one queue, oldest first.
  struct Line {
    CallQueue* queue;
    Call* first;
    Call* last;
  };

  Lock lock_ahead_of_pollers();
  Lock lock_to_poll();
  void work() noexcept;

  // These need the mutex.
  void ensure_thread();
  bool advance_all(Lock& lock) noexcept;
  bool advance_line(Lock& lock, std::size_t index) noexcept;
  template <class Condition>
  void poll_until(Lock& lock, Condition condition) noexcept;
  template <class Condition>
  void wait_until(Lock& lock, Condition condition) noexcept;
  void poll_through_funnel(Lock& lock) noexcept;
  void hand_over(Lock& lock, std::size_t site) noexcept;

  Job& job_;
  const BackendInstance& instance_;
  Funnel* funnel_;
  std::atomic<bool> is_idle_ = true;
  std::atomic<int> threads_at_mutex_ = 0;  ///< Those that polling threads must let in.

  std::mutex mutex_;
  std::vector<Line> lines_;
  bool is_running_hooks_ = false;  ///< The mutex is released then, but no other thread may poll.
  bool is_closed_ = false;
  int waiting_threads_ = 0;
  Call* spare_ = nullptr;  // Calls are reused, so the steady state allocates nothing.
  std::vector<std::unique_ptr<Call>> all_calls_;
  Standby standby_;
  std::thread thread_;
};

}  // namespace cohort::detail
