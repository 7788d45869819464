// Messages in shared memory between two ranks, for send and recv. Nothing here ever waits.
//
// A message goes in pieces. Each piece has a cell, which is one cache line in a ring of them. A
// very small message lies in its cells, so the receiver fetches it with the lines that it polls.
// The data of a larger one lies in a second ring, or in a block.
//
// Blocks pass back and forth: whoever has received a piece in one keeps it, and sends a later piece
// in it. Its cache holds those lines already, so they cross between the cores once instead of
// twice. When traffic goes one way, the sender soon has no block, and uses the ring.
//
// The piece of a large message can also be a `Loan` of the sender's buffer.
#pragma once

#include <array>
#include <atomic>

#include "backends/shm/byte_range.hpp"
#include "backends/shm/copying.hpp"
#include "backends/shm/event_count.hpp"
#include "backends/shm/loans.hpp"

namespace cohort::shm {

/// One rank's end of the channel to another. One thread may send while another receives.
class Channel {
 public:
  /// The shared memory for one channel, whose pages are touched only as they are used. It shrinks
  /// as the number of ranks grows, so that a rank's half of its channels is 6 MiB at most, up to
  /// 512 ranks.
  static std::size_t bytes_for(int ranks);

  /// Borrows `bytes_for(ranks)` bytes of shared memory, which are zero before their first use, and
  /// the event on which the other rank waits for its transfers. `side` is 0 at one end, and 1 at
  /// the other.
  Channel(std::byte* memory, int ranks, int side, EventCount& peer);

  /// Sends the next piece of a message of which `rest` is left, if there is room for it. Returns
  /// the bytes that it has sent. With a `lender` it may lend `rest`, and then returns 0 until the
  /// receiver has answered.
  std::size_t send_piece(ConstBytes rest, std::size_t message_bytes, const Lender* lender) noexcept;

  /// Receives the next piece into the start of `rest`, if it has arrived, and returns its size.
  /// Throws `std::runtime_error` if the message has another size. A loan takes two calls.
  std::size_t receive_piece(Bytes rest);

  /// For the thread that receives.
  [[nodiscard]] bool wants_loans() const noexcept { return loan_choice_.wants_loans(); }

 private:
  static constexpr std::size_t most_cells_for_data = 3;
  static constexpr unsigned block_count = 16;
  static constexpr unsigned in_ring = block_count;
  static constexpr unsigned in_cell = block_count + 1;
  static constexpr unsigned on_loan = block_count + 2;

  struct alignas(line_bytes) Cell {
    std::atomic<std::uint32_t> number;  ///< Of the piece, counted from 1. It is stored last.
    /// The low byte is a block, `in_ring`, `in_cell` or `on_loan`. The rest is the size of the
    /// piece, but for `in_cell` how many bytes of the message were left before it.
    std::uint32_t bytes_and_place;
    /// The piece, or else how many bytes of the message were left before it, and then any loan.
    std::array<std::byte, 56> contents;
  };

  // How far an end has come. Both numbers wrap around.
  struct alignas(8) Position {
    std::uint32_t pieces = 0;
    std::uint32_t bytes = 0;  // In the ring of data. It is a multiple of a cache line.
  };

  // What the receiver tells the sender.
  struct Reply {
    std::atomic<Position> position;
    alignas(line_bytes) std::atomic<bool> wants_loans;
    std::atomic<bool> has_refused_loan;  ///< It is stored before the position passes the loan.
  };

  // One direction, as this end sees it.
  struct alignas(line_bytes) Rings {
    Rings(std::byte* memory, std::size_t capacity);

    Reply* reply;
    Cell* cells;
    std::byte* data;
    Position at{};
  };

  [[nodiscard]] Cell& next_cell(const Rings& rings, unsigned ahead = 0) const noexcept {
    return rings.cells[(rings.at.pieces + ahead) & (cell_count_ - 1)];
  }
  [[nodiscard]] std::byte* block(unsigned index) const noexcept {
    return blocks_ + (index * std::size_t{block_bytes_});
  }
  template <class Condition>
  bool holds_for_receiver(const Condition& condition) noexcept;
  [[nodiscard]] bool has_cells(std::uint32_t count) noexcept;
  [[nodiscard]] bool has_room(std::size_t ring_bytes) noexcept;
  void publish(Cell& cell, std::size_t bytes, unsigned place) noexcept;
  std::size_t send_outside_cell(ConstBytes rest, std::size_t message_bytes,
                                const Lender* lender) noexcept;
  void lend(ConstBytes rest, const Lender& lender) noexcept;
  std::size_t receive_outside_cell(Bytes rest, std::size_t bytes, unsigned place);
  void copy_piece(Bytes rest, std::size_t bytes, unsigned place);

  std::uint32_t capacity_;  // Of a ring of data.
  std::uint32_t cell_count_;
  std::uint32_t block_bytes_;
  std::byte* blocks_;
  EventCount& peer_;
  // This end holds the blocks whose bits differ in these two. Each has one writer, since an atomic
  // update would wait until the stores before it have reached the other core.
  std::atomic<std::uint32_t> blocks_received_;
  std::atomic<std::uint32_t> blocks_sent_ = 0;

  Rings out_;
  Position known_received_;  // It is read again only when the rings seem full.
  bool is_lending_ = false;
  SharedWriter ring_writer_;
  SharedWriter block_writer_;

  Rings in_;
  ResultWriter result_writer_;
  LoanChoice loan_choice_;
  bool has_seen_loan_ = false;
  // Core cuts a large message into several. These tell how much of one buffer has been received.
  const std::byte* run_end_ = nullptr;
  std::size_t run_bytes_ = 0;
};

}  // namespace cohort::shm
