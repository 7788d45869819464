#include "health/recorder.hpp"

#include <fmt/format.h>

#include <span>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

constexpr std::uint64_t calls_shown = 4;

std::string describe_arguments(const cohort_signature& signature) {
  const auto operation = static_cast<Operation>(signature.operation);
  const std::string_view type = name_of(static_cast<DataType>(signature.type));
  if (operation == Operation::barrier) return "";
  const char* where = (signature.flags & on_device_flag) != 0 ? " on a GPU" : "";
  if (operation == Operation::all_to_all_v) return std::string(type) + where;
  const std::string_view name = name_of(operation);
  std::vector<std::string> notes;
  if (name.find("reduce") != name.npos) notes.emplace_back(name_of(static_cast<Op>(signature.op)));
  if (signature.root >= 0) notes.push_back(fmt::format("root {}", signature.root));
  const std::string elements = fmt::format("{} {}{}", signature.count, type, where);
  return notes.empty() ? elements : fmt::format("{} ({})", elements, join(notes, ", "));
}

}  // namespace

PastCall describe_call(const cohort_signature& signature) {
  const std::string operation(name_of(static_cast<Operation>(signature.operation)));
  switch (static_cast<Purpose>(signature.flags & purpose_mask)) {
    case Purpose::list:
      return {0, "all_reduce_list", describe_arguments(signature)};
    case Purpose::new_group:
      return {0, "new_group"};
    case Purpose::split:
      return {0, "split"};
    case Purpose::allocate:
      return {0, "allocate"};
    case Purpose::results:
      return {0, std::string(results_call)};
    case Purpose::value:
      return {0, operation + "_value",
              signature.root >= 0 ? fmt::format("root {}", signature.root) : ""};
    default:
      return {0, operation, describe_arguments(signature)};
  }
}

std::string name_place(const char* file, int line) {
  const std::string_view path = file != nullptr ? file : "?";
  if (line == 0) return std::string(path);
  return fmt::format("{}:{}", path.substr(path.rfind('/') + 1), line);
}

void Recorder::annotate(std::string details) {
  const std::lock_guard lock(annotating_);
  annotation_ = {entered(), std::move(details)};
}

void Recorder::set_idling(PendingNames names) {
  const std::lock_guard lock(annotating_);
  idling_ = true;
  pending_names_ = std::move(names);
}

std::optional<NamedWait> Recorder::named_wait() const {
  std::unique_lock lock(annotating_);
  auto names = pending_names_ ? pending_names_() : std::nullopt;
  lock.unlock();
  if (!names) return std::nullopt;
  // The rounds and their numbers mean nothing to the application.
  Wait wait = wait_in(0, Seconds(0));
  const std::vector<PastCall> rounds = history();
  wait.call = {0, subject(0), "", rounds.empty() ? "?" : rounds.back().where};
  return NamedWait{std::move(wait), std::move(*names)};
}

void Recorder::set_subject(Subject subject) {
  const std::lock_guard lock(annotating_);
  subject_ = std::move(subject);
}

std::string Recorder::subject(std::uint64_t number) const {
  const std::lock_guard lock(annotating_);
  return subject_ ? subject_(number) : "";
}

void Recorder::pin(PastCall call) {
  const std::lock_guard lock(annotating_);
  pinned_ = std::move(call);
}

bool Recorder::has_pin() const {
  const std::lock_guard lock(annotating_);
  return pinned_.has_value();
}

std::vector<PastCall> Recorder::history() const {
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
  const std::lock_guard lock(annotating_);
  if (pinned_ && pinned_->number + count <= last) calls.push_back(*pinned_);
  for (const Copy& copy : std::span(copies).first(count)) {
    if (now + 1 >= copy.number + ring_.size()) continue;  // Overwritten meanwhile.
    if (pinned_ && pinned_->number == copy.number) {
      calls.push_back(*pinned_);
      continue;
    }
    PastCall& call = calls.emplace_back(describe_call(std::bit_cast<cohort_signature>(copy.words)));
    call.number = copy.number;
    call.where = name_place(copy.file, copy.line);
    if (annotation_.first == call.number && !annotation_.second.empty()) {
      call.arguments += (call.arguments.empty() ? "" : ", ") + annotation_.second;
    }
  }
  return calls;
}

Wait Recorder::wait_in(std::uint64_t number, Seconds waited) const {
  Wait wait = identity_;
  wait.seconds = waited.count();
  wait.call.number = number;
  for (PastCall& call : history()) {
    if (call.number == number) wait.call = std::move(call);
  }
  if (name_ != nullptr) wait.group_name = name_->get();
  if (const std::string text = channel_->subject(number); !text.empty()) {
    wait.call.where += " for " + text;
  }
  return wait;
}

}  // namespace cohort::detail
