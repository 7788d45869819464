// Shared memory without a name. It comes from memfd_create and travels as a descriptor over a
// socket in the abstract namespace, so nothing is left after SIGKILL and the size of /dev/shm is no
// limit.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "cohort/host.hpp"

namespace cohort::shm {

/// One mapping of zeroed memory that all ranks of a communicator share.
class Segment {
 public:
  /// Collective. `key` is a store key that no other segment of this communicator has used.
  Segment(const Host& host, const std::string& key, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }
  /// The same on every rank, and different for every segment.
  [[nodiscard]] std::uint64_t id() const { return id_; }

  [[nodiscard]] bool holds(ConstBuffer buffer) const {
    const auto offset =
        reinterpret_cast<std::uintptr_t>(buffer.data()) - reinterpret_cast<std::uintptr_t>(data_);
    return offset <= bytes_ && buffer.size_bytes() <= bytes_ - offset;
  }

 private:
  std::byte* data_ = nullptr;
  std::size_t bytes_;
  std::uint64_t id_ = 0;
};

/// Makes a segment known to `find_segment` for as long as it lives.
void publish_segment(const std::shared_ptr<const Segment>& segment);

/// The published segment of this process that holds the buffer, or null.
std::shared_ptr<const Segment> find_segment(ConstBuffer buffer);

}  // namespace cohort::shm
