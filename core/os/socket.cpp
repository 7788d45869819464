#include "os/socket.hpp"

#include <fmt/format.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <system_error>
#include <vector>

#include "cohort/detail/limits.hpp"
#include "cohort/error.hpp"
#include "os/system.hpp"

namespace cohort::detail {
namespace {

struct Address {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }
};

std::vector<Address> resolve(const Endpoint& endpoint, std::string& reason) {
  if (endpoint.is_private) {
    Address address;
    auto* local = reinterpret_cast<sockaddr_un*>(&address.storage);
    local->sun_family = AF_UNIX;
    const std::size_t length = endpoint.host.copy(local->sun_path + 1, sizeof local->sun_path - 1);
    address.size = offsetof(sockaddr_un, sun_path) + 1 + length;
    return {address};
  }
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* found = nullptr;
  const std::string port = std::to_string(endpoint.port);
  if (const int code = ::getaddrinfo(endpoint.host.c_str(), port.c_str(), &hints, &found)) {
    reason = fmt::format("the name does not resolve ({})", ::gai_strerror(code));
    return {};
  }
  std::vector<Address> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    Address& address = addresses.emplace_back();
    address.size = entry->ai_addrlen;
    std::memcpy(&address.storage, entry->ai_addr, entry->ai_addrlen);
  }
  ::freeaddrinfo(found);
  return addresses;
}

void set_option(const Fd& fd, int level, int name, int value) {
  ::setsockopt(fd.get(), level, name, &value, sizeof value);
}

Fd open_socket(const Address& address) {
  Fd fd(::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (fd && address.storage.ss_family != AF_UNIX) {
    // Accepted sockets inherit these. Reuse lets the next scope listen on a port that the last one
    // has just closed.
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.storage.ss_family == AF_INET6) set_option(fd, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  }
  return fd;
}

// A connection to a free local port can be given that very port, and so reach itself.
bool reached_itself(const Fd& fd) {
  Address own;
  Address peer;
  return ::getsockname(fd.get(), own.get(), &own.size) == 0 &&
         ::getpeername(fd.get(), peer.get(), &peer.size) == 0 && own.size == peer.size &&
         std::memcmp(own.get(), peer.get(), own.size) == 0;
}

// These two return an errno value.
int outcome_of_connect(const Fd& fd) {
  int error = 0;
  socklen_t size = sizeof error;
  ::getsockopt(fd.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) return error;
  if (reached_itself(fd)) return ECONNREFUSED;
  return peer_is_same_user(fd.get()) ? 0 : EACCES;
}

int connect_to(const Fd& fd, Address& address, Deadline deadline) {
  if (::connect(fd.get(), address.get(), address.size) != 0) {
    if (errno != EINPROGRESS) return errno;
    if (!wait_for(fd.get(), POLLOUT, deadline)) return ETIMEDOUT;
  }
  return outcome_of_connect(fd);
}

// With these, the socket keeps an ICMP message that it gets.
void keep_icmp_errors(const Fd& fd, bool keeps) {
  set_option(fd, IPPROTO_IP, IP_RECVERR, keeps ? 1 : 0);
  set_option(fd, IPPROTO_IPV6, IPV6_RECVERR, keeps ? 1 : 0);
}

Endpoint endpoint_of(Address& address) {
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(address.get(), address.size, host.data(), host.size(), port.data(), port.size(),
                NI_NUMERICHOST | NI_NUMERICSERV);
  std::string_view name = host.data();
  constexpr std::string_view mapped_ipv4 = "::ffff:";
  if (name.starts_with(mapped_ipv4)) name.remove_prefix(mapped_ipv4.size());
  return {std::string(name), std::stoi(port.data())};
}

bool should_retry() { return errno == EAGAIN || errno == EINTR; }

}  // namespace

std::string Endpoint::text() const {
  if (is_private) return '@' + host;
  if (host.empty()) return fmt::format("port {}", port);
  if (host.find(':') != std::string::npos) return fmt::format("[{}]:{}", host, port);
  return fmt::format("{}:{}", host, port);
}

Fd listen_on(const Endpoint& endpoint) {
  std::string reason;
  const bool is_any = endpoint.host.empty();
  std::vector<Address> addresses =
      resolve(is_any ? Endpoint{"::", endpoint.port} : endpoint, reason);
  if (is_any)
    std::ranges::copy(resolve({"0.0.0.0", endpoint.port}, reason), std::back_inserter(addresses));
  for (Address& address : addresses) {
    Fd fd = open_socket(address);
    if (fd && ::bind(fd.get(), address.get(), address.size) == 0 &&
        ::listen(fd.get(), SOMAXCONN) == 0) {
      return fd;
    }
    const bool taken = errno == EADDRINUSE;
    reason = describe_errno(errno);
    if (taken) break;
  }
  throw Error(fmt::format("cannot listen on {}: {}", endpoint.text(), reason));
}

Fd try_connect(const Endpoint& endpoint, Deadline deadline, std::string& reason) {
  std::vector<Address> addresses = resolve(endpoint, reason);
  auto remaining = static_cast<int>(addresses.size());
  int error = 0;
  for (Address& address : addresses) {
    // An address that drops packets must leave time for the next.
    const Deadline share = Clock::now() + ((deadline - Clock::now()) / remaining--);
    Fd fd = open_socket(address);
    // Another attempt would meet the same limit.
    if (!fd && (errno == EMFILE || errno == ENFILE)) throw_errno("cannot make a socket");
    error = fd ? connect_to(fd, address, share) : errno;
    if (error == 0) return fd;
    reason = std::generic_category().message(error);
  }
  errno = error;
  return {};
}

Fd begin_connect(const Endpoint& endpoint) {
  std::string ignored;
  std::vector<Address> addresses = resolve(endpoint, ignored);
  errno = EADDRNOTAVAIL;
  Fd fd = addresses.empty() ? Fd() : open_socket(addresses.front());
  if (!fd) return fd;
  keep_icmp_errors(fd, true);
  Address& address = addresses.front();
  if (::connect(fd.get(), address.get(), address.size) == 0 || errno == EINPROGRESS) return fd;
  const int error = errno;
  fd.reset();
  errno = error;
  return fd;
}

int connect_error(const Fd& fd) {
  const int error = outcome_of_connect(fd);
  msghdr message{};
  if (error == ECONNREFUSED && ::recvmsg(fd.get(), &message, MSG_ERRQUEUE | MSG_DONTWAIT) >= 0)
    return EHOSTUNREACH;
  keep_icmp_errors(fd, false);
  return error;
}

std::optional<std::string> numeric_address(const std::string& host, std::string& reason) {
  std::vector<Address> addresses = resolve({host, 0}, reason);
  if (addresses.empty()) return std::nullopt;
  const auto is_ipv4 = [](const Address& each) { return each.storage.ss_family == AF_INET; };
  const auto ipv4 = std::ranges::find_if(addresses, is_ipv4);
  return endpoint_of(ipv4 != addresses.end() ? *ipv4 : addresses.front()).host;
}

Fd accept_from(int listener, Deadline deadline) {
  while (wait_for(listener, POLLIN, deadline)) {
    Fd fd(::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (fd && peer_is_same_user(fd.get())) return fd;
    if (!fd && !should_retry() && errno != ECONNABORTED) throw_errno("cannot accept a connection");
  }
  return {};
}

Endpoint local_endpoint(int fd) {
  Address address;
  if (::getsockname(fd, address.get(), &address.size) != 0) throw_errno("getsockname");
  if (address.storage.ss_family == AF_UNIX) {
    const auto* local = reinterpret_cast<const sockaddr_un*>(&address.storage);
    return Endpoint::private_socket(local->sun_path + 1);
  }
  return endpoint_of(address);
}

std::optional<std::string> address_toward(const std::string& host) {
  std::string ignored;
  for (Address& address : resolve({host, 9}, ignored)) {
    // Connecting a datagram socket only looks up the route.
    const Fd fd(::socket(address.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    if (fd && ::connect(fd.get(), address.get(), address.size) == 0)
      return local_endpoint(fd.get()).host;
  }
  return std::nullopt;
}

bool peer_is_same_user(int fd) {
  int domain = 0;
  socklen_t size = sizeof domain;
  if (::getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &domain, &size) != 0) return false;
  if (domain != AF_UNIX) return true;
  ucred peer{};
  size = sizeof peer;
  return ::getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == ::geteuid();
}

std::pair<Fd, Fd> socket_pair() {
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw_errno("cannot make a socket pair");
  }
  return {Fd(ends[0]), Fd(ends[1])};
}

short wait_for(int fd, short events, Deadline deadline) {
  pollfd entry{fd, events, 0};
  int ready = 0;
  do {
    ready = ::poll(&entry, 1, milliseconds_until(deadline));
  } while ((ready < 0 && errno == EINTR) || (ready == 0 && Clock::now() < deadline));
  return entry.revents;
}

bool send_all(int fd, std::string_view bytes, Deadline deadline) {
  while (!bytes.empty()) {
    const ssize_t sent = ::send(fd, bytes.data(), bytes.size(), MSG_NOSIGNAL | MSG_DONTWAIT);
    if (sent > 0) {
      bytes.remove_prefix(sent);
    } else if (!should_retry() || !wait_for(fd, POLLOUT, deadline)) {
      return false;
    }
  }
  return true;
}

bool receive_all(int fd, void* data, std::size_t size, Deadline deadline) {
  for (std::size_t done = 0; done < size;) {
    const ssize_t got = ::recv(fd, static_cast<char*>(data) + done, size - done, MSG_DONTWAIT);
    if (got > 0) {
      done += got;
    } else if (got == 0 || !should_retry() || !wait_for(fd, POLLIN, deadline)) {
      return false;
    }
  }
  return true;
}

}  // namespace cohort::detail
