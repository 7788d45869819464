// The sizes of cache lines, and hints that fetch them ahead of their use.
#pragma once

#include <cstddef>

namespace cohort::shm {

inline constexpr std::size_t line_bytes = 64;

/// The distance that keeps two variables from false sharing. It is two cache lines, since CPUs
/// fetch them in pairs.
inline constexpr std::size_t line_pair_bytes = 128;

/// The unit in which memory is placed on a NUMA node, for pages of up to this size.
inline constexpr std::size_t page_bytes = 4096;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

/// Starts to fetch memory that this core will read.
inline void prefetch_to_read(const std::byte* data, std::size_t bytes) noexcept {
  for (std::size_t at = 0; at < bytes; at += line_bytes) __builtin_prefetch(data + at);
}

/// Starts to take a line from all other caches, so that a later store need not wait for that.
inline void prefetch_to_write(const void* line) noexcept {
#if defined(__x86_64__)
  // The builtin gives this instruction only with -mprfchw. CPUs that lack it ignore it.
  asm volatile("prefetchw %0" : : "m"(*static_cast<const char*>(line)));
#else
  __builtin_prefetch(line, 1);
#endif
}

/// Collectives report each access to memory that ranks may share. Only the program that counts
/// their traffic, benchmarks/shm_traffic, compiles these calls in.
#ifdef COHORT_SHM_COUNTS_ACCESSES
void count_access(const void* data, std::size_t bytes) noexcept;
#else
inline void count_access(const void* /*data*/, std::size_t /*bytes*/) noexcept {}
#endif

}  // namespace cohort::shm
