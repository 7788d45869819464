// The Coordinator's decisions, as a pure state machine. Every rank runs a copy and feeds it the
// same inputs, so all copies decide alike and no rank is a master. It has no clock, thread or
// transport.
//
// Each name that a rank has reported owns a slot in a cache. A round starts with a bitwise AND of
// the slots that are pending on each rank, which is all that the steady state needs. If a rank has
// a new name, a stall or a change of state, all ranks then gather their reports. What a rank has
// reported is remembered until it has run, so a report holds only what is new.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "cohort/error.hpp"
#include "cohort/types.hpp"

namespace cohort::detail {

/// The arguments of a named operation, which must be the same on all ranks.
struct TensorSignature {
  Operation operation = Operation::all_reduce;
  DataType type = DataType::byte;
  Op op = Op::sum;
  bool on_device = false;
  int root = 0;
  std::uint64_t count = 0;  ///< 0 for all_gather_v, whose counts may differ.
  double prescale = 1;
  double postscale = 1;

  friend auto operator<=>(const TensorSignature&, const TensorSignature&) = default;
};

struct NamedCall {
  std::string name;
  TensorSignature signature;
  auto fields() { return std::tie(name, signature); }
};

/// How a rank takes part in the rounds.
enum class RankState : std::uint8_t {
  active,
  joined,   ///< It has run out of data, and takes part in whatever the others submit.
  leaving,  ///< It submits nothing more, and stays only for what it has pending.
};

/// What one rank has pending and has not reported before.
struct Report {
  std::vector<std::uint32_t> cached{};  ///< The slots of the calls that the cache holds.
  std::vector<NamedCall> uncached{};
  RankState state = RankState::active;
  auto fields() { return std::tie(cached, uncached, state); }
};

/// The slots to run in this round, in order. The slots of a batch are fused into one call.
using Batches = std::vector<std::vector<std::uint32_t>>;

/// What a round has decided.
struct Resolution {
  Batches batches;
  bool renumbered = false;  ///< The slots have new numbers, so earlier ones are invalid.
  /// Empty until all ranks have joined. Then, those that did so in this round.
  std::vector<int> last_to_join{};
};

/// Some ranks wait for a name that a leaving rank has not submitted.
class RankLeftEarly : public PeerError {
 public:
  using PeerError::PeerError;
};

class Negotiator {
 public:
  static constexpr std::size_t default_capacity = 8192;

  /// `world_ranks` names the ranks in messages. Once most names in the cache, and more than
  /// `capacity`, are pending nowhere, it drops those and renumbers the others.
  Negotiator(std::vector<int> world_ranks, std::size_t fusion_bytes,
             std::size_t capacity = default_capacity)
      : world_ranks_(std::move(world_ranks)), fusion_bytes_(fusion_bytes), capacity_(capacity) {}

  /// The slot that holds exactly this call. Only `resolve` changes the answer.
  [[nodiscard]] std::optional<std::uint32_t> find(const NamedCall& call) const;
  [[nodiscard]] const NamedCall& at(std::uint32_t slot) const { return slots_[slot].call; }
  [[nodiscard]] std::size_t slot_count() const { return slots_.size(); }
  [[nodiscard]] std::size_t fusion_bytes() const { return fusion_bytes_; }

  /// The ranks that have not joined.
  [[nodiscard]] int active_count() const;

  [[nodiscard]] bool has_leaving_rank() const { return !leaving_.empty(); }

  /// Whether some ranks have reported the slot, and others are missing.
  [[nodiscard]] bool is_waiting(std::uint32_t slot) const {
    return !slots_[slot].submitters.empty();
  }
  /// For a waiting slot: the world ranks that it waits for, and the lowest rank that has it.
  [[nodiscard]] std::vector<int> missing_ranks(std::uint32_t slot) const;
  [[nodiscard]] int first_submitter(std::uint32_t slot) const { return slots_[slot].submitters[0]; }

  /// Ends a round without reports. `ready` are the slots that all active ranks have pending. Throws
  /// `MismatchError` for an operation that needs a rank that has joined.
  [[nodiscard]] Batches agree(const std::vector<std::uint32_t>& ready);

  /// Ends a round with one report per rank. Throws `MismatchError` also if they differ under one
  /// name, and `RankLeftEarly`.
  [[nodiscard]] Resolution resolve(const std::vector<Report>& reports);

 private:
  struct Slot {
    NamedCall call;
    std::vector<int> submitters{};  ///< Those that have reported it since it last ran, ascending.
  };

  std::vector<std::uint32_t> note_submissions(const std::vector<Report>& reports);
  void note_submission(std::uint32_t slot, int rank);
  void forget_idle_names();
  void refuse_if_it_needs_a_joined_rank(const NamedCall& call) const;
  void refuse_if_it_needs_a_leaving_rank(const Slot& slot) const;

  std::vector<int> world_ranks_;
  std::size_t fusion_bytes_;
  std::size_t capacity_;
  std::vector<Slot> slots_;
  std::unordered_map<std::string, std::uint32_t> slot_of_;
  std::size_t waiting_count_ = 0;
  std::vector<int> joined_;  // These two are ascending.
  std::vector<int> leaving_;
};

}  // namespace cohort::detail
