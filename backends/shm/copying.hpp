// Copies into shared memory and out of it, by whichever method is fastest at present.
//
// That depends on the CPU, and on whether the other rank's core shares a cache with this one. The
// latter can change at any time, in a virtual machine even without the guest's knowledge. So each
// rank keeps timing the methods, on the data that it has to copy anyway.
#pragma once

#include <array>
#include <chrono>

#include "backends/shm/cache.hpp"
#include "backends/shm/copy_methods.hpp"

namespace cohort::shm {

/// It starts when it is made.
class Stopwatch {
 public:
  [[nodiscard]] float seconds() const noexcept {
    return std::chrono::duration<float>(std::chrono::steady_clock::now() - start_).count();
  }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

/// Updates a running average of times, which is 0 before the first.
void add_to_average(float& average, float time) noexcept;

/// Picks how to write shared memory. A cached store first fetches its line from the core that
/// read it last, and the other two methods do not. In a trial, each copies an equal part.
class WriteChoice {
 public:
  using Methods = std::array<CopyMethod, 3>;
  using Times = std::array<float, 3>;

  /// It begins with `cached`, the method with cached stores.
  explicit WriteChoice(CopyMethod cached)
      : methods_{cached, CopyMethod::string, CopyMethod::non_temporal} {}

  [[nodiscard]] const Methods& methods() const noexcept { return methods_; }
  [[nodiscard]] CopyMethod best() const noexcept { return methods_[best_]; }
  /// Counts a copy, and returns whether it should begin with a trial.
  bool is_trial_due() noexcept { return copies_until_trial_-- == 0; }
  void add_trial(const Times& times) noexcept;

 private:
  Methods methods_;
  std::size_t best_ = 0;
  std::size_t last_winner_ = 0;
  int copies_until_trial_ = 2;  // The first copies include page faults.
  int interval_ = 2;
};

/// Picks how to read shared memory. The two methods differ by only a fifth, and each needs a whole
/// copy to get going. So it keeps averages, for which they take turns at every seventh copy.
class ReadChoice {
 public:
  struct Turn {
    CopyMethod method;
    bool is_timed;
  };

  [[nodiscard]] CopyMethod best() const noexcept {
    return prefetching_ < ordinary_ ? CopyMethod::prefetching : CopyMethod::ordinary;
  }
  Turn next() noexcept;
  void add_time(CopyMethod method, float seconds_per_byte) noexcept;

 private:
  unsigned copies_ = 0;
  float ordinary_ = 0;
  float prefetching_ = 0;
};

/// Copies into shared memory for one set of readers. One thread at a time may use it.
class SharedWriter {
 public:
  void copy(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
    count_access(to, bytes);
    bytes < least_tuned_bytes ? copy_bytes(to, from, bytes) : copy_tuned(to, from, bytes);
  }

 private:
  // Smaller copies fit in the store buffer, and are best made with ordinary stores.
  static constexpr std::size_t least_tuned_bytes = 2 << 10;

  void copy_tuned(std::byte* to, const std::byte* from, std::size_t bytes) noexcept;

  // A small copy has to wait for its last store, and a large one needs bandwidth.
  WriteChoice for_small_{CopyMethod::ordinary};
  WriteChoice for_large_{CopyMethod::prefetching};
};

/// Copies parts of a call's result. One thread at a time may use it.
class ResultWriter {
 public:
  explicit ResultWriter(int ranks);

  /// Whether a result of this size would leave the last-level cache before the caller reads it. It
  /// is then written past the caches.
  [[nodiscard]] bool exceeds_cache(std::size_t result_bytes) const noexcept {
    return result_bytes >= least_uncached_bytes_;
  }

  /// From memory that another rank has written.
  void copy_shared(std::byte* to, const std::byte* from, std::size_t bytes,
                   std::size_t result_bytes) noexcept {
    count_access(from, bytes);
    bytes < least_tuned_bytes ? copy_bytes(to, from, bytes)
                              : copy_tuned(to, from, bytes, result_bytes);
  }

  /// From this rank's own input, unless the call is in place.
  void copy_own(std::byte* to, const std::byte* from, std::size_t bytes,
                std::size_t result_bytes) const noexcept {
    if (from == to) return;
    if (exceeds_cache(result_bytes)) return copy_with(CopyMethod::non_temporal, to, from, bytes);
    bytes < least_tuned_bytes ? copy_bytes(to, from, bytes)
                              : copy_with(choice_.best(), to, from, bytes);
  }

 private:
  // A smaller copy ends before prefetching has got ahead.
  static constexpr std::size_t least_tuned_bytes = 16 << 10;

  void copy_tuned(std::byte* to, const std::byte* from, std::size_t bytes,
                  std::size_t result_bytes) noexcept;

  std::size_t least_uncached_bytes_;
  ReadChoice choice_;
};

}  // namespace cohort::shm
