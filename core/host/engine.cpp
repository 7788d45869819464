#include "host/engine.hpp"

#include <fmt/format.h>

#include <array>
#include <cstdio>

#include "cohort/codec.hpp"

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
  // Not fmt::format_to_n: clang 18 and later cannot link it against a libfmt that g++ built.
  std::snprintf(envelope.place.data(), envelope.place.size(), "%s:%d",
                path.data() + (path.rfind('/') + 1), request.options.line);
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
    Request agreed = request;
    agreed.block = largest_block(request);
    transfers_.run(agreed);
  } else {
    transfers_.run(request);
  }
  // An empty call has sent nothing, but must still match.
  wire_.agree();
}

std::size_t Engine::agree(const Request& request, bool compare, std::int64_t timeout_ns) {
  wire_.begin(compare ? &request.signature : nullptr, nullptr, timeout_ns);
  const bool is_uneven = request.operation == Operation::all_to_all_v;
  const std::size_t block = is_uneven ? largest_block(request) : request.block;
  wire_.agree();
  return block;
}

// No rank knows all the counts, so they check each other's and find the largest block first.
std::size_t Engine::largest_block(const Request& request) {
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
  std::size_t largest = request.block;
  const Buffer block(&largest, 1);
  reductions_.all_reduce(block, block, Op::max);
  return largest;
}

void Engine::move(const Request& request, ConstBuffer in, Buffer out,
                  std::int64_t timeout_ns) const {
  const bool sends = request.operation == Operation::send;
  cohort_call call =
      make_call(static_cast<int>(request.operation), in, out, in.count() + out.count());
  (sends ? call.destination : call.source) = request.root;
  call.stream = request.options.stream;
  call.timeout_ns = timeout_ns;
  transport_.submit(call);
}

void Engine::compare_envelopes(const Request& request, std::int64_t timeout_ns) const {
  const bool sends = request.operation == Operation::send;
  const Envelope ours = envelope_of(request);
  Envelope theirs = ours;
  if (transport_.has(COHORT_STREAM_ORDERED)) {
    // Through the backend it would have to wait for the GPU.
    const int rank = transport_.topology().rank;
    const std::string key =
        fmt::format("{}/envelope/{}/{}/{}", transport_.topology().id, sends ? rank : request.root,
                    sends ? request.root : rank, request.signature.sequence);
    if (sends) return transport_.job().control().send(Set{key, encode(ours)});
    theirs = decode<Envelope>(transport_.job().store_get(key));
    transport_.job().control().send(Erase{key});
  } else {
    const Buffer bytes(&theirs, sizeof theirs, DataType::byte);
    move(request, sends ? bytes : Buffer(), sends ? Buffer() : bytes, timeout_ns);
  }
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

void Engine::transfer(const Request& request, bool compare, std::int64_t timeout_ns) const {
  if (compare) compare_envelopes(request, timeout_ns);
  const ConstBuffer in = as_bytes(request.in);
  const Buffer out = as_bytes(request.out);
  const std::size_t piece = message_piece(transport_);
  for (std::size_t first = 0; first < in.count() + out.count(); first += piece) {
    move(request, clip(in, first, piece), clip(out, first, piece), timeout_ns);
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
