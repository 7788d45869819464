// Notices that the ranks' optimisers have taken different steps. Not public.
//
// Comparing the parameters reads all of them, so an exchange does it only for a reason: some ranks
// have stepped and others have not, or one has doubts of its own.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"

namespace cohort::detail {

class DriftWatch {
 public:
  // Borrows the gradients.
  explicit DriftWatch(std::vector<Gradient>& gradients) : gradients_(gradients) {}

  // Has the next exchange compare the parameters.
  void doubt() { has_doubts_ = true; }
  [[nodiscard]] bool has_doubts() const { return has_doubts_; }

  // Has the exchange after the optimiser's next step compare them.
  void doubt_next_step() { doubts_next_step_ = true; }

  // Takes the parameters as they are now for those before the next step.
  void note_parameters() {
    for (Gradient& gradient : gradients_) gradient.note_parameter();
    has_noted_ = true;
  }

  // Before an exchange: adds what this rank has seen.
  void report(Status& status, int rank) {
    const bool stepped = has_noted_ && std::ranges::any_of(gradients_, &Gradient::has_stepped);
    status.set(stepped ? Status::stepped : Status::stood, rank);
    if (stepped && std::exchange(doubts_next_step_, false)) doubt();
    if (has_doubts_) status.set(Status::doubts, rank);
  }

  // Collective. After an exchange: throws on every rank if `status` gives a reason to compare the
  // parameters, and they differ between the ranks that have data. Each later step then fails too.
  void check(const Status& status, bool has_data, const Communicator& group,
             const CallOptions& call) {
    const bool is_split = status.any(Status::stepped) && status.any(Status::stood);
    if (!is_split && !status.any(Status::doubts)) return;
    has_doubts_ = true;
    std::vector<at::Tensor> parameters;
    parameters.reserve(gradients_.size());
    for (const Gradient& gradient : gradients_) parameters.push_back(gradient.parameter.detach());
    if (const auto index = first_difference(parameters, has_data, group, call)) {
      throw Error("parameter " + gradients_[*index].name +
                  " differs between the ranks: an optimiser has stepped before passes_per_step "
                  "passes or synchronize(), on some ranks only, or with a state that join() left "
                  "different");
    }
    has_doubts_ = false;
  }

 private:
  std::vector<Gradient>& gradients_;
  bool has_noted_ = false;
  bool has_doubts_ = false;
  bool doubts_next_step_ = false;
};

}  // namespace cohort::detail
