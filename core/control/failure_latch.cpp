#include "control/failure_latch.hpp"

#include <utility>

#include "os/threads.hpp"

namespace cohort::detail {

void FailureLatch::set(const Failure& failure) {
  const std::lock_guard lock(mutex_);
  for (const auto& abort : aborts_) abort();
  failure_ = failure;
  is_set_.store(true, std::memory_order_release);
}

void FailureLatch::raise() const {
  mark_told();
  failure_.raise();
}

void FailureLatch::mark_told() const noexcept {
  if (CaughtInternally::depth_ == 0 && !is_cohort_thread()) is_told_ = true;
}

Registration FailureLatch::on_failure(std::function<void()> abort) {
  const std::lock_guard lock(mutex_);
  if (is_set()) abort();
  return {this, [this, entry = aborts_.insert(aborts_.end(), std::move(abort))](void* /*latch*/) {
            const std::lock_guard again(mutex_);
            aborts_.erase(entry);
          }};
}

void FailureLatch::note_closing_error(const std::string& message, int rank) {
  const std::lock_guard lock(mutex_);
  if (closing_error_.message.empty()) closing_error_ = {Failure::Kind::other, rank, message};
}

void FailureLatch::raise_if_untold() {
  if (!is_told_) check();
  const std::lock_guard lock(mutex_);
  if (!closing_error_.message.empty()) std::exchange(closing_error_, {}).raise();
}

}  // namespace cohort::detail
