#include "control/client.hpp"

#include <fmt/format.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <algorithm>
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

// Sends what the socket takes, and keeps the rest. A rank must not block on a stopped server.
void send_some(int fd, std::string& unsent) {
  std::size_t done = 0;
  while (done < unsent.size()) {
    const ssize_t sent =
        ::send(fd, unsent.data() + done, unsent.size() - done, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && (errno == EAGAIN || errno == EINTR)) break;
    done = sent < 0 ? unsent.size() : done + sent;
  }
  unsent.erase(0, done);
}

}  // namespace

bool is_admitted(const Fd& connection, const Hello& hello, const std::string& server,
                 Deadline deadline, std::string& reason) {
  const auto not_cohort = [&] {
    reason = fmt::format("what listens on {} is not a cohort job", server);
    // An address that came with a meeting's name may be a leftover, which rank 0 will replace.
    if (hello.meeting.empty())
      throw Error(reason + "; choose another port with COHORT_MASTER_PORT");
    return false;
  };
  FrameReader reader(frame_limit);
  const auto body = reader.await(connection.get(), deadline);
  if (!body && !reader.next_length()) {
    reason = "it accepted the connection but did not answer";
    return false;
  }
  const auto answer = body ? decode_message(*body) : std::nullopt;
  if (!answer) return not_cohort();
  if (std::holds_alternative<Admitted>(*answer)) return true;
  if (const auto* failed = std::get_if<Failed>(&*answer)) failed->failure.raise();
  const auto* refusal = std::get_if<Refusal>(&*answer);
  if (refusal == nullptr) return not_cohort();
  if (!refusal->retry) {
    throw Error(fmt::format("rank {} was refused at {}: {}", hello.rank, server, refusal->reason));
  }
  reason = refusal->reason;
  return false;
}

Client::~Client() { stop(); }

void Client::start(Fd connection, int rank, Seconds node_timeout, Log log, Observer& observer) {
  connection_ = std::move(connection);
  rank_ = rank;
  node_timeout_ = node_timeout;
  keepalive_.emplace(connection_.get(), node_timeout);
  log_ = log;
  observer_ = &observer;
  wake_.reset(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!wake_) throw_errno("cannot make an eventfd");
  try {
    thread_ = start_thread("cohort-watch", [this] { serve(); });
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

void Client::send(Message message) {
  const std::string frame = make_frame(encode_message(std::move(message)));
  const std::lock_guard lock(sending_);
  unsent_ += frame;
  send_some(connection_.get(), unsent_);
  if (!unsent_.empty()) ::eventfd_write(wake_.get(), 1);
}

Welcome Client::await_welcome() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return welcome_ || failure_.is_set(); });
  if (!welcome_) failure_.get().raise();
  return std::move(*welcome_);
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
                      [&] { return reply->second || failure_.is_set() || retired_; });
  if (!reply->second) return std::nullopt;
  return std::move(replies_.extract(reply).mapped());
}

void Client::forget(std::uint64_t request) {
  const std::lock_guard lock(mutex_);
  replies_.erase(request);
}

void Client::send_fatal(Message message, Failure fallback) {
  {
    const std::lock_guard lock(mutex_);
    const Deadline due = retired_ ? Clock::now() : Clock::now() + server_patience;
    if (!fallback_) fallback_.emplace(due, std::move(fallback));
  }
  send(std::move(message));
}

const Failure& Client::await_failure() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return failure_.is_set(); });
  return failure_.get();
}

void Client::serve() {
  bool connected = true;
  Deadline next_tick = Clock::now() + tick_period;
  while (!stopping_) {
    std::array<pollfd, 2> polled{{{wake_.get(), POLLIN, 0}, {connection_.get(), POLLIN, 0}}};
    if (const std::lock_guard lock(sending_); connected) {
      send_some(connection_.get(), unsent_);
      if (!unsent_.empty()) polled[1].events |= POLLOUT;
    }
    ::poll(polled.data(), connected ? 2 : 1, milliseconds_until(next_tick));
    eventfd_t wakes = 0;
    if (polled[0].revents != 0) ::eventfd_read(wake_.get(), &wakes);
    errno = 0;
    if (polled[1].revents != 0 && !read_messages()) {
      connected = false;
      lose_server(keepalive_->explains_end(errno));
    }
    if (Clock::now() < next_tick) continue;
    next_tick = Clock::now() + tick_period;
    observer_->tick();
    if (connected) keepalive_->look();
    look_at_server();
  }
}

void Client::look_at_server() {
  if (keepalive_->silence() >= node_timeout_) lose_server(true);
  std::unique_lock lock(mutex_);
  if (!fallback_ || Clock::now() < fallback_->first) return;
  lock.unlock();
  // A neighbour that has given up on the lost node a moment sooner breaks this rank's call.
  const bool is_echo = fallback_->second.kind == Failure::Kind::other;
  if (is_echo && keepalive_->silence() > 0s) lose_server(true);
  set_failure(fallback_->second, rank_ == 1);
}

void Client::lose_server(bool is_unreachable) {
  if (retired_) return;
  if (is_unreachable) {
    set_failure(explain_unreachable(ranks_with_server_, server_host_, node_timeout_),
                is_first_on_node_);
  } else {
    set_failure({Failure::Kind::peer, 0, "rank 0 died or lost its connection"}, rank_ == 1);
  }
}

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
  const std::lock_guard lock(mutex_);
  if (auto* welcome = std::get_if<Welcome>(&message)) {
    const std::vector<int>& nodes = welcome->nodes;
    for (int rank = 1; std::cmp_less(rank, nodes.size()); ++rank) {
      if (nodes[rank] == nodes[0]) ranks_with_server_.push_back(rank);
    }
    server_host_ = welcome->master_host;
    is_first_on_node_ =
        std::find(nodes.begin(), nodes.end(), nodes.at(rank_)) - nodes.begin() == rank_;
    welcome_ = std::move(*welcome);
  } else if (auto* reply = std::get_if<Reply>(&message)) {
    const auto wanted = replies_.find(reply->request);
    if (wanted != replies_.end()) wanted->second = std::move(reply->value);
  } else if (std::holds_alternative<Retired>(message)) {
    retired_ = true;
  }
  changed_.notify_all();
}

void Client::set_failure(const Failure& failure, bool speaks) {
  if (failure_.is_set()) return;
  // The observer goes first: the cause is on record before any call can throw it.
  observer_->failed(failure, speaks);
  failure_.set(failure);
  const std::lock_guard lock(mutex_);
  changed_.notify_all();
}

}  // namespace cohort::detail
