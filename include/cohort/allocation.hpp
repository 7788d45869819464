// The owners of memory that `allocate` and `allocate_device` return.
#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include "cohort/buffer.hpp"
#include "cohort/types.hpp"

namespace cohort {

class Communicator;

/// Owns zeroed host memory that is aligned to 64 bytes, and that its communicator's backend moves
/// faster than other memory, if it can. Freeing it is not collective, and it stays valid after the
/// scope has ended. No method throws.
template <Element T>
class Allocation {
 public:
  using value_type = T;

  /// An empty range.
  Allocation() = default;

  /// Moving leaves `other` empty, and keeps the elements where they are.
  Allocation(Allocation&& other) noexcept
      : memory_(std::move(other.memory_)), count_(std::exchange(other.count_, 0)) {}
  Allocation& operator=(Allocation&& other) noexcept {
    memory_ = std::move(other.memory_);
    count_ = std::exchange(other.count_, 0);
    return *this;
  }
  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() = default;

  // These mean the same as in std::vector.

  [[nodiscard]] T* data() noexcept { return static_cast<T*>(memory_.get()); }
  [[nodiscard]] const T* data() const noexcept { return static_cast<const T*>(memory_.get()); }
  [[nodiscard]] std::size_t size() const noexcept { return count_; }
  [[nodiscard]] bool empty() const noexcept { return count_ == 0; }
  [[nodiscard]] T* begin() noexcept { return data(); }
  [[nodiscard]] const T* begin() const noexcept { return data(); }
  [[nodiscard]] T* end() noexcept { return data() + count_; }
  [[nodiscard]] const T* end() const noexcept { return data() + count_; }
  [[nodiscard]] T& operator[](std::size_t index) noexcept { return data()[index]; }
  [[nodiscard]] const T& operator[](std::size_t index) const noexcept { return data()[index]; }

 private:
  friend class Communicator;

  Allocation(std::shared_ptr<void> memory, std::size_t count) noexcept
      : memory_(std::move(memory)), count_(count) {}

  std::shared_ptr<void> memory_;
  std::size_t count_ = 0;
};

/// A `Buffer` that owns its zeroed device memory, together with its copies. Freeing it is not
/// collective, and may wait for all work on the device. It stays valid after the scope has ended.
class DeviceAllocation : public Buffer {
 public:
  /// No elements.
  DeviceAllocation() = default;

 private:
  friend class Communicator;

  DeviceAllocation(std::shared_ptr<void> memory, std::size_t count, DataType type,
                   Device device) noexcept
      : Buffer(memory.get(), count, type, device), memory_(std::move(memory)) {}

  std::shared_ptr<void> memory_;
};

}  // namespace cohort
