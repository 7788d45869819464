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
    take_probe();
  }
  void note_failed_exchange() { are_fresh_ = false; }

  // Whether no pass has added to the gradients since their exchange.
  [[nodiscard]] bool are_fresh() const { return are_fresh_; }

  // Before a pass: hides the results from autograd. Returns false if they need no sharing out.
  bool set_aside() {
    note_carried();
    if (!needs_sharing()) return false;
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
    note_carried();
    for (Gradient& gradient : gradients_) {
      if (is_altered_sum(gradient)) gradient.altered_sum = gradient.value().clone();
    }
  }

  // Between passes: a result that the application has zeroed since counts no longer.
  void forget_zeroed() {
    if (are_fresh_) return;
    for (Gradient& gradient : gradients_) {
      if ((gradient.is_carried || gradient.altered_sum.defined()) &&
          gradient.has_dropped_local_value()) {
        gradient.is_carried = false;
        gradient.altered_sum.reset();
      }
    }
  }

  // On a rank that begins to join: saves its shares, in case that the others go on adding.
  void save_shares() {
    const bool takes_changed = were_clipped();
    for (Gradient& gradient : gradients_) {
      if (combine_ != Combine::adasum && holds_result(gradient, takes_changed)) {
        gradient.left_share = gradient.value() / divisor();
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

  // Collective. After an exchange: sees to it that the last result counts once in this gradient,
  // even if the ranks have changed it, or some that held it have joined since.
  void make_good(Gradient& gradient, std::size_t index, const Status& status, Exchange& exchange,
                 const CallOptions& call) const {
    if (status.has(Status::altered, index)) {
      check_altered_sum(gradient, status, exchange, call);
    } else if (status.has(Status::carried, index) && combine_ != Combine::adasum &&
               status.count_without(Status::joined) < holders_) {
      add_part(gradient, gradient.left_share, exchange);
    }
  }

 private:
  [[nodiscard]] bool needs_sharing() const { return combine_ == Combine::sum || divisor() != 1; }

  void note_carried() {
    if (!are_fresh_) return;
    const bool takes_changed = were_clipped();
    for (Gradient& gradient : gradients_)
      gradient.is_carried = holds_result(gradient, takes_changed);
  }

  static bool holds_result(const Gradient& gradient, bool takes_changed) {
    return gradient.value().defined() &&
           (gradient.is_result() || (takes_changed && gradient.is_marked_tensor()));
  }

  // Whether the results were changed in place within a step, but not zeroed. This is asked in each
  // step, so it goes by a few elements, and never waits for a GPU.
  [[nodiscard]] bool were_clipped() const {
    if (probed_ == nullptr || !probed_->parameter.is_cpu() || !holds_result(*probed_, true) ||
        probed_->is_result() || std::ranges::any_of(gradients_, &Gradient::has_stepped)) {
      return false;
    }
    const at::Tensor start = start_of(*probed_);
    return start.defined() && start.any().item<bool>();
  }

  // Collective. A result that was changed in place counts once if all ranks made the same change.
  // After an optimiser's step they may have filled in their own instead, which counts for each.
  void check_altered_sum(const Gradient& gradient, const Status& status, Exchange& exchange,
                         const CallOptions& call) const {
    const int rank = exchange.group().get_rank();
    const at::Tensor& altered = gradient.altered_sum;
    const bool is_common =
        !first_difference({altered}, !status.has(Status::joined, rank), exchange.group(), call);
    if (is_common && !status.any(Status::idle)) return;
    if (!is_common && combine_ == Combine::sum && !status.any(Status::stepped)) {
      throw Error("the ranks have changed the summed gradient of " + gradient.name +
                  " in different ways; reset it before setting it by hand");
    }
    at::Tensor rest;
    if (altered.defined()) {
      const double sent = status.has(Status::idle, rank) ? 1 : 1 / divisor();
      const double due = is_common ? 1 / divisor_for(status.count_without(Status::joined)) : 1;
      rest = altered * (due - sent);
    }
    add_part(gradient, rest, exchange);
  }

  // Collective. A sparse gradient has not been combined yet.
  static void add_part(const Gradient& gradient, const at::Tensor& part, Exchange& exchange) {
    at::Tensor& value = gradient.value();
    if (gradient.view.defined()) {
      exchange.add_late_parts(gradient.view, part);
    } else if (part.defined()) {
      value = !value.defined() ? part : part.is_sparse() ? value + part : part + value;
    }
  }

  [[nodiscard]] bool is_altered_sum(const Gradient& gradient) const {
    return needs_sharing() && are_fresh_ && !gradient.is_cleared && gradient.is_marked_tensor() &&
           !gradient.is_result() && !gradient.is_zero();
  }

  static bool has_start(const Gradient& gradient) {
    const at::Tensor& value = gradient.value();
    return value.defined() && value.layout() == at::kStrided && value.numel() != 0 &&
           value.is_non_overlapping_and_dense();
  }

  // The first few elements of a gradient, in the order of its memory. Undefined if it has none.
  static at::Tensor start_of(const Gradient& gradient) {
    if (!has_start(gradient)) return {};
    return gradient.value().as_strided({std::min<std::int64_t>(gradient.value().numel(), 64)}, {1});
  }

  // Chooses one gradient to stand for all.
  void take_probe() {
    const auto last = std::find_if(gradients_.rbegin(), gradients_.rend(), has_start);
    probed_ = last != gradients_.rend() ? &*last : nullptr;
    if (probed_ != nullptr && combine_ == Combine::sum) probe_ = start_of(*probed_).clone();
  }

  // Whether the application has itself reduced the sums to shares, by dividing them all.
  [[nodiscard]] bool are_divided() const {
    if (ranks_ == 1 || !probe_.defined() || probed_ == nullptr || !is_altered_sum(*probed_))
      return false;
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
  [[nodiscard]] double divisor() const { return divisor_for(holders_); }
  [[nodiscard]] double divisor_for(int holders) const {
    if (combine_ == Combine::adasum) return 1;
    return static_cast<double>(holders) / (combine_ == Combine::sum ? 1 : ranks_);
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
