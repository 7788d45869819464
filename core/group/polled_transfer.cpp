#include "group/polled_transfer.hpp"

namespace cohort::detail {

[[gnu::flatten]] bool PolledTransfer::advance_or_throw() {
  bool has_advanced = !transfer_;
  if (!transfer_) {
    if (job_.failure.is_failing()) [[unlikely]] {
      const FailureLatch::CaughtInternally caught;
      job_.failure.check();
    }
    const Seconds timeout = job_.timeout_of(request_);
    recorded_.emplace(request_, timeout, queue_.recorder, job_.tracer.get());
    transfer_.emplace(instance_, request_,
                      Execution{.timeout_ns = to_nanoseconds(timeout).count(),
                                .compares = job_.settings.checks,
                                .sender_file = &queue_.sender_file});
  }
  for (; transfer_->call() != nullptr; transfer_->next()) {
    const std::uint64_t before = moved_;
    if (!instance_.advance_transfer(*transfer_->call(), moved_))
      return has_advanced || moved_ != before;
    moved_ = 0;
    has_advanced = true;
  }
  recorded_.reset();
  return has_ended_ = true;
}

// Runs while the exception is being handled.
void PolledTransfer::end_with_error() noexcept {
  try {
    const FailureLatch::CaughtInternally caught;
    if (!recorded_) throw;
    job_.fail_in_call(request_, queue_.recorder);
  } catch (...) {
    error_ = std::current_exception();
  }
  recorded_.reset();
  has_ended_ = true;
}

}  // namespace cohort::detail
