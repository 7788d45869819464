// Detects that the ranks' parameters have drifted apart because their optimisers took different
// steps. Not public.
//
// Comparing the parameters reads all of them, so it is done only after an exchange of gradients
// that gives a reason for it. A difference is an error if the ranks' loops are visibly out of step.
// Otherwise it is a warning, since a loop may perturb each rank's parameters on purpose and restore
// them after the backward pass.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/detail/tensor_calls.hpp"
#include "cohort/torch/exchange_status.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"

namespace cohort::detail {

class DriftDetector {
 public:
  // Borrows the gradients.
  explicit DriftDetector(std::vector<Gradient>& gradients) : gradients_(gradients) {}

  // Asks for a comparison at exchanges 1, 2, 4, 8 and so on from now, and at every 1,024th.
  // Requests in consecutive steps do not restart that schedule, so a loop that causes one in every
  // step does not pay for a comparison in each.
  void request_check() {
    if (!was_requested_) exchanges_since_request_ = 0;
    is_requested_ = true;
  }

  // Records the parameters' present state, so that `report` can tell whether they were written
  // since.
  void note_parameters() {
    for (Gradient& gradient : gradients_) gradient.note_parameter();
    has_noted_ = true;
  }

  // Call it before an exchange. It sets this rank's flags in `status`.
  void report(ExchangeStatus& status, int rank) {
    const bool stepped =
        has_noted_ && std::ranges::any_of(gradients_, &Gradient::parameter_was_written);
    status.set(stepped ? ExchangeStatus::stepped : ExchangeStatus::not_stepped, rank);
    was_requested_ = std::exchange(is_requested_, false);
    if (!exchanges_since_request_ || has_warned_) return;
    const std::uint64_t age = ++*exchanges_since_request_;
    if (std::has_single_bit(age) || age % 1024 == 0)
      status.set(ExchangeStatus::wants_drift_check, rank);
  }

  // Collective. Call it after an exchange. It compares the parameters of the ranks that have data,
  // if `status` gives a reason to. Once it has thrown `Error`, it compares them in each step until
  // they are equal again.
  void check(const ExchangeStatus& status, bool has_data, const Communicator& group,
             const CallOptions& call) {
    const bool is_out_of_step =
        has_failed_ || status.differs_among_ranks(ExchangeStatus::stepped, ExchangeStatus::idle) ||
        (status.any(ExchangeStatus::wants_drift_check) &&
         status.differs_among_ranks(ExchangeStatus::has_two_counts, ExchangeStatus::not_due));
    const bool is_suspect =
        status.any(ExchangeStatus::wants_drift_check) ||
        (status.any(ExchangeStatus::stepped) && status.any(ExchangeStatus::not_stepped));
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
  bool is_requested_ = false;   // `request_check` was called since the last exchange.
  bool was_requested_ = false;  // It was called before the last exchange.
  std::optional<std::uint64_t> exchanges_since_request_;
  bool has_warned_ = false;
  bool has_failed_ = false;
};

}  // namespace cohort::detail
