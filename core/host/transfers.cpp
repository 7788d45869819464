#include "host/transfers.hpp"

namespace cohort::detail {
namespace {

// A buffer in one block per rank.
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

struct Transfers::Routes {
  Operation operation;
  int rank;
  int root;  // -1 where there is none.
  ConstBuffer in;
  Buffer out;
  Split in_split;
  Split out_split;

  [[nodiscard]] bool is(Operation even, Operation uneven) const {
    return operation == even || operation == uneven;
  }
  [[nodiscard]] bool collects() const { return is(Operation::gather, Operation::gather_v); }
  [[nodiscard]] bool deals() const { return is(Operation::scatter, Operation::scatter_v); }
  [[nodiscard]] bool transposes() const {
    return is(Operation::all_to_all, Operation::all_to_all_v);
  }
  [[nodiscard]] bool has_one_source() const { return operation == Operation::broadcast || deals(); }
  // Whether each destination gets other bytes.
  [[nodiscard]] bool splits_input() const { return deals() || transposes(); }

  [[nodiscard]] ConstBuffer to(int peer) const {
    if ((has_one_source() && rank != root) || (collects() && peer != root)) return {};
    return splits_input() ? in_split.of(in, peer) : in;
  }
  [[nodiscard]] Buffer from(int peer) const {
    if ((has_one_source() && peer != root) || (collects() && rank != root)) return {};
    return has_one_source() ? out : out_split.of(out, peer);
  }
};

void Transfers::run(const Request& request) {
  const std::size_t element = size_of(request.in.type());
  const std::size_t block = request.block * element;
  if (block == 0) return;
  const Routes routes{
      request.operation,
      wire_.rank(),
      request.signature.root,
      as_bytes(request.in),
      as_bytes(request.out),
      split_in_bytes(request.in_counts, block, element, in_counts_, in_offsets_),
      split_in_bytes(request.out_counts, block, element, out_counts_, out_offsets_)};

  const Transport& transport = wire_.transport();
  const bool is_broadcast = request.operation == Operation::broadcast;
  const std::size_t widest = is_broadcast ? block : block * wire_.size();
  const std::size_t everything = routes.transposes() ? widest * wire_.size() : widest;
  if (wire_.fits_first_round(widest) && wire_.fits_first_round(everything)) {
    in_first_round(routes);
  } else if (transport.has(request.operation) &&
             (is_broadcast || widest <= transport.capabilities().max_bytes)) {
    natively(routes);
  } else if (transport.has(COHORT_EXCHANGE)) {
    pairwise(routes);
  } else {
    through_all_gather(routes);
  }
}

// Every block gets a place of its own in one zeroed array, and the ranks OR their arrays together.
void Transfers::in_first_round(const Routes& routes) {
  const int size = wire_.size();
  const std::size_t block = routes.in_split.block;
  const auto place = [&](int source, int destination) {
    const int row = routes.has_one_source() ? 0 : source;
    return block * (routes.splits_input() ? (row * size) + destination : row);
  };
  const Buffer all = wire_.round_payload(place(size - 1, size - 1) + block, DataType::uint8);
  std::memset(all.data(), 0, all.count());
  for (int peer = 0; peer < size; ++peer) {
    const bool repeats = !routes.splits_input() && peer != std::max(routes.root, 0);
    if (!repeats) copy(routes.to(peer), all.slice(place(routes.rank, peer), 0));
  }
  wire_.combine(all, Op::bit_or);
  for (int peer = 0; peer < size; ++peer) {
    const Buffer to = routes.from(peer);
    copy(all.slice(place(peer, routes.rank), to.count()), to);
  }
}

void Transfers::natively(const Routes& routes) {
  if (routes.operation != Operation::broadcast) {
    cohort_call call =
        make_call(static_cast<int>(routes.operation), routes.in, routes.out, routes.in_split.block);
    call.root = std::max(routes.root, 0);
    if (!routes.in_split.counts.empty()) call.input_counts = routes.in_split.counts.data();
    if (!routes.out_split.counts.empty()) call.output_counts = routes.out_split.counts.data();
    return wire_.submit(call);
  }
  // A backend broadcasts in place, and only reads the root's buffer.
  const bool is_root = routes.rank == routes.root;
  const Buffer data =
      is_root ? Buffer(const_cast<void*>(routes.in.data()), routes.in.count(), DataType::byte)
              : routes.out;
  const std::size_t piece = wire_.transport().capabilities().max_bytes;
  for (std::size_t first = 0; first < data.count(); first += piece) {
    const Buffer part = clip(data, first, piece);
    cohort_call call = make_call(COHORT_BROADCAST, part, part, part.count());
    call.root = routes.root;
    wire_.submit(call);
  }
  if (is_root) copy(routes.in, routes.out);
}

void Transfers::pairwise(const Routes& routes) {
  wire_.agree();
  const int size = wire_.size();
  const std::size_t piece = wire_.transport().capabilities().max_bytes;
  copy(routes.to(routes.rank), routes.from(routes.rank));
  for (int distance = 1; distance < size; ++distance) {
    const int destination = (routes.rank + distance) % size;
    const int source = (routes.rank + size - distance) % size;
    const ConstBuffer in = routes.to(destination);
    const Buffer out = routes.from(source);
    for (std::size_t first = 0; first < std::max(in.count(), out.count()); first += piece) {
      wire_.exchange(clip(in, first, piece), destination, clip(out, first, piece), source);
    }
  }
}

// Where all destinations get the same bytes, one pass serves. Otherwise each pass serves the ranks
// at one distance.
void Transfers::through_all_gather(const Routes& routes) {
  wire_.agree();
  const int size = wire_.size();
  const std::size_t block = routes.in_split.block;
  const std::size_t piece = wire_.gather_piece_bytes();
  for (int distance = 0; distance < (routes.splits_input() ? size : 1); ++distance) {
    if (routes.splits_input() && distance == 0) {
      copy(routes.to(routes.rank), routes.from(routes.rank));
      continue;
    }
    const ConstBuffer in = routes.to(routes.splits_input() ? (routes.rank + distance) % size
                                                           : std::max(routes.root, 0));
    for (std::size_t first = 0; first < block; first += piece) {
      const std::size_t length = std::min(piece, block - first);
      const Buffer all = gathered_.get(length * (size + 1));
      const Buffer ours = all.slice(length * size, length);
      const ConstBuffer part = clip(in, first, length);
      copy(part, ours);
      std::memset(ours.slice(part.count(), 0).data(), 0, length - part.count());
      cohort_call call = make_call(COHORT_ALL_GATHER, ours, all.slice(0, length * size), length);
      wire_.submit(call);
      for (int source = 0; source < size; ++source) {
        if (routes.splits_input() && (source + distance) % size != routes.rank) continue;
        const Buffer to = clip(routes.from(source), first, length);
        copy(all.slice(length * source, to.count()), to);
      }
    }
  }
}

}  // namespace cohort::detail
