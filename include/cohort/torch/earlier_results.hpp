// Makes a backward pass add correctly to gradients that were not zeroed after their last exchange.
// Not public.
//
// Such a gradient holds the exchange's "result" on every rank, and the next exchange combines it
// again, along with what the pass adds. If the ranks' gradients are summed, the result would then
// count once for each rank. So each rank first divides it down to its "share", the part that it
// must contribute for the result to count once. An average needs that only if some ranks have run
// out of data and are in `join`.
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

  // Call it after an exchange. `holders` is the number of ranks that keep its result, which are
  // those that are not in `join`.
  void note_exchange(int holders) {
    holders_ = holders;
    are_fresh_ = true;
    choose_probe();
  }
  void note_failed_exchange() { are_fresh_ = false; }

  // Whether no pass has added to the gradients since their exchange.
  [[nodiscard]] bool are_fresh() const { return are_fresh_; }

  // Call it before a pass. It stashes the results, because it is not yet known whether the pass
  // will reach these gradients. Returns false, and stashes nothing, if each rank's share is the
  // whole result.
  bool stash_results() {
    note_carried();
    if (!needs_sharing()) return false;
    were_divided_ = are_divided();
    for (Gradient& gradient : gradients_) {
      if (gradient.is_unchanged_result()) {
        gradient.stash();
      } else if (!were_divided_ && is_altered_sum(gradient)) {
        gradient.stash_altered();
      }
    }
    return true;
  }

  // Call it once the pass has reached these gradients. It puts back this rank's share of each
  // stashed result.
  void unstash_shares() {
    are_fresh_ = false;
    for (Gradient& gradient : gradients_) gradient.unstash_share(divisor());
    if (!std::exchange(were_divided_, false) || std::exchange(has_warned_, true)) return;
    warn_on_first_rank(
        "summed gradients were divided by the number of ranks, so backward() takes them for each "
        "rank's share of the sum; if they are meant to count once, use Combine::average and "
        "multiply the loss by the number of ranks",
        comm_);
  }

  // Call it on a rank that enters an exchange without a backward pass. That rank sends its changed
  // results undivided, and `check_altered_sum` needs copies of them to correct for that.
  void note_unshared_sums() {
    note_carried();
    for (Gradient& gradient : gradients_) {
      if (is_altered_sum(gradient)) gradient.altered_sum = gradient.value().clone();
    }
  }

  // Call it between passes. It stops tracking the results that the application has zeroed.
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

  // Call it as this rank enters `join`. It saves this rank's shares, which are needed if the other
  // ranks keep adding to the same results.
  void save_shares() {
    const bool counts_changed = were_clipped();
    for (Gradient& gradient : gradients_) {
      if (combine_ != Combine::adasum && holds_result(gradient, counts_changed)) {
        gradient.share_at_join = gradient.value() / divisor();
      }
    }
  }

  // Under `Combine::sum`, replaces `stash_results` and `unstash_shares` for a pass whose start was
  // not seen, because it ran on a new thread or in another autograd engine. Such a pass is noticed
  // only after autograd has added to the gradient `first`. Throws `Error` if that was a summed
  // result, which can no longer be divided.
  void reduce_to_shares_late(const Gradient& first) const {
    if (first.is_result_tensor(1)) {
      throw Error("the gradient of " + first.name +
                  " still holds the last sum, to which only a backward from C++ on the same "
                  "thread can add; zero the gradients, or accumulate under no_sync()");
    }
    for (const Gradient& gradient : gradients_) reduce_to_share(gradient);
  }

  // Divides an unchanged result down to this rank's share, and leaves any other value alone.
  void reduce_to_share(const Gradient& gradient) const {
    if (divisor() != 1 && gradient.value().defined() && gradient.is_unchanged_result()) {
      gradient.value().div_(divisor());
    }
  }

  // Collective. Call it after an exchange. It corrects the gradient so that the previous result
  // counts exactly once, even if the ranks have changed that result or some that held it have
  // entered `join` since.
  void correct_carried_result(Gradient& gradient, std::size_t index, const ExchangeStatus& status,
                              Exchange& exchange, const CallOptions& call) const {
    if (status.has(ExchangeStatus::altered, index)) {
      check_altered_sum(gradient, status, exchange, call);
    } else if (status.has(ExchangeStatus::carried, index) && combine_ != Combine::adasum &&
               status.count_without(ExchangeStatus::joined) < holders_) {
      add_part(gradient, gradient.share_at_join, exchange);
    }
  }

 private:
  [[nodiscard]] bool needs_sharing() const { return combine_ == Combine::sum || divisor() != 1; }

  void note_carried() {
    if (!are_fresh_) return;
    const bool counts_changed = were_clipped();
    for (Gradient& gradient : gradients_)
      gradient.is_carried = holds_result(gradient, counts_changed);
  }

  static bool holds_result(const Gradient& gradient, bool counts_changed) {
    return gradient.value().defined() &&
           (gradient.is_unchanged_result() || (counts_changed && gradient.is_result_tensor()));
  }

  // Whether the results were changed in place within a step, as by clipping, but not zeroed. This
  // runs in every step, so it looks at only a few elements, and never waits for a GPU.
  [[nodiscard]] bool were_clipped() const {
    if (probed_ == nullptr || !probed_->parameter.is_cpu() || !holds_result(*probed_, true) ||
        probed_->is_unchanged_result() ||
        std::ranges::any_of(gradients_, &Gradient::parameter_was_written)) {
      return false;
    }
    const at::Tensor elements = first_elements_of(*probed_);
    return elements.defined() && elements.any().item<bool>();
  }

  // Collective. A result that was changed in place counts once if all ranks made the same change.
  // After an optimiser's step each rank may have written its own gradient into it instead, and then
  // each rank's value counts in full.
  void check_altered_sum(const Gradient& gradient, const ExchangeStatus& status, Exchange& exchange,
                         const CallOptions& call) const {
    const int rank = exchange.group().get_rank();
    const at::Tensor& altered = gradient.altered_sum;
    const bool is_common = !first_difference({altered}, !status.has(ExchangeStatus::joined, rank),
                                             exchange.group(), call);
    if (is_common && !status.any(ExchangeStatus::idle)) return;
    if (!is_common && combine_ == Combine::sum && !status.any(ExchangeStatus::stepped)) {
      throw Error("the ranks have changed the summed gradient of " + gradient.name +
                  " in different ways; reset it before setting it by hand");
    }
    at::Tensor rest;
    if (altered.defined()) {
      const double sent = status.has(ExchangeStatus::idle, rank) ? 1 : 1 / divisor();
      const double due =
          is_common ? 1 / divisor_for(status.count_without(ExchangeStatus::joined)) : 1;
      rest = altered * (due - sent);
    }
    add_part(gradient, rest, exchange);
  }

  // Collective. Adds the ranks' combination of `part` to the gradient. A sparse gradient has not
  // been combined yet, so there `part` is added to the local value.
  static void add_part(const Gradient& gradient, const at::Tensor& part, Exchange& exchange) {
    at::Tensor& value = gradient.value();
    if (gradient.view.defined()) {
      exchange.add_late_parts(gradient.view, part);
    } else if (part.defined()) {
      value = !value.defined() ? part : part.is_sparse() ? value + part : part + value;
    }
  }

  [[nodiscard]] bool is_altered_sum(const Gradient& gradient) const {
    return needs_sharing() && are_fresh_ && !gradient.is_cleared && gradient.is_result_tensor() &&
           !gradient.is_unchanged_result() && !gradient.is_zero();
  }

  static bool has_dense_elements(const Gradient& gradient) {
    const at::Tensor& value = gradient.value();
    return value.defined() && value.layout() == at::kStrided && value.numel() != 0 &&
           value.is_non_overlapping_and_dense();
  }

  // The first few elements of a gradient, in the order of its memory. Undefined if it has none.
  static at::Tensor first_elements_of(const Gradient& gradient) {
    if (!has_dense_elements(gradient)) return {};
    return gradient.value().as_strided({std::min<std::int64_t>(gradient.value().numel(), 64)}, {1});
  }

  // Chooses the one gradient that `were_clipped` and `are_divided` look at.
  void choose_probe() {
    const auto last = std::find_if(gradients_.rbegin(), gradients_.rend(), has_dense_elements);
    probed_ = last != gradients_.rend() ? &*last : nullptr;
    if (probed_ != nullptr && combine_ == Combine::sum)
      probe_ = first_elements_of(*probed_).clone();
  }

  // Whether the application has divided all summed results by the number of ranks, so that they are
  // shares already.
  [[nodiscard]] bool are_divided() const {
    if (ranks_ == 1 || !probe_.defined() || probed_ == nullptr || !is_altered_sum(*probed_))
      return false;
    const at::Tensor elements = first_elements_of(*probed_);
    if (!elements.defined() || !probe_.any().item<bool>() ||
        !(elements.equal(probe_ / ranks_) || elements.equal(probe_ * (1.0 / ranks_)))) {
      return false;
    }
    return std::ranges::none_of(gradients_, [](const Gradient& gradient) {
      return gradient.is_unchanged_result() && !gradient.is_zero();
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
  at::Tensor probe_;  // A copy of the first elements of `probed_`, as the exchange left them.
  bool were_divided_ = false;
  bool has_warned_ = false;
};

}  // namespace cohort::detail
