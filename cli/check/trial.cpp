#include "check/trial.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

namespace cohort::check {
namespace {

// Sources that are not ranks.
constexpr int reduction = -1;
constexpr int filler = -2;

std::size_t sum_before(const std::vector<std::size_t>& counts, std::size_t end) {
  return std::accumulate(counts.data(), counts.data() + end, std::size_t{0});
}

template <class Contents>
std::size_t length_of(const Contents& contents) {
  std::size_t length = 0;
  for (const auto& stretch : contents) length += stretch.count;
  return length;
}

}  // namespace

// The definition of an operation, for one rank.
struct Trial::Plan {
  std::size_t input_count = 0;
  Contents output;
  std::vector<std::size_t> counts;  // Of the uneven forms; for all_to_all_v, of the input.
  std::vector<std::size_t> output_counts;
  // In place: where the input starts in the output, or the output in the input.
  std::size_t input_at = 0;
  std::size_t output_at = 0;
  bool can_share = true;
  bool ignores_input = false;
  bool ignores_output = false;
  bool in_place = false;
  int destination = -1;
  int source = -1;
};

Trial::Trial(const Communicator& comm, Memory& memory, const Case& call, CallBatch* batch)
    : comm_(comm),
      memory_(&memory),
      case_(call),
      is_batched_(batch != nullptr),
      rank_(comm.get_rank()),
      ranks_(comm.get_world_size()) {
  if (case_.list != 0) {
    start_list();
  } else {
    start(batch);
  }
}

std::size_t Trial::block_count(int from, int to) const {
  const std::size_t count = case_.count;
  if (count == 0 || !(is_uneven(case_.operation) || case_.list != 0)) return count;
  const std::array<std::size_t, 5> choices{count, 0, (count / 2) + 1, count + 3, 1};
  return choices.at((case_.seed + from + (2 * static_cast<std::size_t>(to))) % choices.size());
}

Trial::Plan Trial::plan() const {
  Plan plan;
  for (int rank = 0; rank < ranks_; ++rank) plan.counts.push_back(block_count(0, rank));
  const std::size_t mine = plan.counts[rank_];
  const std::size_t offset = sum_before(plan.counts, rank_);
  const int root = case_.root;
  const bool is_root = rank_ == root;

  switch (case_.operation) {
    case Operation::barrier:
      break;
    case Operation::reduce:
      plan.ignores_output = !is_root;
      [[fallthrough]];
    case Operation::all_reduce:
      plan.input_count = mine;
      plan.output = {{reduction, 0, mine}};
      break;
    case Operation::broadcast:
      plan.ignores_input = !is_root;
      plan.input_count = mine;
      plan.output = {{root, 0, mine}};
      break;
    case Operation::gather:
    case Operation::gather_v:
      plan.ignores_output = !is_root;
      [[fallthrough]];
    case Operation::all_gather:
    case Operation::all_gather_v:
      plan.input_count = mine;
      plan.input_at = offset;
      for (int rank = 0; rank < ranks_; ++rank) plan.output.push_back({rank, 0, plan.counts[rank]});
      break;
    case Operation::scatter:
    case Operation::scatter_v:
      plan.ignores_input = !is_root;
      [[fallthrough]];
    case Operation::reduce_scatter:
    case Operation::reduce_scatter_v:
      plan.input_count = sum_before(plan.counts, ranks_);
      plan.output_at = offset;
      plan.output = {{is_reduction(case_.operation) ? reduction : root, offset, mine}};
      break;
    case Operation::all_to_all:
    case Operation::all_to_all_v:
      plan.can_share = false;
      for (int rank = 0; rank < ranks_; ++rank) {
        std::size_t first = 0;
        for (int earlier = 0; earlier < rank_; ++earlier) first += block_count(rank, earlier);
        plan.counts[rank] = block_count(rank_, rank);
        plan.output_counts.push_back(block_count(rank, rank_));
        plan.output.push_back({rank, first, plan.output_counts.back()});
      }
      plan.input_count = sum_before(plan.counts, ranks_);
      break;
    case Operation::send:
    case Operation::recv: {
      // One message, to the next rank for send and to the one before for recv.
      const int peer = (root + (case_.operation == Operation::send ? 1 : ranks_ - 1)) % ranks_;
      if (is_root && peer != root) plan.destination = peer;
      if (rank_ == peer && peer != root) plan.source = root;
      break;
    }
    case Operation::send_recv:
      plan.destination = (rank_ + root) % ranks_;
      plan.source = (rank_ + ranks_ - root) % ranks_;
      break;
  }
  if (is_point_to_point(case_.operation)) {
    plan.can_share = false;
    if (plan.destination >= 0) plan.input_count = mine;
    if (plan.source >= 0) plan.output = {{plan.source, 0, mine}};
  }
  plan.in_place = plan.can_share && (case_.form == Form::in_place ||
                                     (case_.form == Form::in_place_on_odd_ranks && rank_ % 2 == 1));
  return plan;
}

Sequence Trial::sequence(const Stretch& stretch) const {
  if (stretch.source == reduction) {
    return Sequence::reduced(case_, ranks_, stretch.first, stretch.count);
  }
  Case call = case_;
  if (stretch.source == filler) {
    call.operation = Operation::broadcast;
    call.seed = ~call.seed;
  }
  const int rank = stretch.source == filler ? rank_ : stretch.source;
  return Sequence::input(call, ranks_, rank, stretch.first, stretch.count);
}

// Most buffers start off any vector boundary, and differently on each rank.
std::size_t Trial::margin() const { return 64 + (case_.seed % 3 == 0 ? 0 : 1 + (rank_ % 3)); }

std::unique_ptr<Block> Trial::new_block(std::size_t size, bool is_input) {
  if (case_.allocated == Allocated::none || (case_.allocated == Allocated::inputs && !is_input)) {
    return memory_->block(size);
  }
  const bool used = case_.allocated != Allocated::on_even_ranks || rank_ % 2 == 0;
  std::unique_ptr<Block> block = memory_->allocated_block(comm_, used ? size : 0);
  return used ? std::move(block) : memory_->block(size);
}

Buffer Trial::add_region(std::string name, Contents before, Contents after, bool is_input) {
  const std::size_t width = size_of(case_.type);
  const std::size_t count = length_of(before);
  for (Contents* contents : {&before, &after}) {
    contents->insert(contents->begin(), {filler, 100, margin()});
    contents->push_back({filler, 200, margin()});
  }
  std::unique_ptr<Block> block = new_block(length_of(before) * width, is_input);
  std::byte* at = block->host();
  for (const Stretch& stretch : before) {
    sequence(stretch).write(at, stretch.count);
    at += stretch.count * width;
  }
  block->upload();
  const Buffer buffer(count != 0 ? block->data() + (margin() * width) : nullptr, count, case_.type,
                      block->device());
  regions_.push_back({std::move(name), std::move(block), std::move(after)});
  return buffer;
}

void Trial::start_list() {
  std::vector<Buffer> buffers;
  std::size_t first = 0;
  for (int i = 0; i < case_.list; ++i) {
    const std::size_t count = block_count(i, 0);
    buffers.push_back(add_region(fmt::format("buffer {}", i), {{rank_, first, count}},
                                 {{reduction, first, count}}, i % 2 == 0));
    first += count;
  }
  const CallOptions options{.stream = memory_->stream()};
  if (case_.async) {
    work_ = comm_.all_reduce_list_async(buffers, case_.reduction, options);
  } else {
    comm_.all_reduce_list(buffers, case_.reduction, options);
  }
}

// Every rank makes two regions, since making one may be collective.
void Trial::start(CallBatch* batch) {
  const Plan plan = this->plan();
  const Contents input{{rank_, 0, plan.input_count}};
  const std::size_t output_count = length_of(plan.output);
  const Contents blank{{filler, 0, output_count}};
  Buffer in;
  Buffer out;
  if (!plan.in_place || plan.ignores_input || plan.ignores_output) {
    // An ignored argument is either absent, or present and left alone.
    const bool absent = plan.in_place || case_.seed % 2 == 0;
    const Contents given = plan.ignores_input && absent ? Contents{} : input;
    const Contents before = plan.ignores_output && absent ? Contents{} : blank;
    in = add_region("the input", given, given, true);
    out = add_region("the output", before, plan.ignores_output ? before : plan.output, false);
    if (plan.ignores_input && absent) in = {};
    if (plan.ignores_output && absent) out = {};
  } else if (output_count >= plan.input_count) {
    const std::size_t rest = output_count - plan.input_at - plan.input_count;
    out = add_region("the output", {{filler, 0, plan.input_at}, input[0], {filler, 0, rest}},
                     plan.output, true);
    in = out.slice(plan.input_at, plan.input_count);
    add_region("a bystander", {}, {}, false);
  } else {
    const std::size_t end = plan.output_at + output_count;
    in = add_region(
        "the shared buffer", input,
        {{rank_, 0, plan.output_at}, plan.output[0], {rank_, end, input[0].count - end}}, true);
    out = in.slice(plan.output_at, output_count);
    add_region("a bystander", {}, {}, false);
  }
  if (batch != nullptr) {
    add_to(*batch, in, out, plan);
  } else if (case_.async) {
    work_ = call_async(in, out, plan);
  } else {
    call_blocking(in, out, plan);
  }
}

void Trial::add_to(CallBatch& batch, Buffer in, Buffer out, const Plan& plan) const {
  if (case_.operation == Operation::all_reduce) batch.all_reduce(in, case_.reduction);
  if (case_.operation == Operation::broadcast) batch.broadcast(out, case_.root);
  if (case_.operation == Operation::all_gather) batch.all_gather(in, out);
  if (case_.operation == Operation::reduce_scatter) batch.reduce_scatter(in, out, case_.reduction);
  // All ranks list the same half of a send_recv first, and which half that is varies.
  const bool receives_first = case_.seed % 2 == 0;
  if (plan.source >= 0 && receives_first) batch.recv(out, plan.source);
  if (plan.destination >= 0) batch.send(in, plan.destination);
  if (plan.source >= 0 && !receives_first) batch.recv(out, plan.source);
}

void Trial::call_blocking(Buffer in, Buffer out, const Plan& plan) {
  const CallOptions options{.stream = memory_->stream()};
  const Reduction op = case_.reduction;
  const int root = case_.root;
  switch (case_.operation) {
    case Operation::barrier:
      return comm_.barrier(options);
    case Operation::all_reduce:
      return plan.in_place ? comm_.all_reduce(in, op, options)
                           : comm_.all_reduce(in, out, op, options);
    case Operation::broadcast:
      return plan.in_place ? comm_.broadcast(out, root, options)
                           : comm_.broadcast(in, out, root, options);
    case Operation::reduce:
      return plan.in_place ? comm_.reduce(in, op, root, options)
                           : comm_.reduce(in, out, op, root, options);
    case Operation::all_gather:
      return comm_.all_gather(in, out, options);
    case Operation::all_gather_v:
      return comm_.all_gather_v(in, out, plan.counts, options);
    case Operation::gather:
      return comm_.gather(in, out, root, options);
    case Operation::gather_v:
      return comm_.gather_v(in, out, plan.counts, root, options);
    case Operation::scatter:
      return comm_.scatter(in, out, root, options);
    case Operation::scatter_v:
      return comm_.scatter_v(in, out, plan.counts, root, options);
    case Operation::reduce_scatter:
      return comm_.reduce_scatter(in, out, op, options);
    case Operation::reduce_scatter_v:
      return comm_.reduce_scatter_v(in, out, plan.counts, op, options);
    case Operation::all_to_all:
      return comm_.all_to_all(in, out, options);
    case Operation::all_to_all_v:
      return comm_.all_to_all_v(in, out, plan.counts, plan.output_counts, options);
    case Operation::send:
    case Operation::recv:
      if (plan.destination >= 0) comm_.send(in, plan.destination, options);
      if (plan.source >= 0) comm_.recv(out, plan.source, options);
      return;
    case Operation::send_recv:
      return comm_.send_recv(in, plan.destination, out, plan.source, options);
  }
}

Work Trial::call_async(Buffer in, Buffer out, const Plan& plan) {
  const CallOptions options{.stream = memory_->stream()};
  const Reduction op = case_.reduction;
  const int root = case_.root;
  switch (case_.operation) {
    case Operation::barrier:
      return comm_.barrier_async(options);
    case Operation::all_reduce:
      return plan.in_place ? comm_.all_reduce_async(in, op, options)
                           : comm_.all_reduce_async(in, out, op, options);
    case Operation::broadcast:
      return plan.in_place ? comm_.broadcast_async(out, root, options)
                           : comm_.broadcast_async(in, out, root, options);
    case Operation::reduce:
      return plan.in_place ? comm_.reduce_async(in, op, root, options)
                           : comm_.reduce_async(in, out, op, root, options);
    case Operation::all_gather:
      return comm_.all_gather_async(in, out, options);
    case Operation::all_gather_v:
      return comm_.all_gather_v_async(in, out, plan.counts, options);
    case Operation::gather:
      return comm_.gather_async(in, out, root, options);
    case Operation::gather_v:
      return comm_.gather_v_async(in, out, plan.counts, root, options);
    case Operation::scatter:
      return comm_.scatter_async(in, out, root, options);
    case Operation::scatter_v:
      return comm_.scatter_v_async(in, out, plan.counts, root, options);
    case Operation::reduce_scatter:
      return comm_.reduce_scatter_async(in, out, op, options);
    case Operation::reduce_scatter_v:
      return comm_.reduce_scatter_v_async(in, out, plan.counts, op, options);
    case Operation::all_to_all:
      return comm_.all_to_all_async(in, out, options);
    case Operation::all_to_all_v:
      return comm_.all_to_all_v_async(in, out, plan.counts, plan.output_counts, options);
    case Operation::send:
    case Operation::recv:
      if (plan.destination >= 0) return comm_.send_async(in, plan.destination, options);
      if (plan.source >= 0) return comm_.recv_async(out, plan.source, options);
      break;
    case Operation::send_recv:
      return comm_.send_recv_async(in, plan.destination, out, plan.source, options);
  }
  return {};
}

std::string Trial::finish() {
  work_.wait();
  for (const Region& region : regions_) {
    region.block->download();
    // An abort ends the stream's work too. An empty batch then throws the job's failure.
    CallBatch(comm_).run();
    std::size_t at = 0;
    for (const Stretch& stretch : region.after) {
      const std::byte* elements = region.block->host() + (at * size_of(case_.type));
      if (const auto wrong = sequence(stretch).compare(elements, stretch.count)) {
        const auto index = static_cast<std::ptrdiff_t>(at + wrong->index - margin());
        const bool outside = &stretch == &region.after.front() || &stretch == &region.after.back();
        return fmt::format("{}{}: on rank {}, element {} of {}{} is {}, not {}", describe(case_),
                           is_batched_ ? ", in a batch" : "", rank_, index, region.name,
                           outside ? ", beyond its bounds," : "", wrong->actual, wrong->expected);
      }
      at += stretch.count;
    }
  }
  return {};
}

std::string Trial::output_bytes() const {
  const std::size_t skipped = margin() * size_of(case_.type);
  for (const Region& region : regions_) {
    if (region.name != "the output") continue;
    return {reinterpret_cast<const char*>(region.block->host()) + skipped,
            region.block->size() - (2 * skipped)};
  }
  return {};
}

}  // namespace cohort::check
