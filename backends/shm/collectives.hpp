// The collectives of the shm backend. Data goes through `Slots`, except that buffers from
// `allocate` are shared already, so other ranks access them directly, and that large blocks may be
// lent.
#pragma once

#include <span>
#include <vector>

#include "backends/shm/byte_range.hpp"
#include "backends/shm/copying.hpp"
#include "backends/shm/loans.hpp"
#include "backends/shm/slots.hpp"

namespace cohort::shm {

/// All public methods are collective, and take even and uneven calls alike. They throw as
/// `Slots::step` does.
class Collectives {
 public:
  static constexpr int everyone = -1;  ///< As a root: every rank has that role.

  /// Borrows the slots and the lender.
  Collectives(const Host& host, Slots& slots, const Lender& lender)
      : host_(host),
        rank_(host.rank()),
        size_(host.world_size()),
        chunk_bytes_(Slots::chunk_bytes_for(size_)),
        sharing_threshold_(std::max<std::size_t>(4 << 10, size_ * std::size_t{256})),
        slots_(slots),
        lender_(lender),
        result_writer_(size_),
        inputs_(size_),
        outputs_(size_) {}

  // These two are in reductions.cpp.
  void reduce_to(const Call& call, int root);
  void reduce_scatter(const Call& call);

  // These are in movements.cpp.
  void broadcast(const Call& call);
  void gather_to(const Call& call, int root);
  /// For `everyone`, it is an all_to_all.
  void scatter_from(const Call& call, int root);

 private:
  void reduce_whole(const Call& call, bool wants_result);
  void reduce_on_leader(const Call& call, bool wants_result);
  void reduce_in_slices(const Call& call, bool wants_result);
  void reduce_shared_buffers(const Call& call, int root);
  void combine(const Call& call, std::span<void* const> outputs, std::size_t bytes);
  void combine_into_result(const Call& call, Bytes result);

  void gather_on_leader(const Call& call);

  // These are in borrowing.cpp.
  [[nodiscard]] bool suits_loans(const Call& call) const noexcept;
  bool exchange_by_loans(const Call& call);
  void take_timed(const std::byte* from, Bytes to, std::size_t whole);

  // The rest is in collectives.cpp.

  bool locate_shared_buffers(const Call& call, bool with_output) {
    return call.block_count() * size_of(call.input().type()) >= sharing_threshold_ &&
           vote_on_shared_buffers(call, with_output);
  }
  bool vote_on_shared_buffers(const Call& call, bool with_output);
  [[nodiscard]] std::byte* shared_input(int rank) const;
  [[nodiscard]] std::byte* shared_output(int rank) const;

  [[nodiscard]] std::size_t section_bytes(std::size_t block_bytes) const;
  void fill_sections(const Call& call, std::byte* outbox, std::size_t first, std::size_t section);
  [[nodiscard]] const std::byte* section_from(int source, std::size_t section) const;

  void put(ConstBytes from, std::byte* to) { writer_.copy(to, from.data, from.size); }
  // These two write a part of a result of `whole` bytes, from another rank's data or this rank's.
  void take(const std::byte* from, Bytes to, std::size_t whole) {
    result_writer_.copy_shared(to.data, from, to.size, whole);
  }
  void keep(const std::byte* from, Bytes to, std::size_t whole) {
    result_writer_.copy_own(to.data, from, to.size, whole);
  }

  // Fills the outbox and takes a step. A vote in that step means that some rank was still in
  // `locate_shared_buffers` or `exchange_by_loans` and sent no data, so the step is repeated.
  template <class Fill, class Action = void (*)()>
  void fill_and_step(std::size_t bytes, const Fill& fill, const Action& as_leader = [] {}) {
    do {
      fill(slots_.outbox(bytes));
    } while (slots_.step(bytes, false, as_leader) != Slots::Votes::none);
  }

  Host host_;
  int rank_;
  int size_;
  std::size_t chunk_bytes_;
  /// Below this, copying through the slots is faster than a second step and reading the locations
  /// of shared buffers.
  std::size_t sharing_threshold_;
  Slots& slots_;
  const Lender& lender_;
  LoanChoice loan_choice_;
  unsigned calls_that_suit_loans_ = 0;
  SharedWriter writer_;
  ResultWriter result_writer_;
  std::byte* shared_base_ = nullptr;  ///< The segment that `locate_shared_buffers` has found.
  std::vector<const void*> inputs_;   ///< The operands of `combine`, in rank order.
  std::vector<void*> outputs_;
};

}  // namespace cohort::shm
