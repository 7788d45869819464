// One rank's part in one case: fills the buffers, makes the call, and checks every element.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "check/memory.hpp"
#include "check/model.hpp"
#include "cohort/call_batch.hpp"
#include "cohort/communicator.hpp"

namespace cohort::check {

class Trial {
 public:
  /// Collective. Makes the call; an async one stays in flight. With a `batch`, it only adds the
  /// call to that, which must have run before `finish`. all_reduce and broadcast are then in place.
  Trial(const Communicator& comm, Memory& memory, const Case& call, CallBatch* batch = nullptr);

  /// Waits, and returns what is wrong on this rank, or nothing. Besides the output it checks that
  /// the input and the memory around both are unchanged.
  [[nodiscard]] std::string finish();

  /// After `finish`: the output's bytes.
  [[nodiscard]] std::string output_bytes() const;

 private:
  // `count` elements of a rank's input, or of the reduction, from element `first` on.
  struct Stretch {
    int source;
    std::size_t first;
    std::size_t count;
  };
  using Contents = std::vector<Stretch>;

  // A buffer with a margin on both sides.
  struct Region {
    std::string name;
    std::unique_ptr<Block> block;
    Contents after;
  };

  struct Plan;

  [[nodiscard]] Plan plan() const;
  [[nodiscard]] std::size_t block_count(int from, int to) const;
  [[nodiscard]] Sequence sequence(const Stretch& stretch) const;
  [[nodiscard]] std::size_t margin() const;
  [[nodiscard]] std::unique_ptr<Block> new_block(std::size_t size, bool is_input);
  Buffer add_region(std::string name, Contents before, Contents after, bool is_input);
  void start_list();
  void start(CallBatch* batch);
  void add_to(CallBatch& batch, Buffer in, Buffer out, const Plan& plan) const;
  void call_blocking(Buffer in, Buffer out, const Plan& plan);
  Work call_async(Buffer in, Buffer out, const Plan& plan);

  Communicator comm_;
  Memory* memory_;
  Case case_;
  bool is_batched_;
  int rank_;
  int ranks_;
  std::vector<Region> regions_;
  Work work_;  // Last, so that it ends before the buffers do.
};

}  // namespace cohort::check
