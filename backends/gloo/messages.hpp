// Several sends and receives in flight at once on a mesh.
#pragma once

#include <gloo/transport/unbound_buffer.h>
#include <gloo/types.h>

#include <deque>
#include <memory>

#include "backends/gloo/mesh.hpp"
#include "cohort/buffer.hpp"

namespace cohort::gloo_backend {

/// Gloo matches a send with a receive by a tag that it calls a slot. Its own collectives use the
/// slot prefixes from 1 to 8, so these cannot collide with them.
enum class SlotPrefix : std::uint8_t { exchange = 0x40, transfer = 0x41, collective = 0x42 };

inline std::uint64_t slot_of(SlotPrefix prefix) {
  return gloo::Slot::build(static_cast<std::uint8_t>(prefix), 0);
}

/// The messages of one collective. Those between two ranks match in the order in which they were
/// started. Every method throws once the mesh is aborted or a connection is lost.
///
/// Gloo sends a message only after the receiver has said that it is ready, and that notice queues
/// behind the receiver's own data on the same connection. Receives must therefore start before the
/// sends beside them, or the two directions of a link take turns.
class Messages {
 public:
  explicit Messages(Mesh& mesh) : mesh_(mesh) {}

  void start_send(const ConstBuffer& data, int destination) {
    // Gloo takes no const pointer, though it only reads.
    sends_.push_back(mesh_.createUnboundBuffer(const_cast<void*>(data.data()), data.size_bytes()));
    sends_.back()->send(destination, slot_of(SlotPrefix::collective));
  }
  void start_receive(const Buffer& data, int source) {
    receives_.push_back(mesh_.createUnboundBuffer(data.data(), data.size_bytes()));
    receives_.back()->recv(source, slot_of(SlotPrefix::collective));
  }

  void finish_oldest_send() {
    sends_.front()->waitSend();
    sends_.pop_front();
  }
  void finish_oldest_receive() {
    receives_.front()->waitRecv();
    receives_.pop_front();
  }
  void finish_all() {
    while (!receives_.empty()) finish_oldest_receive();
    while (!sends_.empty()) finish_oldest_send();
  }

  [[nodiscard]] std::size_t unfinished_sends() const { return sends_.size(); }
  [[nodiscard]] std::size_t unfinished_receives() const { return receives_.size(); }

 private:
  Mesh& mesh_;
  std::deque<std::unique_ptr<gloo::transport::UnboundBuffer>> sends_, receives_;
};

}  // namespace cohort::gloo_backend
