#include "call/validation.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "call/description.hpp"
#include "cohort/detail/per_thread.hpp"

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
  Validator(Request& request, int rank, int size) : call_(request), rank_(rank), size_(size) {}

  void run() {
    if (call_.options.timeout && !(call_.options.timeout->count() > 0)) {
      refuse(call_, "the timeout is {} s, but must be positive", call_.options.timeout->count());
    }
    call_.signature.operation = static_cast<std::uint8_t>(call_.operation);
    call_.signature.flags = static_cast<std::uint8_t>(call_.purpose);
    call_.signature.root = -1;
    if (call_.purpose == Purpose::list) {
      check_list();
    } else {
      check_shape();
    }
    call_.signature.digest = add_to_digest<char>(call_.signature.digest, call_.value_type);
    call_.signature.type = static_cast<std::uint8_t>(call_.in.type());
    if (call_.traits().reduces) check_reduction();
  }

 private:
  void check_shape() {
    const OperationTraits& traits = call_.traits();
    if (call_.operation == Operation::barrier) return check_group_members();
    if (!traits.is_collective) return check_transfer();

    using Root = OperationTraits::Root;
    const bool reads = traits.root != Root::source || is_root();
    const bool writes = traits.root != Root::destination || is_root();
    check_buffers(reads, writes);
    if (traits.splits_input && traits.splits_output) {
      check_all_to_all();
    } else if (traits.splits_output) {
      check_split(call_.in, "input", call_.out, "output", call_.out_counts, writes);
    } else if (traits.splits_input) {
      check_split(call_.out, "output", call_.in, "input", call_.in_counts, reads);
    } else {
      check_same_size(reads ? call_.in.count() : call_.out.count());
    }
  }

  void check_rank(const char* role, int rank) const {
    if (rank >= 0 && rank < size_) return;
    refuse(call_, "the {} is rank {}, but this communicator has ranks 0 to {}", role, rank,
           size_ - 1);
  }

  bool is_root() {
    check_rank("root", call_.root);
    call_.signature.root = call_.root;
    return rank_ == call_.root;
  }

  void check_buffer(const ConstBuffer& buffer, const char* role) const {
    if (buffer.type() > DataType::float64) refuse(call_, "the {} has an unknown type", role);
    if (buffer.count() == 0) return;
    if (buffer.data() == nullptr) {
      refuse(call_, "the {} is a null pointer, but has {} elements", role, buffer.count());
    }
    if (buffer.count() > byte_limit / 8) {
      refuse(call_, "the {} has {} elements, which cannot be right", role, buffer.count());
    }
    if ((start_of(buffer) & (size_of(buffer.type()) - 1)) != 0) {
      refuse(call_, "the {} is not aligned for {}", role, name_of(buffer.type()));
    }
  }

  // Afterwards both buffers have the call's type and device.
  void check_buffers(bool reads, bool writes) {
    if (reads) check_buffer(call_.in, "input");
    if (writes) check_buffer(call_.out, "output");
    const auto is_blank = [](const ConstBuffer& b) {
      return b.count() == 0 && b.type() == DataType::byte;
    };
    if (!reads || (writes && is_blank(call_.in)))
      call_.in = {nullptr, 0, call_.out.type(), call_.out.device()};
    if (!writes || is_blank(call_.out))
      call_.out = {nullptr, 0, call_.in.type(), call_.in.device()};
    if (call_.in.type() != call_.out.type()) {
      refuse(call_, "the input is {} but the output is {}", name_of(call_.in.type()),
             name_of(call_.out.type()));
    }
    if (call_.in.device() != call_.out.device())
      refuse(call_, "the input and output are on different devices");
    uses_both_ = reads && writes;
  }

  void check_same_size(std::size_t count) {
    call_.block = call_.signature.count = count;
    if (uses_both_ && call_.in.count() != call_.out.count()) {
      refuse(call_, "the input has {} elements but the output has {}", call_.in.count(),
             call_.out.count());
    }
    if (call_.in.data() != call_.out.data() && overlap(call_.in, call_.out)) {
      refuse(call_, "the input and output overlap without being the same memory");
    }
  }

  [[nodiscard]] std::size_t total_of(Counts counts) const {
    if (std::cmp_not_equal(counts.size(), size_)) {
      refuse(call_, "it needs one count for each of the {} ranks, but got {}", size_,
             counts.size());
    }
    std::size_t total = 0;
    for (const std::size_t count : counts) {
      if (count > byte_limit / 8 - total) refuse(call_, "the count {} cannot be right", count);
      total += count;
    }
    return total;
  }

  // `part` is this rank's block. `whole` has one block per rank, and may exist only on the root.
  void check_split(const ConstBuffer& part, const char* part_role, const ConstBuffer& whole,
                   const char* whole_role, Counts counts, bool has_whole) {
    std::size_t total = part.count() * size_;
    std::size_t first = part.count() * rank_;
    call_.block = call_.signature.count = part.count();
    if (call_.traits().is_uneven) {
      total = call_.signature.count = total_of(counts);
      first = std::accumulate(counts.begin(), counts.begin() + rank_, std::size_t{0});
      call_.block = *std::max_element(counts.begin(), counts.end());
      call_.signature.digest = add_to_digest(0, counts);
      if (part.count() != counts[rank_]) {
        refuse(call_, "the {} has {} elements, but the counts give rank {} a block of {}",
               part_role, part.count(), rank_, counts[rank_]);
      }
    }
    if (!has_whole) return;
    if (whole.count() != total) {
      refuse(call_, "the {} has {} elements, but needs {} for the blocks of {} ranks", whole_role,
             whole.count(), total, size_);
    }
    if (overlap(part, whole) && part.data() != whole.slice(first, 0).data()) {
      refuse(call_, "the {} overlaps the {} without being this rank's block of it", part_role,
             whole_role);
    }
  }

  void check_all_to_all() {
    if (overlap(call_.in, call_.out)) refuse(call_, "the input and output overlap");
    if (!call_.traits().is_uneven) {
      check_same_size(call_.in.count());
      call_.block = call_.in.count() / size_;
      if (call_.in.count() % size_ == 0) return;
      refuse(call_, "{} elements do not split evenly among {} ranks", call_.in.count(), size_);
    }
    const std::size_t sent = total_of(call_.in_counts);
    const std::size_t received = total_of(call_.out_counts);
    if (sent != call_.in.count() || received != call_.out.count()) {
      refuse(call_,
             "the counts add up to {} and {}, but the input has {} elements and the output {}",
             sent, received, call_.in.count(), call_.out.count());
    }
    if (call_.in_counts[rank_] != call_.out_counts[rank_]) {
      refuse(call_, "rank {} sends {} elements to itself, but expects {}", rank_,
             call_.in_counts[rank_], call_.out_counts[rank_]);
    }
    call_.block = *std::max_element(call_.in_counts.begin(), call_.in_counts.end());
  }

  void check_transfer() {
    const bool sends = call_.operation == Operation::send;
    if (sends || !call_.tag || call_.peer() != any_source)
      check_rank(sends ? "destination" : "source", call_.peer());
    check_buffers(sends, !sends);
    if (call_.tag) check_tagged(*call_.tag);
    call_.block = call_.signature.count = call_.in.count() + call_.out.count();
  }

  [[gnu::noinline]] void check_tagged(int tag) const {
    if (tag < 0) refuse(call_, "the tag is {}, but must be 0 or more", tag);
    if (call_.is_on_device()) refuse(call_, "a message with a tag must be in host memory");
    if (size_ == 1 || call_.peer() == rank_)
      refuse(call_, "rank {} cannot exchange a message with itself", rank_);
  }

  [[gnu::noinline]] void check_group_members() {
    if (call_.purpose != Purpose::new_group) return;
    if (call_.ranks.empty()) refuse(call_, "the list of ranks is empty");
    std::vector<bool> listed(size_);
    for (const int rank : call_.ranks) {
      check_rank("member", rank);
      if (listed[rank]) refuse(call_, "rank {} is listed twice", rank);
      listed[rank] = true;
    }
    call_.signature.digest = add_to_digest(0, call_.ranks);
  }

  [[gnu::noinline]] void check_list() {
    call_.in = call_.out =
        call_.list.empty() ? Buffer(nullptr, 0, DataType::int32) : call_.list[0].slice(0, 0);
    for (const Buffer& buffer : call_.list) {
      check_buffer(buffer, "buffer");
      const auto index = &buffer - call_.list.data();
      if (buffer.type() != call_.in.type()) {
        refuse(call_, "buffer {} is {}, but the first is {}", index, name_of(buffer.type()),
               name_of(call_.in.type()));
      }
      if (buffer.device() != call_.in.device()) {
        refuse(call_, "buffer {} is on another device than the first", index);
      }
      const std::array count{buffer.count()};
      call_.signature.digest = add_to_digest<std::size_t>(call_.signature.digest, count);
      call_.block = call_.signature.count += buffer.count();
    }
    if (any_overlap(call_.list)) refuse(call_, "two of the buffers overlap");
  }

  void check_reduction() {
    const auto [op, prescale, postscale] = call_.reduction;
    if (op > Op::bit_xor) refuse(call_, "the operator is unknown");
    const char* reason = why_irreducible(call_.in.type(), op);
    if (reason != nullptr && !(call_.purpose == Purpose::list && call_.list.empty())) {
      refuse(call_, "cannot take the {} of {}: {}", name_of(op), name_of(call_.in.type()), reason);
    }
    call_.signature.op = static_cast<std::uint8_t>(op);
    if (prescale == 1 && postscale == 1) return;
    if (!is_floating(call_.in.type()) && call_.signature.count != 0) {
      refuse(call_, "scaling needs a floating-point type, not {}", name_of(call_.in.type()));
    }
    const std::array scales{std::bit_cast<std::uint64_t>(prescale),
                            std::bit_cast<std::uint64_t>(postscale)};
    call_.signature.digest = add_to_digest<std::uint64_t>(call_.signature.digest, scales);
  }

  Request& call_;
  int rank_;
  int size_;
  bool uses_both_ = false;
};

}  // namespace

bool any_overlap(std::span<const Buffer> buffers) {
  auto& sorted = per_thread<std::vector<ConstBuffer>>();
  sorted.clear();
  for (const Buffer& buffer : buffers) {
    if (buffer.count() != 0) sorted.push_back(buffer);
  }
  std::sort(sorted.begin(), sorted.end(),
            [](const ConstBuffer& a, const ConstBuffer& b) { return start_of(a) < start_of(b); });
  return std::adjacent_find(sorted.begin(), sorted.end(), overlap) != sorted.end();
}

[[gnu::flatten]] void validate(Request& request, int rank, int size) {
  Validator(request, rank, size).run();
}

void validate_batch(std::span<Request* const> calls, int rank, int size) {
  struct Use {
    ConstBuffer memory;
    std::size_t call;
    bool writes;
  };
  auto& uses = per_thread<std::vector<Use>>();
  uses.clear();
  const auto is_collective = [](const Request* call) { return call->traits().is_collective; };
  const auto collectives = static_cast<std::size_t>(std::ranges::count_if(calls, is_collective));
  for (std::size_t i = 0, position = 0; i < calls.size(); ++i) {
    Request& call = *calls[i];
    validate(call, rank, size);
    if (call.in.device() != calls.front()->in.device())
      refuse(call, "call {} of the batch is on another device than its first", i);
    if (call.in.count() != 0) uses.push_back({call.in, i, false});
    const bool only_reads = call.operation == Operation::broadcast && call.root == rank;
    if (call.out.count() != 0) uses.push_back({call.out, i, !only_reads});
    if (!is_collective(&call) || collectives == 1) continue;
    call.batch_size = static_cast<std::uint32_t>(collectives);
    const std::array place{position++, collectives};
    call.signature.digest = add_to_digest<std::size_t>(call.signature.digest, place);
  }
  std::ranges::sort(uses, {}, [](const Use& use) { return start_of(use.memory); });
  for (auto use = uses.begin(); use != uses.end(); ++use) {
    for (auto later = use + 1; later != uses.end() && overlap(use->memory, later->memory);
         ++later) {
      if (use->call == later->call || (!use->writes && !later->writes)) continue;
      refuse(*calls[use->call],
             "calls {} and {} of the batch overlap in memory that one of them writes",
             std::min(use->call, later->call), std::max(use->call, later->call));
    }
  }
}

void validate_pair(const Request& send, const Request& recv, int rank) {
  const auto both = [&] { return Request{Operation::send_recv, send.options}; };
  if (send.in.device() != recv.out.device()) {
    refuse(both(), "the input and output are on different devices");
  }
  if (overlap(send.in, recv.out)) refuse(both(), "the input and output overlap");
  if ((send.peer() == rank) != (recv.peer() == rank)) {
    refuse(both(), "rank {} names itself on one side only", rank);
  }
  if (send.peer() == rank &&
      (send.in.count() != recv.out.count() || send.in.type() != recv.out.type())) {
    refuse(both(), "rank {} sends {} {} to itself, but expects {} {}", rank, send.in.count(),
           name_of(send.in.type()), recv.out.count(), name_of(recv.out.type()));
  }
}

}  // namespace cohort::detail
