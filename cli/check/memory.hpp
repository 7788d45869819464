// Where the conformance suite keeps the buffers that it hands to operations.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::check {

/// Bytes for an operation, and the host's view of them. For host memory the two are the same.
class Block {
 public:
  Block(std::shared_ptr<std::byte> host, std::size_t size) : host_(std::move(host)), size_(size) {}
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  virtual ~Block() = default;

  [[nodiscard]] std::byte* host() const { return host_.get(); }
  [[nodiscard]] std::size_t size() const { return size_; }

  /// What the operation gets.
  [[nodiscard]] virtual std::byte* data() const { return host(); }
  [[nodiscard]] virtual Device device() const { return {}; }
  /// Copies `host()` to `data()`, ahead of the operation.
  virtual void upload() {}
  /// Copies `data()` to `host()`, behind the operation, and waits for that.
  virtual void download() {}

 private:
  std::shared_ptr<std::byte> host_;
  std::size_t size_;
};

/// Makes blocks for one thread of one rank. This class makes them in host memory.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  virtual ~Memory() = default;

  /// The contents are arbitrary.
  [[nodiscard]] virtual std::unique_ptr<Block> block(std::size_t size);
  /// Collective. A block that the communicator has allocated and nothing has written to.
  [[nodiscard]] virtual std::unique_ptr<Block> allocated_block(const Communicator& comm,
                                                               std::size_t size);
  /// The stream on which blocks are uploaded, used and downloaded.
  [[nodiscard]] virtual void* stream() const { return nullptr; }
  /// Whether a device library, such as NCCL, does the arithmetic on these blocks.
  [[nodiscard]] virtual bool is_reduced_on_device() const { return false; }

 protected:
  /// Host memory, reused where possible: fresh pages cost more than most operations do.
  [[nodiscard]] std::shared_ptr<std::byte> host_bytes(std::size_t size);

 private:
  struct Kept {
    std::shared_ptr<std::byte> bytes;
    std::size_t size;
  };
  std::vector<Kept> kept_;
};

}  // namespace cohort::check
