#include "device/comparisons.hpp"

#include <fmt/format.h>

#include <array>
#include <bit>

#include "call/description.hpp"
#include "call/validation.hpp"
#include "control/tally.hpp"
#include "os/deadline.hpp"

namespace cohort::detail {
namespace {

constexpr const char* order_conflict =
    "deadlock: the ranks make their calls on device buffers in different orders";

std::uint64_t hash_of_words(const std::array<std::uint64_t, 3>& words) {
  return scramble(scramble(scramble(words[0]) + words[1]) + words[2]);
}

std::string name_previous(const Position& position) {
  const auto [operation, line, file] = position.previous;
  if (file == nullptr) return "first";
  return fmt::format("after {} at {}", name_of(operation), name_call_site(file, line));
}

// A backend takes this only as information. The watchdog enforces the call's own timeout.
std::int64_t timeout_ns_of(const Request& request) {
  return to_nanoseconds(request.options.timeout.value_or(forever)).count();
}

}  // namespace

void CollectiveComparison::run(Request request, const cohort_signature* signature,
                               const Request& cause) {
  validate(request, topology_.rank, topology_.size());
  if (signature != nullptr) request.signature = *signature;
  host_.run(request, {.timeout_ns = timeout_ns_of(cause), .compares = signature != nullptr});
}

// Over all ranks these add up to 0 if they have one signature, and in an all_to_all_v each expects
// what the others send.
std::uint64_t CollectiveComparison::balance_of(const Request& request) const {
  const std::uint64_t rank = topology_.rank;
  std::uint64_t balance =
      hash_of_words(std::bit_cast<std::array<std::uint64_t, 3>>(request.signature));
  if (rank == 0) balance *= 1 - static_cast<std::uint64_t>(topology_.size());
  if (request.operation != Operation::all_to_all_v) return balance;
  for (std::size_t peer = 0; peer < request.in_counts.size(); ++peer) {
    balance += hash_of_words({rank, peer, request.in_counts[peer]});
    balance -= hash_of_words({peer, rank, request.out_counts[peer]});
  }
  return balance;
}

std::size_t CollectiveComparison::compare(std::span<const EnqueuedCall* const> calls) {
  const Request& first = calls.front()->request.get();
  // No real call has such a count, and it is not 0, for which nothing would be reduced.
  cohort_signature signature = first.signature;
  signature.count = ~signature.count;
  std::uint64_t common = calls.size();
  const Buffer count(&common, 1);
  run({Operation::all_reduce, {}, count, count, Op::min}, &signature, first);

  words_.clear();
  for (const EnqueuedCall* call : calls.first(common)) {
    words_.push_back(balance_of(call->request.get()));
    words_.push_back(call->position.balance);
  }
  run({Operation::all_reduce, {}, words_, words_}, nullptr, first);
  if (words_[0] != 0) throw SignatureMismatch();
  if (words_[1] != 0) explain_conflict(*calls.front());
  const auto unbalanced = std::ranges::find_if(words_, [](std::uint64_t sum) { return sum != 0; });
  return (unbalanced - words_.begin()) / 2;
}

void CollectiveComparison::explain_conflict(const EnqueuedCall& call) {
  constexpr std::size_t room = 160;
  const Request& request = call.request.get();
  std::string own =
      fmt::format("at {}, {}", name_call_site(request.options), name_previous(call.position));
  own.resize(room);
  std::string all(room * topology_.size(), '\0');
  run({Operation::all_gather, {}, own, all}, nullptr, request);
  Tally tally;
  for (int rank = 0; rank < topology_.size(); ++rank) {
    const std::string text = all.substr(room * rank, room);
    tally.add(text.substr(0, text.find('\0')), topology_.members[rank]);
  }
  throw TimeoutError(
      fmt::format("{}; all groups share one order on a device, and it differs before {} #{}{}",
                  order_conflict, name_function(request.operation, request.purpose), call.number,
                  indented(tally.lines(": "))),
      tally.size() > 1 && topology_.size() > 2 ? tally.odd_one_out() : -1);
}

std::string describe_enqueued(const Request& request) {
  if (request.operation != Operation::all_to_all_v) return describe_digested(request);
  return fmt::format("sending {} and expecting {}", name_counts(request.in_counts),
                     name_counts(request.out_counts));
}

TransferEnd meet_other_end(HostCompanion& companion, const Request& request,
                           const Position* position) {
  const Topology& topology = companion.instance().topology();
  const bool sends = request.operation == Operation::send;
  const BackendInstance& link = sends ? companion.link(topology.rank, request.peer())
                                      : companion.link(request.peer(), topology.rank);
  const auto move = [&](Operation operation, TransferEnd& end) {
    const Buffer bytes(&end, sizeof end, DataType::byte);
    const bool is_outgoing = operation == Operation::send;
    cohort_call call = make_call(operation, is_outgoing ? bytes : Buffer(),
                                 is_outgoing ? Buffer() : bytes, sizeof end);
    (is_outgoing ? call.destination : call.source) = sends ? 1 : 0;
    call.timeout_ns = timeout_ns_of(request);
    link.submit(call);
  };
  TransferEnd own{};
  own.envelope = envelope_of(request);
  own.is_enqueued = position != nullptr;
  own.is_captured = (request.signature.flags & captured_flag) != 0;
  if (position != nullptr)
    std::tie(own.first, own.last) = std::pair(position->first, position->last);

  TransferEnd other{};
  if (sends) move(Operation::send, own);
  move(Operation::recv, other);
  if (sends) return other;
  require_expected(other.envelope, request, topology);
  if (own.is_captured != other.is_captured) {
    const int sender = topology.members[request.peer()];
    throw MismatchError(
        fmt::format("message #{} differs between ranks: of rank {}'s send at {} and rank {}'s recv "
                    "at {}, only the {} is captured into a graph",
                    request.signature.sequence, sender, call_site_of(other.envelope),
                    topology.members[topology.rank], call_site_of(own.envelope),
                    own.is_captured ? "recv" : "send"),
        sender);
  }
  move(Operation::send, own);
  return other;
}

void require_same_position(const Request& request, const Position& position,
                           const TransferEnd& other, const Topology& topology) {
  if (position.can_match({.first = other.first, .last = other.last, .previous = {}})) return;
  const bool sends = request.operation == Operation::send;
  throw TimeoutError(fmt::format(
      "{0}: rank {1}'s {2} at {3} ({4}) is its call #{5} with rank {6}, whose {7} at {8} is call "
      "#{9}. A pending send or recv holds up the device; start those that depend on each other "
      "together, by send_recv or in a CallBatch",
      order_conflict, topology.members[topology.rank], name_of(request.operation),
      name_call_site(request.options), name_previous(position), position.first,
      topology.members[request.peer()], sends ? "recv" : "send", call_site_of(other.envelope),
      other.first));
}

}  // namespace cohort::detail
