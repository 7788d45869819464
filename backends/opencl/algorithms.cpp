// Every operation is direct: a rank sends each block straight to the rank that needs it. Each
// element of a reduction is computed by one rank, so all ranks get identical bits.
#include "backends/opencl/algorithms.hpp"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace cohort::opencl {
namespace {

// A reduction holds this much of each rank's input at a time.
constexpr std::size_t reduction_chunk_bytes = 256 << 10;

// At most `count` elements from `first` on, which may lie beyond the end.
template <class View>
View clipped(View buffer, std::size_t first, std::size_t count) {
  first = std::min(first, buffer.count());
  return buffer.slice(first, std::min(count, buffer.count() - first));
}

template <class View>
std::vector<View> split(View buffer, const std::vector<std::size_t>& counts) {
  std::vector<View> blocks;
  std::size_t first = 0;
  for (const std::size_t count : counts) {
    blocks.push_back(clipped(buffer, first, count));
    first += count;
  }
  return blocks;
}

template <class T>
void fill_with(Buffer buffer, double value) {
  const T element(static_cast<std::conditional_t<sizeof(T) == 2, float, T>>(value));
  std::fill_n(static_cast<T*>(buffer.data()), buffer.count(), element);
}

void fill_floats(Buffer buffer, double value) {
  switch (buffer.type()) {
    case DataType::float16:
      return fill_with<float16>(buffer, value);
    case DataType::bfloat16:
      return fill_with<bfloat16>(buffer, value);
    case DataType::float32:
      return fill_with<float>(buffer, value);
    default:
      return fill_with<double>(buffer, value);
  }
}

// One collective on one rank.
class Collective {
 public:
  Collective(const SavedCall& call, const Members& members, Messenger& messenger,
             std::vector<std::byte>& scratch)
      : call_(call), members_(members), messenger_(messenger), scratch_(scratch) {}

  void run() {
    const ConstBuffer in = call_.input;
    const Buffer out = call_.output;
    switch (call_.operation) {
      case Operation::all_reduce: {
        const std::vector<std::size_t> slices(ranks_, (in.count() + ranks_ - 1) / ranks_);
        const std::vector<Buffer> results = split(out, slices);
        reduce(split(in, slices), results[rank_]);
        return exchange(to_all(results[rank_]), results);
      }
      case Operation::reduce:
        return reduce(only_root(in), out);
      case Operation::reduce_scatter:
      case Operation::reduce_scatter_v:
        return reduce(split(in, call_.input_counts), out);
      case Operation::broadcast:
        return exchange(to_all(rank_ == call_.root ? in : ConstBuffer()), only_root(out));
      case Operation::all_gather:
      case Operation::all_gather_v:
        return exchange(to_all(in), split(out, call_.output_counts));
      // Off the root, the buffer that these two split is empty, and so are its blocks.
      case Operation::gather:
      case Operation::gather_v:
        return exchange(only_root(in), split(out, call_.output_counts));
      case Operation::scatter:
      case Operation::scatter_v:
        return exchange(split(in, call_.input_counts), only_root(out));
      case Operation::all_to_all:
      case Operation::all_to_all_v:
        return exchange(split(in, call_.input_counts), split(out, call_.output_counts));
      default:
        throw std::logic_error("the opencl backend was given a call that is no collective");
    }
  }

 private:
  [[nodiscard]] std::vector<ConstBuffer> to_all(ConstBuffer block) const {
    std::vector<ConstBuffer> blocks(ranks_, block);
    return blocks;
  }

  template <class View>
  [[nodiscard]] std::vector<View> only_root(View block) const {
    std::vector<View> blocks(ranks_);
    blocks[call_.root] = block;
    return blocks;
  }

  [[nodiscard]] Label label() const {
    const auto bits = [](auto value) { return static_cast<std::uint64_t>(value); };
    return {members_.id, bits(call_.root) << 32U | bits(call_.operation) << 16U |
                             bits(call_.input.type()) << 8U | bits(call_.op)};
  }

  // Sends `to[r]` to each rank r, and receives `from[r]` from it.
  void exchange(const std::vector<ConstBuffer>& to, const std::vector<Buffer>& from) {
    for (int peer = 0; peer < ranks_; ++peer) {
      if (peer == rank_) continue;
      messenger_.send(Traffic::collectives, members_.world_ranks[peer], label(), to[peer]);
      messenger_.receive(Traffic::collectives, members_.world_ranks[peer], label(), from[peer]);
    }
    const std::size_t own_bytes = std::min(to[rank_].size_bytes(), from[rank_].size_bytes());
    if (own_bytes != 0 && to[rank_].data() != from[rank_].data())
      std::memcpy(from[rank_].data(), to[rank_].data(), own_bytes);
    messenger_.finish(Traffic::collectives);
  }

  // Sends `blocks[r]` to each rank r, and reduces the blocks for this rank into `result`.
  void reduce(const std::vector<ConstBuffer>& blocks, Buffer result) {
    const DataType type = call_.input.type();
    const std::size_t chunk = reduction_chunk_bytes / size_of(type);
    scratch_.resize(std::max(scratch_.size(), (ranks_ + 1) * reduction_chunk_bytes));
    const auto slot = [&](int index, std::size_t count) {
      return Buffer(&scratch_[index * reduction_chunk_bytes], count, type);
    };
    const std::size_t longest = std::ranges::max(blocks, {}, &ConstBuffer::count).count();
    std::vector<ConstBuffer> to(ranks_);
    std::vector<Buffer> from(ranks_);
    for (std::size_t first = 0; first < longest; first += chunk) {
      const Buffer part = clipped(result, first, chunk);
      for (int peer = 0; peer < ranks_; ++peer) {
        to[peer] = clipped(blocks[peer], first, chunk);
        from[peer] = slot(peer, part.count());
      }
      exchange(to, from);
      if (part.count() == 0) continue;
      if (call_.scale != 0) {
        const Buffer factors = slot(ranks_, part.count());
        fill_floats(factors, call_.scale);
        for (const Buffer& input : from) combine({input, factors}, Op::product, input);
      }
      combine(from, call_.op, part);
    }
  }

  void combine(const std::vector<Buffer>& inputs, Op op, Buffer result) const {
    std::vector<const void*> sources(inputs.size());
    std::ranges::transform(inputs, sources.begin(), &Buffer::data);
    void* const target = result.data();
    members_.host.reduce({&target, 1}, sources, result.count(), inputs[0].type(), op);
  }

  const SavedCall& call_;
  const Members& members_;
  Messenger& messenger_;
  std::vector<std::byte>& scratch_;
  int rank_ = members_.host.rank();
  int ranks_ = members_.host.world_size();
};

bool is_transfer(const SavedCall& call) {
  return call.operation == Operation::send || call.operation == Operation::recv;
}

// Each chunk is a message of its own, since the other side may pass the chunks in several calls.
void start_transfer(const SavedCall& call, const Members& members, Messenger& messenger) {
  const int peer = members.world_ranks[call.peer];
  const Label label{members.id};
  const std::size_t chunk = call.block_count;
  if (call.operation == Operation::send) {
    for (std::size_t first = 0; first < call.input.count(); first += chunk)
      messenger.send(Traffic::transfers, peer, label, clipped(call.input, first, chunk));
  } else {
    for (std::size_t first = 0; first < call.output.count(); first += chunk)
      messenger.receive(Traffic::transfers, peer, label, clipped(call.output, first, chunk));
  }
}

}  // namespace

SavedCall::SavedCall(const Call& call, int ranks)
    : operation(static_cast<Operation>(call.raw().operation)),
      op(call.op()),
      scale(call.raw().scale),
      root(call.root()),
      peer(operation == Operation::send ? call.destination() : call.source()),
      input(call.input()),
      output(call.output()),
      block_count(call.block_count()) {
  for (int rank = 0; rank < ranks; ++rank) {
    input_counts.push_back(call.input_count(rank));
    output_counts.push_back(call.output_count(rank));
  }
}

void run_batch(std::span<const SavedCall> calls, const Members& members, Messenger& messenger,
               std::vector<std::byte>& scratch) {
  for (const SavedCall& call : calls) {
    if (is_transfer(call)) start_transfer(call, members, messenger);
  }
  for (const SavedCall& call : calls) {
    if (!is_transfer(call)) Collective(call, members, messenger, scratch).run();
  }
  messenger.finish(Traffic::transfers);
}

}  // namespace cohort::opencl
