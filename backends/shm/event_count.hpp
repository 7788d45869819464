// Lets a rank wait for a change that another process makes in shared memory. The waiter spins, then
// yields, and then sleeps on a futex.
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

#include "backends/shm/cache.hpp"

namespace cohort::shm {

/// What all waits of one rank on one communicator depend on. It is private to the process.
struct WaitState {
  bool oversubscribed = false;        ///< Spinning would keep the awaited rank off the CPU.
  std::atomic<bool> aborted = false;  ///< Set by another thread, to end the waits.

  void throw_if_aborted() const {
    if (aborted.load(std::memory_order_relaxed)) throw std::runtime_error("aborted");
  }
};

/// A condition variable without a mutex. It lives in zeroed shared memory and is never constructed.
/// Unless a waiter sleeps, nobody writes to it, so it causes no cache traffic.
class alignas(line_pair_bytes) EventCount {
 public:
  /// Wakes the sleeping waiters. Call it after a store that may make their condition true.
  void notify_all() noexcept {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    std::uint32_t seen = word_.load(std::memory_order_relaxed);
    if ((seen & sleeper_bit) != 0 && word_.compare_exchange_strong(seen, seen + 1)) {
      ::syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
    }
  }

  /// Returns once `ready()` is true. Throws `std::runtime_error` if the rank is aborted first.
  template <class Ready>
  void wait(const WaitState& wait_state, const Ready& ready) {
    for (int spins = wait_state.oversubscribed ? 1 : spin_limit; spins != 0; --spins) {
      if (ready()) return;
      pause_cpu();
    }
    yield_then_sleep(wait_state, ready);
  }

 private:
  static constexpr std::uint32_t sleeper_bit = 1;
  static constexpr int spin_limit = 400;  // So many spins take a few microseconds.

  template <class Ready>
  [[gnu::noinline]] void yield_then_sleep(const WaitState& wait_state, const Ready& ready) {
    // Waking from a sleep takes tens of microseconds, which is negligible only after a much longer
    // wait. So the first millisecond is spent yielding.
    using Clock = std::chrono::steady_clock;
    const auto stop_yielding = Clock::now() + std::chrono::milliseconds(1);
    do {
      ::sched_yield();
      if (ready()) return;
    } while (Clock::now() < stop_yielding);

    // A notifier has no fence between its store and its reading of `sleeper_bit`, since that would
    // stall every call until the store has reached the other core. So it can miss a bit that is set
    // within those nanoseconds, and the first sleep after setting the bit is short. The timeout of
    // the later ones is for a notifier that has died.
    while (true) {
      const std::uint32_t seen = word_.fetch_or(sleeper_bit) | sleeper_bit;
      for (long limit_ns = 2'000'000; word_.load() == seen; limit_ns = 200'000'000) {
        if (ready()) return;
        wait_state.throw_if_aborted();
        const timespec limit{0, limit_ns};
        ::syscall(SYS_futex, &word_, FUTEX_WAIT, seen, &limit, nullptr, 0);
      }
      if (ready()) return;
    }
  }

  static void pause_cpu() noexcept {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }

  std::atomic<std::uint32_t> word_;  // Bit 0 is `sleeper_bit`, and the others count wake-ups.
};

}  // namespace cohort::shm
