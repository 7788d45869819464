// Sees to it that the ranks compare a collective's signatures before any output is written, in the
// cheapest way that the backend allows:
//
// 1. A backend with COHORT_CHECKS_SIGNATURES gets the signature with the collective's first call.
// 2. One with COHORT_EXCHANGE runs the eager round: a reduction by recursive doubling, with the
//    signature at the start of each message. It also carries small calls whole.
// 3. On any other, the signatures go through all_gather.
#pragma once

#include <utility>

#include "call/buffers.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// Up to this size, a call across a network takes its time from the number of its steps rather than
/// from its bytes. A method with few steps is then the better one, even if it moves more.
constexpr std::size_t small_call_bytes(int ranks) { return std::size_t{4096} * ranks; }

/// Whatever compares signatures throws `SignatureMismatch` on every rank if they differ.
class SignatureCheck {
 public:
  /// Without `checks`, the messages of the eager round leave the signature out.
  SignatureCheck(const Transport& transport, bool checks);

  /// Starts a collective. With a null signature nothing is compared.
  void begin(const cohort_signature* signature, void* stream, std::int64_t timeout_ns) {
    uncompared_ = size_ > 1 ? signature : nullptr;
    stream_ = stream;
    timeout_ns_ = timeout_ns;
  }

  /// Compares the signatures, unless that has been done.
  void compare_now() {
    if (uncompared_ != nullptr) compare();
  }

  /// Every call to the backend passes through here on its way to `submit`. It gives the call the
  /// collective's stream and timeout, and either attaches the signature or compares it first.
  const cohort_call& prepare(cohort_call& call) {
    if (backend_compares_ && call.operation != COHORT_EXCHANGE) {
      call.signature = std::exchange(uncompared_, nullptr);
    } else {
      compare_now();
    }
    call.stream = stream_;
    call.timeout_ns = timeout_ns_;
    return call;
  }

  [[nodiscard]] std::int64_t timeout_ns() const { return timeout_ns_; }

  /// A barrier is a collective that consists of the comparison alone.
  void barrier();

  [[nodiscard]] bool fits_eager_round(std::size_t bytes) const { return bytes < eager_limit_; }
  /// The round hands every rank the whole payload, which is more than most calls need to move.
  /// Between nodes, that pays only for a small call.
  [[nodiscard]] bool suits_eager_round(std::size_t bytes) const { return bytes < suitable_limit_; }
  /// Where the caller puts its contribution to the eager round, and finds the result.
  Buffer eager_payload(std::size_t count, DataType type);
  /// Reduces the ranks' payloads, and compares the signatures on the way.
  void run_eager_round(const Buffer& payload, Op op);

  /// For when no more calls will come.
  void free_scratch() {
    message_memory_ = {};
    gathered_signatures_ = {};
  }

 private:
  void compare();
  void swap_messages(std::size_t bytes, int destination, int source);
  void merge_message(const Buffer& payload, Op op, bool theirs_first);

  const Transport& transport_;
  int rank_;
  int size_;
  bool backend_compares_;
  std::size_t eager_limit_ = 0;     ///< One more than the largest payload; 0 if there is no round.
  std::size_t suitable_limit_ = 0;  ///< Likewise, for `suits_eager_round`.
  std::size_t skipped_bytes_ = 0;   ///< How much of the start of each message is not sent.
  Scratch message_memory_;
  Buffer our_message_;
  Buffer their_message_;
  Scratch gathered_signatures_;

  // Of the collective in progress.
  const cohort_signature* uncompared_ = nullptr;
  void* stream_ = nullptr;
  std::int64_t timeout_ns_ = 0;
};

}  // namespace cohort::detail
