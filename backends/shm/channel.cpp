#include "backends/shm/channel.hpp"

#include <bit>
#include <string>
#include <tuple>

namespace cohort::shm {
namespace {

std::size_t capacity_for(int ranks) {
  return std::clamp<std::size_t>(std::bit_floor((std::size_t{2} << 20U) / ranks), 4 << 10,
                                 512 << 10);
}

// The receiver's reply, the cells and the data.
std::size_t rings_bytes(std::size_t capacity) { return line_pair_bytes + (2 * capacity); }

[[noreturn, gnu::noinline]] void refuse_size(std::size_t sent, std::size_t expected) {
  throw std::runtime_error("a message has " + std::to_string(sent) + " bytes, but " +
                           std::to_string(expected) + " were expected");
}

}  // namespace

std::size_t Channel::bytes_for(int ranks) {
  return 2 * (rings_bytes(capacity_for(ranks)) + capacity_for(ranks));
}

Channel::Rings::Rings(std::byte* memory, std::size_t capacity)
    : reply(reinterpret_cast<Reply*>(memory)),
      cells(reinterpret_cast<Cell*>(memory + line_pair_bytes)),
      data(memory + line_pair_bytes + capacity) {}

Channel::Channel(std::byte* memory, int ranks, int side, EventCount& peer)
    : capacity_(capacity_for(ranks)),
      cell_count_(capacity_ / sizeof(Cell)),
      block_bytes_(2 * capacity_ / block_count),
      blocks_(memory + (2 * rings_bytes(capacity_))),
      peer_(peer),
      blocks_received_(0x5555U << static_cast<unsigned>(side)),
      out_(memory + (side * rings_bytes(capacity_)), capacity_),
      in_(memory + ((1 - side) * rings_bytes(capacity_)), capacity_),
      result_writer_(ranks) {}

template <class Condition>
bool Channel::holds_for_receiver(const Condition& condition) noexcept {
  if (condition()) return true;
  known_received_ = out_.reply->position.load(std::memory_order_acquire);
  return condition();
}

bool Channel::has_cells(std::uint32_t count) noexcept {
  return holds_for_receiver(
      [&] { return out_.at.pieces - known_received_.pieces + count <= cell_count_; });
}

bool Channel::has_room(std::size_t ring_bytes) noexcept {
  return holds_for_receiver(
      [&] { return out_.at.bytes - known_received_.bytes + ring_bytes <= capacity_; });
}

void Channel::publish(Cell& cell, std::size_t bytes, unsigned place) noexcept {
  cell.bytes_and_place = (bytes << 8U) | place;
  cell.number.store(++out_.at.pieces, std::memory_order_release);
  peer_.notify_all();
}

std::size_t Channel::send_piece(ConstBytes rest, std::size_t message_bytes,
                                const Lender* lender) noexcept {
  // Several cells for one message would leave room for fewer of those that are sent far ahead.
  if (message_bytes > sizeof Cell::contents &&
      (message_bytes > most_cells_for_data * sizeof Cell::contents ||
       !has_cells(cell_count_ / 16 * 15)))
    return has_cells(1) ? send_outside_cell(rest, message_bytes, lender) : 0;
  // Core sends an envelope ahead of each message, so more cells are likely to follow.
  for (unsigned ahead = 0; ahead < most_cells_for_data; ++ahead)
    prefetch_to_write(&next_cell(out_, ahead));
  std::size_t sent = 0;
  while (sent != rest.size && has_cells(1)) {
    Cell& cell = next_cell(out_);
    const ConstBytes piece = rest.part(sent, sizeof cell.contents);
    copy_bytes(cell.contents.data(), piece.data, piece.size);
    publish(cell, rest.size - sent, in_cell);
    sent += piece.size;
  }
  return sent;
}

[[gnu::noinline]] std::size_t Channel::send_outside_cell(ConstBytes rest, std::size_t message_bytes,
                                                         const Lender* lender) noexcept {
  if (is_lending_) {
    if (!has_cells(cell_count_)) return 0;
    is_lending_ = false;
    if (!out_.reply->has_refused_loan.load(std::memory_order_relaxed)) return rest.size;
  } else if (lender != nullptr && Loan::suits(rest.size) &&
             out_.reply->wants_loans.load(std::memory_order_relaxed)) {
    lend(rest, *lender);
    return 0;
  }

  // The receiver starts as soon as the first piece is there, and both ends then copy at once.
  const std::size_t piece =
      std::max<std::size_t>(round_up(message_bytes / 8, line_bytes), 32 << 10);
  std::size_t bytes =
      std::min<std::size_t>(rest.size < piece * 3 / 2 ? rest.size : piece, block_bytes_);

  Cell& cell = next_cell(out_);
  unsigned place = in_ring;
  const std::uint32_t blocks_sent = blocks_sent_.load(std::memory_order_relaxed);
  if (const std::uint32_t held = blocks_received_.load(std::memory_order_acquire) ^ blocks_sent) {
    place = std::countr_zero(held);
    block_writer_.copy(block(place), rest.data, bytes);
    blocks_sent_.store(blocks_sent ^ (1U << place), std::memory_order_release);
  } else {
    const std::uint32_t offset = out_.at.bytes & (capacity_ - 1);
    bytes = std::min<std::size_t>(bytes, capacity_ - offset);
    if (!has_room(round_up(bytes, line_bytes))) return 0;
    ring_writer_.copy(out_.data + offset, rest.data, bytes);
    out_.at.bytes += round_up(bytes, line_bytes);
  }
  std::memcpy(cell.contents.data(), &rest.size, sizeof rest.size);
  publish(cell, bytes, place);
  return bytes;
}

void Channel::lend(ConstBytes rest, const Lender& lender) noexcept {
  Cell& cell = next_cell(out_);
  const Loan loan = lender.lend(rest.data);
  static_assert(sizeof rest.size + sizeof loan <= sizeof cell.contents);
  std::memcpy(cell.contents.data(), &rest.size, sizeof rest.size);
  std::memcpy(cell.contents.data() + sizeof rest.size, &loan, sizeof loan);
  is_lending_ = true;
  publish(cell, rest.size, on_loan);
}

std::size_t Channel::receive_piece(Bytes rest) {
  const auto has_arrived = [this] {
    return next_cell(in_).number.load(std::memory_order_acquire) == in_.at.pieces + 1;
  };
  if (!has_arrived()) return 0;
  for (unsigned ahead = 1; ahead <= most_cells_for_data; ++ahead)
    __builtin_prefetch(&next_cell(in_, ahead));
  std::size_t received = 0;
  unsigned place = in_cell;
  do {
    const Cell& cell = next_cell(in_);
    std::size_t bytes = cell.bytes_and_place >> 8U;
    place = cell.bytes_and_place & 0xFFU;
    if (place == on_loan) {
      // Copying a loan takes long, so this rank first gets a chance to give the other rank one.
      has_seen_loan_ = !has_seen_loan_;
      if (has_seen_loan_) return 0;
    }
    std::size_t announced = bytes;
    if (place != in_cell) std::memcpy(&announced, cell.contents.data(), sizeof announced);
    if (announced != rest.size - received) refuse_size(announced, rest.size);
    if (place == in_cell) {
      bytes = std::min(bytes, sizeof cell.contents);
      copy_bytes(rest.data + received, cell.contents.data(), bytes);
    } else {
      bytes = receive_outside_cell(rest.part(received, rest.size), bytes, place);
    }
    received += bytes;
    ++in_.at.pieces;
  } while (place == in_cell && received != rest.size && has_arrived());
  in_.reply->position.store(in_.at, std::memory_order_release);
  peer_.notify_all();
  return received;
}

// Returns `bytes`, or 0 for a loan that it cannot read.
[[gnu::noinline]] std::size_t Channel::receive_outside_cell(Bytes rest, std::size_t bytes,
                                                            unsigned place) {
  if (!Loan::suits(rest.size)) {
    copy_piece(rest, bytes, place);
    return bytes;
  }
  const Stopwatch stopwatch;
  if (place != on_loan) {
    copy_piece(rest, bytes, place);
    loan_choice_.add_shared_copy(bytes, stopwatch.seconds());
  } else {
    Loan loan{};
    std::memcpy(&loan, next_cell(in_).contents.data() + sizeof rest.size, sizeof loan);
    const bool is_copied = copy_loan(loan, rest);
    is_copied ? loan_choice_.add_loan(loan_choice_.is_slow(bytes, stopwatch.seconds()))
              : loan_choice_.give_up();
    in_.reply->has_refused_loan.store(!is_copied, std::memory_order_relaxed);
    if (!is_copied) bytes = 0;
  }
  // A needless store would take the line from the sender.
  if (in_.reply->wants_loans.load(std::memory_order_relaxed) != loan_choice_.wants_loans())
    in_.reply->wants_loans.store(loan_choice_.wants_loans(), std::memory_order_relaxed);
  return bytes;
}

void Channel::copy_piece(Bytes rest, std::size_t bytes, unsigned place) {
  // The other rank orders this end's write of a block before its read, which ThreadSanitizer cannot
  // see.
  std::ignore = blocks_sent_.load(std::memory_order_acquire);
  if (rest.data != run_end_) run_bytes_ = 0;
  const std::byte* from =
      place == in_ring ? in_.data + (in_.at.bytes & (capacity_ - 1)) : block(place);
  result_writer_.copy_shared(rest.data, from, bytes, run_bytes_ + rest.size);
  run_end_ = rest.data + bytes;
  run_bytes_ += bytes;
  if (place == in_ring) {
    in_.at.bytes += round_up(bytes, line_bytes);
  } else {
    blocks_received_.store(blocks_received_.load(std::memory_order_relaxed) ^ (1U << place),
                           std::memory_order_release);
  }
}

}  // namespace cohort::shm
