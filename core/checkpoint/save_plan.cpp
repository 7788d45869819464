#include "checkpoint/save_plan.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "os/text.hpp"

namespace cohort::detail {
namespace {

// Smaller pieces come from the lowest rank that has them. Those are the ones that may differ a
// little between replicas, such as a norm's statistics.
constexpr std::size_t least_bytes_to_balance = 1 << 20;

// One rank's copy of a piece.
struct HeldShard {
  std::size_t rank;
  std::size_t index;
  const ShardOutline* shard;

  [[nodiscard]] std::size_t bytes() const { return shard->box.volume() * size_of(shard->type); }
};

// The copies of one piece, by ascending rank.
using PieceCopies = std::vector<HeldShard>;

class SavePlanner {
 public:
  explicit SavePlanner(const std::vector<int>& world_ranks)
      : world_ranks_(world_ranks), loads_(world_ranks.size()) {
    plan_.files_by_rank.resize(world_ranks.size());
  }

  void add_tensor(const std::vector<HeldShard>& all) {
    std::vector<PieceCopies> pieces = distinct_pieces(all);
    if (volume_of(all[0].shard->whole) != 0) check_cover(all[0], pieces);
    for (PieceCopies& copies : pieces) {
      if (!have_same_values(copies) || copies[0].bytes() < least_bytes_to_balance) copies.resize(1);
      if (copies.size() == 1) {
        assign(copies[0]);
      } else {
        shared_.push_back(std::move(copies));
      }
    }
  }

  SavePlan finish() && {
    std::ranges::sort(shared_, std::greater(),
                      [](const PieceCopies& copies) { return copies[0].bytes(); });
    for (const PieceCopies& copies : shared_) {
      assign(
          std::ranges::min(copies, {}, [&](const HeldShard& copy) { return loads_[copy.rank]; }));
    }
    if (pieces_written_.empty()) plan_.files_by_rank[0].emplace_back();
    return std::move(plan_);
  }

 private:
  [[nodiscard]] std::vector<PieceCopies> distinct_pieces(const std::vector<HeldShard>& all) const {
    const ShardOutline& first = *all[0].shard;
    std::map<std::pair<Lengths, Lengths>, PieceCopies> by_box;
    for (const HeldShard& held : all) {
      const ShardOutline& shard = *held.shard;
      if (shard.type != first.type || shard.whole != first.whole) {
        throw Error(fmt::format("tensor {} is {} of {} on rank {}, but {} of {} on rank {}",
                                quote(shard.name), name_lengths(first.whole), name_of(first.type),
                                world_ranks_[all[0].rank], name_lengths(shard.whole),
                                name_of(shard.type), world_ranks_[held.rank]),
                    world_ranks_[held.rank]);
      }
      if (shard.box.volume() != 0) by_box[{shard.box.offsets, shard.box.shape}].push_back(held);
    }
    if (volume_of(first.whole) == 0) return {{all[0]}};
    std::vector<PieceCopies> pieces;
    pieces.reserve(by_box.size());
    for (auto& entry : by_box) pieces.push_back(std::move(entry.second));
    return pieces;
  }

  void check_cover(const HeldShard& any, const std::vector<PieceCopies>& pieces) const {
    std::vector<Box> boxes;
    boxes.reserve(pieces.size());
    for (const PieceCopies& copies : pieces) boxes.push_back(copies[0].shard->box);
    if (const auto overlap = find_overlap(boxes)) {
      refuse_overlap(pieces[overlap->first][0], pieces[overlap->second][0], "");
    }
    if (const auto gap = find_gap(boxes, any.shard->whole)) {
      throw Error(fmt::format("the piece {} of tensor {} is missing: no rank has that part of {}",
                              gap->name(), quote(any.shard->name), name_lengths(any.shard->whole)));
    }
  }

  // Copies that differ are an error, except for a warning about those of a replicated tensor.
  bool have_same_values(const PieceCopies& copies) {
    const auto other = std::ranges::find_if(copies, [&](const HeldShard& copy) {
      return copy.shard->sample != copies[0].shard->sample;
    });
    if (other == copies.end()) return true;
    if (!copies[0].shard->is_replicated || !other->shard->is_replicated ||
        std::ranges::adjacent_find(copies, {}, &HeldShard::rank) != copies.end()) {
      refuse_overlap(copies[0], *other, ", with different values");
    }
    if (plan_.warning.empty()) {
      plan_.warning = fmt::format(
          "tensor {0} is saved as replicated, but differs between rank {1} and rank {2}; only that "
          "of rank {1} is kept. Either the replicas have drifted apart, or each rank's tensor "
          "needs "
          "a name of its own, or a whole shape and offsets",
          quote(other->shard->name), world_ranks_[copies[0].rank], world_ranks_[other->rank]);
    }
    return false;
  }

  [[noreturn]] void refuse_overlap(const HeldShard& a, const HeldShard& b,
                                   std::string_view more) const {
    throw Error(fmt::format("the pieces of tensor {} overlap: rank {} has {} and rank {} has {}{}",
                            quote(a.shard->name), world_ranks_[a.rank], a.shard->box.name(),
                            world_ranks_[b.rank], b.shard->box.name(), more),
                world_ranks_[b.rank]);
  }

  void assign(const HeldShard& held) {
    std::vector<FileContents>& files = plan_.files_by_rank[held.rank];
    const std::size_t file = pieces_written_[{held.rank, held.shard->name}]++;
    if (file == files.size()) files.emplace_back();
    files[file].push_back(held.index);
    loads_[held.rank] += held.bytes();
  }

  const std::vector<int>& world_ranks_;
  SavePlan plan_;
  std::vector<std::size_t> loads_;  // The bytes that each rank writes.
  std::map<std::pair<std::size_t, std::string_view>, std::size_t> pieces_written_;
  std::vector<PieceCopies> shared_;  // The pieces that go to whichever rank has least to write.
};

}  // namespace

SavePlan plan_save(const std::vector<std::vector<ShardOutline>>& shards_by_rank,
                   const std::vector<int>& world_ranks) {
  std::map<std::string_view, std::vector<HeldShard>> by_name;
  for (std::size_t rank = 0; rank < shards_by_rank.size(); ++rank) {
    for (std::size_t index = 0; index < shards_by_rank[rank].size(); ++index) {
      const ShardOutline& shard = shards_by_rank[rank][index];
      by_name[shard.name].push_back({rank, index, &shard});
    }
  }
  SavePlanner planner(world_ranks);
  for (const auto& entry : by_name) planner.add_tensor(entry.second);
  return std::move(planner).finish();
}

}  // namespace cohort::detail
