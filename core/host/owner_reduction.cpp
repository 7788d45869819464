#include "host/owner_reduction.hpp"

#include "host/data_movement.hpp"

namespace cohort::detail {
namespace {

// How many of the input's elements each rank owns.
std::vector<std::size_t> owned_counts(const Request& request, int ranks) {
  const std::size_t count = request.in.count();
  if (request.traits().splits_input) return block_counts(request.in_counts, count / ranks, ranks);
  if (request.operation == Operation::all_reduce) {
    std::vector<std::size_t> counts(ranks);
    for (int rank = 0; rank < ranks; ++rank) counts[rank] = (count + rank) / ranks;
    return counts;
  }
  // What another rank owns in a reduce relieves the root's link, but crosses the network once more.
  // These shares add at most an eighth to the traffic. With two ranks they would relieve nothing.
  const std::size_t share = ranks > 2 ? count / std::max(ranks, 8) : 0;
  std::vector counts(ranks, share);
  counts[request.root] = count - (share * (ranks - 1));
  return counts;
}

}  // namespace

// Sends `to(peer)` to each other rank, and fills `from(peer)` from each.
template <class To, class From>
void OwnerReduction::exchange_with_all(std::int64_t timeout_ns, const To& to,
                                       const From& from) const {
  const int rank = transport_.topology().rank;
  const int ranks = transport_.topology().size();
  for (int distance = 1; distance < ranks; ++distance) {
    const int destination = (rank + distance) % ranks;
    const int source = (rank + ranks - distance) % ranks;
    cohort_call call =
        make_exchange(as_bytes(to(destination)), destination, as_bytes(from(source)), source);
    call.timeout_ns = timeout_ns;
    if (call.destination >= 0 || call.source >= 0) transport_.submit(call);
  }
}

void OwnerReduction::run(const Request& request, std::int64_t timeout_ns, const Combine& combine) {
  const int rank = transport_.topology().rank;
  const int ranks = transport_.topology().size();
  const DataType type = request.in.type();
  const auto chunks = BlockChunks::with_piece_limit(owned_counts(request, ranks),
                                                    gather_chunk_bytes(transport_) / size_of(type));
  const auto needs_all = [&](int peer) {
    return request.operation == Operation::all_reduce ||
           (request.operation == Operation::reduce && peer == request.root);
  };
  operands_.resize(ranks);
  for (std::size_t chunk = 0; chunk < chunks.size(); ++chunk) {
    const std::size_t count = chunks.count(chunk, rank);
    const Buffer received = received_.get(count * ranks, type);
    const auto input_for = [&](int owner) { return chunks.in_whole(request.in, chunk, owner); };
    const auto slot_of = [&](int peer) { return received.slice(count * peer, count); };
    const auto output_from = [&](int owner) {
      return needs_all(rank) ? chunks.in_whole(request.out, chunk, owner) : Buffer();
    };

    exchange_with_all(timeout_ns, input_for, slot_of);
    for (int peer = 0; peer < ranks; ++peer) operands_[peer] = slot_of(peer).data();
    operands_[rank] = input_for(rank).data();
    if (request.traits().splits_input) {
      if (count != 0) combine(operands_, chunks.in_block(request.out, chunk, rank));
      continue;
    }
    const Buffer result = needs_all(rank) ? output_from(rank) : slot_of(rank);
    if (count != 0) combine(operands_, result);
    exchange_with_all(
        timeout_ns, [&](int peer) { return needs_all(peer) ? result : Buffer(); }, output_from);
  }
}

}  // namespace cohort::detail
