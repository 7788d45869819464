// The methods of Collectives with which ranks copy their blocks straight from each other's inputs.
#include <functional>

#include "backends/shm/collectives.hpp"

namespace cohort::shm {
namespace {

// The payloads of the two steps.
struct Offer {
  std::uint64_t purpose = 1;  // It keeps the vote from agreeing with one on shared buffers.
  Loan loan{};
};
struct Outcome {
  bool is_copied = true;
  bool is_slow = false;
};

bool overlap(ConstBytes in, Bytes out) {
  return std::less()(in.data, out.data + out.size) && std::less()(out.data, in.data + in.size);
}

}  // namespace

// Among more ranks, an all_gather's one copy into a slot serves several readers.
bool Collectives::suits_loans(const Call& call) const noexcept {
  const int operation = call.raw().operation;
  return Loan::suits(call.block_count() * 2) && size_ > 1 &&
         (operation == COHORT_ALL_TO_ALL || (operation == COHORT_ALL_GATHER && size_ == 2));
}

// Returns whether it has done the call. Every rank's choice gets the same verdicts and counts the
// same bytes, so the vote fails only if the ranks' buffers are of different kinds.
bool Collectives::exchange_by_loans(const Call& call) {
  // The slots get two calls in every so many, which keeps their time up to date.
  constexpr unsigned period = 16;
  if (calls_that_suit_loans_++ % period < 2 || !loan_choice_.wants_loans()) return false;
  const ConstBytes in = bytes_of(call.input());
  const Bytes out = bytes_of(call.output());
  const std::size_t block = call.block_count();
  const bool is_all_to_all = call.raw().operation == COHORT_ALL_TO_ALL;
  if (is_all_to_all && overlap(in, out)) return false;

  const Offer offer{.loan = lender_.lend(in.data)};
  if (slots_.step_with(offer, true) != Slots::Votes::agreed) return false;

  const std::size_t own = is_all_to_all ? rank_ * block : 0;
  keep(in.data + own, out.part(rank_ * block, block), out.size);
  Outcome ours;
  const Stopwatch stopwatch;
  for (int distance = 1; distance < size_ && ours.is_copied; ++distance) {
    const int source = (rank_ + distance) % size_;
    Loan loan = slots_.value_from<Offer>(source).loan;
    loan.data += own;
    ours.is_copied = copy_loan(loan, out.part(source * block, block));
  }
  ours.is_slow = loan_choice_.is_slow(block * (size_ - 1), stopwatch.seconds());

  // No rank may return while its input is in use.
  slots_.step_with(ours, false);
  Outcome all;
  for (int rank = 0; rank < size_; ++rank) {
    const auto theirs = slots_.value_from<Outcome>(rank);
    all = {all.is_copied && theirs.is_copied, all.is_slow || theirs.is_slow};
  }
  all.is_copied ? loan_choice_.add_loan(all.is_slow) : loan_choice_.give_up();
  return all.is_copied;
}

void Collectives::take_timed(const std::byte* from, Bytes to, std::size_t whole) {
  const Stopwatch stopwatch;
  take(from, to, whole);
  loan_choice_.add_shared_copy(to.size, stopwatch.seconds());
}

}  // namespace cohort::shm
