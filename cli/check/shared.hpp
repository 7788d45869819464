// Memory that forked ranks share with their parent. Results that go through it depend neither on
// the backend under test nor on the ranks' survival.
#pragma once

#include <sys/mman.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "os/system.hpp"

namespace cohort::check {

/// Text that the first writer sets. It reads as empty until it is whole.
class Note {
 public:
  void set(std::string_view text) {
    if (!taken_.exchange(true)) size_ = text.copy(text_.data(), text_.size());
  }
  [[nodiscard]] std::string get() const { return {text_.data(), size_}; }

 private:
  std::atomic<bool> taken_;
  std::atomic<std::size_t> size_;
  std::array<char, 1000> text_{};
};

/// A `T` that this process and its later forks all see. It must hold no pointer to other memory.
template <class T>
std::shared_ptr<T> share_with_forks() {
  void* pages =
      ::mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) detail::throw_errno("mmap");
  return {new (pages) T(), [](T* object) { ::munmap(object, sizeof(T)); }};
}

}  // namespace cohort::check
