#include "cohort/work.hpp"

#include "group/pending_call.hpp"

namespace cohort {

using detail::PendingCall;

Work& Work::operator=(Work&& other) noexcept {
  const Work previous(std::exchange(call_, std::exchange(other.call_, nullptr)));
  return *this;
}

Work::~Work() {
  if (call_ == nullptr || call_->abandon_if_in_callback()) return;
  PendingCall::Ptr(call_)->wait_without_throwing();
}

void Work::wait() {
  if (call_ != nullptr) detail::refuse_wait_in_callback();
  if (const PendingCall::Ptr call{std::exchange(call_, nullptr)}) call->wait();
}

bool Work::done() const { return call_ == nullptr || call_->done(); }

void Work::order_stream(void* stream) {
  if (call_ != nullptr) call_->order_stream(stream);
}

void Work::on_completion(std::function<void(std::exception_ptr)> callback) {
  if (!callback) throw Error("on_completion was given an empty function");
  call_ != nullptr ? call_->call_back(std::move(callback)) : callback(nullptr);
}

}  // namespace cohort
