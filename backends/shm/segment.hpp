// Shared memory that has no name in any file system. Rank 0 makes it with memfd_create, and passes
// the descriptor to the other ranks over a Unix socket in the abstract namespace. So nothing is
// left behind after SIGKILL, and the size of /dev/shm is no limit.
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
  /// Collective. `key` is a store key that no other segment of this communicator has used. Throws
  /// `std::runtime_error` if the memory cannot be made, passed on or mapped.
  Segment(const Host& host, const std::string& key, std::size_t bytes);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }
  /// A random number that is the same on every rank, and identifies the segment.
  [[nodiscard]] std::uint64_t id() const { return id_; }

  /// Whether the whole buffer lies in this segment.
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
void register_segment(const std::shared_ptr<const Segment>& segment);

/// The registered segment of this process that holds the buffer, or null.
std::shared_ptr<const Segment> find_segment(ConstBuffer buffer);

}  // namespace cohort::shm
