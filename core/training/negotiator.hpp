// The Coordinator's decisions, as a pure state machine. Every rank runs a copy and feeds it the
// same inputs, so all copies decide alike and no rank is a master. It has no clock, thread or
// transport.
//
// Each name that a rank has announced owns a slot in a cache. A round starts with a bitwise AND of
// the slots that are pending on each rank, which is all that the steady state needs. If a rank has
// more to say, the ranks then gather their reports.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cohort/codec.hpp"
#include "cohort/types.hpp"

namespace cohort::detail {

/// What the ranks must agree on under one name.
struct Form {
  Operation operation = Operation::all_reduce;
  DataType type = DataType::byte;
  Op op = Op::sum;
  bool on_device = false;
  int root = 0;
  std::uint64_t count = 0;  ///< 0 for all_gather_v, whose counts may differ.
  double prescale = 1;
  double postscale = 1;

  friend bool operator==(const Form&, const Form&) = default;
};

struct NamedCall {
  std::string name;
  Form form;
};

/// All that one rank has pending.
struct Report {
  std::vector<std::uint32_t> cached;  ///< The slots of the requests that the cache holds.
  std::vector<NamedCall> fresh;
  std::optional<double> joined_for;  ///< The seconds since it joined, if it has.
};

/// The slots to run in this round, in order. The slots of a batch are fused into one call.
using Batches = std::vector<std::vector<std::uint32_t>>;

/// A slot that some ranks have pending, but not all.
struct Absence {
  int first_present = 0;     ///< The rank that speaks for those that wait.
  std::vector<int> missing;  ///< World ranks.
};

struct Resolution {
  Batches batches;
  std::unordered_map<std::uint32_t, Absence> waiting;
  std::optional<int> last_to_join;  ///< Set once all have joined.
};

class Negotiator {
 public:
  /// A tensor above this size gains less from sharing a call than it loses by being copied.
  static constexpr std::size_t largest_fused_bytes = 1U << 20U;

  /// `world_ranks` names the ranks in messages. Once the cache holds more than `capacity` names, it
  /// starts again from those that are pending.
  Negotiator(std::vector<int> world_ranks, std::size_t fusion_bytes, std::size_t capacity = 8192);

  /// The slot that holds exactly this request. Only `resolve` changes the answer.
  [[nodiscard]] std::optional<std::uint32_t> find(const NamedCall& request) const;
  [[nodiscard]] const NamedCall& at(std::uint32_t slot) const { return slots_[slot]; }
  [[nodiscard]] std::size_t slot_count() const { return slots_.size(); }
  [[nodiscard]] std::size_t fusion_bytes() const { return fusion_bytes_; }

  /// The ranks that have not joined.
  [[nodiscard]] int active_count() const;

  /// A round without reports. `ready` has a bit for each slot that all active ranks have pending.
  /// Throws `MismatchError` for an operation that needs a rank that has joined.
  [[nodiscard]] Batches agree(std::span<const std::uint64_t> ready) const;

  /// A round with one report per rank. Throws `MismatchError` also if they differ under one name.
  [[nodiscard]] Resolution resolve(const std::vector<Report>& reports);

 private:
  [[nodiscard]] Batches fuse(const std::vector<std::uint32_t>& ready) const;
  void require_runnable(const NamedCall& request) const;
  std::uint32_t remember(const NamedCall& request);

  std::vector<int> world_ranks_;
  std::size_t fusion_bytes_;
  std::size_t capacity_;
  std::vector<NamedCall> slots_;
  std::unordered_map<std::string, std::uint32_t> slot_of_;
  std::vector<int> joined_;
};

}  // namespace cohort::detail

template <>
struct cohort::Codec<cohort::detail::NamedCall> {
  static void encode(Encoder& out, const detail::NamedCall& r) { out.put(r.name, r.form); }
  static detail::NamedCall decode(Decoder& in) {
    return {in.get<std::string>(), in.get<detail::Form>()};
  }
};

template <>
struct cohort::Codec<cohort::detail::Report> {
  static void encode(Encoder& out, const detail::Report& r) {
    out.put(r.cached, r.fresh, r.joined_for.value_or(-1));
  }
  static detail::Report decode(Decoder& in) {
    detail::Report report{in.get<std::vector<std::uint32_t>>(),
                          in.get<std::vector<detail::NamedCall>>(), std::nullopt};
    if (const auto seconds = in.get<double>(); seconds >= 0) report.joined_for = seconds;
    return report;
  }
};
