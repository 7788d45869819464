// The ways to copy between private and shared memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace cohort::shm {

enum class CopyMethod : std::uint8_t {
  ordinary,      ///< `memcpy`.
  string,        ///< x86's `rep movsb`, which on recent CPUs replaces whole lines unfetched.
  non_temporal,  ///< x86's stores past the caches, to memory.
  prefetching,   ///< Asks for both sides' lines ahead, which hides a distant cache's latency.
};

/// A later release store publishes the copy, whatever the method. Where the CPU lacks a method, the
/// copy is ordinary.
void copy_with(CopyMethod method, std::byte* to, const std::byte* from, std::size_t bytes) noexcept;

/// `memcpy` without the cost of a call for up to 64 bytes.
inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
  const auto both_ends = [&]<std::size_t width>(std::integral_constant<std::size_t, width>) {
    std::memcpy(to, from, width);
    std::memcpy(to + bytes - width, from + bytes - width, width);
  };
  if (bytes > 64) {
    std::memcpy(to, from, bytes);
  } else if (bytes >= 32) {
    both_ends(std::integral_constant<std::size_t, 32>());
  } else if (bytes >= 16) {
    both_ends(std::integral_constant<std::size_t, 16>());
  } else if (bytes >= 8) {
    both_ends(std::integral_constant<std::size_t, 8>());
  } else if (bytes >= 4) {
    both_ends(std::integral_constant<std::size_t, 4>());
  } else {
    for (std::size_t i = 0; i < bytes; ++i) to[i] = from[i];
  }
}

}  // namespace cohort::shm
