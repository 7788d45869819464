#include "health/departure.hpp"

#include "os/stopwatch.hpp"

namespace cohort::detail {

bool Departure::has_server() const {
  return control_.has_started() && !control_.failure().is_set();
}

void Departure::close_group(Close close, std::shared_ptr<void> instance,
                            bool must_outlive_members) {
  // Ranks mostly drop a group together. This short wait frees its sockets at once when they do.
  constexpr std::chrono::milliseconds wait_for_members(50);
  if (!has_server()) return;
  const std::uint64_t request = close.request = must_outlive_members ? control_.new_request() : 0;
  control_.send(close);
  if (!must_outlive_members || control_.await_reply(request, deadline_in(wait_for_members))) {
    instance = nullptr;
  }

  const std::lock_guard lock(mutex_);
  std::erase_if(
      kept_, [&](const auto& entry) { return control_.await_reply(entry.first, {}).has_value(); });
  if (instance != nullptr) kept_[request] = std::move(instance);
}

void Departure::leave(Close close) {
  if (!has_server()) return;
  const std::uint64_t request = close.request = control_.new_request();
  watchdog_.send_status();
  control_.send(close);

  Stopwatch waited;
  const auto ends_within = [&](Seconds limit) {
    return waited.wait(limit, [&](Deadline deadline) {
      return control_.await_reply(request, deadline) || !has_server() || control_.has_server_left();
    });
  };
  CallWait wait{CallKind::leave, std::string(world_id)};
  if (settings_.stall_warning < settings_.timeout) {
    if (ends_within(settings_.stall_warning)) return;
    wait.seconds = settings_.stall_warning.count();
    control_.send(Inquiry{Inquiry::Reason::stall, 0, wait});
  }
  if (ends_within(settings_.timeout)) return;
  wait.seconds = settings_.timeout.count();
  control_.send(Inquiry{Inquiry::Reason::timeout, request, wait});
  if (ends_within(waited.elapsed() + server_answer_timeout)) return;
  watchdog_.report(blame_silent_server(control_, wait, true));
}

void Departure::drop_kept_instances() {
  const std::lock_guard lock(mutex_);
  kept_.clear();
}

}  // namespace cohort::detail
