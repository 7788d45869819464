// A first-in, first-out queue of calls. Whichever thread needs the result runs them: a blocking
// caller, a waiter, or else one worker that starts with the first async call.
#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "call/request.hpp"
#include "group/completion.hpp"
#include "health/job.hpp"
#include "plugin/funnel.hpp"

namespace cohort::detail {

class Lane {
 public:
  /// A queued call. Tasks are reused, so the steady state allocates nothing.
  class Task final : public Completion {
   public:
    explicit Task(Lane& lane) : lane_(lane) {}

    /// Makes this task stand for both. The partner must have a lane of its own.
    void join_with(Task* partner) noexcept { partner_ = partner; }

    void wait() override;
    bool done() override;
    Job& job() noexcept override { return lane_.job_; }
    void release() noexcept override;

   private:
    friend Lane;

    Lane& lane_;
    Request request_{Operation::barrier, {}};
    std::vector<std::size_t> in_counts_, out_counts_;
    std::vector<Buffer> list_;
    std::shared_ptr<void> owner_;
    Task* partner_ = nullptr;
    Task* next_ = nullptr;
    bool finished_ = false;
    std::exception_ptr error_;
  };

  /// `funnel` is the backend's, or null.
  Lane(Job& job, Funnel* funnel, std::function<void(Request&)> perform)
      : job_(job), funnel_(funnel), perform_(std::move(perform)) {}
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane() { close(); }

  /// Runs the request after those before it, and throws its error.
  void run(Request& request);

  /// Queues a copy of the request. The task holds `owner`, which must keep this lane alive.
  Task* enqueue(const Request& request, std::shared_ptr<void> owner);

  /// Finishes what is queued. Later calls throw.
  void close() noexcept;

  /// Whether no call is running or queued.
  [[nodiscard]] bool is_empty() const noexcept { return gate_ == 0; }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // While nothing is queued, a blocking call passes the gate without the mutex. Whoever queues
  // shuts it, and `busy_` then stands for that call as well.
  static constexpr unsigned passing = 1;
  static constexpr unsigned shut = 2;

  void shut_gate() noexcept;
  Task* push(const Request& request);
  void run_next(Lock& lock) noexcept;
  void become_idle() noexcept;
  template <class Condition>
  void help_until(Lock& lock, Condition condition) noexcept;
  void work() noexcept;

  Job& job_;
  Funnel* funnel_;
  std::function<void(Request&)> perform_;
  std::atomic<unsigned> gate_ = 0;
  std::mutex mutex_;
  std::condition_variable progressed_;
  std::condition_variable has_work_;
  int helpers_ = 0;
  bool busy_ = false;
  bool closed_ = false;
  Task* first_ = nullptr;
  Task* last_ = nullptr;
  Task* spare_ = nullptr;
  std::vector<std::unique_ptr<Task>> tasks_;
  std::thread worker_;
};

/// What a communicator throws once its scope has ended.
[[noreturn]] void throw_scope_ended();

}  // namespace cohort::detail
