// Lets the receiver of a large message copy it straight from the sender's buffer, with
// process_vm_readv. The sender lends the buffer until the receiver has answered.
//
// That is one copy instead of two, but a slower one: it wins on some CPUs and loses badly on
// others. A system may also forbid it. So the receiver times its loans, and may refuse any.
#pragma once

#include <sys/types.h>

#include <atomic>
#include <cstdint>

#include "backends/shm/byte_range.hpp"

namespace cohort::shm {

/// Where a buffer lies. The addresses are the lender's.
struct Loan {
  /// Two copies are faster for a smaller buffer, which stays in the level 2 cache, and no slower
  /// for a larger one, since they can prefetch.
  static constexpr bool suits(std::size_t bytes) {
    return bytes >= (576 << 10) && bytes < (4 << 20);
  }

  pid_t process;
  const std::byte* data;
  const void* seal;
  std::uint64_t intact_seal;  ///< What `seal` points to for as long as the loan holds.
};

class Lender {
 public:
  Lender();
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender() { withdraw(); }

  [[nodiscard]] Loan lend(const std::byte* data) const noexcept;
  /// Voids all loans, past and future, so that their buffers may be reused. Any thread may call it.
  void withdraw() noexcept { seal_ = 0; }

 private:
  std::uint64_t intact_seal_;
  std::atomic<std::uint64_t> seal_;
};

/// Copies from a lender's buffer. It returns false, with anything in `to`, if the system forbids
/// that, if the loan was withdrawn before the copy ended, or if the process id means another
/// process here.
bool copy_loan(const Loan& loan, Bytes to) noexcept;

/// Decides whether a receiver wants loans, by comparing them with its copies from shared memory.
class LoanChoice {
 public:
  [[nodiscard]] bool wants_loans() const noexcept {
    return shared_seconds_per_byte_ != 0 && bytes_until_retry_ == 0;
  }

  void add_shared_copy(std::size_t bytes, float seconds) noexcept;
  /// Whether a loan that has taken so long was slower than two copies.
  [[nodiscard]] bool is_slow(std::size_t bytes, float seconds) const noexcept;
  void add_loan(bool was_slow) noexcept;
  void give_up() noexcept { bytes_until_retry_ = UINT64_MAX; }

 private:
  float shared_seconds_per_byte_ = 0;
  int losses_ = 0;  ///< A slow loan adds one, and a fast one halves it.
  std::uint64_t bytes_until_retry_ = 0;
};

}  // namespace cohort::shm
