// What the reductions and the data movements have in common.
#include "backends/shm/collectives.hpp"

#include "backends/shm/segment.hpp"

namespace cohort::shm {
namespace {

// Where a rank's buffers lie: the id of a segment from `allocate`, and their offsets in it.
struct BufferLocation {
  std::uint64_t segment;
  std::ptrdiff_t input;
  std::ptrdiff_t output;
};

}  // namespace

// Returns whether every rank's buffers lie in the same segment from `allocate`. If so, the next two
// methods find them until the next step, and the caller must end with a step, so that no rank
// returns while its buffers are in use. A rank whose own buffers lie elsewhere takes no step here:
// the first step of its `fill_and_step` matches the one that the others take.
bool Collectives::vote_on_shared_buffers(const Call& call, bool with_output) {
  const ConstBuffer in = call.input();
  const ConstBuffer out = with_output ? call.output() : in;
  const std::shared_ptr<const Segment> segment = find_segment(in);
  if (segment == nullptr || !segment->holds(out)) return false;
  shared_base_ = segment->data();
  const BufferLocation ours{segment->id(), bytes_of(in).data - shared_base_,
                            bytes_of(out).data - shared_base_};
  return slots_.step_with(ours, true) == Slots::Votes::agreed;
}

std::byte* Collectives::shared_input(int rank) const {
  return shared_base_ + slots_.value_from<BufferLocation>(rank).input;
}

std::byte* Collectives::shared_output(int rank) const {
  return shared_base_ + slots_.value_from<BufferLocation>(rank).output;
}

// In an operation that sends different bytes to each rank, the outbox has one section for each
// other rank, starting with the next. This is the size of a section.
std::size_t Collectives::section_bytes(std::size_t block_bytes) const {
  const std::size_t whole = round_up(block_bytes, block_bytes < 64 || size_ == 2 ? 8 : 64);
  // Dividing takes longer than the rest of a small call.
  if (whole * size_ <= chunk_bytes_) return whole;
  return std::min(whole, chunk_bytes_ / std::max(size_ - 1, 1) / line_bytes * line_bytes);
}

// Copies the bytes from `first` on of each other rank's block into that rank's section.
void Collectives::fill_sections(const Call& call, std::byte* outbox, std::size_t first,
                                std::size_t section) {
  const ConstBytes in = bytes_of(call.input());
  const std::size_t element = size_of(call.input().type());
  std::size_t offset = 0;
  for (int rank = 0; rank < size_; ++rank) {
    const ConstBytes block = in.part(offset, call.input_count(rank) * element);
    const int index = rank - rank_ - 1 + (rank < rank_ ? size_ : 0);
    if (rank != rank_) put(block.part(first, section), outbox + (section * index));
    offset += block.size;
  }
}

const std::byte* Collectives::section_from(int source, std::size_t section) const {
  const int index = rank_ - source - 1 + (rank_ < source ? size_ : 0);
  return slots_.inbox(source, section * (size_ - 1)) + (section * index);
}

}  // namespace cohort::shm
