// Tells a rank that receives from any source which ranks have sent to it.
//
// A backend cannot wait for several peers at once, nor take back a receive. So the receiver asks
// its peers, over the control plane, to ring for each tagged message. Until a rank has asked, the
// messages to it are only counted. Ranks here are world ranks.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "control/messages.hpp"

namespace cohort::detail {

/// Any thread may use it.
class Doorbells {
 public:
  /// Gets a peer, and the number of tagged messages that it has begun to send. It runs on the
  /// client's thread, so it must not block.
  using Listener = std::function<void(int peer, std::uint64_t messages)>;

  explicit Doorbells(std::function<void(const Ring&)> send) : send_(std::move(send)) {}

  /// Counts a tagged message to a peer, and rings if that has asked for it.
  void announce(const std::string& group, int peer);

  /// Asks the peers to ring for their messages in this group, the earlier ones too.
  void listen(const std::string& group, const std::vector<int>& peers, Listener listener);
  /// The listener is not called after this.
  void stop_listening(const std::string& group);

  /// For the client, when the server has passed on a ring.
  void handle(const Ring& ring);

 private:
  struct Addressee {
    std::uint64_t messages = 0;
    bool listens = false;
  };

  std::function<void(const Ring&)> send_;
  std::mutex mutex_;
  /// These outlast their groups, since a peer may ask after the sender has closed its part.
  std::map<std::pair<std::string, int>, Addressee> addressees_;
  std::map<std::string, Listener> listeners_;
};

}  // namespace cohort::detail
