// Puts a timeout on a call that has no deadline of its own, such as MPI_Init or MPI_Finalize.
#pragma once

#include <functional>
#include <future>
#include <thread>

#include "os/stopwatch.hpp"
#include "os/threads.hpp"

namespace cohort::detail {

/// Calls `ring` on a thread of its own after `delay`, unless it has been destroyed by then. A
/// delay of `forever` costs no thread.
class Alarm {
 public:
  Alarm(Seconds delay, std::function<void()> ring) {
    if (delay >= forever) return;
    thread_ = start_thread("cohort-alarm",
                           [delay, ring = std::move(ring), done = done_.get_future().share()] {
                             const auto is_done = [&](Deadline until) {
                               return done.wait_until(until) == std::future_status::ready;
                             };
                             if (!Stopwatch().wait(delay, is_done)) ring();
                           });
  }

  ~Alarm() {
    done_.set_value();
    if (thread_.joinable()) thread_.join();
  }

 private:
  std::promise<void> done_;
  std::thread thread_;
};

}  // namespace cohort::detail
