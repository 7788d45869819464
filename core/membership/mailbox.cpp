#include "membership/mailbox.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <system_error>
#include <thread>
#include <utility>

#include "os/system.hpp"

namespace cohort::detail::membership {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t descriptor_limit = 1 << 18;
constexpr std::size_t message_limit = 64 << 20;
// Messages are repeated, so only the latest need to wait for a peer that does not read.
constexpr std::size_t most_waiting_messages = 32;
constexpr std::size_t most_unproven = 256;
constexpr auto time_for_proof = 10s;
// A dying process may accept a connection or two before its listener is closed.
constexpr int most_retries = 3;

void queue_frame(FrameWriter& output, const std::string& body) {
  output.push(std::make_shared<const std::string>(make_frame(body)));
}

}  // namespace

Mailbox::Mailbox(std::string token, std::string door_host, Seconds silence)
    : token_(std::move(token)),
      door_host_(std::move(door_host)),
      silence_(silence),
      sockets_(descriptor_limit),
      epoll_(::epoll_create1(EPOLL_CLOEXEC)),
      wake_(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  epoll_event event{EPOLLIN, {.u64 = 0}};
  if (!epoll_ || !wake_ || ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, wake_.get(), &event) != 0)
    throw_errno("cannot watch the other processes of the job");
}

void Mailbox::add_listener(Fd listener) {
  const Key key = watch(listener);
  listeners_[key] = std::move(listener);
}

Mailbox::Key Mailbox::watch(const Fd& socket) {
  epoll_event event{EPOLLIN, {.u64 = ++last_key_}};
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_ADD, socket.get(), &event);
  sockets_.add(socket);
  return last_key_;
}

void Mailbox::wake() const noexcept { ::eventfd_write(wake_.get(), 1); }

void Mailbox::send(const Endpoint& address, const std::string& body) {
  if (!outgoing_.contains(address.text()) && connect(address, 0) == nullptr) return;
  const Key key = outgoing_.at(address.text());
  Connection& connection = connections_.at(key);
  connection.messages.push_back(body);
  if (connection.messages.size() > most_waiting_messages) connection.messages.pop_front();
  write(key, connection);
}

Mailbox::Connection* Mailbox::connect(const Endpoint& address, int retries) {
  reserve_descriptors(1);
  Fd socket = begin_connect(address.host.empty() ? Endpoint{door_host_, address.port} : address);
  if (!socket) {
    events_.troubles.push_back(
        {address, std::generic_category().message(errno), errno == ECONNREFUSED});
    return nullptr;
  }
  const Keepalive probes(socket.get(), std::max(silence_, Keepalive::least_limit));
  const Key key = watch(socket);
  outgoing_[address.text()] = key;
  Connection made{
      .socket = std::move(socket),
      .handshake = Handshake::as_caller(token_, {Service::Kind::membership}, random_token()),
      .address = address,
      .is_connecting = true,
      .retries = retries};
  Connection& connection = connections_.emplace(key, std::move(made)).first->second;
  queue_frame(connection.output, connection.handshake.knock());
  write(key, connection);
  return &connection;
}

void Mailbox::accept(const Fd& listener) {
  reserve_descriptors(1);
  Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  // The listener stays readable; do not spin on it.
  if (!socket && (errno == EMFILE || errno == ENFILE)) std::this_thread::sleep_for(10ms);
  if (!socket || !peer_is_same_user(socket.get())) return;
  const Keepalive probes(socket.get(), std::max(silence_, Keepalive::least_limit));
  const Key key = watch(socket);
  connections_.emplace(key, Connection{std::move(socket),
                                       Handshake::as_answerer(token_, {{Service::Kind::membership}},
                                                              random_token())});
  unproven_.push_back(key);
  if (unproven_.size() > most_unproven) drop(unproven_.front());
}

Mailbox::Events Mailbox::wait(Deadline deadline) {
  std::array<epoll_event, 256> ready;
  const int count = ::epoll_wait(epoll_.get(), ready.data(), ready.size(),
                                 events_.troubles.empty() ? milliseconds_until(deadline) : 0);
  for (int i = 0; i < count; ++i) {
    const Key key = ready[i].data.u64;
    if (eventfd_t wakes = 0; key == 0) {
      ::eventfd_read(wake_.get(), &wakes);
    } else if (listeners_.contains(key)) {
      accept(listeners_.at(key));
    } else {
      serve(key, ready[i].events);
    }
  }
  if (count >= 0 && Clock::now() >= next_sweep_) drop_overdue();
  return std::exchange(events_, {});
}

void Mailbox::serve(Key key, std::uint32_t events) {
  const auto found = connections_.find(key);
  if (found == connections_.end()) return;
  Connection& connection = found->second;
  if (connection.is_connecting && !finish_connecting(connection)) return lose(key);
  if ((events & ~EPOLLOUT) != 0 && !read(connection)) return lose(key);
  if (!connection.address && connection.handshake.state() == Handshake::State::proven)
    std::erase(unproven_, key);
  write(key, connection);
}

bool Mailbox::finish_connecting(Connection& connection) {
  const int error = connect_error(connection.socket);
  connection.is_connecting = false;
  if (error == 0) return true;
  if (error == ECONNRESET) return false;
  connection.retries = most_retries;
  events_.troubles.push_back(
      {connection.address.value(), std::generic_category().message(error), error == ECONNREFUSED});
  return false;
}

// Returns false if the connection has ended or is of no use.
bool Mailbox::read(Connection& connection) {
  using enum Handshake::State;
  if (connection.input.read_from(connection.socket.get()) == FrameReader::Read::ended) return false;
  Handshake& handshake = connection.handshake;
  while (auto body = connection.input.next()) {
    if (handshake.state() == proven) {
      events_.messages.push_back(std::move(*body));
      continue;
    }
    if (const auto reply = handshake.receive(*body)) queue_frame(connection.output, *reply);
    connection.output.write_to(connection.socket.get());
    if (handshake.state() == proven) connection.input.set_limit(message_limit);
    if (handshake.state() == refused || handshake.state() == garbled) break;
  }
  const bool is_garbled = handshake.state() == garbled || connection.input.is_over_limit();
  if (!is_garbled && handshake.state() != refused) return true;
  connection.retries = most_retries;
  if (connection.address) {
    events_.troubles.push_back(
        {*connection.address,
         is_garbled ? "what listens there is not a cohort job; choose another port with "
                      "COHORT_MASTER_PORT"
                    : handshake.refusal().reason,
         false, is_garbled || !handshake.refusal().retry});
  }
  return false;
}

void Mailbox::write(Key key, Connection& connection) {
  const int socket = connection.socket.get();
  if (!connection.is_connecting) connection.output.write_to(socket);
  const bool is_proven = connection.handshake.state() == Handshake::State::proven;
  while (is_proven && connection.output.empty() && !connection.messages.empty()) {
    queue_frame(connection.output, connection.messages.front());
    connection.messages.pop_front();
    connection.output.write_to(socket);
  }
  // The peer closes its end once it has read everything.
  if (is_closing_ && is_proven && connection.address && connection.output.empty())
    ::shutdown(socket, SHUT_WR);
  epoll_event event{connection.output.empty() ? std::uint32_t{EPOLLIN} : EPOLLIN | EPOLLOUT,
                    {.u64 = key}};
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_MOD, socket, &event);
}

// The end of a connection does not prove that its peer is dead. A new attempt that is refused does.
void Mailbox::lose(Key key) {
  Connection& lost = connections_.at(key);
  const std::optional<Endpoint> address = lost.address;
  const int retries = lost.handshake.state() == Handshake::State::proven ? 0 : lost.retries + 1;
  std::deque<std::string> messages = std::move(lost.messages);
  drop(key);
  if (!address || retries > most_retries || is_closing_) return;
  if (Connection* again = connect(*address, retries)) again->messages = std::move(messages);
}

void Mailbox::drop(Key key) {
  std::erase(unproven_, key);
  const auto node = connections_.extract(key);
  if (const auto& address = node.mapped().address) outgoing_.erase(address->text());
  release(node.mapped().socket);
}

// A process that the application has started may hold a copy, which would keep the socket open.
void Mailbox::release(Fd& socket) {
  ::epoll_ctl(epoll_.get(), EPOLL_CTL_DEL, socket.get(), nullptr);
  ::shutdown(socket.get(), SHUT_RDWR);
  sockets_.remove(socket);
  socket.reset();
}

// The kernel tries less and less often to reach a silent node, so a fresh attempt finds it sooner.
void Mailbox::drop_overdue() {
  const Deadline now = Clock::now();
  next_sweep_ = now + 250ms;
  std::vector<Key> overdue;
  for (const auto& [key, connection] : connections_) {
    const bool is_unproven = connection.handshake.state() != Handshake::State::proven;
    if (connection.address ? connection.is_connecting && now - connection.since > silence_ / 2
                           : is_unproven && now - connection.since > time_for_proof) {
      overdue.push_back(key);
    }
  }
  for (const Key key : overdue) lose(key);
}

void Mailbox::close(Deadline deadline) {
  is_closing_ = true;
  for (const auto& [address, key] : std::map(outgoing_)) {
    Connection& connection = connections_.at(key);
    const bool is_proven = connection.handshake.state() == Handshake::State::proven;
    if (!is_proven && connection.messages.empty()) {
      drop(key);
    } else {
      write(key, connection);
    }
  }
  while (!outgoing_.empty() && Clock::now() < deadline) wait(deadline);
  for (auto& [key, listener] : listeners_) release(listener);
  listeners_.clear();
  while (!connections_.empty()) drop(connections_.begin()->first);
}

}  // namespace cohort::detail::membership
