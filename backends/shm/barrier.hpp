// The barrier with which collectives advance in steps. On the way it compares the ranks'
// signatures, counts votes, and carries a small payload for each rank.
//
// A rank arrives by storing the step's number in its header. Up to `radix` ranks simply read each
// other's headers. More would touch a number of cache lines that grows with the square of the
// ranks, so they form a tree: a rank arrives once its children have, and all read the header of
// rank 0, the root. Each rank alternates between two headers, so it can fill one while slower ranks
// still read the other.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "backends/shm/event_count.hpp"
#include "cohort/dist_model.hpp"

namespace cohort::shm {

/// One rank's view of the barrier.
class Barrier {
 public:
  static constexpr int radix = 8;
  /// The first 32 bytes of a payload are in the cache line of the step's number.
  static constexpr std::size_t payload_limit = 32 + 1728;

  /// How the ranks have voted in a step. They agree only if their payloads begin with the same
  /// eight bytes, too.
  enum class Votes : std::uint8_t { none, some, agreed };

  struct alignas(line_pair_bytes) Header {
    std::atomic<std::uint32_t> step;
    std::uint32_t findings;  ///< About this rank and those below it in the tree.
    cohort_signature signature;
    std::array<std::byte, payload_limit> payload;
  };

  /// A rank's part of the shared memory, which is zero at first.
  struct Place {
    EventCount child_arrived;
    EventCount all_arrived;  ///< Only rank 0's is used.
    std::array<Header, 2> headers;
  };

  /// Borrows `wait_state`, and the places of all ranks, which lie `stride` bytes apart.
  Barrier(Place* first, std::size_t stride, int rank, int ranks, const WaitState& wait_state)
      : places_(reinterpret_cast<std::byte*>(first)),
        stride_(stride),
        rank_(rank),
        ranks_(ranks),
        wait_state_(wait_state) {}

  [[nodiscard]] bool is_tree() const noexcept { return ranks_ > radix; }

  /// The next step compares this signature, unless it is null.
  void compare_next(const cohort_signature* signature) noexcept { signature_ = signature; }

  /// Where this rank writes its payload for the next step.
  [[nodiscard]] std::byte* next_payload() const noexcept {
    return header(rank_, step_ + 1).payload.data();
  }
  /// The payload of `rank` in the last step.
  [[nodiscard]] std::byte* payload(int rank) const noexcept {
    return header(rank, step_).payload.data();
  }

  /// Begins a step. In a tree, rank 0 calls `on_all_arrived` before it lets the others go on,
  /// unless a rank has voted or the signatures differ. Throws `std::runtime_error` after an abort.
  template <class Action>
  [[gnu::always_inline]] void arrive(bool vote, const Action& on_all_arrived) {
    wait_state_.throw_if_aborted();
    Header& ours = header(rank_, ++step_);
    count_access(&ours, line_bytes);
    findings_ = vote ? has_voted : has_abstained;
    if (is_tree()) [[unlikely]] {
      await_children();
      if (rank_ == 0 && findings_ == has_abstained) on_all_arrived();
    }
    if (signature_ != nullptr) ours.signature = *signature_;
    ours.findings = findings_;
    ours.step.store(step_, std::memory_order_release);
    if (is_tree()) (rank_ == 0 ? place(0).all_arrived : place(parent()).child_arrived).notify_all();
  }

  /// Ends the step, once all ranks have arrived. Throws `SignatureMismatch` if the ranks'
  /// signatures differ, and `std::runtime_error` after an abort.
  [[gnu::always_inline]] Votes await_all() {
    if (!is_tree()) [[likely]] {
      await_each_other();
    } else if (rank_ != 0) {
      const Header& root = header(0, step_);
      count_access(&root, line_bytes);
      place(0).all_arrived.wait(wait_state_, [&] { return has_arrived(root); });
      findings_ = root.findings;
    }
    signature_ = nullptr;
    if ((findings_ & has_other_signature) != 0) throw SignatureMismatch();
    return findings_ == has_abstained ? Votes::none
           : findings_ == has_voted   ? Votes::agreed
                                      : Votes::some;
  }

  /// Wakes this rank if it sleeps in a step, so that it notices an abort.
  void wake() noexcept {
    place(0).all_arrived.notify_all();
    place(rank_).child_arrived.notify_all();
  }

 private:
  // The bits of `findings`. Each says that it holds for at least one rank.
  static constexpr std::uint32_t has_voted = 1;
  static constexpr std::uint32_t has_abstained = 2;  // Or has voted with another payload.
  static constexpr std::uint32_t has_other_signature = 4;

  [[nodiscard]] Place& place(int rank) const noexcept {
    return *reinterpret_cast<Place*>(places_ + (rank * stride_));
  }
  [[nodiscard]] Header& header(int rank, std::uint32_t step) const noexcept {
    return place(rank).headers[step & 1U];
  }
  static const std::byte* bytes_of(const Header& header) noexcept {
    return reinterpret_cast<const std::byte*>(&header);
  }
  [[nodiscard]] bool has_arrived(const Header& theirs) const noexcept {
    return theirs.step.load(std::memory_order_acquire) == step_;
  }

  void add_findings(const Header& theirs) noexcept {
    count_access(&theirs, line_bytes);
    if ((findings_ & theirs.findings & has_voted) != 0 &&
        std::memcmp(theirs.payload.data(), payload(rank_), sizeof(std::uint64_t)) != 0) {
      findings_ |= has_abstained;
    }
    findings_ |= theirs.findings;
    if (signature_ != nullptr &&
        std::memcmp(&theirs.signature, signature_, sizeof *signature_) != 0)
      findings_ |= has_other_signature;
  }

  void await_each_other() {
    EventCount& event = place(0).all_arrived;
    for (int other = 1; other < ranks_ && ranks_ > 2; ++other)
      prefetch_to_read(bytes_of(header(other, step_)), line_bytes);
    for (int other = 0; other < ranks_; ++other) {
      if (other == rank_) continue;
      const Header& theirs = header(other, step_);
      event.wait(wait_state_, [&] { return has_arrived(theirs); });
      add_findings(theirs);
    }
    // One notification after the waits is enough: sleepers can go on only once all ranks have
    // arrived, and the last rank to arrive never sleeps.
    event.notify_all();
  }

  // Written in the base `radix`, a child's rank is its parent's with one of the zeros at the end
  // replaced. So neighbouring ranks, which tend to share a cache, meet first.
  [[gnu::noinline]] void await_children() {
    for (int unit = 1; unit < ranks_ && rank_ % (unit * radix) == 0; unit *= radix) {
      const int end = std::min(rank_ + (unit * radix), ranks_);
      for (int child = rank_ + unit; child < end; child += unit)
        prefetch_to_read(bytes_of(header(child, step_)), line_bytes);
      for (int child = rank_ + unit; child < end; child += unit) {
        const Header& theirs = header(child, step_);
        place(rank_).child_arrived.wait(wait_state_, [&] { return has_arrived(theirs); });
        add_findings(theirs);
      }
    }
  }

  [[nodiscard]] int parent() const noexcept {
    int unit = radix;
    while (rank_ % unit == 0) unit *= radix;
    return rank_ - (rank_ % unit);
  }

  std::byte* places_;
  std::size_t stride_;
  int rank_;
  int ranks_;
  const WaitState& wait_state_;
  std::uint32_t step_ = 0;
  std::uint32_t findings_ = 0;
  const cohort_signature* signature_ = nullptr;
};

}  // namespace cohort::shm
