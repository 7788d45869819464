// Random programs of operations, types, sizes, groups and async calls, checked against the plain
// model of cli/check.
#pragma once

#include <list>
#include <numeric>

#include "check/trial.hpp"
#include "cohort/cohort.hpp"

namespace cohort::test {

using check::Case;

// Each word decides one step, so that shrinking drops steps and keeps the others as they are.
using Program = std::vector<std::uint64_t>;

class Dice {
 public:
  explicit Dice(std::uint64_t word) : word_(word) {}
  std::size_t below(std::size_t limit) { return check::mix(word_, ++throws_) % limit; }

  template <class Enum>
  Enum up_to(Enum last) {
    return static_cast<Enum>(below(static_cast<std::size_t>(last) + 1));
  }

 private:
  std::uint64_t word_;
  std::uint64_t throws_ = 0;
};

inline Case random_case(Dice& dice, std::size_t ranks) {
  Case call{.operation = dice.up_to(Operation::send_recv), .type = dice.up_to(DataType::float64)};
  const std::size_t bytes = std::size_t{1} << dice.below(dice.below(8) == 0 ? 21 : 14);
  call.count = (bytes / size_of(call.type)) + dice.below(3);
  call.root = static_cast<int>(dice.below(ranks));
  call.form = dice.up_to(check::Form::in_place_on_odd_ranks);
  call.async = dice.below(2) == 0;
  if (dice.below(6) == 0) call.allocated = dice.up_to(check::Allocated::inputs);
  call.seed = dice.below(1U << 30U);
  if (!check::is_reduction(call.operation)) return call;

  if (call.type == DataType::byte) call.type = DataType::float32;
  call.reduction = dice.up_to(is_floating(call.type) ? Op::max : Op::bit_xor);
  if (call.operation == Operation::all_reduce) call.list = static_cast<int>(dice.below(4));
  const std::size_t twist = is_floating(call.type) ? dice.below(3) : 0;
  if (twist == 1) call.values = check::Values::special;
  if (twist == 2) call.reduction = {call.reduction.op, -0.5, 2};
  return call;
}

// Every rank follows every step, and takes part in those of the groups that it is in.
class Interpreter {
 public:
  explicit Interpreter(check::Memory& memory) : memory_(memory) {
    std::vector<int> all(get_world_size());
    std::iota(all.begin(), all.end(), 0);
    groups_.push_back({all, world()});
  }

  void run(const Program& program) {
    for (const std::uint64_t word : program) step(Dice(word));
    while (!in_flight_.empty()) finish(0);
  }

 private:
  struct Group {
    std::vector<int> members;
    std::optional<Communicator> comm;
  };

  void step(Dice dice) {
    const std::size_t index = dice.below(groups_.size());
    const std::size_t kind = dice.below(20);
    if (kind < 2) return add_group(groups_[index], dice);
    if (kind == 2 && index != 0) {
      groups_.erase(groups_.begin() + static_cast<std::ptrdiff_t>(index));
      return;
    }
    if (kind < 7) {
      if (!in_flight_.empty()) finish(dice.below(in_flight_.size()));
      return;
    }
    const Group& group = groups_[index];
    Case call = random_case(dice, group.members.size());
    // Freeing device memory would wait for the calls in flight. And a device library may, as NCCL
    // does, have its own way with NaN in min and max.
    if (memory_.stream() != nullptr) call.allocated = check::Allocated::none;
    if (memory_.is_reduced_on_device() && call.reduction.op >= Op::min)
      call.values = check::Values::exact;
    if (!group.comm || group.comm->support(call.operation) == Support::unsupported) return;
    in_flight_.emplace_back(*group.comm, memory_, call);
    if (!call.async) finish(in_flight_.size() - 1);
  }

  void add_group(const Group& parent, Dice& dice) {
    std::vector<int> ranks(parent.members.size());
    std::iota(ranks.begin(), ranks.end(), 0);
    for (std::size_t i = 1; i < ranks.size(); ++i) std::swap(ranks[i], ranks[dice.below(i + 1)]);
    if (ranks.size() > 1) ranks.resize(ranks.size() - dice.below(2));
    Group group;
    for (const int rank : ranks) group.members.push_back(parent.members[rank]);
    if (parent.comm) {
      const auto place = std::find(ranks.begin(), ranks.end(), parent.comm->get_rank());
      group.comm = dice.below(2) == 0 ? parent.comm->new_group(ranks)
                                      : parent.comm->split(place != ranks.end() ? 7 : -1,
                                                           static_cast<int>(place - ranks.begin()));
    }
    if (group.comm && group.comm->all_gather_value(get_rank()) != group.members) {
      throw std::runtime_error("a group has the wrong ranks");
    }
    groups_.push_back(std::move(group));
  }

  void finish(std::size_t index) {
    const auto trial = std::next(in_flight_.begin(), static_cast<std::ptrdiff_t>(index));
    if (const std::string wrong = trial->finish(); !wrong.empty()) throw std::runtime_error(wrong);
    in_flight_.erase(trial);
  }

  check::Memory& memory_;
  std::vector<Group> groups_;
  std::list<check::Trial> in_flight_;
};

}  // namespace cohort::test
