#include "backends/gloo/ring.hpp"

#include <array>

#include "backends/gloo/messages.hpp"

namespace cohort::gloo_backend {
namespace {

constexpr std::size_t least_segment_bytes = 32 << 10;
constexpr std::size_t most_segment_bytes = 512 << 10;

// A rank advances this many segments of a block together, so that one is on the link while it works
// on another.
constexpr std::size_t segments_per_round = 2;

// The most messages in flight. A rank sends up to two rounds before it takes in the first, so the
// ring would deadlock if the two windows together held less. The receives reach one round further,
// so that a sender never waits to hear that its receiver is ready.
constexpr std::size_t send_window = 2 * segments_per_round;
constexpr std::size_t receive_window = 3 * segments_per_round;

std::size_t divide_up(std::size_t count, std::size_t divisor) {
  return (count + divisor - 1) / divisor;
}

std::size_t segment_length_for(const Blocks& blocks, DataType type, const Host& host,
                               bool reduces) {
  const int ranks = host.world_size();
  // Nothing is computed or passed on, so there is nothing to overlap.
  if (ranks == 2 && !reduces) return std::max<std::size_t>(blocks.largest(), 1);
  // With a single block, the links between nodes lie idle until its first segment has reached them.
  const bool is_pipeline =
      ranks > 2 && host.local_size() < ranks && blocks.largest() == blocks.total();
  const std::size_t segments = segments_per_round * (is_pipeline ? 4 * ranks : 1);
  return std::clamp(divide_up(blocks.largest(), segments), least_segment_bytes / size_of(type),
                    most_segment_bytes / size_of(type));
}

}  // namespace

// One collective on one rank. A block's stops are numbered: stop 0 is the rank after its owner,
// stop `ranks - 1` is the owner, where the reduction is complete, and the later stops gather it.
// All ranks take the same steps in the same order, each on the block that has that stop at the
// rank.
class Ring::Pass {
 public:
  enum class Kind : std::uint8_t { reduce_scatter, all_gather, all_reduce };

  Pass(Ring& ring, Kind kind, const Blocks& blocks, const ConstBuffer& in, const Buffer& out, Op op)
      : ring_(ring),
        blocks_(blocks),
        in_(in),
        out_(out),
        op_(op),
        rank_(ring.host_.rank()),
        ranks_(ring.host_.world_size()),
        first_stop_(kind == Kind::all_gather ? owner_stop() : 0),
        last_stop_(kind == Kind::reduce_scatter ? owner_stop() : 2 * owner_stop()),
        in_offset_(kind == Kind::all_gather ? blocks.offset(rank_) : 0),
        out_offset_(kind == Kind::reduce_scatter ? blocks.offset(rank_) : 0),
        segment_length_(
            segment_length_for(blocks, in.type(), ring.host_, kind != Kind::all_gather)),
        // One more round than the data needs, since each takes the last stop of the one before.
        step_count_((divide_up(blocks.largest(), segments_per_round * segment_length_) + 1) *
                    segments_per_round * stops()),
        messages_(ring.mesh_) {
    if (kind == Kind::all_gather) return;
    const std::size_t bytes = (receive_window + send_window) * segment_length_ * size_of(in.type());
    if (ring.scratch_bytes_ >= bytes) return;
    ring.scratch_ = std::make_unique_for_overwrite<std::byte[]>(bytes);
    ring.scratch_bytes_ = bytes;
  }

  void run() {
    if (ranks_ == 1) return copy_block(in_, out_);
    start_receives();
    for (std::size_t index = 0; index < step_count_; ++index) {
      if (const Step step = step_at(index); step.count != 0) take(step);
    }
    messages_.finish_all();
  }

 private:
  // One segment at one stop. `offset` is its place in the whole buffer.
  struct Step {
    int stop = 0;
    std::size_t offset = 0;
    std::size_t count = 0;
  };

  [[nodiscard]] int owner_stop() const { return ranks_ - 1; }
  [[nodiscard]] std::size_t stops() const { return last_stop_ - first_stop_ + 1; }

  // A round goes through the stops in order, except that its last stop, which sends nothing, comes
  // after the next round's first. The link is thus busy while the rank waits at the last stop.
  [[nodiscard]] Step step_at(std::size_t index) const {
    const auto turn = static_cast<int>(index / segments_per_round % stops());
    std::size_t round = index / segments_per_round / stops();
    int stop = first_stop_ + std::max(turn - 1, 0);
    if (turn == 1) {
      if (round == 0) return {};
      --round;
      stop = last_stop_;
    }
    const int owner = (rank_ + (2 * ranks_) - 1 - stop) % ranks_;
    const std::size_t segment = (round * segments_per_round) + (index % segments_per_round);
    const std::size_t first = std::min(segment * segment_length_, blocks_.count(owner));
    return {stop, blocks_.offset(owner) + first,
            std::min(segment_length_, blocks_.count(owner) - first)};
  }

  [[nodiscard]] ConstBuffer input_of(const Step& step) const {
    return in_.slice(step.offset - in_offset_, step.count);
  }
  [[nodiscard]] Buffer result_of(const Step& step) const {
    return out_.slice(step.offset - out_offset_, step.count);
  }
  [[nodiscard]] Buffer scratch_slot(std::size_t slot, const Step& step) const {
    return Buffer(ring_.scratch_.get(), 0, in_.type()).slice(slot * segment_length_, step.count);
  }
  // Where the message with this number arrives.
  [[nodiscard]] Buffer arrival_of(const Step& step, std::size_t number) const {
    return step.stop > owner_stop() ? result_of(step) : scratch_slot(number % receive_window, step);
  }

  // A result may be due where this rank's input still lies. It cannot arrive too early, since it
  // depends on that input.
  void start_receives() {
    while (next_to_receive_ < step_count_ && messages_.unfinished_receives() < receive_window) {
      const Step step = step_at(next_to_receive_++);
      if (step.count == 0 || step.stop == first_stop_) continue;
      messages_.start_receive(arrival_of(step, received_ + messages_.unfinished_receives()),
                              (rank_ + ranks_ - 1) % ranks_);
    }
  }

  void take(const Step& step) {
    const bool sends = step.stop != last_stop_;
    if (sends && messages_.unfinished_sends() == send_window) messages_.finish_oldest_send();
    const ConstBuffer segment = step.stop == first_stop_ ? input_of(step) : receive(step);
    if (!sends) return;
    messages_.start_send(segment, (rank_ + 1) % ranks_);
    ++sent_;
    // An all_gather copies the rank's own block only now, while the link is busy.
    if (step.stop == owner_stop()) copy_block(segment, result_of(step));
  }

  // Returns the segment as it leaves this stop.
  ConstBuffer receive(const Step& step) {
    messages_.finish_oldest_receive();
    const Buffer arrived = arrival_of(step, received_++);
    const Buffer leaving = step.stop >= owner_stop()
                               ? result_of(step)
                               : scratch_slot(receive_window + (sent_ % send_window), step);
    if (step.stop <= owner_stop()) {
      const std::array<const void*, 2> operands{arrived.data(), input_of(step).data()};
      ring_.host_.reduce(std::array{leaving.data()}, operands, step.count, in_.type(), op_);
    }
    start_receives();
    return leaving;
  }

  Ring& ring_;
  const Blocks& blocks_;
  ConstBuffer in_;
  Buffer out_;
  Op op_;
  int rank_;
  int ranks_;
  int first_stop_;
  int last_stop_;
  std::size_t in_offset_;  // The place of `in_` in the whole buffer.
  std::size_t out_offset_;
  std::size_t segment_length_;  // The elements in a full segment.
  std::size_t step_count_;

  Messages messages_;
  std::size_t next_to_receive_ = 0;  // The first step whose receive has not been started.
  std::size_t received_ = 0;
  std::size_t sent_ = 0;
};

void Ring::reduce_scatter(const Blocks& blocks, const ConstBuffer& in, const Buffer& out, Op op) {
  Pass(*this, Pass::Kind::reduce_scatter, blocks, in, out, op).run();
}

void Ring::all_gather(const Blocks& blocks, const ConstBuffer& in, const Buffer& out) {
  Pass(*this, Pass::Kind::all_gather, blocks, in, out, {}).run();
}

void Ring::all_reduce(const ConstBuffer& in, const Buffer& out, Op op) {
  const Blocks blocks = Blocks::even(in.count(), host_.world_size());
  Pass(*this, Pass::Kind::all_reduce, blocks, in, out, op).run();
}

}  // namespace cohort::gloo_backend
