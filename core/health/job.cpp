#include "health/job.hpp"

#include <fmt/format.h>

#include <thread>

#include "cohort/parallel.hpp"
#include "control/report.hpp"
#include "launch/launch.hpp"
#include "os/stopwatch.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

// Ranks mostly drop a group together. This long a wait frees its sockets at once when they do.
constexpr auto group_patience = 50ms;

}  // namespace

Job::~Job() { detach(); }

void Job::attach(Fd connection, std::unique_ptr<Server> server) {
  const SupervisorLink link = SupervisorLink::find();
  link.send_cause({});
  server_ = std::move(server);
  client_ =
      std::make_unique<Client>(std::move(connection), rank, settings.node_timeout, settings.log);
  watchdog_ = std::make_unique<Watchdog>(*client_, settings, rank, link, activity);
  try {
    client_->start(*watchdog_);
  } catch (const Error&) {
    // The other ranks would otherwise learn only that this one has gone.
    client_->send(Failed{{Failure::Kind::other, rank,
                          fmt::format("rank {} {}", rank, text_of(std::current_exception()))}});
    throw;
  }
}

void Job::check_environment() {
  const Launch launch = detect_launch(current_environment());
  if (launch.world_size == 1) return;
  if (is_initialized()) {
    throw Error(
        "this communicator is the world of one that a process has outside any scope; call world(), "
        "and make whatever uses it, inside the function that Parallel::run calls");
  }
  throw Error(
      fmt::format("an operation was called outside any scope, but this process is rank {} of "
                  "{} ({}); open a cohort::Parallel or call cohort::initialize first",
                  launch.rank, launch.world_size, launch.reason));
}

void Job::mark_seen() const noexcept {
  if (Unseen::depth_ == 0 && !is_cohort_thread()) seen_ = true;
}

void Job::raise(const Failure& failure) const {
  mark_seen();
  failure.raise();
}

void Job::raise_if_unseen() const {
  if (has_failed() && !seen_) check();
  const std::lock_guard lock(unclean_mutex_);
  if (!unclean_end_.empty()) throw Error(std::exchange(unclean_end_, {}), rank);
}

void Job::note_unclean_end(const std::string& message) {
  const std::lock_guard lock(unclean_mutex_);
  if (unclean_end_.empty()) unclean_end_ = message;
}

void Job::report(const Failure& failure) {
  if (client_ == nullptr) return;
  watchdog_->send_status();
  client_->send_fatal(Failed{failure}, failure);
  // The application has an exception of its own. That stands for the same on another rank, which
  // may have come first, but not for a mismatch or a timeout.
  const Failure& first = client_->await_failure();
  if (first.kind == Failure::Kind::peer || first.message == failure.message) mark_seen();
}

void Job::wait_while_unwinding(const std::function<bool()>& done) {
  if (client_ == nullptr) return;
  const bool had_failed = has_failed();
  ++activity.unwinding;
  while (!done() && !has_failed()) std::this_thread::sleep_for(200us);
  --activity.unwinding;
  const Failure* failure = client_->failure();
  if (!had_failed && failure != nullptr && failure->kind == Failure::Kind::peer &&
      failure->rank == rank) {
    failed_while_unwinding_ = true;
  }
}

void Job::fail(const Failure& failure) {
  report(failure);
  raise(client_ != nullptr ? client_->await_failure() : failure);
}

void Job::inquire(const Recorder& recorder, Inquiry::Reason reason, const std::string& text) {
  const Wait wait = recorder.wait_in(recorder.entered(), 0s);
  Failure alone =
      reason == Inquiry::Reason::mismatch
          ? Failure{Failure::Kind::mismatch, -1, name_wait(wait) + " differs between ranks"}
          : Failure{Failure::Kind::other, rank, name_wait(wait) + " failed: " + text};
  if (client_ == nullptr) alone.raise();
  if (client_->is_retired()) alone = without_server(std::move(alone));
  watchdog_->send_status();
  client_->send_fatal(Inquiry{reason, 0, wait, text}, alone);
}

void Job::fail(const Recorder& recorder, Inquiry::Reason reason, const std::string& text) {
  inquire(recorder, reason, text);
  raise(client_->await_failure());
}

Client& Job::control() const {
  if (client_ == nullptr) throw Error("there is no control plane outside a scope");
  return *client_;
}

Watchdog::Ticket Job::watch(const Recorder& recorder) {
  return watchdog_ != nullptr ? watchdog_->watch(recorder) : nullptr;
}

Watchdog::Ticket Job::on_failure(std::function<void()> abort) {
  return watchdog_ != nullptr ? watchdog_->on_failure(std::move(abort)) : nullptr;
}

bool Job::has_call_in_progress() const {
  return watchdog_ != nullptr && watchdog_->has_call_in_progress();
}

std::uint64_t Job::ask_store(const std::string& key) const {
  const std::uint64_t request = control().new_request();
  client_->send(Get{request, key});
  return request;
}

std::string Job::await_store(std::uint64_t request) const {
  if (auto value = client_->await_reply(request, deadline_in(forever))) return std::move(*value);
  if (const Failure* failure = client_->failure()) failure->raise();
  throw Error("rank 0 has left its scope, and the job's store has gone with it");
}

std::string Job::store_get(const std::string& key) const { return await_store(ask_store(key)); }

std::string Job::store_fold(
    const std::string& name, int member, int size, std::string value,
    const std::function<void(std::string&, const std::string&)>& fold) const {
  if (size == 1) return value;
  const auto key = [&](int owner) { return fmt::format("{}/{}", name, owner); };
  if (member != 0) {
    // Asking first makes the server answer all members at once, before it hears of any failure.
    const std::uint64_t request = ask_store(key(0));
    client_->send(Set{key(member), std::move(value)});
    return await_store(request);
  }
  for (int other = 1; other < size; ++other) fold(value, store_get(key(other)));
  client_->send(Set{key(0), value});
  return value;
}

void Job::close_group(Close close, std::shared_ptr<void> resource, bool together) {
  if (client_ == nullptr || has_failed()) return;
  const std::uint64_t request = together ? client_->new_request() : 0;
  close.request = request;
  client_->send(std::move(close));
  if (!together || client_->await_reply(request, deadline_in(group_patience))) resource = nullptr;

  const std::lock_guard lock(lingering_mutex_);
  std::erase_if(lingering_, [&](const auto& entry) {
    return client_->await_reply(entry.first, {}).has_value();
  });
  if (resource != nullptr) lingering_[request] = std::move(resource);
}

void Job::leave(Close close) {
  if (client_ == nullptr || has_failed()) return;
  const std::uint64_t request = close.request = client_->new_request();
  watchdog_->send_status();
  client_->send(std::move(close));

  Stopwatch waited;
  const auto is_over = [&](Seconds after) {
    return waited.wait(after, [&](Deadline deadline) {
      return client_->await_reply(request, deadline) || has_failed() || client_->is_retired();
    });
  };
  Wait wait{Wait::Kind::leave, std::string(world_id)};
  if (settings.stall_warning < settings.timeout) {
    if (is_over(settings.stall_warning)) return;
    wait.seconds = settings.stall_warning.count();
    client_->send(Inquiry{Inquiry::Reason::stall, 0, wait});
  }
  if (is_over(settings.timeout)) return;
  wait.seconds = settings.timeout.count();
  client_->send(Inquiry{Inquiry::Reason::timeout, request, wait});
  if (is_over(waited.elapsed() + server_patience)) return;
  report(silent_server(wait, true));
}

void Job::drop_lingering() {
  const std::lock_guard lock(lingering_mutex_);
  lingering_.clear();
}

void Job::detach() {
  if (client_ != nullptr) client_->stop();
  server_.reset();
}

void Job::close_in_child() noexcept {
  if (client_ != nullptr) client_->close_in_child();
  if (server_ != nullptr) server_->close_in_child();
}

}  // namespace cohort::detail
