// The methods of Collectives that move bytes without arithmetic.
#include "backends/shm/collectives.hpp"

namespace cohort::shm {

void Collectives::scatter_from(const Call& call, int root) {
  slots_.begin(call);
  const bool may_lend = suits_loans(call);
  if (may_lend && exchange_by_loans(call)) return;
  const Bytes out = bytes_of(call.output());
  const bool is_source = root == everyone || root == rank_;
  std::size_t own = 0;
  for (int rank = 0; is_source && rank < rank_; ++rank) own += call.input_count(rank);

  const std::size_t section = section_bytes(call.block_count());
  for (std::size_t first = 0; first < call.block_count(); first += section) {
    fill_and_step(section * (size_ - 1), [&](std::byte* outbox) {
      if (is_source) fill_sections(call, outbox, first, section);
    });
    std::size_t offset = 0;
    for (int rank = 0; rank < size_; ++rank) {
      if (root != everyone && rank != root) continue;
      const Bytes block = root == everyone ? out.part(offset, call.output_count(rank)) : out;
      const Bytes part = block.part(first, section);
      rank == rank_ ? keep(bytes_of(call.input()).part(own + first, 0).data, part, out.size)
      : may_lend    ? take_timed(section_from(rank, section), part, out.size)
                    : take(section_from(rank, section), part, out.size);
      offset += block.size;
    }
  }
}

void Collectives::gather_to(const Call& call, int root) {
  slots_.begin(call);
  const ConstBytes in = bytes_of(call.input());
  const Bytes out = bytes_of(call.output());
  const std::size_t block = call.block_count();
  const bool wants_result = root == everyone || root == rank_;
  if (slots_.has_leader() && root == everyone && out.size <= Barrier::payload_limit &&
      block < line_bytes) {
    return gather_on_leader(call);
  }
  // Calls `copy(rank, part)` for the same part of each rank's block in the output.
  const auto for_each_block = [&](std::size_t first, std::size_t length, const auto& copy) {
    std::size_t offset = 0;
    for (int rank = 0; wants_result && rank < size_; ++rank) {
      const Bytes whole = out.part(offset, call.output_count(rank));
      copy(rank, whole.part(first, length));
      offset += whole.size;
    }
  };
  if (locate_shared_buffers(call, false)) {
    for_each_block(0, block, [&](int rank, Bytes part) {
      rank == rank_ ? keep(in.data, part, out.size) : take(shared_input(rank), part, out.size);
    });
    slots_.step(0);
    return;
  }
  const bool may_lend = suits_loans(call);
  if (may_lend && exchange_by_loans(call)) return;
  // Every rank reads every chunk, so chunks do not grow with the ranks as they do for slicing.
  const std::size_t chunk = Slots::chunk_bytes_for(std::min(size_, 3));
  for (std::size_t first = 0; first < block; first += chunk) {
    const std::size_t length = std::min(chunk, block - first);
    const ConstBytes ours = in.part(first, length);
    fill_and_step(length, [&](std::byte* outbox) {
      if (root != rank_) put(ours, outbox);
    });
    for_each_block(first, length, [&](int rank, Bytes part) {
      rank == rank_ ? keep(ours.data, part, out.size)
      : may_lend    ? take_timed(slots_.inbox(rank, length), part, out.size)
                    : take(slots_.inbox(rank, length), part, out.size);
    });
  }
}

// Rank 0 appends the small blocks to its own, so the others read a few full cache lines instead of
// one for each rank. A size of 0 selects the barrier's headers, all of which it may then use.
void Collectives::gather_on_leader(const Call& call) {
  const Bytes out = bytes_of(call.output());
  fill_and_step(
      0, [&](std::byte* outbox) { put(bytes_of(call.input()), outbox); },
      [&] {
        std::byte* end = slots_.inbox(0, 0) + call.output_count(0);
        for (int rank = 1; rank < size_; end += call.output_count(rank++))
          take(slots_.inbox(rank, 0), {end, call.output_count(rank)}, out.size);
      });
  take(slots_.inbox(0, 0), out, out.size);
}

void Collectives::broadcast(const Call& call) {
  slots_.begin(call);
  const Bytes data = bytes_of(call.output());
  const int root = call.root();
  if (data.size <= Slots::small_bytes) {
    fill_and_step(data.size, [&](std::byte* outbox) {
      if (rank_ == root) put({data.data, data.size}, outbox);
    });
    if (rank_ != root) take(slots_.inbox(root, 0), data, data.size);
    return;
  }
  if (locate_shared_buffers(call, false)) {
    if (rank_ != root) take(shared_input(root), data, data.size);
    slots_.step(0);
    return;
  }
  // The readers start as soon as the first piece is there.
  const std::size_t piece =
      std::clamp<std::size_t>(round_up(data.size / 8, line_bytes), 8 << 10, 32 << 10);
  for (std::size_t first = 0; first < data.size;) {
    const Bytes chunk = data.part(first, chunk_bytes_);
    const Slots::Votes votes =
        rank_ == root
            ? slots_.stream_out(chunk.size, piece,
                                [&, outbox = slots_.outbox(chunk.size)](auto at, auto count) {
                                  put({chunk.data + at, count}, outbox + at);
                                })
            : slots_.stream_in(chunk.size, piece, root, [&](auto at, auto count) {
                take(slots_.inbox(root, chunk.size) + at, chunk.part(at, count), data.size);
              });
    // After a vote the step is repeated, as in `fill_and_step`.
    if (votes == Slots::Votes::none) first += chunk.size;
  }
}

}  // namespace cohort::shm
