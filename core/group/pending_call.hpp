// An async call from its start until its `Work` lets go of it. A communicator's calls on any memory
// and the Coordinator's named operations all use this one type.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>

#include "health/watchdog.hpp"
#include "host/executor.hpp"

namespace cohort::detail {

/// What a communicator throws once its scope has ended.
[[noreturn]] void throw_scope_ended();

/// Throws `Error` inside a callback of `Work::on_completion`, which may hold up the very call that
/// it would wait for.
void refuse_wait_in_callback();

/// A call has a host part, which its driver runs on the CPU, and may have a device part that ends
/// later. In a child that a rank has forked, nothing runs either, and a wait for them throws.
class PendingCall {
 public:
  /// Whatever runs the host part, and owns this object's memory.
  class Driver {
   public:
    /// Returns once `is_finished()`. It does the work on the calling thread where it can.
    virtual void run_until_finished() = 0;
    /// For a thread that is polling: lets the call advance, without blocking.
    virtual void poll() = 0;
    /// Makes sure, without blocking, that the call advances though no thread waits for it.
    virtual void wake() noexcept {}
    /// Nobody refers to the call any more.
    virtual void recycle() noexcept = 0;

   protected:
    ~Driver() = default;
  };

  /// Waits for the host part, and hands the object back to its driver.
  struct Release {
    void operator()(PendingCall* call) const noexcept;
  };
  using Ptr = std::unique_ptr<PendingCall, Release>;

  using Hook = std::function<void(const std::exception_ptr& error)>;

  PendingCall(Driver& driver, Watchdog& watchdog) : driver_(driver), watchdog_(watchdog) {}

  // For the holder of the call. The first three are those of `Work`.

  void wait();
  [[nodiscard]] bool done();
  void order_stream(void* stream);
  /// `wait` for a destructor. The job keeps its failure for the application's next call.
  void wait_without_throwing() noexcept;

  /// For a destructor. If it would wait inside a callback, this fails the job and returns true, and
  /// the call must then never be released.
  [[nodiscard]] bool abandon_if_in_callback() noexcept;

  /// Has `hook` called once, with the error or null, when the host part has ended. The result is
  /// then complete or, on a device, can be ordered with a stream without blocking. The hook runs on
  /// the thread that ends the call, before any waiter returns, or here if the call has ended. It
  /// must not throw or wait for a call.
  void on_finish(Hook hook);

  /// `on_finish` for a function of the application's, as `Work::on_completion` describes it.
  void call_back(Hook callback);

  /// See `Driver::wake`.
  void wake() noexcept { driver_.wake(); }
  /// Null unless the host part has failed. Only once `is_finished()`.
  [[nodiscard]] const std::exception_ptr& error() const noexcept { return error_; }

  /// Makes this call include another, such as the other half of a send_recv.
  void include(Ptr other) noexcept { included_ = std::move(other); }

  // For the driver.

  /// Ends the host part. It releases `lock` only while hooks run.
  void finish(std::exception_ptr error, std::unique_lock<std::mutex>& lock) noexcept;
  [[nodiscard]] bool is_finished() const noexcept {
    return is_finished_.load(std::memory_order_acquire);
  }

  DeviceWork::Ptr device_work;

 private:
  struct HookNode {
    Hook run;
    HookNode* next = nullptr;
  };
  static HookNode no_more_hooks;  ///< Takes the place of the list once the host part has ended.

  [[nodiscard]] bool would_block_callback() const noexcept;
  void finish_host_parts();
  void wait_for_result();
  void order_result(void* stream);

  Driver& driver_;
  Watchdog& watchdog_;
  Ptr included_;
  std::exception_ptr error_;
  std::atomic<HookNode*> hooks_ = nullptr;
  std::atomic<bool> is_finished_ = false;
};

}  // namespace cohort::detail
