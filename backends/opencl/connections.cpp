// Each rank calls the lower ranks, and then admits the higher ones.
#include "backends/opencl/connections.hpp"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <list>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>

namespace cohort::opencl {
namespace {

// How often a wait asks whether the job has failed.
constexpr int job_check_milliseconds = 50;
// Connections that have not said who they are, beyond those of the ranks. The oldest is dropped.
constexpr std::size_t most_strangers = 64;

using Secret = std::array<std::uint64_t, 2>;

// The first bytes on a connection.
struct Greeting {
  Secret secret;
  std::uint32_t rank;
  std::uint32_t traffic;
};

struct Caller {
  Descriptor socket;
  Greeting greeting{};
  std::size_t received = 0;
};

using Address = std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)>;

Address parse_address(const std::string& address, const std::string& port) {
  addrinfo hints{};
  hints.ai_flags = AI_NUMERICHOST | AI_NUMERICSERV;
  hints.ai_socktype = SOCK_STREAM;
  addrinfo* found = nullptr;
  if (const int code = ::getaddrinfo(address.c_str(), port.c_str(), &hints, &found); code != 0)
    throw std::runtime_error("cannot use the address " + address + ": " + ::gai_strerror(code));
  return {found, ::freeaddrinfo};
}

Descriptor new_socket(const Address& address) {
  Descriptor socket(::socket(address->ai_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0),
                    "socket");
  // The connections that a listener accepts inherit this.
  const int on = 1;
  ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return socket;
}

std::string key_of(int rank) { return "listener/" + std::to_string(rank); }

Descriptor listen_and_publish(const Host& host, const Secret& secret) {
  const Address address = parse_address(host.address(), "0");
  Descriptor listener = new_socket(address);
  if (::bind(listener.get(), address->ai_addr, address->ai_addrlen) != 0 ||
      ::listen(listener.get(), SOMAXCONN) != 0 ||
      ::getsockname(listener.get(), address->ai_addr, &address->ai_addrlen) != 0) {
    const int code = errno;
    throw_errno("cannot listen on " + host.address(), code);
  }
  std::array<char, NI_MAXSERV> port{};
  ::getnameinfo(address->ai_addr, address->ai_addrlen, nullptr, 0, port.data(), port.size(),
                NI_NUMERICSERV);
  host.store_set(key_of(host.rank()), host.address() + ' ' + port.data() + ' ' +
                                          std::to_string(secret[0]) + ' ' +
                                          std::to_string(secret[1]));
  return listener;
}

// Returns 0, or the errno with which connecting has failed.
int connect_and_greet(const Host& host, const Descriptor& socket, const Address& address,
                      const Greeting& greeting) {
  if (::connect(socket.get(), address->ai_addr, address->ai_addrlen) != 0 && errno != EINPROGRESS)
    return errno;
  for (std::vector<pollfd> waiting{{socket.get(), POLLOUT, 0}}; waiting[0].revents == 0;) {
    host.check_job();
    poll_descriptors(waiting, job_check_milliseconds);
  }
  // A new socket has room for the whole greeting, and sending reports a failed connect.
  return ::send(socket.get(), &greeting, sizeof greeting, MSG_NOSIGNAL) < 0 ? errno : 0;
}

void call_rank(const Host& host, int peer, Connections& connections) {
  std::string name;
  std::string port;
  Greeting greeting{{}, static_cast<std::uint32_t>(host.rank()), 0};
  std::istringstream(host.store_get(key_of(peer))) >> name >> port >> greeting.secret[0] >>
      greeting.secret[1];
  const Address address = parse_address(name, port);
  for (Descriptor& socket : connections[peer]) {
    socket = new_socket(address);
    if (const int code = connect_and_greet(host, socket, address, greeting); code != 0) {
      throw_errno("cannot connect to rank " + std::to_string(peer) + " at " + name + ':' + port,
                  code);
    }
    ++greeting.traffic;
  }
}

// Returns whether there is no more to wait for: the greeting is whole, or the caller has gone.
bool read_greeting(Caller& caller) {
  const ssize_t count =
      ::recv(caller.socket.get(), reinterpret_cast<char*>(&caller.greeting) + caller.received,
             sizeof(Greeting) - caller.received, 0);
  if (count <= 0) return count == 0 || !would_block();
  caller.received += count;
  return caller.received == sizeof(Greeting);
}

// Returns whether the caller was one of the connections that are still missing.
bool admit(const Host& host, const Secret& secret, Caller& caller, Connections& connections) {
  const auto& [shown, rank, traffic] = caller.greeting;
  if (caller.received != sizeof(Greeting) || ((shown[0] ^ secret[0]) | (shown[1] ^ secret[1])) != 0)
    return false;
  if (std::cmp_less_equal(rank, host.rank()) || rank >= connections.size() ||
      traffic >= kinds_of_traffic || connections[rank][traffic].is_open()) {
    return false;
  }
  connections[rank][traffic] = std::move(caller.socket);
  return true;
}

void admit_higher_ranks(const Host& host, const Descriptor& listener, const Secret& secret,
                        Connections& connections) {
  std::size_t missing = (connections.size() - 1 - host.rank()) * kinds_of_traffic;
  std::list<Caller> callers;
  while (missing != 0) {
    host.check_job();
    std::vector<pollfd> waiting{{listener.get(), POLLIN, 0}};
    for (const Caller& caller : callers) waiting.push_back({caller.socket.get(), POLLIN, 0});
    poll_descriptors(waiting, job_check_milliseconds);

    const int accepted = ::accept4(listener.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (accepted >= 0 || (!would_block() && errno != ECONNABORTED))
      callers.push_back({Descriptor(accepted, "accept")});
    callers.remove_if([&](Caller& caller) {
      if (!read_greeting(caller)) return false;
      if (admit(host, secret, caller, connections)) --missing;
      return true;
    });
    if (callers.size() > missing + most_strangers) callers.pop_front();
  }
}

}  // namespace

Connections connect_ranks(const Host& host) {
  Connections connections(host.world_size());
  Secret secret{};
  if (::getentropy(secret.data(), sizeof secret) != 0) throw_errno("getentropy failed");
  const bool is_last = host.rank() == host.world_size() - 1;
  const Descriptor listener = is_last ? Descriptor() : listen_and_publish(host, secret);
  for (int peer = 0; peer < host.rank(); ++peer) call_rank(host, peer, connections);
  admit_higher_ranks(host, listener, secret, connections);
  return connections;
}

}  // namespace cohort::opencl
