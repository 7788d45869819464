#include "host/data_movement.hpp"

#include <algorithm>
#include <cstring>

namespace cohort::detail {
namespace {

// How a buffer is cut into one block per rank, in bytes.
struct Split {
  std::size_t block;
  std::span<const std::size_t> counts;  // Empty if the blocks are even.
  std::span<const std::size_t> offsets;

  [[nodiscard]] std::size_t offset(int rank) const {
    return counts.empty() ? block * rank : offsets[rank];
  }
  template <class View>
  [[nodiscard]] View of(View buffer, int rank) const {
    return buffer.slice(offset(rank), counts.empty() ? block : counts[rank]);
  }
};

Split split_in_bytes(Counts counts, std::size_t block, std::size_t element,
                     std::vector<std::size_t>& bytes, std::vector<std::size_t>& offsets) {
  bytes.clear();
  offsets.clear();
  std::size_t total = 0;
  for (const std::size_t count : counts) {
    offsets.push_back(total);
    total += bytes.emplace_back(count * element);
  }
  return {block, bytes, offsets};
}

}  // namespace

std::size_t gather_chunk_bytes(const Transport& transport) {
  const auto whole = std::min<std::size_t>(scratch_limit, transport.capabilities().max_bytes);
  return std::max<std::size_t>(whole / transport.topology().size() / 8 * 8, 8);
}

// One call as the bytes that this rank sends to each rank, and receives from each.
struct DataMovement::Routes {
  Operation operation;
  int rank;
  int root;  // -1 where there is none.
  ConstBuffer in;
  Buffer out;
  Split in_split;
  Split out_split;

  [[nodiscard]] bool has_one_source() const {
    return traits_of(operation).root == OperationTraits::Root::source;
  }
  [[nodiscard]] bool splits_input() const { return traits_of(operation).splits_input; }
  [[nodiscard]] bool connects(int source, int destination) const {
    return root < 0 || (has_one_source() ? source : destination) == root;
  }

  [[nodiscard]] ConstBuffer to(int peer) const {
    if (!connects(rank, peer)) return {};
    return splits_input() ? in_split.of(in, peer) : in;
  }
  [[nodiscard]] Buffer from(int peer) const {
    if (!connects(peer, rank)) return {};
    return has_one_source() ? out : out_split.of(out, peer);
  }
};

void DataMovement::run(const Request& request, std::size_t block) {
  if (block == 0) return;
  const std::size_t element = size_of(request.in.type());
  const std::size_t bytes = block * element;
  const Routes routes{
      request.operation,
      transport_.topology().rank,
      request.signature.root,
      as_bytes(request.in),
      as_bytes(request.out),
      split_in_bytes(request.in_counts, bytes, element, in_counts_, in_offsets_),
      split_in_bytes(request.out_counts, bytes, element, out_counts_, out_offsets_)};

  const Capabilities& backend = transport_.capabilities();
  const int size = transport_.topology().size();
  const bool is_broadcast = request.operation == Operation::broadcast;
  const bool is_all_to_all = request.traits().splits_input && request.traits().splits_output;
  const std::size_t largest_buffer = is_broadcast ? bytes : bytes * size;
  // The first test keeps the product in the second from overflowing.
  if (check_.suits_eager_round(largest_buffer) &&
      check_.suits_eager_round(is_all_to_all ? largest_buffer * size : largest_buffer)) {
    in_eager_round(routes);
  } else if (backend.has(request.operation) &&
             (is_broadcast || largest_buffer <= backend.max_bytes)) {
    natively(routes);
  } else if (backend.has(COHORT_EXCHANGE)) {
    pairwise(routes);
  } else {
    through_all_gather(routes);
  }
}

// Every block gets its own stretch in one zeroed array, and the ranks OR their arrays together.
void DataMovement::in_eager_round(const Routes& routes) {
  const int size = transport_.topology().size();
  const std::size_t block = routes.in_split.block;
  const auto offset_of = [&](int source, int destination) {
    const int row = routes.has_one_source() ? 0 : source;
    return block * (routes.splits_input() ? (row * size) + destination : row);
  };
  const Buffer all = check_.eager_payload(offset_of(size - 1, size - 1) + block, DataType::uint8);
  std::memset(all.data(), 0, all.count());
  for (int peer = 0; peer < size; ++peer) {
    const bool repeats = !routes.splits_input() && peer != std::max(routes.root, 0);
    if (!repeats) copy(routes.to(peer), all.slice(offset_of(routes.rank, peer), 0));
  }
  check_.run_eager_round(all, Op::bit_or);
  for (int peer = 0; peer < size; ++peer) {
    const Buffer to = routes.from(peer);
    copy(all.slice(offset_of(peer, routes.rank), to.count()), to);
  }
}

void DataMovement::natively(const Routes& routes) {
  if (routes.operation != Operation::broadcast) {
    cohort_call call = make_call(routes.operation, routes.in, routes.out, routes.in_split.block);
    call.root = std::max(routes.root, 0);
    if (!routes.in_split.counts.empty()) call.input_counts = routes.in_split.counts.data();
    if (!routes.out_split.counts.empty()) call.output_counts = routes.out_split.counts.data();
    return transport_.submit(check_.prepare(call));
  }
  // A backend broadcasts in place, and only reads the root's buffer.
  const bool is_root = routes.rank == routes.root;
  const Buffer data =
      is_root ? Buffer(const_cast<void*>(routes.in.data()), routes.in.count(), DataType::byte)
              : routes.out;
  const std::size_t chunk = transport_.capabilities().max_bytes;
  for (std::size_t first = 0; first < data.count(); first += chunk) {
    const Buffer part = clip(data, first, chunk);
    cohort_call call = make_call(COHORT_BROADCAST, part, part, part.count());
    call.root = routes.root;
    transport_.submit(check_.prepare(call));
  }
  if (is_root) copy(routes.in, routes.out);
}

void DataMovement::pairwise(const Routes& routes) {
  check_.compare_now();
  const int size = transport_.topology().size();
  const std::size_t chunk = transport_.capabilities().max_bytes;
  copy(routes.to(routes.rank), routes.from(routes.rank));
  for (int distance = 1; distance < size; ++distance) {
    const int destination = (routes.rank + distance) % size;
    const int source = (routes.rank + size - distance) % size;
    const ConstBuffer in = routes.to(destination);
    const Buffer out = routes.from(source);
    for (std::size_t first = 0; first < std::max(in.count(), out.count()); first += chunk) {
      cohort_call call =
          make_exchange(clip(in, first, chunk), destination, clip(out, first, chunk), source);
      transport_.submit(check_.prepare(call));
    }
  }
}

// Where all destinations get the same bytes, one pass is enough. Otherwise in pass d each
// rank contributes its block for the rank d places after it.
void DataMovement::through_all_gather(const Routes& routes) {
  check_.compare_now();
  const int size = transport_.topology().size();
  const std::size_t block = routes.in_split.block;
  const std::size_t chunk = gather_chunk_bytes(transport_);
  for (int distance = 0; distance < (routes.splits_input() ? size : 1); ++distance) {
    if (routes.splits_input() && distance == 0) {
      copy(routes.to(routes.rank), routes.from(routes.rank));
      continue;
    }
    const ConstBuffer in = routes.to(routes.splits_input() ? (routes.rank + distance) % size
                                                           : std::max(routes.root, 0));
    for (std::size_t first = 0; first < block; first += chunk) {
      const std::size_t length = std::min(chunk, block - first);
      const Buffer all = gathered_.get(length * (size + 1));
      const Buffer ours = all.slice(length * size, length);
      const ConstBuffer part = clip(in, first, length);
      copy(part, ours);
      std::memset(ours.slice(part.count(), 0).data(), 0, length - part.count());
      cohort_call call = make_call(COHORT_ALL_GATHER, ours, all.slice(0, length * size), length);
      transport_.submit(check_.prepare(call));
      for (int source = 0; source < size; ++source) {
        if (routes.splits_input() && (source + distance) % size != routes.rank) continue;
        const Buffer to = clip(routes.from(source), first, length);
        copy(all.slice(length * source, to.count()), to);
      }
    }
  }
}

}  // namespace cohort::detail
