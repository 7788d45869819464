#include "host/signature_check.hpp"

#include <array>
#include <bit>

#include "kernels/kernels.hpp"

namespace cohort::detail {
namespace {

// What precedes the payload in a message of the eager round.
struct Header {
  cohort_signature signature;
  std::uint64_t differs;  // Whether any two ranks so far have had different signatures.
};

Header& header_of(const Buffer& message) { return *static_cast<Header*>(message.data()); }

}  // namespace

SignatureCheck::SignatureCheck(const Transport& transport, bool checks)
    : transport_(transport),
      rank_(transport.topology().rank),
      size_(transport.topology().size()),
      backend_compares_(transport.capabilities().has(COHORT_CHECKS_SIGNATURES)) {
  if (backend_compares_ || size_ == 1 || !transport.capabilities().has(COHORT_EXCHANGE)) return;
  const std::size_t payload = transport.capabilities().eager_bytes / 8 * 8;
  const std::size_t message = sizeof(Header) + payload;
  const Buffer both = message_memory_.get(2 * message);
  our_message_ = both.slice(0, message);
  their_message_ = both.slice(message, message);
  header_of(their_message_) = {};
  if (!checks) skipped_bytes_ = sizeof(cohort_signature);
  eager_limit_ = payload + 1;
  const bool spans_nodes = transport.topology().node_count > 1;
  suitable_limit_ = (spans_nodes ? std::min(payload, small_call_bytes(size_)) : payload) + 1;
}

void SignatureCheck::compare() {
  if (backend_compares_ || fits_eager_round(0)) return barrier();
  const cohort_signature* ours = std::exchange(uncompared_, nullptr);
  const Buffer all = gathered_signatures_.get(sizeof *ours * size_);
  cohort_call call =
      make_call(COHORT_ALL_GATHER, {ours, sizeof *ours, DataType::byte}, all, sizeof *ours);
  transport_.submit(prepare(call));
  for (std::size_t at = 0; at < all.count(); at += sizeof *ours) {
    if (std::memcmp(all.slice(at, 0).data(), ours, sizeof *ours) != 0) throw SignatureMismatch();
  }
}

void SignatureCheck::barrier() {
  if (fits_eager_round(0)) return run_eager_round(eager_payload(0, DataType::uint8), Op::sum);
  cohort_call call = make_call(COHORT_BARRIER, {}, {}, 0);
  transport_.submit(prepare(call));
}

Buffer SignatureCheck::eager_payload(std::size_t count, DataType type) {
  return {our_message_.slice(sizeof(Header), 0).data(), count, type};
}

void SignatureCheck::swap_messages(std::size_t bytes, int destination, int source) {
  const std::size_t sent = destination >= 0 ? bytes - skipped_bytes_ : 0;
  // The other rank's message has another length if its call differs, so there is room for any.
  const std::size_t room = source >= 0 ? their_message_.count() - skipped_bytes_ : 0;
  cohort_call call = make_exchange(our_message_.slice(skipped_bytes_, sent), destination,
                                   their_message_.slice(skipped_bytes_, room), source);
  transport_.submit(prepare(call));
}

// Both partners put the lower rank's operand first, so they get the same bits.
void SignatureCheck::merge_message(const Buffer& payload, Op op, bool theirs_first) {
  Header& ours = header_of(our_message_);
  if (std::memcmp(&ours, their_message_.data(), sizeof ours) != 0) ours.differs = 1;
  if (ours.differs != 0 || payload.count() == 0) return;
  const std::array outputs{payload.data()};
  std::array<const void*, 2> inputs{payload.data(), their_message_.slice(sizeof ours, 0).data()};
  if (theirs_first) std::swap(inputs[0], inputs[1]);
  kernels().reduce(outputs, inputs, payload.count(), payload.type(), op);
}

void SignatureCheck::run_eager_round(const Buffer& payload, Op op) {
  const cohort_signature* signature = std::exchange(uncompared_, nullptr);
  header_of(our_message_) = {signature != nullptr ? *signature : cohort_signature{}, 0};
  const std::size_t bytes = sizeof(Header) + payload.size_bytes();

  // The ranks beyond a power of two hand their part to a partner, and get the result from it.
  const int doubling = static_cast<int>(std::bit_floor(static_cast<unsigned>(size_)));
  if (rank_ >= doubling) {
    swap_messages(bytes, rank_ - doubling, rank_ - doubling);
    copy(their_message_.slice(0, bytes), our_message_);
  } else {
    const bool has_extra = rank_ + doubling < size_;
    if (has_extra) {
      swap_messages(bytes, -1, rank_ + doubling);
      merge_message(payload, op, false);
    }
    for (int distance = 1; distance < doubling; distance *= 2) {
      const int partner = rank_ ^ distance;
      swap_messages(bytes, partner, partner);
      merge_message(payload, op, partner < rank_);
    }
    if (has_extra) swap_messages(bytes, rank_ + doubling, -1);
  }
  if (header_of(our_message_).differs != 0) throw SignatureMismatch();
}

}  // namespace cohort::detail
