// Stream sockets with deadlines. All are close-on-exec, and none raises SIGPIPE.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>

#include "os/deadline.hpp"
#include "os/fd.hpp"

namespace cohort::detail {

/// A TCP host and port or, with port 0 and `is_private`, the name of a socket in Linux's abstract
/// namespace, which leaves no file behind.
struct Endpoint {
  std::string host;
  int port = 0;
  bool is_private = false;

  static Endpoint private_socket(std::string name) { return {std::move(name), 0, true}; }
  auto fields() { return std::tie(host, port, is_private); }
  friend bool operator==(const Endpoint&, const Endpoint&) = default;

  /// "host:port", "[::1]:port" or "@name".
  [[nodiscard]] std::string text() const;
};

/// Listens there. An empty host means every interface, on IPv4 and IPv6; port 0 means any free
/// port. Throws an `Error` that names the endpoint.
Fd listen_on(const Endpoint& endpoint);

/// One attempt at each of the endpoint's addresses. On failure it is empty, and sets `reason` and
/// errno. A private socket must belong to this user.
Fd try_connect(const Endpoint& endpoint, Deadline deadline, std::string& reason);

/// Begins to connect to a numeric address, without waiting. It is empty, with errno set, if that
/// has failed already. Otherwise the socket becomes writable when the attempt has ended.
Fd begin_connect(const Endpoint& endpoint);

/// The errno value with which such an attempt has ended, or 0. It is ECONNREFUSED only if the
/// peer's kernel has said so, and not for a firewall's or a router's ICMP message.
int connect_error(const Fd& fd);

/// A numeric address of `host`, of IPv4 if it has one. Otherwise none, and it sets `reason`.
std::optional<std::string> numeric_address(const std::string& host, std::string& reason);

/// The next connection, or none by the deadline. Other users' private connections are dropped.
Fd accept_from(int listener, Deadline deadline);

/// The numeric address of this end of a socket.
Endpoint local_endpoint(int fd);

/// The address from which this machine would reach `host`. It sends nothing there.
std::optional<std::string> address_toward(const std::string& host);

/// Whether the peer is this user's process. True for TCP, which cannot tell.
bool peer_is_same_user(int fd);

/// Two connected private sockets.
std::pair<Fd, Fd> socket_pair();

/// Waits for `poll` events on any descriptor. Returns those that came, or 0 at the deadline.
short wait_for(int fd, short events, Deadline deadline);

/// These return false if the peer has gone or the deadline has passed.
bool send_all(int fd, std::string_view bytes, Deadline deadline);
bool receive_all(int fd, void* data, std::size_t size, Deadline deadline);

}  // namespace cohort::detail
