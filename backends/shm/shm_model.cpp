#include "backends/shm/shm_model.hpp"

#include <algorithm>
#include <numeric>

namespace cohort::shm {
namespace {

constexpr int rank_limit = 1024;

// The store key of the segment that holds the slots. Release 1.0 uses the same one.
constexpr const char* slots_key = "board";

// Below this many bytes, copying through the slots is faster than the second step that direct
// access to shared buffers needs.
constexpr std::size_t sharing_threshold = 4 << 10;

// Up to this many bytes of extra reading, it is faster for each rank to reduce all of the data than
// to reduce one slice and spend a second step on gathering the slices.
constexpr std::size_t whole_threshold = 32 << 10;

// Small allocations share a segment, the pool. It has room for up to this many allocations of the
// size of its first.
constexpr std::size_t allocations_per_pool = 64;

constexpr std::size_t round_up(std::size_t bytes, std::size_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

template <class Byte>
struct ByteRange {
  Byte* data;
  std::size_t size;

  // The `count` bytes from `first` on, cut off at the end of the range.
  [[nodiscard]] ByteRange part(std::size_t first, std::size_t count) const {
    first = std::min(first, size);
    return {data + first, std::min(count, size - first)};
  }
};

ByteRange<const std::byte> bytes_of(const ConstBuffer& buffer) {
  return {static_cast<const std::byte*>(buffer.data()), buffer.size_bytes()};
}
ByteRange<std::byte> bytes_of(const Buffer& buffer) {
  return {static_cast<std::byte*>(buffer.data()), buffer.size_bytes()};
}

void copy_to(ByteRange<const std::byte> from, std::byte* to) {
  if (from.size != 0 && from.data != to) std::memcpy(to, from.data, from.size);
}

void copy_from(const void* from, ByteRange<std::byte> to) {
  copy_to({static_cast<const std::byte*>(from), to.size}, to.data);
}

const std::byte* advanced(const void* pointer, std::size_t bytes) {
  return static_cast<const std::byte*>(pointer) + bytes;
}

// Where a rank's buffers lie: the id of a segment from `allocate`, and their offsets in it.
struct BufferLocation {
  std::uint64_t segment;
  std::ptrdiff_t input;
  std::ptrdiff_t output;
};

// Whether each rank should reduce only one slice. Two ranks move the same number of bytes either
// way, so for them slicing pays only with the 16-bit floats, whose arithmetic is costly.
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
      chunk_bytes_(Slots::chunk_bytes_for(size_)),
      wait_state_{host.crowded()},
      segment_(host, slots_key,
               Slots::bytes_for(size_) + (RingBuffer::bytes_for(size_) * size_ * size_)),
      slots_(segment_.data(), rank_, size_, wait_state_),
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

// A thread that sleeps on a ring buffer is not woken, but sees the abort when its sleep times out
// after 0.2 s.
void ShmModel::abort() noexcept {
  wait_state_.aborted = true;
  slots_.wake_all();
}

void ShmModel::barrier(const Call& call) {
  slots_.begin(call);
  slots_.step();
}

// Returns whether every rank's buffers lie in the same segment from `allocate`. If so, `inputs_`
// and `outputs_` point at them, and the caller must end with a step, so that no rank returns while
// its buffers are in use. A rank whose own buffers lie elsewhere takes no step here: the first step
// of its `fill_and_step` matches the one that the others take.
bool ShmModel::locate_shared_buffers(const Call& call, bool with_output) {
  if (call.block_count() * size_of(call.input().type()) < sharing_threshold) return false;
  const ConstBuffer in = call.input();
  const ConstBuffer out = with_output ? call.output() : in;
  const std::shared_ptr<const Segment> segment = find_segment(in);
  if (segment == nullptr || !segment->holds(out)) return false;
  std::byte* base = segment->data();
  const BufferLocation ours{segment->id(), bytes_of(in).data - base, bytes_of(out).data - base};
  std::memcpy(slots_.outbox(sizeof ours), &ours, sizeof ours);
  if (slots_.step(true) != size_) return false;
  for (int rank = 0; rank < size_; ++rank) {
    BufferLocation theirs{};
    std::memcpy(&theirs, slots_.inbox(rank, sizeof theirs), sizeof theirs);
    if (theirs.segment != ours.segment) return false;
    inputs_[rank] = base + theirs.input;
    outputs_[rank] = base + theirs.output;
  }
  return true;
}

// Fills the outbox and takes a step. A vote in that step means that some rank was still in
// `locate_shared_buffers` and sent no data, so the step is repeated.
template <class Fill>
void ShmModel::fill_and_step(std::size_t bytes, const Fill& fill) {
  do {
    fill(slots_.outbox(bytes));
  } while (slots_.step() != 0);
}

// Reduces `inputs_`, which are in rank order so that every rank gets the same bits.
void ShmModel::combine(const Call& call, std::span<void* const> outputs, std::size_t bytes) const {
  const DataType type = call.input().type();
  if (bytes != 0)
    host_.reduce(outputs, inputs_, bytes >> std::countr_zero(size_of(type)), type, call.op());
}

void ShmModel::reduce_to(const Call& call, int root) {
  slots_.begin(call);
  const bool wants_result = root == everyone || root == rank_;
  if (locate_shared_buffers(call, wants_result)) {
    reduce_shared_buffers(call, root);
  } else if (!is_worth_slicing(call.input(), size_)) {
    reduce_whole(call, wants_result);
  } else {
    reduce_in_slices(call, wants_result);
  }
}

// Each rank that wants the result reduces all of the data. The root of a `reduce` is the only
// reader of its own input, and so does not copy it into its slot.
void ShmModel::reduce_whole(const Call& call, bool wants_result) {
  const auto in = bytes_of(call.input());
  for (std::size_t first = 0; first < in.size; first += chunk_bytes_) {
    const auto part = in.part(first, chunk_bytes_);
    fill_and_step(part.size, [&](std::byte* outbox) {
      if (call.raw().operation == COHORT_ALL_REDUCE || !wants_result) copy_to(part, outbox);
    });
    if (!wants_result) continue;
    for (int rank = 0; rank < size_; ++rank) inputs_[rank] = slots_.inbox(rank, part.size);
    inputs_[rank_] = part.data;
    combine(call, std::array<void*, 1>{bytes_of(call.output()).data + first}, part.size);
  }
}

// Each rank reduces one slice of each chunk. A step carries one chunk and, behind it in the slot,
// this rank's reduced slice of the previous chunk. So there is one more step than there are chunks.
void ShmModel::reduce_in_slices(const Call& call, bool wants_result) {
  const auto in = bytes_of(call.input());
  const auto out = bytes_of(call.output());
  const std::size_t chunk = std::min(chunk_bytes_, in.size);
  const std::size_t slice = round_up((chunk + size_ - 1) / size_, 64);
  const std::size_t own = slice * rank_;
  for (std::size_t first = 0; first < in.size + chunk; first += chunk) {
    const auto part = in.part(first, chunk);
    fill_and_step(chunk_bytes_, [&](std::byte* outbox) {
      copy_to(part.part(0, own), outbox);
      copy_to(part.part(own + slice, chunk), outbox + own + slice);
    });
    for (int rank = 0; rank < size_; ++rank) {
      const std::byte* inbox = slots_.inbox(rank, chunk_bytes_);
      inputs_[rank] = inbox + own;
      if (first != 0 && wants_result && rank != rank_) {
        copy_from(inbox + chunk_bytes_, out.part(first - chunk, chunk).part(slice * rank, slice));
      }
    }
    const auto mine = part.part(own, slice);
    inputs_[rank_] = mine.data;
    const std::array<void*, 2> outputs{slots_.outbox(chunk_bytes_) + chunk_bytes_,
                                       out.part(first + own, 0).data};
    combine(call, std::span(outputs).first(wants_result ? 2 : 1), mine.size);
  }
}

// Each rank reduces its slice of all the shared inputs straight into the shared outputs.
void ShmModel::reduce_shared_buffers(const Call& call, int root) {
  const auto in = bytes_of(call.input());
  const std::size_t slice = round_up((in.size + size_ - 1) / size_, line_pair_bytes);
  const auto mine = in.part(slice * rank_, slice);
  const std::size_t first = mine.data - in.data;
  for (const void*& input : inputs_) input = advanced(input, first);
  for (void*& output : outputs_) output = static_cast<std::byte*>(output) + first;
  combine(call, root == everyone ? outputs_ : std::span(outputs_).subspan(root, 1), mine.size);
  slots_.step();
}

// In an operation that sends different bytes to each rank, the outbox is divided into one section
// for each destination. This is the size of a section.
std::size_t ShmModel::section_bytes(std::size_t block_bytes) const {
  return std::min(round_up(block_bytes, block_bytes < 64 ? 8 : 64), chunk_bytes_ / size_ / 64 * 64);
}

// Copies the bytes from `first` on of each other rank's block into that rank's section.
void ShmModel::fill_sections(const Call& call, std::byte* outbox, std::size_t first,
                             std::size_t section) const {
  const auto in = bytes_of(call.input());
  const std::size_t element = size_of(call.input().type());
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const auto block = in.part(offset, call.input_count(rank) * element);
    if (rank != rank_) copy_to(block.part(first, section), outbox + (section * rank));
    offset += block.size;
  }
}

void ShmModel::reduce_blocks(const Call& call) {
  slots_.begin(call);
  const std::size_t element = size_of(call.input().type());
  const std::size_t block = call.block_count() * element;
  const auto out = bytes_of(call.output());
  std::size_t own = 0;
  for (int rank = 0; rank < rank_; ++rank) own += call.input_count(rank) * element;

  if (locate_shared_buffers(call, false)) {
    for (const void*& input : inputs_) input = advanced(input, own);
    combine(call, std::array<void*, 1>{out.data}, out.size);
    slots_.step();
    return;
  }
  const std::size_t section = section_bytes(block);
  for (std::size_t first = 0; first < block; first += section) {
    fill_and_step(section * size_,
                  [&](std::byte* outbox) { fill_sections(call, outbox, first, section); });
    for (int rank = 0; rank < size_; ++rank)
      inputs_[rank] = slots_.inbox(rank, section * size_) + (section * rank_);
    inputs_[rank_] = bytes_of(call.input()).part(own + first, 0).data;
    const auto part = out.part(first, section);
    combine(call, std::array<void*, 1>{part.data}, part.size);
  }
}

void ShmModel::scatter_from(const Call& call, int root) {
  slots_.begin(call);
  const auto out = bytes_of(call.output());
  const bool is_source = root == everyone || root == rank_;
  std::size_t own = 0;
  for (int rank = 0; is_source && rank < rank_; ++rank) own += call.input_count(rank);

  const std::size_t section = section_bytes(call.block_count());
  for (std::size_t first = 0; first < call.block_count(); first += section) {
    fill_and_step(section * size_, [&](std::byte* outbox) {
      if (is_source) fill_sections(call, outbox, first, section);
    });
    std::size_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      if (root != everyone && rank != root) continue;
      const auto block = root == everyone ? out.part(offset, call.output_count(rank)) : out;
      copy_from(rank == rank_ ? bytes_of(call.input()).part(own + first, 0).data
                              : slots_.inbox(rank, section * size_) + (section * rank_),
                block.part(first, section));
      offset += block.size;
    }
  }
}

void ShmModel::gather_to(const Call& call, int root) {
  slots_.begin(call);
  const auto in = bytes_of(call.input());
  const std::size_t block = call.block_count();
  const auto collect = [&](std::size_t first, std::size_t length) {
    if (root != everyone && root != rank_) return;
    std::size_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      const auto whole = bytes_of(call.output()).part(offset, call.output_count(rank));
      copy_from(inputs_[rank], whole.part(first, length));
      offset += whole.size;
    }
  };
  if (locate_shared_buffers(call, false)) {
    collect(0, block);
    slots_.step();
    return;
  }
  for (std::size_t first = 0; first < block; first += chunk_bytes_) {
    const std::size_t length = std::min(chunk_bytes_, block - first);
    fill_and_step(length, [&](std::byte* outbox) {
      if (root != rank_) copy_to(in.part(first, length), outbox);
    });
    for (int rank = 0; rank < size_; ++rank) inputs_[rank] = slots_.inbox(rank, length);
    inputs_[rank_] = in.part(first, length).data;
    collect(first, length);
  }
}

void ShmModel::broadcast(const Call& call) {
  slots_.begin(call);
  const auto data = bytes_of(call.output());
  const int root = call.root();
  if (locate_shared_buffers(call, false)) {
    copy_from(inputs_[root], data);
    slots_.step();
    return;
  }
  // The root writes one chunk while the others read the previous one. To get that overlap, even a
  // message that would fit in one chunk is cut into several.
  const std::size_t chunk =
      std::clamp<std::size_t>(round_up(data.size / 8, 64), 16 << 10, chunk_bytes_);
  for (std::size_t first = 0; first < data.size; first += chunk) {
    const auto part = data.part(first, chunk);
    fill_and_step(part.size, [&](std::byte* outbox) {
      if (rank_ == root) copy_to({part.data, part.size}, outbox);
    });
    if (rank_ != root) copy_from(slots_.inbox(root, part.size), part);
  }
}

RingBuffer ShmModel::ring_buffer(int source, int destination) const {
  const std::size_t index = (static_cast<std::size_t>(source) * size_) + destination;
  return {segment_.data() + Slots::bytes_for(size_) + (index * RingBuffer::bytes_for(size_)),
          size_};
}

void ShmModel::send(const Call& call) {
  ring_buffer(rank_, call.destination()).write(call.input(), wait_state_);
}

void ShmModel::recv(const Call& call) {
  ring_buffer(call.source(), rank_).read(call.output(), wait_state_);
}

// One segment holds every rank's part. Each part has pages of its own, so that its owner touches
// them first and they are placed in the owner's NUMA node. A process can have only so many
// mappings, so small allocations share a segment, which is unmapped when the last of them is freed.
// No part of it is handed out twice, so the memory is still zero.
std::shared_ptr<void> ShmModel::allocate(std::size_t bytes) {
  std::shared_ptr<const Segment> segment = pool_.lock();
  const std::size_t ours = round_up(std::max<std::size_t>(bytes, 1), 4096);
  std::memcpy(slots_.outbox(sizeof ours), &ours, sizeof ours);
  const bool all_have_pool = slots_.step(segment != nullptr) == size_;
  std::vector<std::size_t> sizes(size_);
  for (int rank = 0; rank < size_; ++rank)
    std::memcpy(&sizes[rank], slots_.inbox(rank, sizeof ours), sizeof ours);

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
