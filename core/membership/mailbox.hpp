// The sockets through which the processes of an elastic job exchange messages. Each process listens
// at an address of its own, and connects to another when it first has something to send. A
// connection starts with the handshake that proves the job's token, and carries messages one way.
#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "control/handshake.hpp"
#include "os/frames.hpp"
#include "os/keepalive.hpp"
#include "os/private_descriptors.hpp"
#include "os/socket.hpp"

namespace cohort::detail::membership {

/// Only one thread may use it, except for `wake` and `close_in_child`. Nothing but `wait` blocks.
class Mailbox {
 public:
  /// A connection that could not be used.
  struct Trouble {
    Endpoint address;
    std::string reason;
    bool is_refused = false;  ///< The kernel there says that nothing listens.
    bool is_foreign = false;  ///< What listens there is no process of this job, and will not be.
  };

  struct Events {
    std::vector<std::string> messages;
    std::vector<Trouble> troubles;
  };

  /// `door_host` is the numeric address for which an empty host stands. A connection is given up
  /// when its node has not answered for `silence`.
  Mailbox(std::string token, std::string door_host, Seconds silence);

  /// Accepts connections there from now on.
  void add_listener(Fd listener);

  /// A message may be lost, without notice, if its connection breaks.
  void send(const Endpoint& address, const std::string& body);

  /// Returns when something has happened, or at the deadline.
  Events wait(Deadline deadline);
  void wake() const noexcept;

  /// Gives the peers until the deadline to read what was sent, and then closes every socket. So a
  /// peer has this process's last messages before it can find it gone.
  void close(Deadline deadline);

  void close_in_child() noexcept { sockets_.close_in_child(); }

 private:
  using Key = std::uint64_t;

  struct Connection {
    Fd socket;
    Handshake handshake;
    Deadline since = Clock::now();
    FrameReader input{handshake_limit};
    FrameWriter output{};
    // Only for those that this process has made.
    std::optional<Endpoint> address{};
    bool is_connecting = false;
    int retries = 0;                     ///< How many came just before it, and were never proven.
    std::deque<std::string> messages{};  ///< They wait for the end of the handshake.
  };

  Connection* connect(const Endpoint& address, int retries);
  void accept(const Fd& listener);
  Key watch(const Fd& socket);
  void serve(Key key, std::uint32_t events);
  bool finish_connecting(Connection& connection);
  bool read(Connection& connection);
  void write(Key key, Connection& connection);
  void lose(Key key);
  void drop(Key key);
  void release(Fd& socket);
  void drop_overdue();

  std::string token_;
  std::string door_host_;
  Seconds silence_;
  PrivateDescriptors sockets_;
  Fd epoll_;
  Fd wake_;
  Key last_key_ = 0;
  std::map<Key, Fd> listeners_;
  std::map<Key, Connection> connections_;
  std::map<std::string, Key> outgoing_;  ///< By the text of the address.
  std::deque<Key> unproven_;             ///< Accepted connections, oldest first.
  Deadline next_sweep_{};
  Events events_;
  bool is_closing_ = false;
};

}  // namespace cohort::detail::membership
