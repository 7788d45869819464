#include "backends/shm/shm_model.hpp"

#include <algorithm>
#include <numeric>

namespace cohort::shm {
namespace {

constexpr int rank_limit = 1024;

// The store key of the segment that holds the slots. Release 1.0 uses the same one, so a job that
// mixes the two plugins meets there, and `Segment` refuses it.
constexpr const char* slots_key = "board";

// Small allocations share a segment, the pool. It has room for up to this many allocations of the
// size of its first.
constexpr std::size_t allocations_per_pool = 64;

// Where the channel between two ranks lies in the segment. They are sorted by the higher rank.
std::size_t channel_offset(int ranks, std::size_t low, std::size_t high) {
  return Slots::bytes_for(ranks) + (sizeof(EventCount) * ranks) +
         (Channel::bytes_for(ranks) * ((high * (high - 1) / 2) + low));
}

int checked_size(const Host& host) {
  if (host.world_size() <= rank_limit) return host.world_size();
  throw std::length_error("it takes at most " + std::to_string(rank_limit) + " ranks");
}

}  // namespace

ShmModel::ShmModel(const Host& host)
    : host_(host),
      rank_(host.rank()),
      size_(checked_size(host)),
      wait_state_{host.crowded()},
      segment_(host, slots_key, channel_offset(size_, 0, size_)),
      slots_(segment_.data(), rank_, size_, wait_state_),
      collectives_(host, slots_, lender_),
      own_transfer_event_(transfer_event(rank_)),
      channels_(size_) {
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    const auto [low, high] = std::minmax(rank_, peer);
    channels_[peer].emplace(segment_.data() + channel_offset(size_, low, high), size_,
                            rank_ == low ? 0 : 1, transfer_event(peer));
  }
}

BackendFacts ShmModel::probe() {
  return {.version = "shared memory",
          .flags = COHORT_ONE_NODE,
          .priority = 20,
          .local_rank_limit = rank_limit};
}

void ShmModel::capabilities(cohort_capabilities& capabilities) const {
  capabilities.flags = COHORT_CHECKS_SIGNATURES;
}

void ShmModel::abort() noexcept {
  lender_.withdraw();
  wait_state_.aborted = true;
  slots_.wake(size_);
  own_transfer_event_.notify_all();
}

void ShmModel::barrier(const Call& call) {
  slots_.begin(call);
  slots_.step(0);
}

// A rank waits here for any of its sends and receives.
EventCount& ShmModel::transfer_event(int rank) const {
  return reinterpret_cast<EventCount*>(segment_.data() + Slots::bytes_for(size_))[rank];
}

// Returns the size of the piece, or 0 if the other rank has to go on first.
std::size_t ShmModel::move_piece(const Call& call, std::size_t moved) {
  const std::size_t bytes = call.block_count();
  if (call.destination() >= 0) {
    const auto* data = static_cast<const std::byte*>(call.input().data());
    // A loan pays only while this rank is busy with one too. Otherwise two cores can copy at once.
    const bool lends = Loan::suits(bytes) && expects_loan_.load(std::memory_order_relaxed);
    return channels_[call.destination()]->send_piece({data + moved, bytes - moved}, bytes,
                                                     lends ? &lender_ : nullptr);
  }
  auto* data = static_cast<std::byte*>(call.output().data());
  Channel& channel = *channels_[call.source()];
  const std::size_t piece = channel.receive_piece({data + moved, bytes - moved});
  if (Loan::suits(bytes))
    expects_loan_.store(moved + piece != bytes && channel.wants_loans(), std::memory_order_relaxed);
  return piece;
}

[[gnu::flatten]] void ShmModel::transfer(const Call& call) {
  for (std::size_t moved = 0; moved < call.block_count();) {
    own_transfer_event_.wait(wait_state_, [&] {
      const std::size_t piece = move_piece(call, moved);
      moved += piece;
      return piece != 0;
    });
  }
}

[[gnu::flatten]] bool ShmModel::advance_transfer(const Call& call, std::uint64_t& moved) {
  wait_state_.throw_if_aborted();
  const std::size_t piece = move_piece(call, moved);
  const bool has_begun = moved == 0 && piece != 0;
  moved += piece;
  if (moved == call.block_count()) return true;
  // The next piece may be ready too, unknown to a thread that sleeps in `await_transfers`.
  if (has_begun) own_transfer_event_.notify_all();
  return false;
}

void ShmModel::await_transfers(const std::function<bool()>& has_advanced) noexcept {
  try {
    own_transfer_event_.wait(wait_state_, has_advanced);
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): each transfer aborts too.
  }
}

// One segment holds every rank's part. Each part has pages of its own, so that its owner touches
// them first and they are placed in the owner's NUMA node. A process can have only so many
// mappings, so small allocations share a segment, which is unmapped when the last of them is freed.
// No part of it is handed out twice, so the memory is still zero.
std::shared_ptr<void> ShmModel::allocate(std::size_t bytes) {
  std::shared_ptr<const Segment> segment = pool_.lock();
  const std::size_t ours = round_up(std::max<std::size_t>(bytes, 1), page_bytes);
  struct Wish {
    std::uint64_t purpose = 0;  // Votes agree if the first words do.
    std::size_t bytes = 0;
  };
  const bool all_have_pool =
      slots_.step_with(Wish{.bytes = ours}, segment != nullptr) == Slots::Votes::agreed;
  std::vector<std::size_t> sizes(size_);
  for (int rank = 0; rank < size_; ++rank) sizes[rank] = slots_.value_from<Wish>(rank).bytes;

  const auto sum_below = [&](int rank) {
    return std::accumulate(sizes.begin(), sizes.begin() + rank, std::size_t{0});
  };
  const std::size_t total = sum_below(size_);
  // A pool is no larger than the segment of the slots, which is known to be within any limit on a
  // file's size.
  const bool is_small = total <= segment_.size() / 4;
  if (!is_small || !all_have_pool || pool_used_ + total > segment->size()) {
    segment = std::make_shared<const Segment>(
        host_, "memory" + std::to_string(++segments_made_),
        is_small ? std::min(total * allocations_per_pool, segment_.size()) : total);
    register_segment(segment);
    if (is_small) {
      pool_ = segment;
      pool_used_ = 0;
    }
  }
  const std::size_t first = is_small ? std::exchange(pool_used_, pool_used_ + total) : 0;
  return {segment, segment->data() + first + sum_below(rank_)};
}

}  // namespace cohort::shm
