// Checks that the ranks' pieces make whole tensors, and decides which rank writes which file.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/catalog.hpp"

namespace cohort {
namespace detail {

/// A `Shard` without its memory.
struct ShardOutline {
  std::string name;
  DataType type{};
  Lengths whole;
  Box box;
  bool is_replicated = false;  ///< The application gave no whole shape.
  std::uint64_t sample = 0;    ///< For a save, a hash of some of its bytes.
};

/// The indices of the shards that go into one file.
using FileContents = std::vector<std::size_t>;

struct SavePlan {
  /// Each rank's files. A file holds one piece of a tensor at most. There is at least one in all.
  std::vector<std::vector<FileContents>> files_by_rank;
  std::string warning;  ///< Empty if there is none.
};

/// Of a piece that several ranks have, one copy is written. `world_ranks` gives the numbers by
/// which messages call the ranks. Throws an `Error` that names the tensor and the ranks.
SavePlan plan_save(const std::vector<std::vector<ShardOutline>>& shards_by_rank,
                   const std::vector<int>& world_ranks);

}  // namespace detail

template <>
struct Codec<detail::ShardOutline> {
  static void encode(Encoder& out, const detail::ShardOutline& shard) {
    out.put(shard.name, shard.type, shard.whole, shard.box, shard.is_replicated, shard.sample);
  }
  static detail::ShardOutline decode(Decoder& in) {
    return {in.get<std::string>(), in.get<DataType>(), in.get<detail::Lengths>(),
            in.get<detail::Box>(), in.get<bool>(),     in.get<std::uint64_t>()};
  }
};

}  // namespace cohort
