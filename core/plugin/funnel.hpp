// Moves all calls to a backend onto the application's threads. MPI needs that when it was started
// below MPI_THREAD_MULTIPLE, since cohort's own threads may then not call it.
//
// Those threads still run the queues, but they only post each call here, and sleep. An application
// thread that waits for anything in cohort polls all posted calls in turn. So calls in different
// queues still advance together, as a send and the receive beside it must.
#pragma once

#include <sys/types.h>

#include <condition_variable>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <vector>

#include "control/client.hpp"

namespace cohort::detail {

class Funnel {
 public:
  using Lock = std::unique_lock<std::mutex>;

  /// With `is_for_one_thread`, only the calling thread may poll.
  Funnel(Client& control, bool is_oversubscribed, bool is_for_one_thread);

  /// Whether the calling thread is one of the application's that may not poll, and so not wait.
  [[nodiscard]] bool refuses_caller() const noexcept;
  static constexpr const char* refusal =
      "MPI was started below MPI_THREAD_SERIALIZED, so only the thread that started it may make "
      "blocking calls or wait; start it with MPI_Init_thread and MPI_THREAD_MULTIPLE";

  /// Has an application thread call `poll` until it returns true, and throws what it throws. If the
  /// job fails before the first call, it throws without one. While `is_small`, which `poll` may
  /// change, a long wait may sleep between two calls.
  void run(const std::function<bool()>& poll, const bool& is_small);
  static constexpr std::size_t small_bytes = 4 << 10;

  /// For a thread that waits, in place of sleeping: releases `lock`, and polls each posted call
  /// once. A refused thread fails the job instead, since its wait might never end.
  void poll_while_waiting(Lock& lock);

  /// For cohort's threads, before they begin a call, so that its timeout does not run while the
  /// application computes. Releases `lock` until the next `poll_while_waiting` or `wake`.
  void await_poller(Lock& lock);
  void wake();

 private:
  struct Posted {
    const std::function<bool()>& poll;
    const bool& is_small;
    bool has_begun = false;
    bool has_ended = false;
    std::exception_ptr error{};
  };

  void poll_all();
  bool advance(Posted& call);

  Client& control_;
  bool is_oversubscribed_;
  pid_t only_thread_;  // 0 if any of the application's threads may poll.

  std::mutex polling_;  // Guards the next two. It is taken before `mutex_`.
  std::vector<Posted*> polled_;
  long idle_passes_ = 0;

  std::mutex mutex_;
  std::vector<Posted*> posted_;
  std::condition_variable ended_;
  std::uint64_t wakes_ = 0;
  std::condition_variable woken_;
};

}  // namespace cohort::detail
