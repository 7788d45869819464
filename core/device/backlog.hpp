// The calls that one communicator has enqueued on a stream-ordered backend, until they have
// finished and the ranks have agreed on them. A thread watches them: it has their signatures
// compared, polls the backend for errors, and shows the oldest to the watchdog, which enforces its
// deadline.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>

#include "device/agreement.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// Any thread may use it.
class Backlog {
 public:
  /// A call, by the recorder of its channel and its number there.
  struct Place {
    Recorder* channel = nullptr;
    std::uint64_t number = 0;
  };

  explicit Backlog(const Transport& transport);
  Backlog(const Backlog&) = delete;
  Backlog& operator=(const Backlog&) = delete;
  ~Backlog() { close(); }

  /// Notes the call in progress on a channel, before the backend can block in it.
  Place add(Recorder& channel, const Request& request);
  /// Takes the backend's request for that call, or null if it enqueued nothing.
  void launched(Place place, void* request);

  /// For a collective that the host carries out: returns once the ranks have agreed on it.
  void agree(Recorder& channel, const Request& request);

  [[nodiscard]] bool is_done(Place place);
  /// Throws the job's failure.
  void wait(Place place);
  /// Makes a stream wait for a call that has been launched.
  void order(Place place, void* stream);

  /// Waits for every call or for the job's failure. Afterwards the transport is not used.
  void close() noexcept;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Entry {
    std::uint64_t number = 0;
    Claim claim{};
    CallOptions options;
    Reduction reduction;
    Purpose purpose{};
    std::vector<std::size_t> in_counts, out_counts;
    std::vector<Buffer> list;
    std::vector<int> ranks;
    std::string value_type;
    void* request = nullptr;
    bool launched = false;
    bool on_host = false;  ///< Its channel's own recorder has it in progress.
  };

  struct Queue {
    Queue(Job& job, const Recorder& channel);

    std::list<Entry> entries;
    std::uint64_t finished = 0;  ///< Calls up to this number have succeeded.
    Recorder oldest;
    Watchdog::Ticket ticket;
  };

  Entry& push(Recorder& channel, const Request& request);
  [[nodiscard]] bool is_compared(const Recorder& channel) const;
  void retire(const Recorder& channel, Queue& queue);
  void show(Queue& queue, const Entry& entry);
  void fail(Queue& queue, const Entry& entry, Inquiry::Reason reason, const std::string& text);
  void hurry(Place place);
  void watch();
  void inspect();
  void compare_batch(Lock& lock);

  const Transport& transport_;
  Job& job_;
  Topology topology_;
  Agreement agreement_;
  std::vector<Claim> batch_;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::map<Recorder*, Queue> queues_;
  std::list<Entry> spare_;
  Recorder* collectives_ = nullptr;
  std::uint64_t agreed_ = 0;
  std::uint64_t awaited_ = 0;
  bool failed_ = false;
  bool closed_ = false;
  std::thread watcher_;
};

}  // namespace cohort::detail
