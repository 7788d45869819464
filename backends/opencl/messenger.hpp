// Moves messages between the ranks of the job, in host memory, on one thread.
#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <vector>

#include "backends/opencl/connections.hpp"
#include "cohort/buffer.hpp"

namespace cohort::opencl {

/// What a message is for. Its sender and its receiver must agree on all of it.
struct Label {
  std::uint64_t communicator = 0;
  std::uint64_t call = 0;  ///< A digest of the call.

  friend bool operator==(const Label&, const Label&) = default;
};

/// Peers are ranks of the world. The messages of one peer, direction and kind of traffic match in
/// order, and all others advance side by side. Both ends skip an empty message.
class Messenger {
 public:
  /// A wait ends with an exception once `is_stopped` is set and `wakeup` is woken.
  Messenger(Connections connections, const Wakeup& wakeup, const std::atomic<bool>& is_stopped);

  // These only note the message, and borrow its memory until `finish` has returned.

  void send(Traffic traffic, int peer, Label label, ConstBuffer data);
  void receive(Traffic traffic, int peer, Label label, Buffer data);

  /// Advances all messages until those of this kind are done. Throws if a peer has gone, or has
  /// sent another message than was expected; nothing of that message is written.
  void finish(Traffic traffic);

 private:
  struct Header {
    Label label;
    std::uint64_t bytes = 0;
  };

  struct Message {
    Header header;
    std::byte* data;
    std::size_t moved = 0;  // Counts the header too.
  };

  struct Link {
    Descriptor socket;
    int peer = 0;
    Traffic traffic = Traffic::collectives;
    std::deque<Message> outgoing;
    std::deque<Message> incoming;
    Header arrived;
  };

  Link& link_to(int peer, Traffic traffic);
  static void write_some(Link& link);
  static void read_some(Link& link);

  std::vector<Link> links_;
  const Wakeup& wakeup_;
  const std::atomic<bool>& is_stopped_;
};

}  // namespace cohort::opencl
