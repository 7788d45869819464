// What joins the ranks of one of the stand-in's communicators: shared memory with a ring buffer for
// each pair of ranks.
#pragma once

#include <sys/types.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <vector>

namespace standin {

class Ring {
 public:
  /// Moves as many of the bytes as it can, into the ring or out of it, and returns their number.
  std::size_t move(bool inward, std::byte* data, std::size_t bytes) {
    std::atomic<std::uint64_t>& position = inward ? written_ : read_;
    const std::size_t filled = written_ - read_;
    const std::size_t offset = position % data_.size();
    bytes = std::min({bytes, inward ? data_.size() - filled : filled, data_.size() - offset});
    std::memcpy(inward ? &data_[offset] : data, inward ? data : &data_[offset], bytes);
    position += bytes;
    return bytes;
  }

  /// The label of the message that the receiver waits for; 0 for none.
  std::atomic<std::uint64_t> expected;

 private:
  std::atomic<std::uint64_t> written_;
  std::atomic<std::uint64_t> read_;
  std::array<std::byte, 1 << 19> data_;
};

/// Where another process finds a fabric.
struct Address {
  pid_t pid;
  int fd;
};

struct Fabric {
  static constexpr int max_ranks = 8;

  /// What a rank has passed to ncclCommSplit, and the fabric that it offers to the child.
  struct Split {
    int color;
    int key;
    Address address;
  };

  struct Member {
    std::array<char, 64> host;
    int gpu;                  // Its physical number.
    std::uint64_t reachable;  // A bit for each GPU whose memory this rank can map.
    std::atomic<pid_t> pid;   // Set once the fields above are.
    std::atomic<bool> closing;
    std::array<Split, 2> splits;  // The last two, since no rank gets further ahead than that.
    std::atomic<unsigned> split_count;
    std::array<std::atomic<unsigned>, max_ranks> links;  // By peer, the `Link`s it has asked for.
    // Those of them whose group has found the other end of all of its new links.
    std::array<std::atomic<unsigned>, max_ranks> settled_links;
  };

  enum Link : unsigned { sends = 1, receives = 2, collectives = 4 };

  std::array<Member, max_ranks> members;
  std::array<std::array<Ring, max_ranks>, max_ranks> rings;  // By sender, then receiver.
};

/// One direction of a message. It moves only once both ends show the same label, so a send waits
/// for its receive, and a mismatch hangs.
struct Transfer {
  bool sending;
  int peer;
  std::byte* data;
  std::size_t bytes;
  std::uint64_t label;
  bool begun = false;
};

/// Transfers that progress together. Those with one peer and direction run in order.
class Exchange {
 public:
  Exchange(Fabric& fabric, int rank) : fabric_(&fabric), rank_(rank) {}

  void add(const Transfer& transfer) { transfers_.push_back(transfer); }

  bool step() {
    std::array<std::array<bool, Fabric::max_ranks>, 2> blocked{};
    for (auto transfer = transfers_.begin(); transfer != transfers_.end();) {
      bool& is_blocked = blocked.at(transfer->sending ? 1 : 0).at(transfer->peer);
      is_blocked = is_blocked || !advance(*transfer);
      transfer = is_blocked ? transfer + 1 : transfers_.erase(transfer);
    }
    return transfers_.empty();
  }

 private:
  bool advance(Transfer& transfer) {
    Ring& ring = transfer.sending ? fabric_->rings.at(rank_).at(transfer.peer)
                                  : fabric_->rings.at(transfer.peer).at(rank_);
    if (!transfer.begun) {
      if (transfer.sending && ring.expected != transfer.label) return false;
      ring.expected = transfer.sending ? 0 : transfer.label;
      transfer.begun = true;
    }
    while (transfer.bytes != 0) {
      const std::size_t moved = ring.move(transfer.sending, transfer.data, transfer.bytes);
      if (moved == 0) return false;
      transfer.data += moved;
      transfer.bytes -= moved;
    }
    return true;
  }

  Fabric* fabric_;
  int rank_;
  std::vector<Transfer> transfers_;
};

}  // namespace standin
