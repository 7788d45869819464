// A copy of some buffers in host memory, from which they can be put back.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "cohort/buffer.hpp"

namespace cohort::detail {

class Backup {
 public:
  /// It borrows the buffers' memory. Device memory is copied after the work on `stream`, and the
  /// host waits for that. Throws `Error` if there is no memory for the copy.
  Backup(std::vector<Buffer> buffers, void* stream);

  void restore() const;

  /// The copies, one after the other.
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(memory_.get()); }

 private:
  void copy(bool is_restoring) const;

  std::vector<Buffer> buffers_;
  void* stream_;
  std::shared_ptr<void> memory_;
};

}  // namespace cohort::detail
