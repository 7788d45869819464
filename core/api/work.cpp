#include "cohort/work.hpp"

#include "group/pending_call.hpp"

namespace cohort {

using detail::PendingCall;

Work& Work::operator=(Work&& other) noexcept {
  const Work previous(std::exchange(call_, std::exchange(other.call_, nullptr)));
  return *this;
}

Work::~Work() {
  if (const PendingCall::Ptr call{call_}) call->wait_without_throwing();
}

void Work::wait() {
  if (const PendingCall::Ptr call{std::exchange(call_, nullptr)}) call->wait();
}

bool Work::done() const { return call_ == nullptr || call_->done(); }

void Work::order_stream(void* stream) {
  if (call_ != nullptr) call_->order_stream(stream);
}

}  // namespace cohort
