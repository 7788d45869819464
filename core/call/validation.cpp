#include "call/validation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "call/description.hpp"

namespace cohort::detail {
namespace {

// More than any machine can address, so a larger buffer is a negative count or garbage.
constexpr std::size_t byte_limit = std::size_t{1} << 56U;

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(const Request& request,
                                                   fmt::format_string<Args...> problem,
                                                   Args&&... args) {
  throw refusal(request, fmt::format(problem, std::forward<Args>(args)...));
}

std::uintptr_t start_of(const ConstBuffer& buffer) {
  return std::bit_cast<std::uintptr_t>(buffer.data());
}

bool overlap(const ConstBuffer& a, const ConstBuffer& b) {
  return a.count() != 0 && b.count() != 0 && start_of(a) < start_of(b) + b.size_bytes() &&
         start_of(b) < start_of(a) + a.size_bytes();
}

template <class Number>
std::uint32_t add_to_digest(std::uint32_t digest, std::span<const Number> numbers) {
  for (const Number number : numbers) {
    const std::uint64_t mixed =
        (digest + static_cast<std::uint64_t>(number) + 1) * 0x9E3779B97F4A7C15U;
    digest = static_cast<std::uint32_t>(((mixed ^ (mixed >> 29U)) * 0xBF58476D1CE4E5B9U) >> 32U);
  }
  return digest;
}

class Validator {
 public:
  Validator(Request& request, int rank, int size) : request_(request), rank_(rank), size_(size) {}

  void run() {
    if (request_.options.timeout && !(request_.options.timeout->count() > 0)) {
      refuse(request_, "the timeout is {} s, but must be positive",
             request_.options.timeout->count());
    }
    request_.signature.operation = static_cast<std::uint8_t>(request_.operation);
    request_.signature.flags = static_cast<std::uint8_t>(request_.purpose);
    request_.signature.root = -1;
    if (request_.purpose == Purpose::list) {
      check_list();
    } else {
      check_shape();
    }
    request_.signature.digest = add_to_digest<char>(request_.signature.digest, request_.value_type);
    request_.signature.type = static_cast<std::uint8_t>(request_.in.type());
    if (request_.traits().reduces) check_reduction();
  }

 private:
  void check_shape() {
    Request& r = request_;
    const OperationTraits& traits = r.traits();
    if (r.operation == Operation::barrier) return check_group_members();
    if (!traits.is_collective) return check_transfer();

    using Root = OperationTraits::Root;
    const bool reads = traits.root != Root::source || is_root();
    const bool writes = traits.root != Root::destination || is_root();
    check_buffers(reads, writes);
    if (traits.splits_input && traits.splits_output) {
      check_all_to_all();
    } else if (traits.splits_output) {
      check_split(r.in, "input", r.out, "output", r.out_counts, writes);
    } else if (traits.splits_input) {
      check_split(r.out, "output", r.in, "input", r.in_counts, reads);
    } else {
      check_same_size(reads ? r.in.count() : r.out.count());
    }
  }

  void check_rank(const char* role, int rank) const {
    if (rank >= 0 && rank < size_) return;
    refuse(request_, "the {} is rank {}, but this communicator has ranks 0 to {}", role, rank,
           size_ - 1);
  }

  bool is_root() {
    check_rank("root", request_.root);
    request_.signature.root = request_.root;
    return rank_ == request_.root;
  }

  void check_buffer(const ConstBuffer& buffer, const char* role) const {
    if (buffer.type() > DataType::float64) refuse(request_, "the {} has an unknown type", role);
    if (buffer.count() == 0) return;
    if (buffer.data() == nullptr) {
      refuse(request_, "the {} is a null pointer, but has {} elements", role, buffer.count());
    }
    if (buffer.count() > byte_limit / 8) {
      refuse(request_, "the {} has {} elements, which cannot be right", role, buffer.count());
    }
    if ((start_of(buffer) & (size_of(buffer.type()) - 1)) != 0) {
      refuse(request_, "the {} is not aligned for {}", role, name_of(buffer.type()));
    }
  }

  // Afterwards both buffers have the call's type and device.
  void check_buffers(bool reads, bool writes) {
    Request& r = request_;
    if (reads) check_buffer(r.in, "input");
    if (writes) check_buffer(r.out, "output");
    const auto is_blank = [](const ConstBuffer& b) {
      return b.count() == 0 && b.type() == DataType::byte;
    };
    if (!reads || (writes && is_blank(r.in))) r.in = {nullptr, 0, r.out.type(), r.out.device()};
    if (!writes || is_blank(r.out)) r.out = {nullptr, 0, r.in.type(), r.in.device()};
    if (r.in.type() != r.out.type()) {
      refuse(r, "the input is {} but the output is {}", name_of(r.in.type()),
             name_of(r.out.type()));
    }
    if (r.in.device() != r.out.device()) refuse(r, "the input and output are on different devices");
    uses_both_ = reads && writes;
  }

  void check_same_size(std::size_t count) {
    Request& r = request_;
    r.block = r.signature.count = count;
    if (uses_both_ && r.in.count() != r.out.count()) {
      refuse(r, "the input has {} elements but the output has {}", r.in.count(), r.out.count());
    }
    if (r.in.data() != r.out.data() && overlap(r.in, r.out)) {
      refuse(r, "the input and output overlap without being the same memory");
    }
  }

  [[nodiscard]] std::size_t total_of(Counts counts) const {
    if (std::cmp_not_equal(counts.size(), size_)) {
      refuse(request_, "it needs one count for each of the {} ranks, but got {}", size_,
             counts.size());
    }
    std::size_t total = 0;
    for (const std::size_t count : counts) {
      if (count > byte_limit / 8 - total) refuse(request_, "the count {} cannot be right", count);
      total += count;
    }
    return total;
  }

  // `part` is this rank's block. `whole` has one block per rank, and may exist only on the root.
  void check_split(const ConstBuffer& part, const char* part_role, const ConstBuffer& whole,
                   const char* whole_role, Counts counts, bool has_whole) {
    Request& r = request_;
    std::size_t total = part.count() * size_;
    std::size_t first = part.count() * rank_;
    r.block = r.signature.count = part.count();
    if (r.traits().is_uneven) {
      total = r.signature.count = total_of(counts);
      first = std::accumulate(counts.begin(), counts.begin() + rank_, std::size_t{0});
      r.block = *std::max_element(counts.begin(), counts.end());
      r.signature.digest = add_to_digest(0, counts);
      if (part.count() != counts[rank_]) {
        refuse(r, "the {} has {} elements, but the counts give rank {} a block of {}", part_role,
               part.count(), rank_, counts[rank_]);
      }
    }
    if (!has_whole) return;
    if (whole.count() != total) {
      refuse(r, "the {} has {} elements, but needs {} for the blocks of {} ranks", whole_role,
             whole.count(), total, size_);
    }
    if (overlap(part, whole) && part.data() != whole.slice(first, 0).data()) {
      refuse(r, "the {} overlaps the {} without being this rank's block of it", part_role,
             whole_role);
    }
  }

  void check_all_to_all() {
    Request& r = request_;
    if (overlap(r.in, r.out)) refuse(r, "the input and output overlap");
    if (!r.traits().is_uneven) {
      check_same_size(r.in.count());
      r.block = r.in.count() / size_;
      if (r.in.count() % size_ == 0) return;
      refuse(r, "{} elements do not split evenly among {} ranks", r.in.count(), size_);
    }
    const std::size_t sent = total_of(r.in_counts);
    const std::size_t received = total_of(r.out_counts);
    if (sent != r.in.count() || received != r.out.count()) {
      refuse(r, "the counts add up to {} and {}, but the input has {} elements and the output {}",
             sent, received, r.in.count(), r.out.count());
    }
    if (r.in_counts[rank_] != r.out_counts[rank_]) {
      refuse(r, "rank {} sends {} elements to itself, but expects {}", rank_, r.in_counts[rank_],
             r.out_counts[rank_]);
    }
    r.block = *std::max_element(r.in_counts.begin(), r.in_counts.end());
  }

  void check_transfer() {
    const bool sends = request_.operation == Operation::send;
    check_rank(sends ? "destination" : "source", request_.root);
    check_buffers(sends, !sends);
    request_.block = request_.signature.count = request_.in.count() + request_.out.count();
  }

  void check_group_members() {
    if (request_.purpose != Purpose::new_group) return;
    if (request_.ranks.empty()) refuse(request_, "the list of ranks is empty");
    std::vector<bool> listed(size_);
    for (const int rank : request_.ranks) {
      check_rank("member", rank);
      if (listed[rank]) refuse(request_, "rank {} is listed twice", rank);
      listed[rank] = true;
    }
    request_.signature.digest = add_to_digest(0, request_.ranks);
  }

  void check_list() {
    Request& r = request_;
    r.in = r.out = r.list.empty() ? Buffer(nullptr, 0, DataType::int32) : r.list[0].slice(0, 0);
    thread_local std::vector<ConstBuffer> sorted;
    sorted.clear();
    for (const Buffer& buffer : r.list) {
      check_buffer(buffer, "buffer");
      const auto index = &buffer - r.list.data();
      if (buffer.type() != r.in.type()) {
        refuse(r, "buffer {} is {}, but the first is {}", index, name_of(buffer.type()),
               name_of(r.in.type()));
      }
      if (buffer.device() != r.in.device()) {
        refuse(r, "buffer {} is on another device than the first", index);
      }
      const std::array count{buffer.count()};
      r.signature.digest = add_to_digest<std::size_t>(r.signature.digest, count);
      r.block = r.signature.count += buffer.count();
      if (buffer.count() != 0) sorted.push_back(buffer);
    }
    std::sort(sorted.begin(), sorted.end(),
              [](const ConstBuffer& a, const ConstBuffer& b) { return start_of(a) < start_of(b); });
    if (std::adjacent_find(sorted.begin(), sorted.end(), overlap) != sorted.end()) {
      refuse(r, "two of the buffers overlap");
    }
  }

  void check_reduction() {
    Request& r = request_;
    const auto [op, prescale, postscale] = r.reduction;
    if (op > Op::bit_xor) refuse(r, "the operator is unknown");
    const char* reason = why_irreducible(r.in.type(), op);
    if (reason != nullptr && !(r.purpose == Purpose::list && r.list.empty())) {
      refuse(r, "cannot take the {} of {}: {}", name_of(op), name_of(r.in.type()), reason);
    }
    r.signature.op = static_cast<std::uint8_t>(op);
    if (prescale == 1 && postscale == 1) return;
    if (!is_floating(r.in.type()) && r.signature.count != 0) {
      refuse(r, "scaling needs a floating-point type, not {}", name_of(r.in.type()));
    }
    const std::array scales{std::bit_cast<std::uint64_t>(prescale),
                            std::bit_cast<std::uint64_t>(postscale)};
    r.signature.digest = add_to_digest<std::uint64_t>(r.signature.digest, scales);
  }

  Request& request_;
  int rank_;
  int size_;
  bool uses_both_ = false;
};

}  // namespace

void validate(Request& request, int rank, int size) { Validator(request, rank, size).run(); }

void validate_pair(const Request& send, const Request& recv, int rank) {
  const Request both{Operation::send_recv, send.options};
  if (send.in.device() != recv.out.device()) {
    refuse(both, "the input and output are on different devices");
  }
  if (overlap(send.in, recv.out)) refuse(both, "the input and output overlap");
  if ((send.root == rank) != (recv.root == rank)) {
    refuse(both, "rank {} names itself on one side only", rank);
  }
  if (send.root == rank &&
      (send.in.count() != recv.out.count() || send.in.type() != recv.out.type())) {
    refuse(both, "rank {} sends {} {} to itself, but expects {} {}", rank, send.in.count(),
           name_of(send.in.type()), recv.out.count(), name_of(recv.out.type()));
  }
}

}  // namespace cohort::detail
