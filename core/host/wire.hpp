// Hands one collective's calls to the transport, and sees to it that the ranks have compared their
// signatures before any output is written.
#pragma once

#include <cstring>
#include <memory>
#include <vector>

#include "cohort/buffer.hpp"
#include "plugin/transport.hpp"

namespace cohort::detail {

/// The most bytes in any scratch buffer, whatever the size of the call.
inline constexpr std::size_t scratch_limit = 2 << 20;

/// The most bytes that are staged to or from a GPU at once.
inline constexpr std::size_t piece_limit = 4 << 20;

/// Messages go in pieces of this size, so that a staged end matches one that is not.
inline std::size_t message_piece(const Transport& transport) {
  return std::bit_floor(std::min<std::size_t>(piece_limit, transport.capabilities().max_bytes));
}

/// Memory that grows on demand and is then reused.
class Scratch {
 public:
  Buffer get(std::size_t count, DataType type = DataType::byte) {
    const std::size_t bytes = count * size_of(type);
    if (bytes > capacity_) {
      capacity_ = std::bit_ceil(bytes);
      memory_ = std::make_unique_for_overwrite<std::byte[]>(capacity_);
    }
    return {memory_.get(), count, type};
  }

 private:
  std::unique_ptr<std::byte[]> memory_;
  std::size_t capacity_ = 0;
};

inline ConstBuffer as_bytes(const ConstBuffer& buffer) {
  return {buffer.data(), buffer.size_bytes(), DataType::byte, buffer.device()};
}
inline Buffer as_bytes(const Buffer& buffer) {
  return {buffer.data(), buffer.size_bytes(), DataType::byte, buffer.device()};
}

/// The part of `buffer` that lies within `count` elements from `first`, which may be none.
template <class View>
View clip(const View& buffer, std::size_t first, std::size_t count) {
  first = std::min(first, buffer.count());
  return buffer.slice(first, std::min(count, buffer.count() - first));
}

/// Copies host memory, unless it is already in place.
inline void copy(const ConstBuffer& from, const Buffer& to) {
  if (from.count() != 0 && from.data() != to.data()) {
    std::memcpy(to.data(), from.data(), from.size_bytes());
  }
}

extern const cohort_call blank_call;

inline cohort_call make_call(int operation, const ConstBuffer& in, const Buffer& out,
                             std::size_t block) {
  const auto describe = [](cohort_buffer& view, const ConstBuffer& buffer) {
    view.data = const_cast<void*>(buffer.data());
    view.count = buffer.count();
    view.type = static_cast<int>(buffer.type());
    view.memory = static_cast<int>(buffer.device().kind);
    view.device = buffer.device().index;
  };
  // A copy is several times as quick as the string instruction that would clear it.
  cohort_call call = blank_call;
  call.operation = operation;
  describe(call.input, in);
  describe(call.output, out);
  call.block_count = block;
  return call;
}

class Wire {
 public:
  explicit Wire(Transport& transport);

  /// Starts a collective. With a null signature nothing is compared.
  void begin(const cohort_signature* signature, void* stream, std::int64_t timeout_ns) {
    pending_ = size_ > 1 ? signature : nullptr;
    stream_ = stream;
    timeout_ns_ = timeout_ns;
  }

  /// Compares the signatures now, unless that has been done. Like `submit` and `combine`, it throws
  /// `Disagreement` on every rank if they differ.
  void agree() {
    if (pending_ != nullptr) compare_signatures();
  }

  void submit(cohort_call& call) {
    if (backend_compares_ && call.operation != COHORT_EXCHANGE) {
      call.signature = std::exchange(pending_, nullptr);
    } else {
      agree();
    }
    send(call);
  }

  void barrier();

  /// Sends and receives bytes at once. An empty side is left out.
  void exchange(const ConstBuffer& in, int destination, const Buffer& out, int source);

  // The first round: a reduction by recursive doubling that carries the signature, so that a small
  // call costs one round with its check, and the transport never sees sizes that differ.

  [[nodiscard]] bool fits_first_round(std::size_t bytes) const { return bytes < round_capacity_; }
  /// Where the caller puts its contribution, and finds the result.
  Buffer round_payload(std::size_t count, DataType type);
  void combine(const Buffer& payload, Op op);

  [[nodiscard]] const Transport& transport() const { return transport_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }

  /// The bytes that each rank may contribute to an all_gather into scratch memory.
  [[nodiscard]] std::size_t gather_piece_bytes() const;

 private:
  void compare_signatures();
  void send(cohort_call& call) {
    call.stream = stream_;
    call.timeout_ns = timeout_ns_;
    transport_.submit(call);
  }
  void swap_messages(std::size_t bytes, int destination, int source);
  void merge(const Buffer& payload, Op op, bool theirs_first);

  Transport& transport_;
  int rank_;
  int size_;
  bool backend_compares_;
  std::size_t round_capacity_ = 0;  ///< One more than the largest payload; 0 if there is no round.
  std::size_t unsent_ = 0;          ///< With checks off, signatures are blank and stay at home.
  Buffer ours_;
  Buffer theirs_;
  Scratch messages_;
  Scratch signatures_;
  const cohort_signature* pending_ = nullptr;
  void* stream_ = nullptr;
  std::int64_t timeout_ns_ = 0;
};

}  // namespace cohort::detail
