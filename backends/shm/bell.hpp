// Waiting for another process: spin, then yield, then sleep in the kernel.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <stdexcept>

namespace cohort::shm {

/// Two cache lines, since CPUs fetch them in pairs.
inline constexpr std::size_t line_bytes = 128;

/// How one rank waits.
struct Patience {
  bool crowded = false;  ///< Whoever is awaited may need this very CPU.
  std::atomic<bool> aborted = false;
};

/// Lives in shared memory, and starts as zeroes. It is written only when somebody sleeps.
class alignas(line_bytes) Bell {
 public:
  /// Call it after a change that sleepers wait for.
  void ring() noexcept {
    fence();
    std::uint32_t seen = word_.load(std::memory_order_relaxed);
    if ((seen & sleeping) != 0 && word_.compare_exchange_strong(seen, seen + 1)) {
      ::syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
  }

  /// Returns once `ready()` is true. Throws if the rank is aborted first.
  template <class Ready>
  void wait(const Patience& patience, const Ready& ready) {
    for (int spins = patience.crowded ? 1 : spin_limit; spins != 0; --spins) {
      if (ready()) return;
      relax();
    }
    wait_longer(patience, ready);
  }

 private:
  static constexpr std::uint32_t sleeping = 1;
  static constexpr int spin_limit = 400;  // Some microseconds.

  template <class Ready>
  [[gnu::noinline]] void wait_longer(const Patience& patience, const Ready& ready) {
    // Waking takes tens of microseconds, which is little only after a much longer wait.
    using Clock = std::chrono::steady_clock;
    const auto stop_yielding = Clock::now() + std::chrono::milliseconds(1);
    do {
      ::sched_yield();
      if (ready()) return;
    } while (Clock::now() < stop_yielding);

    while (true) {
      const std::uint32_t seen = word_.fetch_or(sleeping) | sleeping;
      fence();
      if (ready()) return;
      if (patience.aborted.load(std::memory_order_relaxed)) throw std::runtime_error("aborted");
      // The limit only matters if the ringer dies half-way.
      const timespec limit{0, 200'000'000};
      ::syscall(SYS_futex, &word_, FUTEX_WAIT, seen, &limit, nullptr, 0);
    }
  }

  // Of a ringer's store and a sleeper's flag, at least one must be seen by the other side.
  static void fence() noexcept {
#if defined(__SANITIZE_THREAD__)
    static std::atomic<int> stand_in;  // ThreadSanitizer has no fences.
    stand_in.fetch_add(0);
#else
    std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
  }

  static void relax() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  std::atomic<std::uint32_t> word_;
};

}  // namespace cohort::shm
