// load_sharded and list_sharded. Rank 0 reads the headers, and tells each rank where its pieces
// are.
#include <algorithm>

#include "call/buffers.hpp"
#include "checkpoint/reader.hpp"
#include "checkpoint/safetensors.hpp"
#include "group/access.hpp"
#include "training/shard_calls.hpp"

namespace cohort {
namespace detail {
namespace {

// For each of a rank's shards, the stored pieces that reach into it.
using PiecesByShard = std::vector<std::vector<CatalogPiece>>;

std::vector<PiecesByShard> locate_shards(const std::vector<std::vector<ShardOutline>>& by_rank,
                                         const std::filesystem::path& folder) {
  const Catalog catalog = Catalog::read(std::filesystem::absolute(folder));
  std::vector<PiecesByShard> located;
  for (const std::vector<ShardOutline>& shards : by_rank) {
    PiecesByShard& pieces = located.emplace_back();
    for (const ShardOutline& shard : shards) {
      std::ranges::copy_if(
          catalog.find(shard.name, shard.type, shard.whole).pieces,
          std::back_inserter(pieces.emplace_back()),
          [&](const CatalogPiece& piece) { return intersect(piece.box, shard.box).has_value(); });
    }
  }
  return located;
}

void read_shard(PieceReader& reader, const ShardOutline& shard,
                const std::vector<CatalogPiece>& pieces, const Buffer& data,
                const cohort_accelerator* accelerator) {
  const std::size_t width = size_of(shard.type);
  if (data.device() == Device{}) {
    return reader.read(shard.name, pieces, width, shard.box, static_cast<std::byte*>(data.data()));
  }
  Scratch scratch;
  std::size_t first = 0;
  for_each_chunk(shard.box, device_chunk_bytes / width, [&](const Box& chunk) {
    const Buffer on_host = scratch.get(chunk.volume() * width);
    reader.read(shard.name, pieces, width, chunk, static_cast<std::byte*>(on_host.data()));
    copy_with_device(accelerator, on_host, as_bytes(data).slice(first, on_host.count()));
    first += on_host.count();
  });
}

}  // namespace
}  // namespace detail

void load_sharded(const std::filesystem::path& folder, const std::vector<Shard>& shards,
                  const Communicator& comm, const CallOptions& options) {
  using namespace detail;
  const CheckpointCall call("load", folder, comm, options);
  std::vector<ShardOutline> outlines;
  const PiecesByShard pieces = call.consult(
      [&] {
        outlines = outline_shards(shards);
        await_shards(shards, comm, options);
        return outlines;
      },
      [&](const auto& all) { return locate_shards(all, folder); });

  PieceReader reader;
  call.run_everywhere([&] {
    for (std::size_t i = 0; i < shards.size(); ++i) {
      for (const CatalogPiece& piece : pieces[i]) reader.check(shards[i].name, piece);
    }
  });
  call.run_everywhere([&] {
    const cohort_accelerator* accelerator = Access::group(comm).job().accelerator();
    for (std::size_t i = 0; i < shards.size(); ++i)
      read_shard(reader, outlines[i], pieces[i], shards[i].data, accelerator);
  });
}

std::map<std::string, StoredTensor> list_sharded(const std::filesystem::path& folder,
                                                 const Communicator& comm,
                                                 const CallOptions& options) {
  using namespace detail;
  const auto found = CheckpointCall("load", folder, comm, options).ask_first_rank([&] {
    std::map<std::string, std::pair<DataType, Lengths>> all;
    for (const auto& [name, tensor] : Catalog::read(folder).tensors)
      all[name] = {type_of_dtype(tensor.dtype).value_or(DataType::byte), tensor.whole};
    return all;
  });
  std::map<std::string, StoredTensor> tensors;
  for (const auto& [name, tensor] : found) tensors[name] = {tensor.first, tensor.second};
  return tensors;
}

}  // namespace cohort
