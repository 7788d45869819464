// What a backward pass does with gradients that still hold an exchange's result. Not public.
//
// All ranks hold that result, and the next exchange combines it again with what the pass adds. For
// it to count once, each rank first reduces it to its own share.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "cohort/detail/tensor_calls.hpp"
#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"

namespace cohort::detail {

class EarlierResults {
 public:
  // Borrows the gradients.
  EarlierResults(std::vector<Gradient>& gradients, Combine combine, Communicator comm)
      : gradients_(gradients), combine_(combine), comm_(std::move(comm)) {}

  // After an exchange. `holders` counts the ranks that keep its result; those in `join` do not.
  void note_exchange(int holders) {
    holders_ = holders;
    are_fresh_ = true;
    if (combine_ == Combine::sum) take_probe();
  }
  void note_failed_exchange() { are_fresh_ = false; }

  // Whether no pass has added to the gradients since their exchange.
  [[nodiscard]] bool are_fresh() const { return are_fresh_; }

  // Before a pass: hides the results from autograd. Returns false if they need no sharing out.
  bool set_aside() {
    if (combine_ != Combine::sum && holders_ == ranks_) return false;
    were_divided_ = are_divided();
    for (Gradient& gradient : gradients_) {
      if (gradient.is_result()) {
        gradient.set_aside();
      } else if (!were_divided_ && is_altered_sum(gradient)) {
        gradient.set_aside_altered();
      }
    }
    return true;
  }

  // Once the pass has reached these gradients: adds this rank's share of what was set aside.
  void keep_shares() {
    are_fresh_ = false;
    for (Gradient& gradient : gradients_) gradient.keep_share(divisor());
    if (!std::exchange(were_divided_, false) || std::exchange(has_warned_, true)) return;
    warn_on_first_rank(
        "summed gradients were divided by the number of ranks, so backward() takes them for each "
        "rank's share of the sum; if they are meant to count once, use Combine::average and "
        "multiply the loss by the number of ranks",
        comm_);
  }

  // For a rank that comes to an exchange without a pass, and so sends its changed sums whole.
  void note_unshared_sums() {
    for (Gradient& gradient : gradients_) {
      if (is_altered_sum(gradient)) gradient.altered_sum = gradient.value().clone();
    }
  }

  // Between passes: a changed sum that the application has zeroed since counts no longer.
  void forget_zeroed_sums() {
    for (Gradient& gradient : gradients_) {
      if (gradient.altered_sum.defined() && gradient.has_dropped_local_value()) {
        gradient.altered_sum.reset();
      }
    }
  }

  // For a pass that came without `set_aside`, on another thread than the last or from another
  // engine. It shows only once autograd has added to the gradient `first`.
  void keep_shares_unannounced(const Gradient& first) const {
    if (combine_ != Combine::sum) return;
    if (first.is_marked_tensor(1)) {
      throw Error("the gradient of " + first.name +
                  " still holds the last sum, to which only a backward from C++ on the same "
                  "thread can add; zero the gradients, or accumulate under no_sync()");
    }
    for (const Gradient& gradient : gradients_) keep_share_of(gradient);
  }

  // Does nothing unless the gradient is an unchanged result.
  void keep_share_of(const Gradient& gradient) const {
    if (divisor() != 1 && gradient.value().defined() && gradient.is_result()) {
      gradient.value().div_(divisor());
    }
  }

  // Collective. Makes a sum that was changed in place count once if all ranks made the same change.
  // After an optimiser's step they may have filled in their own instead, which counts for each.
  void check_altered_sum(const Gradient& gradient, const Status& status, bool has_data,
                         Exchange& exchange, const CallOptions& call) const {
    const Communicator& group = exchange.group();
    const bool is_common = !first_difference({gradient.altered_sum}, has_data, group, call);
    if (is_common && !status.any(Status::idle)) return;
    if (!is_common && !status.any(Status::stepped)) {
      throw Error("the ranks have changed the summed gradient of " + gradient.name +
                  " in different ways; reset it before setting it by hand");
    }
    // A rank that ran a pass has sent its share, and an idle one the whole.
    at::Tensor rest;
    if (gradient.altered_sum.defined() && is_common == status.has(Status::idle, group.get_rank())) {
      rest = gradient.altered_sum * ((is_common ? -1 : 1) * (1 - (1 / divisor())));
    }
    if (gradient.view.defined()) {
      exchange.add_late_parts(gradient.view, rest);
    } else if (rest.defined() && gradient.value().defined()) {
      gradient.value() = rest.is_sparse() ? gradient.value() + rest : rest + gradient.value();
    }
  }

 private:
  [[nodiscard]] bool is_altered_sum(const Gradient& gradient) const {
    return combine_ == Combine::sum && are_fresh_ && !gradient.is_cleared &&
           gradient.is_marked_tensor() && !gradient.is_result() && !gradient.is_zero();
  }

  // The first few elements of a gradient, in the order of its memory. Undefined if it has none.
  static at::Tensor start_of(const Gradient& gradient) {
    const at::Tensor& value = gradient.value();
    if (!value.defined() || value.layout() != at::kStrided || value.numel() == 0 ||
        !value.is_non_overlapping_and_dense()) {
      return {};
    }
    return value.as_strided({std::min<std::int64_t>(value.numel(), 64)}, {1});
  }

  void take_probe() {
    probed_ = nullptr;
    for (auto each = gradients_.rbegin(); each != gradients_.rend() && probed_ == nullptr; ++each) {
      const at::Tensor start = start_of(*each);
      if (!start.defined()) continue;
      probed_ = &*each;
      probe_ = start.clone();
    }
  }

  // Whether the application has itself reduced the sums to shares, by dividing them all.
  [[nodiscard]] bool are_divided() const {
    if (ranks_ == 1 || probed_ == nullptr || !is_altered_sum(*probed_)) return false;
    const at::Tensor start = start_of(*probed_);
    if (!start.defined() || !probe_.any().item<bool>() ||
        !(start.equal(probe_ / ranks_) || start.equal(probe_ * (1.0 / ranks_)))) {
      return false;
    }
    return std::ranges::none_of(gradients_, [](const Gradient& gradient) {
      return gradient.is_result() && !gradient.is_zero();
    });
  }

  // A result divided by this is one rank's share.
  [[nodiscard]] double divisor() const {
    if (combine_ == Combine::adasum) return 1;
    return static_cast<double>(holders_) / (combine_ == Combine::sum ? 1 : ranks_);
  }

  std::vector<Gradient>& gradients_;
  Combine combine_;
  Communicator comm_;
  int ranks_ = comm_.get_world_size();
  int holders_ = ranks_;
  bool are_fresh_ = false;
  const Gradient* probed_ = nullptr;
  at::Tensor probe_;  // A copy of that gradient's start, as the exchange left it.
  bool were_divided_ = false;
  bool has_warned_ = false;
};

}  // namespace cohort::detail
