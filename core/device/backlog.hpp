// The calls that one communicator has enqueued on a stream-ordered backend, from then until the
// device has run them and the ranks have compared them. A thread of its own polls the backend, and
// shows the oldest calls to the watchdog, which enforces their timeouts.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "device/comparer.hpp"
#include "device/replay_watch.hpp"

namespace cohort::detail {

/// Any thread may use it. A queue of calls is known by its recorder. A launch is what the backend
/// enqueues at once: one call, or a batch.
class Backlog final : public Launches {
  struct Sequence;

 public:
  struct LaunchId {
    Sequence* sequence = nullptr;
    std::uint64_t number = 0;
  };

  Backlog(const BackendInstance& instance, HostCompanion& companion, HostExecutor& host,
          Watchdog& watchdog);
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  ~Backlog() { close(); }

  /// Adds calls that are in progress on their queues. It comes before the backend is called, which
  /// may block if the ranks' calls differ.
  LaunchId add(std::span<const Request* const> calls, std::span<Recorder* const> queues,
               std::span<const Position> positions);
  /// The same for a part of a transfer whose ends have met, and whose queue waits for it.
  LaunchId add_unchecked(Recorder& queue);
  /// Takes the backend's handle for that launch, or null if there is none.
  void set_enqueued(LaunchId launch, void* handle);

  /// Whether the launch has succeeded.
  [[nodiscard]] bool is_done(LaunchId launch);
  /// Makes the stream wait for the launch or, until that is enqueued, for those that must precede
  /// it.
  void order_stream(LaunchId launch, void* stream);
  void order_stream_after_last(void* stream) override;

  /// Returns once the queue's calls are compared. The host backend is then free for its next one.
  void await_comparisons(const Recorder& queue);
  /// Returns once all collectives have succeeded.
  void await_collectives();
  /// The same for all calls, and for the graphs that are replaying some.
  void await_all();

  [[nodiscard]] ReplayWatch& replays() { return replays_; }

  /// Waits for every call or, after the job's failure, for the abort to end them. Afterwards the
  /// instances are not used.
  void close() noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;
  struct Queue;

  struct Call {
    Queue* queue;
    std::uint64_t number;
    cohort_signature signature;
    CallOptions options;
  };

  struct Launch {
    std::uint64_t number = 0;
    std::vector<Call> calls;
    void* handle = nullptr;
    bool is_enqueued = false;
  };

  /// Launches that the device runs in order.
  struct Sequence {
    std::list<Launch> launches;
    std::uint64_t added = 0;
    std::uint64_t succeeded = 0;  ///< The number of the last launch that has.
  };

  struct Queue {
    Queue(Watchdog& watchdog, Recorder& recorder)
        : primary(recorder), oldest(&recorder), watched(watchdog.watch(oldest)) {}

    Recorder& primary;
    Recorder oldest;
    Registration watched;
    Sequence own_sequence;  ///< For transfers on a backend that does not order them.
    std::unique_ptr<Comparer> comparer;
  };

  void watch();
  void await_abort(Lock& lock);
  std::size_t compare_transfer(const EnqueuedCall& call);
  void report_comparison(Queue& queue, const EnqueuedCall& call);

  // These need the mutex.
  Queue& queue_of(Recorder& recorder);
  Queue& find_or_add(Recorder& recorder);
  Launch& push(Sequence& sequence);
  Sequence& sequence_of(Queue& queue);
  template <class Fn>
  void for_each_sequence(const Fn& fn);
  void remove_finished(Sequence& sequence);
  void order_after(const Sequence& sequence, std::uint64_t number, void* stream);
  void show_to_watchdog(const Call& call);
  void fail(const Call& call, Inquiry::Reason reason, const std::string& text);
  void poll_backend();
  [[nodiscard]] bool is_device_busy();

  const BackendInstance& instance_;
  HostCompanion& companion_;
  Watchdog& watchdog_;
  const Settings& settings_;
  Topology topology_;
  bool orders_transfers_;
  CollectiveComparison comparison_;
  ReplayWatch replays_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<const Recorder*, Queue> queues_;
  Queue* latest_queue_ = nullptr;
  Sequence ordered_;  ///< What is part of the rank's `LaunchOrder`.
  std::uint64_t last_collective_ = 0;
  std::list<Launch> spare_;
  bool failed_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace cohort::detail
