#include "host/wire.hpp"

#include <array>
#include <bit>

#include "kernels/kernels.hpp"

namespace cohort::detail {
namespace {

// What precedes the payload in a message of the first round.
struct Header {
  cohort_signature signature;
  std::uint64_t differs;
};

Header& header_of(const Buffer& message) { return *static_cast<Header*>(message.data()); }

}  // namespace

constinit const cohort_call blank_call = [] {
  cohort_call call{};
  call.size = sizeof call;
  call.destination = call.source = -1;
  return call;
}();

Wire::Wire(Transport& transport)
    : transport_(transport),
      rank_(transport.topology().rank),
      size_(transport.topology().size()),
      backend_compares_(transport.has(COHORT_CHECKS_SIGNATURES)) {
  if (backend_compares_ || size_ == 1 || !transport.has(COHORT_EXCHANGE)) return;
  const std::size_t payload = transport.capabilities().eager_bytes / 8 * 8;
  const std::size_t message = sizeof(Header) + payload;
  const Buffer both = messages_.get(2 * message);
  ours_ = both.slice(0, message);
  theirs_ = both.slice(message, message);
  header_of(theirs_) = {};
  if (!transport.job().settings.checks) unsent_ = sizeof(cohort_signature);
  round_capacity_ = payload + 1;
}

void Wire::compare_signatures() {
  if (backend_compares_ || fits_first_round(0)) return barrier();
  const cohort_signature* ours = std::exchange(pending_, nullptr);
  const Buffer all = signatures_.get(sizeof *ours * size_);
  cohort_call call =
      make_call(COHORT_ALL_GATHER, {ours, sizeof *ours, DataType::byte}, all, sizeof *ours);
  send(call);
  for (std::size_t at = 0; at < all.count(); at += sizeof *ours) {
    if (std::memcmp(all.slice(at, 0).data(), ours, sizeof *ours) != 0) throw Disagreement();
  }
}

void Wire::barrier() {
  if (fits_first_round(0)) return combine(round_payload(0, DataType::uint8), Op::sum);
  cohort_call call = make_call(COHORT_BARRIER, {}, {}, 0);
  submit(call);
}

void Wire::exchange(const ConstBuffer& in, int destination, const Buffer& out, int source) {
  agree();
  if (in.count() == 0 && out.count() == 0) return;
  cohort_call call = make_call(COHORT_EXCHANGE, in, out, 0);
  if (in.count() != 0) call.destination = destination;
  if (out.count() != 0) call.source = source;
  send(call);
}

Buffer Wire::round_payload(std::size_t count, DataType type) {
  return {ours_.slice(sizeof(Header), 0).data(), count, type};
}

void Wire::swap_messages(std::size_t bytes, int destination, int source) {
  exchange(ours_.slice(unsent_, destination >= 0 ? bytes - unsent_ : 0), destination,
           theirs_.slice(unsent_, source >= 0 ? theirs_.count() - unsent_ : 0), source);
}

// Both partners put the lower rank's operand first, so they get the same bits.
void Wire::merge(const Buffer& payload, Op op, bool theirs_first) {
  Header& ours = header_of(ours_);
  if (std::memcmp(&ours, theirs_.data(), sizeof ours) != 0) ours.differs = 1;
  if (ours.differs != 0 || payload.count() == 0) return;
  const std::array outputs{payload.data()};
  std::array<const void*, 2> inputs{payload.data(), theirs_.slice(sizeof ours, 0).data()};
  if (theirs_first) std::swap(inputs[0], inputs[1]);
  kernels().reduce(outputs, inputs, payload.count(), payload.type(), op);
}

void Wire::combine(const Buffer& payload, Op op) {
  const cohort_signature* signature = std::exchange(pending_, nullptr);
  header_of(ours_) = {signature != nullptr ? *signature : cohort_signature{}, 0};
  const std::size_t bytes = sizeof(Header) + payload.size_bytes();

  // The ranks beyond a power of two hand their part to a partner, and get the result from it.
  const int doubling = static_cast<int>(std::bit_floor(static_cast<unsigned>(size_)));
  if (rank_ >= doubling) {
    swap_messages(bytes, rank_ - doubling, rank_ - doubling);
    copy(theirs_.slice(0, bytes), ours_);
  } else {
    const bool has_extra = rank_ + doubling < size_;
    if (has_extra) {
      swap_messages(bytes, -1, rank_ + doubling);
      merge(payload, op, false);
    }
    for (int distance = 1; distance < doubling; distance *= 2) {
      const int partner = rank_ ^ distance;
      swap_messages(bytes, partner, partner);
      merge(payload, op, partner < rank_);
    }
    if (has_extra) swap_messages(bytes, rank_ + doubling, -1);
  }
  if (header_of(ours_).differs != 0) throw Disagreement();
}

std::size_t Wire::gather_piece_bytes() const {
  const std::size_t whole =
      std::min<std::size_t>(scratch_limit, transport_.capabilities().max_bytes);
  return std::max<std::size_t>(whole / size_ / 8 * 8, 8);
}

}  // namespace cohort::detail
