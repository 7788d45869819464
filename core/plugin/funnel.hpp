// For a backend that cohort's own threads may not call: MPI below MPI_THREAD_MULTIPLE.
//
// The queues keep their threads, but those only post each call to the backend here, and sleep. An
// application thread that waits for anything in cohort polls all posted calls in turn. So calls in
// different queues still advance together, as a send and the receive beside it must.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "health/job.hpp"

namespace cohort::detail {

class Funnel {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// With `is_for_one_thread`, no thread but the calling one may serve.
  Funnel(Job& job, bool is_for_one_thread);

  /// Whether the calling thread is one of the application's that may not serve, and so not wait.
  [[nodiscard]] bool refuses_caller() const noexcept;
  /// The reason, for an error.
  static const char* const refusal;

  /// Has an application thread call `poll` until it returns true, and throws what it throws. If the
  /// job fails before the first call, there is none. With `is_small`, a long wait may sleep between
  /// two calls.
  void run(const std::function<bool()>& poll, bool is_small);

  /// For a thread that waits, in place of sleeping: polls each posted call once. A refused thread
  /// fails the job instead, since its wait might never end. Hold no lock.
  void serve();
  /// The same with `lock` released meanwhile.
  void serve(Lock& lock);

  /// For cohort's threads, before they begin a call, so that its timeout does not run while the
  /// application computes. Releases `lock` until the next `serve` or `wake`.
  void await_server(Lock& lock);
  void wake();

 private:
  struct Posted {
    const std::function<bool()>& poll;
    bool is_small;
    bool has_begun = false;
    bool has_ended = false;
    std::exception_ptr error{};
  };

  void poll_all();
  bool advance(Posted& call);

  Job& job_;
  pid_t only_thread_;  // 0 if any of the application's threads may serve.

  std::mutex serving_;  // Held while polling. It guards the next two, and precedes `mutex_`.
  std::vector<Posted*> polled_;
  long idle_passes_ = 0;

  std::mutex mutex_;
  std::vector<Posted*> posted_;
  std::condition_variable ended_;
  std::uint64_t wakes_ = 0;
  std::condition_variable woken_;
};

}  // namespace cohort::detail
