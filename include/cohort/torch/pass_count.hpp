// Decides which backward passes end with an exchange of gradients. Not public.
//
// Normally every `passes_per_step`-th does. But if the application zeroes the gradients in between,
// it can mean one of two things: the loop discards a pass and keeps counting, or it abandons the
// step and starts again. So a second count starts at the zeroing, and each count causes an exchange
// until the optimiser's step shows which one is right. The extra exchange is harmless, since a
// later pass adds to its result.
#pragma once

#include <algorithm>

#include "cohort/error.hpp"

namespace cohort::detail {

class PassCount {
 public:
  explicit PassCount(int passes_per_step) : per_step_(passes_per_step) {
    if (per_step_ < 1) throw Error("passes_per_step must be at least 1");
  }

  [[nodiscard]] bool is_zero() const { return passes_ == 0 && since_zeroing_ == 0; }
  [[nodiscard]] bool is_due() const { return std::max(passes_, since_zeroing_) >= per_step_; }
  [[nodiscard]] bool is_ambiguous() const { return passes_ != since_zeroing_; }

  void add_pass() {
    ++passes_;
    ++since_zeroing_;
  }

  // The gradients were zeroed within a step. `with_write` says that the parameters were changed
  // too.
  void note_zeroing(bool with_write) {
    since_zeroing_ = 0;
    writes_within_steps_ = with_write;
  }

  // The parameters have changed since an exchange, which normally means that the optimiser has
  // stepped. But a loop that was seen to change them within a step may have done so again, so in
  // such a loop the first count is not cut short.
  void note_step() {
    if (passes_ == 0 || !writes_within_steps_) reset();
  }

  // The counts after an exchange that one of them has caused. That count restarts, and the other
  // one continues.
  [[nodiscard]] PassCount wrapped() const {
    PassCount next = *this;
    next.passes_ %= per_step_;
    next.since_zeroing_ %= per_step_;
    return next;
  }

  void reset() { passes_ = since_zeroing_ = 0; }

 private:
  int per_step_;
  int passes_ = 0;         // The first count.
  int since_zeroing_ = 0;  // The second count.
  bool writes_within_steps_ = false;
};

}  // namespace cohort::detail
