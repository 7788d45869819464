// Has the enqueued calls of one queue compared with the other ranks' on a thread of its own, so
// that enqueueing waits for no other rank.
#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

#include "device/comparisons.hpp"

namespace cohort::detail {

/// Any thread may use it. Calls are known by their numbers in the queue.
class Comparer {
 public:
  /// Compares the oldest calls, and returns how many are the same on all ranks, which is at least
  /// one. It throws if the first is not.
  using Compare = std::function<std::size_t(std::span<const EnqueuedCall* const>)>;
  /// Runs while the exception of `Compare` is being handled. Nothing is compared afterwards.
  using Fail = std::function<void(const EnqueuedCall&)>;

  /// With `gathers`, calls that nobody waits for are collected for some milliseconds first.
  Comparer(Compare compare, Fail fail, bool gathers);
  Comparer(const Comparer&) = delete;
  Comparer& operator=(const Comparer&) = delete;
  /// Only once all calls are compared or the job has failed, either of which ends a comparison.
  ~Comparer();

  void add(std::uint64_t number, const Request& request, const Position& position);

  [[nodiscard]] bool has_compared(std::uint64_t number) const { return compared_ >= number; }
  /// The same for a thread that waits for the answer to be yes.
  [[nodiscard]] bool hurry(std::uint64_t number);
  [[nodiscard]] std::uint64_t last_added() const { return added_; }

 private:
  void work();

  Compare compare_;
  Fail fail_;
  bool gathers_;
  std::atomic<std::uint64_t> added_ = 0;
  std::atomic<std::uint64_t> compared_ = 0;

  std::mutex mutex_;
  std::condition_variable wake_;
  std::list<EnqueuedCall> waiting_;
  std::list<EnqueuedCall> spare_;
  std::uint64_t awaited_ = 0;  ///< The last call that should be compared at once.
  bool is_closed_ = false;
  std::thread thread_;
};

}  // namespace cohort::detail
