#include "control/doorbells.hpp"

namespace cohort::detail {

void Doorbells::announce(const std::string& group, int peer) {
  const std::lock_guard lock(mutex_);
  Addressee& addressee = addressees_[{group, peer}];
  ++addressee.messages;
  if (addressee.listens) send_({peer, group, addressee.messages});
}

void Doorbells::listen(const std::string& group, const std::vector<int>& peers, Listener listener) {
  const std::lock_guard lock(mutex_);
  listeners_[group] = std::move(listener);
  for (const int peer : peers) send_({peer, group, 0});
}

void Doorbells::stop_listening(const std::string& group) {
  const std::lock_guard lock(mutex_);
  listeners_.erase(group);
}

void Doorbells::handle(const Ring& ring) {
  const std::lock_guard lock(mutex_);
  if (ring.messages == 0) {
    Addressee& addressee = addressees_[{ring.group, ring.peer}];
    addressee.listens = true;
    if (addressee.messages != 0) send_({ring.peer, ring.group, addressee.messages});
  } else if (const auto found = listeners_.find(ring.group); found != listeners_.end()) {
    found->second(ring.peer, ring.messages);
  }
}

}  // namespace cohort::detail
