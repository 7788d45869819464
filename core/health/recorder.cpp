#include "health/recorder.hpp"

#include <span>
#include <utility>

#include "call/description.hpp"

namespace cohort::detail {

PastCall describe_call(std::uint64_t number, const cohort_signature& signature, const char* file,
                       int line, const std::string& details) {
  std::string arguments = describe_arguments(signature);
  if (!details.empty()) arguments += (arguments.empty() ? "" : ", ") + details;
  const auto purpose = static_cast<Purpose>(signature.flags & purpose_mask);
  return {number, name_function(static_cast<Operation>(signature.operation), purpose),
          std::move(arguments), name_call_site(file, line), purpose == Purpose::results};
}

void Recorder::set_coordinator(PendingNames names, Seconds stall_warning) {
  const std::lock_guard lock(mutex_);
  stall_warning_ = stall_warning.count();
  pending_names_ = std::move(names);
}

std::optional<CoordinatorWait> Recorder::coordinator_wait() const {
  std::unique_lock lock(mutex_);
  auto names = pending_names_ ? pending_names_() : std::nullopt;
  lock.unlock();
  if (!names) return std::nullopt;
  // The rounds and their numbers mean nothing to the application.
  CallWait wait = wait_in(0, Seconds(0));
  const std::vector<PastCall> rounds = history();
  wait.call = {0, std::exchange(wait.subject, {}), "",
               rounds.empty() ? "?" : rounds.back().call_site};
  return CoordinatorWait{std::move(wait), std::move(*names)};
}

void Recorder::set_labeller(Labeller labeller) {
  const std::lock_guard lock(mutex_);
  labeller_ = std::move(labeller);
}

std::string Recorder::label(std::uint64_t number) const {
  const std::lock_guard lock(mutex_);
  return labeller_ ? labeller_(number) : "";
}

void Recorder::keep_mismatch(PastCall call) {
  const std::lock_guard lock(mutex_);
  mismatch_ = std::move(call);
}

bool Recorder::has_mismatch() const {
  const std::lock_guard lock(mutex_);
  return mismatch_.has_value();
}

std::vector<PastCall> Recorder::history() const {
  constexpr std::uint64_t calls_shown = 4;
  struct Copy {
    std::uint64_t number;
    Words words;
    const char* file;
    int line;
  };
  // Copy first and format later: the writer may be making a call every 200 ns.
  std::array<Copy, calls_shown> copies{};
  const std::uint64_t last = entered();
  const std::uint64_t count = std::min(last, calls_shown);
  for (std::uint64_t i = 0; i < count; ++i) {
    const std::uint64_t number = last - count + 1 + i;
    const Entry& entry = ring_[number % ring_.size()];
    copies[i] = {number,
                 {entry.signature[0], entry.signature[1], entry.signature[2]},
                 entry.file,
                 entry.line};
  }
  const std::uint64_t now = entered();

  std::vector<PastCall> calls;
  const std::lock_guard lock(mutex_);
  if (mismatch_ && mismatch_->number + count <= last) calls.push_back(*mismatch_);
  for (const Copy& copy : std::span(copies).first(count)) {
    if (now + 1 >= copy.number + ring_.size()) continue;  // Overwritten meanwhile.
    const auto signature = std::bit_cast<cohort_signature>(copy.words);
    calls.push_back(mismatch_ && mismatch_->number == copy.number
                        ? *mismatch_
                        : describe_call(copy.number, signature, copy.file, copy.line, ""));
  }
  return calls;
}

CallWait Recorder::wait_in(std::uint64_t number, Seconds waited) const {
  CallWait wait = identity_;
  wait.seconds = waited.count();
  wait.call.number = number;
  for (PastCall& call : history()) {
    if (call.number == number) wait.call = std::move(call);
  }
  if (name_ != nullptr) wait.group_name = name_->get();
  wait.subject = primary_->label(number);
  return wait;
}

}  // namespace cohort::detail
