#include "backends/shm/shm_model.hpp"

#include <algorithm>
#include <numeric>

namespace cohort::shm {
namespace {

constexpr int rank_limit = 1024;

// Below this, copying through the board beats the second step that shared buffers need.
constexpr std::size_t sharing_threshold = 4 << 10;

// Reading all of every rank's data saves a step over slices, while there is this little of it.
constexpr std::size_t whole_threshold = 32 << 10;

// A segment for small allocations has room for up to this many like its first.
constexpr std::size_t allocations_per_pool = 64;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

// A stretch of bytes.
template <class Byte>
struct Bytes {
  Byte* data;
  std::size_t size;

  // What there is of `count` bytes from `first`.
  [[nodiscard]] Bytes part(std::size_t first, std::size_t count) const {
    first = std::min(first, size);
    return {data + first, std::min(count, size - first)};
  }
};

Bytes<const std::byte> bytes_of(const ConstBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.size_bytes()};
}
Bytes<std::byte> bytes_of(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.size_bytes()};
}

void put(Bytes<const std::byte> from, std::byte* to) {
  if (from.size != 0 && from.data != to) std::memcpy(to, from.data, from.size);
}

void take(const void* from, Bytes<std::byte> to) {
  put({static_cast<const std::byte*>(from), to.size}, to.data);
}

const std::byte* advanced(const void* pointer, std::size_t bytes) {
  return static_cast<const std::byte*>(pointer) + bytes;
}

// Where a rank's buffers lie in a segment from `allocate`.
struct Offer {
  std::uint64_t segment;
  std::ptrdiff_t input;
  std::ptrdiff_t output;
};

// Two ranks move the same bytes either way, so only costly arithmetic is worth sharing out.
bool is_worth_slicing(const ConstBuffer& data, int ranks) {
  if (ranks > 2) return data.size_bytes() * (ranks - 2) > whole_threshold;
  const bool converts = data.type() == DataType::float16 || data.type() == DataType::bfloat16;
  return ranks == 2 && converts && data.size_bytes() > 4 * whole_threshold;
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
      piece_(Board::piece_bytes_for(size_)),
      patience_{host.crowded()},
      segment_(host, "board", Board::bytes_for(size_) + (Pipe::bytes_for(size_) * size_ * size_)),
      board_(segment_.data(), rank_, size_, patience_),
      inputs_(size_),
      outputs_(size_) {}

BackendFacts ShmModel::probe() {
  return {.version = "shared memory",
          .flags = COHORT_ONE_NODE,
          .priority = 20,
          .local_rank_limit = rank_limit};
}

void ShmModel::capabilities(cohort_capabilities& capabilities) const {
  capabilities.flags = COHORT_CHECKS_SIGNATURES;
}

// A sleeper in a pipe looks again by itself within a fifth of a second.
void ShmModel::abort() noexcept {
  patience_.aborted = true;
  board_.wake();
}

void ShmModel::barrier(const Call& call) {
  board_.begin(call);
  board_.step();
}

// If every rank's buffers are in one segment from `allocate`, it points `inputs_` and `outputs_` at
// them, and the caller ends with a step. A rank whose buffers are elsewhere goes straight to
// `publish`.
bool ShmModel::share_buffers(const Call& call, bool with_output) {
  if (call.block_count() * size_of(call.input().type()) < sharing_threshold) return false;
  const ConstBuffer in = call.input();
  const ConstBuffer out = with_output ? call.output() : in;
  const std::shared_ptr<const Segment> segment = find_segment(in);
  if (segment == nullptr || !segment->holds(out)) return false;
  std::byte* base = segment->data();
  const Offer ours{segment->id(), bytes_of(in).data - base, bytes_of(out).data - base};
  std::memcpy(board_.outbox(sizeof ours), &ours, sizeof ours);
  if (board_.step(true) != size_) return false;
  for (int rank = 0; rank < size_; ++rank) {
    Offer theirs{};
    std::memcpy(&theirs, board_.inbox(rank, sizeof theirs), sizeof theirs);
    if (theirs.segment != ours.segment) return false;
    inputs_[rank] = base + theirs.input;
    outputs_[rank] = base + theirs.output;
  }
  return true;
}

// Fills the outbox and takes a step. If some rank spent that step on an offer, all take it again.
template <class Fill>
void ShmModel::publish(std::size_t bytes, const Fill& fill) {
  do {
    fill(board_.outbox(bytes));
  } while (board_.step() != 0);
}

// Reduces `inputs_`, which are in rank order so that every rank gets the same bits.
void ShmModel::combine(const Call& call, std::span<void* const> outputs, std::size_t bytes) const {
  const DataType type = call.input().type();
  if (bytes != 0)
    host_.reduce(outputs, inputs_, bytes >> std::countr_zero(size_of(type)), type, call.op());
}

void ShmModel::reduce_to(const Call& call, int root) {
  board_.begin(call);
  const bool wants_result = root == everyone || root == rank_;
  if (share_buffers(call, wants_result)) {
    reduce_in_place(call, root);
  } else if (!is_worth_slicing(call.input(), size_)) {
    reduce_whole(call, wants_result);
  } else {
    reduce_in_slices(call, wants_result);
  }
}

// Every rank reduces everything.
void ShmModel::reduce_whole(const Call& call, bool wants_result) {
  const auto in = bytes_of(call.input());
  for (std::size_t first = 0; first < in.size; first += piece_) {
    const auto part = in.part(first, piece_);
    publish(part.size, [&](std::byte* outbox) {
      if (call.raw().operation == COHORT_ALL_REDUCE || !wants_result) put(part, outbox);
    });
    if (!wants_result) continue;
    for (int rank = 0; rank < size_; ++rank) inputs_[rank] = board_.inbox(rank, part.size);
    inputs_[rank_] = part.data;
    combine(call, std::array<void*, 1>{bytes_of(call.output()).data + first}, part.size);
  }
}

// Each rank reduces one slice of each piece. A step carries one piece and, behind it in the slot,
// the reduced slice of the piece before.
void ShmModel::reduce_in_slices(const Call& call, bool wants_result) {
  const auto in = bytes_of(call.input());
  const auto out = bytes_of(call.output());
  const std::size_t piece = std::min(piece_, in.size);
  const std::size_t slice = round_up((piece + size_ - 1) / size_, 64);
  const std::size_t own = slice * rank_;
  for (std::size_t first = 0; first < in.size + piece; first += piece) {
    const auto part = in.part(first, piece);
    publish(piece_, [&](std::byte* outbox) {
      put(part.part(0, own), outbox);
      put(part.part(own + slice, piece), outbox + own + slice);
    });
    for (int rank = 0; rank < size_; ++rank) {
      const std::byte* inbox = board_.inbox(rank, piece_);
      inputs_[rank] = inbox + own;
      if (first != 0 && wants_result && rank != rank_) {
        take(inbox + piece_, out.part(first - piece, piece).part(slice * rank, slice));
      }
    }
    const auto mine = part.part(own, slice);
    inputs_[rank_] = mine.data;
    const std::array<void*, 2> outputs{board_.outbox(piece_) + piece_,
                                       out.part(first + own, 0).data};
    combine(call, std::span(outputs).first(wants_result ? 2 : 1), mine.size);
  }
}

// Each rank reduces its slice of all the shared inputs straight into the shared outputs.
void ShmModel::reduce_in_place(const Call& call, int root) {
  const auto in = bytes_of(call.input());
  const std::size_t slice = round_up((in.size + size_ - 1) / size_, line_bytes);
  const auto mine = in.part(slice * rank_, slice);
  const std::size_t first = mine.data - in.data;
  for (const void*& input : inputs_) input = advanced(input, first);
  for (void*& output : outputs_) output = static_cast<std::byte*>(output) + first;
  combine(call, root == everyone ? outputs_ : std::span(outputs_).subspan(root, 1), mine.size);
  board_.step();
}

// Where each destination gets its own bytes, the outbox has one lane for each.
std::size_t ShmModel::lane_bytes(std::size_t block_bytes) const {
  return std::min(round_up(block_bytes, block_bytes < 64 ? 8 : 64), piece_ / size_ / 64 * 64);
}

void ShmModel::fill_lanes(const Call& call, std::byte* outbox, std::size_t first,
                          std::size_t lane) const {
  const auto in = bytes_of(call.input());
  const std::size_t element = size_of(call.input().type());
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const auto block = in.part(offset, call.input_count(rank) * element);
    if (rank != rank_) put(block.part(first, lane), outbox + (lane * rank));
    offset += block.size;
  }
}

void ShmModel::reduce_blocks(const Call& call) {
  board_.begin(call);
  const std::size_t element = size_of(call.input().type());
  const std::size_t block = call.block_count() * element;
  const auto out = bytes_of(call.output());
  std::size_t own = 0;
  for (int rank = 0; rank < rank_; ++rank) own += call.input_count(rank) * element;

  if (share_buffers(call, false)) {
    for (const void*& input : inputs_) input = advanced(input, own);
    combine(call, std::array<void*, 1>{out.data}, out.size);
    board_.step();
    return;
  }
  const std::size_t lane = lane_bytes(block);
  for (std::size_t first = 0; first < block; first += lane) {
    publish(lane * size_, [&](std::byte* outbox) { fill_lanes(call, outbox, first, lane); });
    for (int rank = 0; rank < size_; ++rank)
      inputs_[rank] = board_.inbox(rank, lane * size_) + (lane * rank_);
    inputs_[rank_] = bytes_of(call.input()).part(own + first, 0).data;
    const auto part = out.part(first, lane);
    combine(call, std::array<void*, 1>{part.data}, part.size);
  }
}

void ShmModel::deal_from(const Call& call, int root) {
  board_.begin(call);
  const auto out = bytes_of(call.output());
  const bool deals = root == everyone || root == rank_;
  std::size_t own = 0;
  for (int rank = 0; deals && rank < rank_; ++rank) own += call.input_count(rank);

  const std::size_t lane = lane_bytes(call.block_count());
  for (std::size_t first = 0; first < call.block_count(); first += lane) {
    publish(lane * size_, [&](std::byte* outbox) {
      if (deals) fill_lanes(call, outbox, first, lane);
    });
    std::size_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      if (root != everyone && rank != root) continue;
      const auto block = root == everyone ? out.part(offset, call.output_count(rank)) : out;
      take(rank == rank_ ? bytes_of(call.input()).part(own + first, 0).data
                         : board_.inbox(rank, lane * size_) + (lane * rank_),
           block.part(first, lane));
      offset += block.size;
    }
  }
}

void ShmModel::gather_to(const Call& call, int root) {
  board_.begin(call);
  const auto in = bytes_of(call.input());
  const std::size_t block = call.block_count();
  const auto collect = [&](std::size_t first, std::size_t length) {
    if (root != everyone && root != rank_) return;
    std::size_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      const auto whole = bytes_of(call.output()).part(offset, call.output_count(rank));
      take(inputs_[rank], whole.part(first, length));
      offset += whole.size;
    }
  };
  if (share_buffers(call, false)) {
    collect(0, block);
    board_.step();
    return;
  }
  for (std::size_t first = 0; first < block; first += piece_) {
    const std::size_t length = std::min(piece_, block - first);
    publish(length, [&](std::byte* outbox) {
      if (root != rank_) put(in.part(first, length), outbox);
    });
    for (int rank = 0; rank < size_; ++rank) inputs_[rank] = board_.inbox(rank, length);
    inputs_[rank_] = in.part(first, length).data;
    collect(first, length);
  }
}

void ShmModel::broadcast(const Call& call) {
  board_.begin(call);
  const auto data = bytes_of(call.output());
  const int root = call.root();
  if (share_buffers(call, false)) {
    take(inputs_[root], data);
    board_.step();
    return;
  }
  // The root fills one piece while the others drain the last, so even a short message takes
  // several.
  const std::size_t piece = std::clamp<std::size_t>(round_up(data.size / 8, 64), 16 << 10, piece_);
  for (std::size_t first = 0; first < data.size; first += piece) {
    const auto part = data.part(first, piece);
    publish(part.size, [&](std::byte* outbox) {
      if (rank_ == root) put({part.data, part.size}, outbox);
    });
    if (rank_ != root) take(board_.inbox(root, part.size), part);
  }
}

Pipe ShmModel::pipe(int source, int destination) const {
  const std::size_t index = (static_cast<std::size_t>(source) * size_) + destination;
  return {segment_.data() + Board::bytes_for(size_) + (index * Pipe::bytes_for(size_)), size_};
}

void ShmModel::send(const Call& call) {
  pipe(rank_, call.destination()).write(call.input(), patience_);
}

void ShmModel::recv(const Call& call) { pipe(call.source(), rank_).read(call.output(), patience_); }

// One segment holds every rank's part, each on pages of its own so that its owner touches them
// first. A process can have only so many mappings, so small allocations share a segment, which goes
// with the last of them. Its memory is never used twice, and so is still zero.
std::shared_ptr<void> ShmModel::allocate(std::size_t bytes) {
  std::shared_ptr<const Segment> segment = pool_.lock();
  const std::size_t ours = round_up(std::max<std::size_t>(bytes, 1), 4096);
  std::memcpy(board_.outbox(sizeof ours), &ours, sizeof ours);
  const bool all_have_pool = board_.step(segment != nullptr) == size_;
  std::vector<std::size_t> sizes(size_);
  for (int rank = 0; rank < size_; ++rank)
    std::memcpy(&sizes[rank], board_.inbox(rank, sizeof ours), sizeof ours);

  const auto sum_below = [&](int rank) {
    return std::accumulate(sizes.begin(), sizes.begin() + rank, std::size_t{0});
  };
  const std::size_t total = sum_below(size_);
  // A pool is no larger than the board's segment, so it is within any limit on a file's size.
  const bool is_small = total <= segment_.size() / 4;
  if (!is_small || !all_have_pool || pool_used_ + total > segment->size()) {
    segment = std::make_shared<const Segment>(
        host_, "memory" + std::to_string(++segments_),
        is_small ? std::min(total * allocations_per_pool, segment_.size()) : total);
    publish_segment(segment);
    if (is_small) {
      pool_ = segment;
      pool_used_ = 0;
    }
  }
  const std::size_t first = is_small ? std::exchange(pool_used_, pool_used_ + total) : 0;
  return {segment, segment->data() + first + sum_below(rank_)};
}

}  // namespace cohort::shm
