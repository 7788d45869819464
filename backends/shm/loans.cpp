#include "backends/shm/loans.hpp"

#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <utility>

#include "backends/shm/copying.hpp"

namespace cohort::shm {

// No other process holds this time at the same address, not even a fork of the same parent.
Lender::Lender()
    : intact_seal_(std::chrono::steady_clock::now().time_since_epoch().count()),
      seal_(intact_seal_) {}

Loan Lender::lend(const std::byte* data) const noexcept {
  return {::getpid(), data, &seal_, intact_seal_};
}

// The kernel copies the parts in order, so an intact seal vouches for the data before it.
bool copy_loan(const Loan& loan, Bytes to) noexcept {
  std::uint64_t seal = 0;
  const std::array<iovec, 2> ours{{{to.data, to.size}, {&seal, sizeof seal}}};
  const std::array<iovec, 2> theirs{
      {{const_cast<std::byte*>(loan.data), to.size}, {const_cast<void*>(loan.seal), sizeof seal}}};
  const ssize_t copied =
      ::process_vm_readv(loan.process, ours.data(), ours.size(), theirs.data(), theirs.size(), 0);
  return std::cmp_equal(copied, to.size + sizeof seal) && seal == loan.intact_seal;
}

void LoanChoice::add_shared_copy(std::size_t bytes, float seconds) noexcept {
  add_to_average(shared_seconds_per_byte_, seconds / static_cast<float>(bytes));
  bytes_until_retry_ -= std::min<std::uint64_t>(bytes, bytes_until_retry_);
}

// A loan also saves the copy into shared memory, which is somewhat quicker than the one out.
bool LoanChoice::is_slow(std::size_t bytes, float seconds) const noexcept {
  constexpr float both_copies = 1.75F;
  return seconds > both_copies * shared_seconds_per_byte_ * static_cast<float>(bytes);
}

// One loss may be due to an interrupt. Each further one doubles the pause, from 16 MiB to 1 GiB.
void LoanChoice::add_loan(bool was_slow) noexcept {
  constexpr int most_losses = 8;
  if (!was_slow) {
    losses_ /= 2;
    return;
  }
  losses_ = std::min(losses_ + 1, most_losses);
  if (losses_ > 1) bytes_until_retry_ = std::uint64_t{4 << 20} << losses_;
}

}  // namespace cohort::shm
