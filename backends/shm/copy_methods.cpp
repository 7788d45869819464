#include "backends/shm/copy_methods.hpp"

#include <algorithm>

#include "backends/shm/cache.hpp"

#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define COHORT_SHM_HAS_X86_METHODS  // The sanitizers would not see their accesses.
#include <emmintrin.h>
#endif

namespace cohort::shm {
namespace {

// Calls `copy_line` for each whole cache line of the destination. It prefetches the source, and the
// destination too if the stores go to the cache.
template <bool is_cached, class CopyLine>
[[gnu::always_inline]] inline void copy_lines(std::byte* to, const std::byte* from,
                                              std::size_t bytes, const CopyLine& copy_line) {
  constexpr std::size_t lead = 4096;
  std::size_t at = std::min(bytes, -reinterpret_cast<std::uintptr_t>(to) % line_bytes);
  prefetch_to_read(from, std::min(bytes, lead));
  copy_bytes(to, from, at);
  for (; at + lead < bytes; at += line_bytes) {
    __builtin_prefetch(from + at + lead);
    if (is_cached) prefetch_to_write(to + at + (lead / 2));
    copy_line(to + at, from + at);
  }
  for (; at + line_bytes <= bytes; at += line_bytes) copy_line(to + at, from + at);
  copy_bytes(to + at, from + at, bytes - at);
}

// It uses the widest vectors of the function that it is inlined into.
struct CopyAsVector {
  [[gnu::always_inline]] void operator()(std::byte* to, const std::byte* from) const {
    using Line [[gnu::vector_size(line_bytes), gnu::aligned(1), gnu::may_alias]] = std::uint64_t;
    *reinterpret_cast<Line*>(to) = *reinterpret_cast<const Line*>(from);
  }
};

#ifdef COHORT_SHM_HAS_X86_METHODS

void copy_by_string(std::byte* to, const std::byte* from, std::size_t bytes) {
  asm volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(bytes) : : "memory");
}

void copy_past_caches(std::byte* to, const std::byte* from, std::size_t bytes) {
  copy_lines<false>(to, from, bytes, [](std::byte* line, const std::byte* source) {
    for (int i = 0; i < 4; ++i) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(line) + i,
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(source) + i));
    }
  });
  _mm_sfence();
}

[[gnu::target("avx512f")]] void copy_with_avx512(std::byte* to, const std::byte* from,
                                                 std::size_t bytes) {
  copy_lines<true>(to, from, bytes, CopyAsVector());
}

#endif

}  // namespace

void copy_with(CopyMethod method, std::byte* to, const std::byte* from,
               std::size_t bytes) noexcept {
#ifdef COHORT_SHM_HAS_X86_METHODS
  if (method == CopyMethod::string) return copy_by_string(to, from, bytes);
  if (method == CopyMethod::non_temporal) return copy_past_caches(to, from, bytes);
  if (method == CopyMethod::prefetching && __builtin_cpu_supports("avx512f"))
    return copy_with_avx512(to, from, bytes);
#endif
  method == CopyMethod::prefetching ? copy_lines<true>(to, from, bytes, CopyAsVector())
                                    : copy_bytes(to, from, bytes);
}

}  // namespace cohort::shm
