// The calls that one communicator has enqueued on a stream-ordered backend, from then until the GPU
// has run them and the ranks have compared their signatures. A thread of its own has the signatures
// compared, polls the backend for errors, and shows each queue's oldest call to the watchdog, which
// enforces its timeout.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "device/store_comparison.hpp"
#include "health/watchdog.hpp"
#include "plugin/instance.hpp"

namespace cohort::detail {

/// Any thread may use it. A queue of calls is known by its recorder.
class Backlog {
 public:
  struct CallId {
    Recorder* queue = nullptr;
    std::uint64_t number = 0;
  };

  Backlog(const BackendInstance& instance, Watchdog& watchdog);
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  ~Backlog() { close(); }

  /// Adds the call that is in progress on a queue. It comes before the backend is called, which may
  /// block if the ranks' calls differ.
  CallId add(Recorder& recorder, const Request& request);
  /// Takes the backend's handle for that call, or null if it enqueued nothing.
  void set_enqueued(CallId call, void* handle);

  /// For a collective that the host carries out: returns once the ranks have compared it.
  void compare_now(Recorder& recorder, const Request& request);

  /// Whether the call has succeeded.
  [[nodiscard]] bool is_done(CallId call);
  /// Makes a stream wait for a call that has been enqueued.
  void order_stream(CallId call, void* stream);

  /// Waits for every call or for the job's failure. Afterwards the instance is not used.
  void close() noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Entry {
    std::uint64_t number = 0;
    StoredRequest request;  ///< Its buffers are never touched.
    void* handle = nullptr;
    bool is_enqueued = false;
    bool runs_on_host = false;  ///< Then the watchdog sees it in its queue's own recorder.
  };

  struct Queue {
    Queue(Watchdog& watchdog, const Recorder* primary)
        : oldest(primary), watched(watchdog.watch(oldest)) {}

    std::list<Entry> entries;
    std::uint64_t succeeded = 0;  ///< The number of the last call that has.
    Recorder oldest;
    Registration watched;
  };

  void compare_soon(CallId call);
  void watch();

  // These need the mutex.
  Entry& push(Recorder& recorder, const Request& request);
  [[nodiscard]] bool is_compared(const Recorder& recorder) const;
  void remove_finished(const Recorder& recorder, Queue& queue);
  void show_to_watchdog(Queue& queue, const Entry& entry);
  void fail(Queue& queue, const Entry& entry, Inquiry::Reason reason, const std::string& text);
  void poll_queues();
  void compare_batch(Lock& lock);

  const BackendInstance& instance_;
  Watchdog& watchdog_;
  const Settings& settings_;
  Topology topology_;
  StoreComparison comparison_;
  std::vector<CallSummary> batch_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<Recorder*, Queue> queues_;
  std::list<Entry> spare_;
  Recorder* collectives_ = nullptr;  ///< The queue whose calls are compared, once it has had one.
  std::uint64_t compared_ = 0;       ///< The last collective that is the same on all ranks.
  std::uint64_t awaited_ = 0;        ///< The last collective that some thread waits for.
  bool failed_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace cohort::detail
