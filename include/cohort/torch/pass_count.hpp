// Decides which backward passes end with an exchange. Not public.
//
// That is every `passes_per_step`-th. But gradients that are zeroed in between can mean two things:
// the loop discards a pass that it has counted, or it gives up the step and begins anew. So a
// second count starts at the zeroing, and both bring an exchange until the optimiser's step shows
// which is right. The spare exchange is harmless, since a later pass adds to its result.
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

  // `with_write` says that the parameters were changed along with it.
  void note_zeroing(bool with_write) {
    since_zeroing_ = 0;
    writes_within_steps_ = with_write;
  }

  // The parameters have changed right after an exchange. In a loop that changes them within a step
  // that need not be the optimiser's work, so there it never cuts the first count short.
  void note_step() {
    if (passes_ == 0 || !writes_within_steps_) reset();
  }

  // The counts after an exchange that one of them has brought. The other goes on.
  [[nodiscard]] PassCount wrapped() const {
    PassCount next = *this;
    next.passes_ %= per_step_;
    next.since_zeroing_ %= per_step_;
    return next;
  }

  void reset() { passes_ = since_zeroing_ = 0; }

 private:
  int per_step_;
  int passes_ = 0;
  int since_zeroing_ = 0;
  bool writes_within_steps_ = false;
};

}  // namespace cohort::detail
