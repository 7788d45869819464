// What a backward pass does with gradients that still hold an exchange's result. Not public.
//
// All ranks hold that result, and the next exchange combines it again with what the pass adds. For
// it to count once, each rank first reduces it to its own share.
#pragma once

#include <vector>

#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"

namespace cohort::detail {

class EarlierResults {
 public:
  // Borrows the gradients.
  EarlierResults(std::vector<Gradient>& gradients, Combine combine, int ranks)
      : gradients_(gradients), combine_(combine), ranks_(ranks), holders_(ranks) {}

  // After an exchange. `holders` counts the ranks that keep its result; those in `join` do not.
  void note_exchange(int holders) {
    holders_ = holders;
    are_fresh_ = true;
  }
  void note_failed_exchange() { are_fresh_ = false; }

  // Whether no pass has added to the gradients since their exchange.
  [[nodiscard]] bool are_fresh() const { return are_fresh_; }

  // Before a pass: hides the results from autograd. Returns false if they need no sharing out.
  bool set_aside() {
    const bool sums = combine_ == Combine::sum;
    if (!sums && holders_ == ranks_) return false;
    for (Gradient& gradient : gradients_) {
      if (gradient.is_result()) {
        gradient.set_aside();
      } else if (sums && are_fresh_ && !gradient.is_cleared && gradient.is_marked_tensor() &&
                 !gradient.is_zero()) {
        gradient.set_aside_altered();
      }
    }
    return true;
  }

  // Once the pass has reached these gradients: adds this rank's share of what was set aside.
  void keep_shares() {
    are_fresh_ = false;
    for (Gradient& gradient : gradients_) gradient.keep_share(divisor());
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

  // Collective. Each rank has kept its share of a sum that was changed in place, which is right if
  // all made the same change. After an optimiser's step they may have filled in their own instead.
  void check_altered_sum(const Gradient& gradient, const Status& status, bool has_data,
                         Exchange& exchange, const CallOptions& call) const {
    if (!first_difference({gradient.altered_sum}, has_data, exchange.group(), call)) return;
    if (!status.any(Status::stepped)) {
      throw Error("the ranks have changed the summed gradient of " + gradient.name +
                  " in different ways; reset it before setting it by hand");
    }
    at::Tensor rest;
    if (gradient.altered_sum.defined()) rest = gradient.altered_sum * (1 - (1 / divisor()));
    if (gradient.view.defined()) {
      exchange.add_late_parts(gradient.view, rest);
    } else if (rest.defined() && gradient.value().defined()) {
      gradient.value() = rest.is_sparse() ? gradient.value() + rest : rest + gradient.value();
    }
  }

 private:
  // A result divided by this is one rank's share.
  [[nodiscard]] double divisor() const {
    if (combine_ == Combine::adasum) return 1;
    return static_cast<double>(holders_) / (combine_ == Combine::sum ? 1 : ranks_);
  }

  std::vector<Gradient>& gradients_;
  Combine combine_;
  int ranks_;
  int holders_;
  bool are_fresh_ = false;
};

}  // namespace cohort::detail
