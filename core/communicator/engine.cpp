#include "communicator/engine.hpp"

#include <fmt/core.h>

#include <array>

namespace cohort::detail {
namespace {

// Goes ahead of each point-to-point message, so that the receiver can refuse one it does not
// expect.
struct Envelope {
  std::uint64_t count;
  DataType type;
  std::array<char, 55> place;
};

Envelope envelope_of(const Request& request) {
  Envelope envelope{request.signature.count, request.in.type(), {}};
  const std::string_view path = request.options.file != nullptr ? request.options.file : "?";
  fmt::format_to_n(envelope.place.data(), envelope.place.size() - 1, "{}:{}",
                   path.substr(path.rfind('/') + 1), request.options.line);
  return envelope;
}

}  // namespace

void Engine::run(const Request& request, bool compare, std::int64_t timeout_ns) {
  wire_.begin(compare ? &request.signature : nullptr, request.options.stream, timeout_ns);
  if (is_reduction(request.operation)) {
    reductions_.run(request);
  } else if (request.operation == Operation::barrier) {
    wire_.barrier();
  } else if (request.operation == Operation::all_to_all_v) {
    all_to_all_v(request);
  } else {
    transfers_.run(request);
  }
  // An empty call has sent nothing, but must still match.
  wire_.agree();
}

// No rank knows all the counts, so they check each other's and find the largest block first.
void Engine::all_to_all_v(Request request) {
  announced_.resize(wire_.size());
  Request counts{Operation::all_to_all, request.options, request.in_counts, announced_};
  validate(counts, wire_.rank(), wire_.size());
  transfers_.run(counts);
  const std::vector<int>& members = transport_.topology().members;
  for (int peer = 0; peer < wire_.size(); ++peer) {
    if (announced_[peer] == request.out_counts[peer]) continue;
    transport_.job().fail(
        {Failure::Kind::mismatch, members[peer],
         fmt::format(
             "all_to_all_v #{} at {} differs between ranks: rank {} sends {} {} to rank {}, "
             "which expects {}",
             request.signature.sequence, name_place(request.options.file, request.options.line),
             members[peer], announced_[peer], name_of(request.in.type()), members[wire_.rank()],
             request.out_counts[peer])});
  }
  const Buffer block(&request.block, 1);
  reductions_.all_reduce(block, block, Op::max);
  transfers_.run(request);
}

void Engine::transfer(const Request& request, bool compare, std::int64_t timeout_ns) const {
  const bool sends = request.operation == Operation::send;
  const auto move = [&](ConstBuffer in, Buffer out) {
    cohort_call call =
        make_call(static_cast<int>(request.operation), in, out, in.count() + out.count());
    (sends ? call.destination : call.source) = request.root;
    call.stream = request.options.stream;
    call.timeout_ns = timeout_ns;
    transport_.submit(call);
  };
  if (compare) {
    const Envelope ours = envelope_of(request);
    Envelope theirs = ours;
    const Buffer bytes(&theirs, sizeof theirs, DataType::byte);
    move(sends ? bytes : Buffer(), sends ? Buffer() : bytes);
    if (theirs.count != ours.count || theirs.type != ours.type) {
      const int sender = transport_.topology().members[request.root];
      transport_.job().fail(
          {Failure::Kind::mismatch, sender,
           fmt::format(
               "message #{} differs between ranks: rank {} passed {} {} to send at {}, rank {} "
               "passed {} {} to recv at {}",
               request.signature.sequence, sender, theirs.count, name_of(theirs.type),
               theirs.place.data(), transport_.job().rank, ours.count, name_of(ours.type),
               ours.place.data())});
    }
  }
  const ConstBuffer in = as_bytes(request.in);
  const Buffer out = as_bytes(request.out);
  const std::size_t piece = transport_.capabilities().max_bytes;
  for (std::size_t first = 0; first < in.count() + out.count(); first += piece) {
    move(clip(in, first, piece), clip(out, first, piece));
  }
}

Support Engine::support(Operation operation) const {
  if (operation < Operation::send)
    return transport_.has(operation) ? Support::native : Support::derived;
  if (!transport_.has(Operation::send) || !transport_.has(Operation::recv))
    return Support::unsupported;
  return operation == Operation::send_recv ? Support::derived : Support::native;
}

Support Engine::support(DataType type, Op op) const {
  if (objection_to(type, op) != nullptr) return Support::unsupported;
  const auto [backend_type, backend_op] = lowered(type, op);
  return transport_.reduces(backend_type, backend_op) ? Support::native : Support::derived;
}

}  // namespace cohort::detail
