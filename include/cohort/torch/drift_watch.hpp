// Notices that the ranks' optimisers have taken different steps. Not public.
//
// Comparing the parameters reads all of them, so an exchange does it only for a reason. A
// difference is an error if the ranks' loops are visibly out of step. Otherwise it is a warning,
// since a loop may perturb each rank's parameters on purpose and restore them after the pass.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/detail/tensor_calls.hpp"
#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"

namespace cohort::detail {

class DriftWatch {
 public:
  // Borrows the gradients.
  explicit DriftWatch(std::vector<Gradient>& gradients) : gradients_(gradients) {}

  // Has the next exchange compare the parameters, and later ones ever more rarely. A doubt that
  // comes in every step does not start that anew.
  void doubt() {
    if (!had_doubt_) exchanges_since_doubt_ = 0;
    has_doubt_ = true;
  }

  // Takes the parameters as they are now for those before the next step.
  void note_parameters() {
    for (Gradient& gradient : gradients_) gradient.note_parameter();
    has_noted_ = true;
  }

  // Before an exchange: adds what this rank has seen.
  void report(Status& status, int rank) {
    const bool stepped = has_noted_ && std::ranges::any_of(gradients_, &Gradient::has_stepped);
    status.set(stepped ? Status::stepped : Status::stood, rank);
    had_doubt_ = std::exchange(has_doubt_, false);
    if (!exchanges_since_doubt_ || has_warned_) return;
    const std::uint64_t age = ++*exchanges_since_doubt_;
    if (std::has_single_bit(age) || age % 1024 == 0) status.set(Status::doubts, rank);
  }

  // Collective. After an exchange: compares the parameters of the ranks that have data, if `status`
  // gives a reason to. Once this has thrown, it does so in each step until they are equal again.
  void check(const Status& status, bool has_data, const Communicator& group,
             const CallOptions& call) {
    const bool is_out_of_step =
        has_failed_ || status.splits(Status::stepped, Status::idle) ||
        (status.any(Status::doubts) && status.splits(Status::recounts, Status::uncounted));
    const bool is_suspect =
        status.any(Status::doubts) || (status.any(Status::stepped) && status.any(Status::stood));
    if (!is_out_of_step && (!is_suspect || has_warned_)) return;

    std::vector<at::Tensor> parameters;
    parameters.reserve(gradients_.size());
    for (const Gradient& gradient : gradients_) parameters.push_back(gradient.parameter.detach());
    const std::optional<std::size_t> index = first_difference(parameters, has_data, group, call);
    has_failed_ = index && is_out_of_step;
    if (!index) return;
    const std::string finding =
        "parameter " + gradients_[*index].name + " differs between the ranks";
    if (has_failed_) {
      throw Error(finding +
                  ", since some have skipped a step or a part of one; a rank without a batch "
                  "should zero its gradients, call synchronize() and step with the others");
    }
    has_warned_ = true;
    warn_on_first_rank(finding +
                           "; unless that is meant, an optimiser has stepped before "
                           "passes_per_step passes or synchronize(), on some ranks only, or with a "
                           "state or a schedule that join() left different",
                       group);
  }

 private:
  std::vector<Gradient>& gradients_;
  bool has_noted_ = false;
  bool has_doubt_ = false;  // In this step.
  bool had_doubt_ = false;  // In the last one.
  std::optional<std::uint64_t> exchanges_since_doubt_;
  bool has_warned_ = false;
  bool has_failed_ = false;
};

}  // namespace cohort::detail
