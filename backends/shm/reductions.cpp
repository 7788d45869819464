// The methods of Collectives that do arithmetic.
#include <array>
#include <bit>

#include "backends/shm/collectives.hpp"

namespace cohort::shm {
namespace {

// Up to this many bytes of extra reading, it is faster for each rank to reduce all of the data than
// to reduce one slice and spend a second step on gathering the slices.
constexpr std::size_t whole_threshold = 32 << 10;

// Among many ranks, up to this size rank 0 reduces for all, within one step.
constexpr std::size_t leader_threshold = 256;

// Whether each of a few ranks should reduce only one slice. Two ranks move the same number of bytes
// either way, so for them slicing pays only with the 16-bit floats, whose arithmetic is costly.
bool is_worth_slicing(const ConstBuffer& data, int ranks) {
  if (ranks > 2) return data.size_bytes() * (ranks - 2) > whole_threshold;
  const bool converts = data.type() == DataType::float16 || data.type() == DataType::bfloat16;
  return ranks == 2 && converts && data.size_bytes() > 4 * whole_threshold;
}

}  // namespace

// Reduces `inputs_`, which are in rank order so that every rank gets the same bits.
void Collectives::combine(const Call& call, std::span<void* const> outputs, std::size_t bytes) {
  if (bytes == 0) return;
  for (const void* input : inputs_) count_access(input, bytes);
  for (const void* output : outputs) count_access(output, bytes);
  const DataType type = call.input().type();
  host_.reduce(outputs, inputs_, bytes >> std::countr_zero(size_of(type)), type, call.op());
}

// Reduces `inputs_` into a part of the call's output.
void Collectives::combine_into_result(const Call& call, Bytes result) {
  // In place, the lines of the result are in the cache anyway.
  if (!result_writer_.exceeds_cache(call.output().size_bytes()) || result.data == inputs_[rank_]) {
    return combine(call, std::array<void*, 1>{result.data}, result.size);
  }
  alignas(line_bytes) std::array<std::byte, 16 << 10> staged;
  for (std::size_t first = 0; first < result.size; first += staged.size()) {
    const Bytes part = result.part(first, staged.size());
    combine(call, std::array<void*, 1>{staged.data()}, part.size);
    copy_with(CopyMethod::non_temporal, part.data, staged.data(), part.size);
    for (const void*& input : inputs_) input = static_cast<const std::byte*>(input) + part.size;
  }
}

void Collectives::reduce_to(const Call& call, int root) {
  slots_.begin(call);
  const bool wants_result = root == everyone || root == rank_;
  if (locate_shared_buffers(call, wants_result)) {
    reduce_shared_buffers(call, root);
  } else if (slots_.has_leader() && call.input().size_bytes() <= leader_threshold) {
    reduce_on_leader(call, wants_result);
  } else if (slots_.has_leader() || is_worth_slicing(call.input(), size_)) {
    reduce_in_slices(call, wants_result);
  } else {
    reduce_whole(call, wants_result);
  }
}

// Each rank that wants the result reduces all of the data. The root of a `reduce` is the only
// reader of its own input, and so does not copy it into its slot.
[[gnu::flatten]] void Collectives::reduce_whole(const Call& call, bool wants_result) {
  const ConstBytes in = bytes_of(call.input());
  for (std::size_t first = 0; first < in.size; first += chunk_bytes_) {
    const ConstBytes part = in.part(first, chunk_bytes_);
    fill_and_step(part.size, [&](std::byte* outbox) {
      if (call.raw().operation == COHORT_ALL_REDUCE || !wants_result) put(part, outbox);
    });
    if (!wants_result) continue;
    for (int rank = 0; rank < size_; ++rank) inputs_[rank] = slots_.inbox(rank, part.size);
    inputs_[rank_] = part.data;
    combine_into_result(call, bytes_of(call.output()).part(first, part.size));
  }
}

// Rank 0 replaces its payload by the result, which is all that the other ranks read.
void Collectives::reduce_on_leader(const Call& call, bool wants_result) {
  const ConstBytes in = bytes_of(call.input());
  fill_and_step(
      in.size, [&](std::byte* outbox) { put(in, outbox); },
      [&] {
        for (int rank = 0; rank < size_; ++rank) inputs_[rank] = slots_.inbox(rank, in.size);
        combine(call, std::array<void*, 1>{slots_.inbox(0, in.size)}, in.size);
      });
  if (wants_result) take(slots_.inbox(0, in.size), bytes_of(call.output()), in.size);
}

// Each rank reduces one slice of each chunk. A step carries one chunk and, behind it in the slot,
// this rank's reduced slice of the previous chunk. So there is one more step than there are chunks.
void Collectives::reduce_in_slices(const Call& call, bool wants_result) {
  const ConstBytes in = bytes_of(call.input());
  const Bytes out = bytes_of(call.output());
  // In place, the lines of the result are in the cache anyway.
  const std::size_t uncached = out.data == in.data ? 0 : out.size;
  const std::size_t chunk = std::min(chunk_bytes_, in.size);
  const std::size_t slice = round_up((chunk + size_ - 1) / size_, line_bytes);
  const std::size_t own = slice * rank_;
  for (std::size_t first = 0; first < in.size + chunk; first += chunk) {
    const ConstBytes part = in.part(first, chunk);
    fill_and_step(chunk_bytes_, [&](std::byte* outbox) {
      put(part.part(0, own), outbox);
      put(part.part(own + slice, chunk), outbox + own + slice);
    });
    for (int rank = 0; rank < size_; ++rank) {
      const std::byte* inbox = slots_.inbox(rank, chunk_bytes_);
      inputs_[rank] = inbox + own;
      if (first == 0 || !wants_result || rank == rank_) continue;
      take(inbox + chunk_bytes_, out.part(first - chunk, chunk).part(slice * rank, slice),
           uncached);
    }
    const ConstBytes mine = part.part(own, slice);
    inputs_[rank_] = mine.data;
    const std::array<void*, 2> outputs{slots_.outbox(chunk_bytes_) + chunk_bytes_,
                                       out.part(first + own, 0).data};
    combine(call, std::span(outputs).first(wants_result ? 2 : 1), mine.size);
  }
}

// Each rank reduces its slice of all the shared inputs straight into the shared outputs.
void Collectives::reduce_shared_buffers(const Call& call, int root) {
  const ConstBytes in = bytes_of(call.input());
  const std::size_t slice = round_up((in.size + size_ - 1) / size_, line_pair_bytes);
  const ConstBytes mine = in.part(slice * rank_, slice);
  const std::size_t first = mine.data - in.data;
  for (int rank = 0; rank < size_; ++rank) {
    inputs_[rank] = shared_input(rank) + first;
    outputs_[rank] = shared_output(rank) + first;
  }
  combine(call, root == everyone ? outputs_ : std::span(outputs_).subspan(root, 1), mine.size);
  slots_.step(0);
}

void Collectives::reduce_scatter(const Call& call) {
  slots_.begin(call);
  const std::size_t element = size_of(call.input().type());
  const std::size_t block = call.block_count() * element;
  const Bytes out = bytes_of(call.output());
  std::size_t own = 0;
  for (int rank = 0; rank < rank_; ++rank) own += call.input_count(rank) * element;

  if (locate_shared_buffers(call, false)) {
    for (int rank = 0; rank < size_; ++rank) inputs_[rank] = shared_input(rank) + own;
    combine_into_result(call, out);
    slots_.step(0);
    return;
  }
  const std::size_t section = section_bytes(block);
  for (std::size_t first = 0; first < block; first += section) {
    fill_and_step(section * (size_ - 1),
                  [&](std::byte* outbox) { fill_sections(call, outbox, first, section); });
    for (int rank = 0; rank < size_; ++rank) {
      inputs_[rank] = rank == rank_ ? bytes_of(call.input()).part(own + first, 0).data
                                    : section_from(rank, section);
    }
    combine_into_result(call, out.part(first, section));
  }
}

}  // namespace cohort::shm
