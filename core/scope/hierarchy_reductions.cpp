#include "scope/hierarchy_reductions.hpp"

#include <array>
#include <bit>

#include "kernels/kernels.hpp"
#include "scope/rail_chunk.hpp"

namespace cohort::detail {
namespace {

// In a float16 average, a node's sum crosses the network as float16, divided by this number. That
// keeps it from overflowing, and a power of two adds no rounding of its own.
double sum_divisor(const std::vector<int>& node) {
  return static_cast<double>(std::bit_ceil(node.size()));
}

bool can_average_by_node(const std::vector<std::vector<int>>& nodes) {
  return nodes.size() == 1 || std::ranges::all_of(nodes, [&](const std::vector<int>& node) {
           return node.size() == nodes[0].size() && std::has_single_bit(node.size());
         });
}

}  // namespace

HierarchyReductions::HierarchyReductions(HierarchyParts& parts, Scratch& scratch)
    : parts_(parts), scratch_(scratch), averages_by_node_(can_average_by_node(parts.by_node())) {}

// Core has cut the call into chunks.
void HierarchyReductions::all_reduce(const Call& call) {
  const Buffer out = call.output();
  const Buffer carried = slice_for_rails(out);
  reduce_in_node(call, call.input(), out, carried, slice_counts_);
  reduce_on_rail(call, {Operation::all_reduce, {}, carried, carried, call.op()});
  parts_.node().run(call, {Operation::all_gather_v, {}, carried, out, {}, -1, {}, slice_counts_});
}

void HierarchyReductions::reduce(const Call& call) {
  const int root_node = parts_.topology().nodes[call.root()];
  const int local_root = parts_.local_rank_of(call.root());
  const std::size_t chunk = scratch_limit / size_of(call.input().type());
  for (std::size_t first = 0; first < call.input().count(); first += chunk) {
    const ConstBuffer in = clip(call.input(), first, chunk);
    const Buffer out = clip(call.output(), first, chunk);
    const Buffer whole = out.count() != 0 ? out : scratch_.get(in.count(), in.type());
    const Buffer carried = slice_for_rails(whole);
    reduce_in_node(call, in, whole, carried, slice_counts_);
    reduce_on_rail(call, {Operation::reduce, {}, carried, carried, call.op(), root_node});
    if (parts_.own_node() != root_node) continue;
    parts_.node().run(call,
                      {Operation::gather_v, {}, carried, out, {}, local_root, {}, slice_counts_});
  }
}

void HierarchyReductions::reduce_scatter(const Call& call) {
  const Topology& topology = parts_.topology();
  const BlockChunks chunks = rail_chunks_of(call, call.raw().input_counts, topology.size());
  for (std::size_t index = 0; index < chunks.size(); ++index) {
    const RailChunk chunk(parts_, chunks, index, scratch_, call.input().type());
    for (int rank = 0; rank < topology.size(); ++rank)
      copy(chunks.in_whole(call.input(), index, rank), chunk.piece_of(rank));
    reduce_in_node(call, chunk.whole(), chunk.whole(), chunk.carried(), chunk.carried_counts());
    reduce_on_rail(call, {Operation::reduce_scatter_v,
                          {},
                          chunk.carried(),
                          chunk.local(),
                          call.op(),
                          -1,
                          chunk.local_counts()});
    chunk.scatter_from_carriers(call, chunks.in_block(call.output(), index, topology.rank));
  }
}

// Cuts `whole` into one slice for each rail that is worth using, and returns this rank's.
Buffer HierarchyReductions::slice_for_rails(const Buffer& whole) {
  const std::size_t rails = parts_.rails_for(whole.size_bytes());
  const std::size_t slice = (whole.count() + rails - 1) / rails;
  slice_counts_.clear();
  for (int local_rank = 0; local_rank < parts_.topology().local_size; ++local_rank)
    slice_counts_.push_back(clip(whole, local_rank * slice, slice).count());
  return clip(whole, parts_.topology().local_rank * slice, slice);
}

// Leaves the node's reduction in `carried`, this rank's part of `whole`. It may write to all of
// `whole`, which is as large as `in`.
void HierarchyReductions::reduce_in_node(const Call& cause, const ConstBuffer& in,
                                         const Buffer& whole, const Buffer& carried,
                                         Counts carried_counts) {
  const std::size_t ranks = carried_counts.size();
  if (cause.op() == Op::avg && !averages_by_node_ && !std::has_single_bit(ranks))
    return scale_node_sum(cause, in, whole);
  // A reduce_scatter moves less, but would leave a large node's arithmetic to a few of its ranks.
  if (parts_.topology().local_size <= 2 * parts_.rails_for(in.size_bytes())) {
    parts_.node().run(
        cause, {Operation::reduce_scatter_v, {}, in, carried, cause.op(), -1, carried_counts});
  } else {
    parts_.node().run(cause, {Operation::all_reduce, {}, in, whole, cause.op()});
  }
}

// Does nothing on a rank that carries nothing.
void HierarchyReductions::reduce_on_rail(const Call& cause, const Request& request) {
  if (request.in.count() == 0) return;
  if (cause.op() != Op::avg || averages_by_node_) return parts_.rail().run(cause, request);
  if (!rail_owners_) rail_owners_.emplace(parts_.rail().transport());
  rail_owners_->run(request, cause.raw().timeout_ns,
                    [this](auto sums, const Buffer& out) { average_node_sums(sums, out); });
}

// `out` gets this node's float16 sum, divided by its `sum_divisor`.
void HierarchyReductions::scale_node_sum(const Call& cause, const ConstBuffer& in,
                                         const Buffer& out) {
  constexpr std::size_t chunk = scratch_limit / 4 / sizeof(float);
  for (std::size_t first = 0; first < in.count(); first += chunk) {
    const ConstBuffer part = clip(in, first, chunk);
    const Buffer wide = widened_.get(part.count(), DataType::float32);
    kernels().convert(part, wide);
    parts_.node().run(cause, {Operation::all_reduce, {}, wide, wide, Op::sum});
    kernels().scale(wide, wide, 1 / sum_divisor(parts_.by_node()[parts_.own_node()]));
    kernels().convert(wide, clip(out, first, chunk));
  }
}

// `out` gets the average over all ranks, from each node's sum as `scale_node_sum` leaves it.
void HierarchyReductions::average_node_sums(std::span<const void* const> sums, const Buffer& out) {
  constexpr std::size_t chunk = 4096;  // Both float32 buffers then fit in the level 1 cache.
  const Buffer both = widened_.get(2 * chunk, DataType::float32);
  for (std::size_t first = 0; first < out.count(); first += chunk) {
    const Buffer part = clip(out, first, chunk);
    const Buffer total = both.slice(0, part.count());
    const Buffer next = both.slice(chunk, part.count());
    for (std::size_t node = 0; node < sums.size(); ++node) {
      const Buffer wide = node == 0 ? total : next;
      kernels().convert(ConstBuffer(sums[node], out.count(), out.type()).slice(first, part.count()),
                        wide);
      kernels().scale(wide, wide, sum_divisor(parts_.by_node()[node]));
      if (node == 0) continue;
      kernels().reduce(std::array{total.data()},
                       std::array<const void*, 2>{total.data(), next.data()}, part.count(),
                       DataType::float32, Op::sum);
    }
    kernels().divide(total, parts_.topology().size());
    kernels().convert(total, part);
  }
}

}  // namespace cohort::detail
