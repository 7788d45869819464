#include "control/client.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/eventfd.h>

#include <array>
#include <utility>

#include "control/report.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "os/threads.hpp"

namespace cohort::detail {
namespace {

using namespace std::chrono_literals;

constexpr auto tick_period = 50ms;

}  // namespace

Client::~Client() { stop(); }

void Client::start(Fd connection, int rank, int server_rank, Seconds node_timeout, Log log,
                   Observer& observer) {
  connection_ = std::move(connection);
  rank_ = rank;
  server_rank_ = server_rank;
  node_timeout_ = node_timeout;
  keepalive_.emplace(connection_.get(), node_timeout);
  log_ = log;
  observer_ = &observer;
  {
    // It starts signalled, in case an interruption has come already.
    const std::lock_guard lock(sending_);
    wake_.reset(::eventfd(1, EFD_CLOEXEC | EFD_NONBLOCK));
    if (!wake_) throw_errno("cannot make an eventfd");
  }
  try {
    thread_ = start_thread("cohort-watch", [this] { run(); });
  } catch (const Error&) {
    // The other ranks would otherwise learn only that this one has gone.
    send(Failed{{Failure::Kind::other, rank,
                 fmt::format("rank {} {}", rank, text_of(std::current_exception()))}});
    throw;
  }
}

void Client::stop() {
  if (!thread_.joinable()) return;
  stopping_ = true;
  ::eventfd_write(wake_.get(), 1);
  thread_.join();
  const std::lock_guard lock(sending_);
  connection_.reset();
  wake_.reset();
}

void Client::send(const Message& message) {
  auto frame = std::make_shared<const std::string>(make_frame(encode_message(message)));
  const std::lock_guard lock(sending_);
  output_.push(std::move(frame));
  output_.write_to(connection_.get());
  if (!output_.empty()) ::eventfd_write(wake_.get(), 1);
}

std::shared_ptr<const Membership> Client::await_membership() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return membership_ != nullptr || failure_.is_set(); });
  if (membership_ == nullptr) failure_.get().raise();
  return membership_;
}

std::uint64_t Client::new_request() {
  const std::lock_guard lock(mutex_);
  replies_[++last_request_];
  return last_request_;
}

std::optional<std::string> Client::await_reply(std::uint64_t request, Deadline deadline) {
  std::unique_lock lock(mutex_);
  const auto reply = replies_.find(request);
  if (reply == replies_.end()) return std::nullopt;
  changed_.wait_until(lock, deadline,
                      [&] { return reply->second || failure_.is_set() || has_server_left_; });
  if (!reply->second) return std::nullopt;
  return std::move(replies_.extract(reply).mapped());
}

void Client::forget(std::uint64_t request) {
  const std::lock_guard lock(mutex_);
  replies_.erase(request);
}

void Client::send_fatal(const Message& message, Failure fallback) {
  // The server may not know of an interruption, and would take what follows from it for the cause.
  if (failure_.is_failing()) return;
  {
    const std::lock_guard lock(mutex_);
    const Deadline due = has_server_left_ ? Clock::now() : Clock::now() + server_answer_timeout;
    if (!fallback_) fallback_.emplace(due, std::move(fallback));
  }
  send(message);
}

const Failure& Client::await_failure() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_.is_set(); });
  return failure_.get();
}

void Client::interrupt(const Failure& cause) {
  const std::lock_guard lock(mutex_);
  if (!interruption_) interruption_ = cause;
  const std::lock_guard also(sending_);
  if (wake_) ::eventfd_write(wake_.get(), 1);
}

void Client::run() {
  bool connected = true;
  Deadline next_tick = Clock::now() + tick_period;
  while (!stopping_) {
    std::array<pollfd, 2> polled{{{wake_.get(), POLLIN, 0}, {connection_.get(), POLLIN, 0}}};
    if (const std::lock_guard lock(sending_); connected) {
      output_.write_to(connection_.get());
      if (!output_.empty()) polled[1].events |= POLLOUT;
    }
    ::poll(polled.data(), connected ? 2 : 1, milliseconds_until(next_tick));
    eventfd_t wakes = 0;
    if (polled[0].revents != 0) ::eventfd_read(wake_.get(), &wakes);
    errno = 0;
    if (polled[1].revents != 0 && !read_messages()) {
      connected = false;
      lose_server(keepalive_->explains_end(errno));
    }
    obey_interruption();
    if (Clock::now() < next_tick) continue;
    next_tick = Clock::now() + tick_period;
    observer_->tick();
    if (connected) keepalive_->look();
    check_server();
  }
}

void Client::obey_interruption() {
  std::unique_lock lock(mutex_);
  const auto cause = std::exchange(interruption_, std::nullopt);
  lock.unlock();
  if (cause) set_failure(*cause, false);
}

void Client::check_server() {
  if (keepalive_->silence() >= node_timeout_) lose_server(true);
  std::unique_lock lock(mutex_);
  if (!fallback_ || Clock::now() < fallback_->first) return;
  lock.unlock();
  // This rank's call may have failed only because a peer gave up on the server's node first.
  const bool is_backend_error = fallback_->second.kind == Failure::Kind::other;
  if (is_backend_error && keepalive_->silence() > 0s) lose_server(true);
  set_failure(fallback_->second, rank_ == deputy_of(server_rank_));
}

// It reads `membership_` without the mutex, since only this thread writes it.
void Client::lose_server(bool is_unreachable) {
  if (has_server_left_) return;
  const std::string server = name_ranks({server_rank_});
  if (!is_unreachable) {
    return set_failure(Failure::loss(server_rank_, server + " died or lost its connection"),
                       rank_ == deputy_of(server_rank_));
  }
  if (membership_ == nullptr)
    return set_failure(explain_unreachable({server_rank_}, "of " + server, node_timeout_), false);
  // The server's whole node is lost. The first rank on each other node prints that.
  const Membership& job = *membership_;
  Failure failure = explain_unreachable(
      job.ranks_beside(server_rank_), job.hostnames.at(job.nodes.at(server_rank_)), node_timeout_);
  failure.rank = server_rank_;
  set_failure(failure, job.ranks_beside(rank_).front() == rank_);
}

// Returns false if the connection has ended or is no longer usable.
bool Client::read_messages() {
  if (input_.read_from(connection_.get()) == FrameReader::Read::ended) return false;
  while (const auto body = input_.next()) {
    auto message = decode_message(*body);
    if (!message) return false;
    handle(*message);
  }
  return !input_.is_over_limit();
}

void Client::handle(Message& message) {
  if (const auto* failed = std::get_if<Failed>(&message))
    return set_failure(failed->failure, false);
  if (const auto* poll = std::get_if<Poll>(&message)) return observer_->polled(poll->number);
  if (const auto* warning = std::get_if<Warning>(&message)) return log_.warning(warning->text);
  if (const auto* ring = std::get_if<Ring>(&message)) return doorbells.handle(*ring);
  const std::lock_guard lock(mutex_);
  if (auto* welcome = std::get_if<Welcome>(&message)) {
    membership_ = std::make_shared<const Membership>(std::move(welcome->membership));
  } else if (auto* reply = std::get_if<Reply>(&message)) {
    const auto wanted = replies_.find(reply->request);
    if (wanted != replies_.end()) wanted->second = std::move(reply->value);
  } else if (std::holds_alternative<ServerLeft>(message)) {
    has_server_left_ = true;
  }
  changed_.notify_all();
}

void Client::set_failure(const Failure& failure, bool must_print) {
  if (failure_.is_set()) return;
  // The observer is told first, so that the supervisor has the cause before any call can throw it.
  observer_->failed(failure, must_print);
  failure_.set(failure);
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

}  // namespace cohort::detail
