// Writes and reads messages on non-blocking sockets. Each is a header followed by its data.
#include "backends/opencl/messenger.hpp"

#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

namespace cohort::opencl {
namespace {

// Takes the result of a send or recv, and returns how many bytes it has moved.
std::size_t bytes_moved(ssize_t result, int peer) {
  if (result > 0) return result;
  if (result < 0 && would_block()) return 0;
  const int code = result == 0 ? ECONNRESET : errno;
  throw_errno("lost the connection to rank " + std::to_string(peer), code);
}

}  // namespace

Messenger::Messenger(Connections connections, const Wakeup& wakeup,
                     const std::atomic<bool>& is_stopped)
    : links_(connections.size() * kinds_of_traffic), wakeup_(wakeup), is_stopped_(is_stopped) {
  for (std::size_t i = 0; i < links_.size(); ++i) {
    const std::size_t peer = i / kinds_of_traffic;
    const std::size_t traffic = i % kinds_of_traffic;
    links_[i].socket = std::move(connections[peer][traffic]);
    links_[i].peer = static_cast<int>(peer);
    links_[i].traffic = static_cast<Traffic>(traffic);
  }
}

Messenger::Link& Messenger::link_to(int peer, Traffic traffic) {
  return links_.at((peer * kinds_of_traffic) + static_cast<std::size_t>(traffic));
}

void Messenger::send(Traffic traffic, int peer, Label label, ConstBuffer data) {
  if (data.count() == 0) return;
  auto* const bytes = static_cast<std::byte*>(const_cast<void*>(data.data()));
  link_to(peer, traffic).outgoing.push_back({{label, data.size_bytes()}, bytes});
}

void Messenger::receive(Traffic traffic, int peer, Label label, Buffer data) {
  if (data.count() == 0) return;
  auto* const bytes = static_cast<std::byte*>(data.data());
  link_to(peer, traffic).incoming.push_back({{label, data.size_bytes()}, bytes});
}

void Messenger::finish(Traffic traffic) {
  while (!is_stopped_) {
    std::vector<pollfd> waiting;
    bool is_done = true;
    for (Link& link : links_) {
      write_some(link);
      read_some(link);
      const int events =
          (link.outgoing.empty() ? 0 : POLLOUT) | (link.incoming.empty() ? 0 : POLLIN);
      if (events == 0) continue;
      waiting.push_back({link.socket.get(), static_cast<short>(events), 0});
      if (link.traffic == traffic) is_done = false;
    }
    if (is_done) return;
    wakeup_.wait(-1, std::move(waiting));
  }
  throw std::runtime_error("the call was aborted");
}

void Messenger::write_some(Link& link) {
  while (!link.outgoing.empty()) {
    Message& message = link.outgoing.front();
    const std::size_t of_header = std::min(message.moved, sizeof(Header));
    const std::size_t of_data = message.moved - of_header;
    std::array parts{
        iovec{reinterpret_cast<char*>(&message.header) + of_header, sizeof(Header) - of_header},
        iovec{message.data + of_data, message.header.bytes - of_data}};
    msghdr rest{};
    rest.msg_iov = parts.data();
    rest.msg_iovlen = parts.size();
    message.moved += bytes_moved(::sendmsg(link.socket.get(), &rest, MSG_NOSIGNAL), link.peer);
    if (message.moved < sizeof(Header) + message.header.bytes) return;
    link.outgoing.pop_front();
  }
}

void Messenger::read_some(Link& link) {
  const auto read = [&](void* to, std::size_t bytes) {
    return bytes_moved(::recv(link.socket.get(), to, bytes, 0), link.peer);
  };
  while (!link.incoming.empty()) {
    Message& message = link.incoming.front();
    if (message.moved < sizeof(Header)) {
      message.moved += read(reinterpret_cast<char*>(&link.arrived) + message.moved,
                            sizeof(Header) - message.moved);
      if (message.moved < sizeof(Header)) return;
      if (link.arrived.label != message.header.label ||
          link.arrived.bytes != message.header.bytes) {
        throw std::runtime_error("rank " + std::to_string(link.peer) +
                                 " made a different call, or made its calls in another order");
      }
    }
    const std::size_t of_data = message.moved - sizeof(Header);
    message.moved += read(message.data + of_data, message.header.bytes - of_data);
    if (message.moved < sizeof(Header) + message.header.bytes) return;
    link.incoming.pop_front();
  }
}

}  // namespace cohort::opencl
