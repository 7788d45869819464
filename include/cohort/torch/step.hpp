// The state of one step of training, and the exchange of gradients that ends it. Not public.
//
// A "pass" is one outermost call of `backward`, and a "step" is `passes_per_step` passes. The last
// pass of a step makes one "exchange", after which each parameter's `grad()` is the sum or average
// of what the ranks' `grad()` held. An undefined gradient counts as zero, and stays undefined if it
// is so on all ranks. A pass that fails ends the step at once, with an aborted exchange that tells
// the other ranks.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/torch/drift_detector.hpp"
#include "cohort/torch/earlier_results.hpp"
#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"
#include "cohort/torch/module_buffers.hpp"
#include "cohort/torch/pass_count.hpp"
#include "cohort/torch/reducer_options.hpp"

namespace cohort::detail {

// Call its methods with grad mode off, from one thread at a time. On a device, each works on the
// stream that is current when it is called.
class Step {
 public:
  // Collective. Borrows the gradients.
  Step(std::vector<Gradient>& gradients, const TensorSelection& sparse, ModuleBuffers buffers,
       const ReducerOptions& options, const Communicator& comm, const CallOptions& call)
      : gradients_(gradients),
        unpacks_as_views_(options.gradient_as_bucket_view),
        call_(call),
        count_(options.passes_per_step),
        buffers_(std::move(buffers)),
        exchange_(gradients, sparse, options, comm, call),
        results_(gradients, options.combine, comm) {
    call_.stream = nullptr;
  }

  // A private group of the same ranks, whose calls cannot interleave with the application's.
  [[nodiscard]] const Communicator& group() const { return exchange_.group(); }
  // The device that holds the gradients.
  [[nodiscard]] at::Device device() const { return exchange_.device(); }
  [[nodiscard]] EarlierResults& earlier_results() { return results_; }

  // Whether a pass has produced gradients since the last exchange.
  [[nodiscard]] bool has_unexchanged() const { return has_unexchanged_; }
  // Whether the passes that were counted make a whole step.
  [[nodiscard]] bool is_due() const { return count_.is_due(); }
  // Whether this rank is in `join`, and whether some rank was at the last exchange.
  [[nodiscard]] bool is_joining() const { return is_joining_; }
  [[nodiscard]] bool has_joined_ranks() const { return has_joined_ranks_; }

  // Call it when a pass produces its first gradient.
  void enter_pass() {
    has_unexchanged_ = true;
    has_aborted_ = false;
    results_.unstash_shares();
  }

  // Counts the running pass towards the step.
  void count_pass() {
    wait_for_aborted_exchange();
    count_.add_pass();
  }

  // Call it when the optimiser is about to step.
  void restart_count() { count_.reset(); }

  // Detects whether the application has zeroed the gradients or changed the parameters since the
  // last pass of an unfinished step, and adjusts the count of passes.
  void detect_outside_changes() {
    results_.forget_zeroed();
    const auto any = [&](auto test) { return std::ranges::any_of(gradients_, test); };
    if (!has_unexchanged_ && !count_.is_zero() && any(&Gradient::parameter_values_changed))
      count_.note_step();
    if (!has_unexchanged_ && count_.is_zero()) return;
    const bool has_written = any(&Gradient::parameter_changed_since_local_value);
    if (has_unexchanged_ && has_written) drift_.request_check();
    if (count_.is_zero() || !any(&Gradient::has_dropped_local_value)) return;
    count_.note_zeroing(has_written);
    // The ranks may have learned of another model's failure after different numbers of passes.
    // Ending the step at the zeroing makes their counts equal again.
    if (has_aborted_) end_step(false);
  }

  // Puts a gradient into its bucket, whose reduction may then start.
  void send(Gradient& gradient) {
    if (gradient.value().defined()) gradient.require_usable();
    if (!gradient.view.defined()) return;
    gradient.pack();
    exchange_.send(gradient.slot);
  }

  // Sends the gradients that the hooks have not sent, and returns this rank's status. Unless
  // `may_skip` is set, it throws `Error` for a trainable parameter without a gradient.
  ExchangeStatus send_remaining(bool may_skip) {
    wait_for_aborted_exchange();
    ExchangeStatus status = blank_status();
    if (buffers_.refresh()) status.set(ExchangeStatus::buffers_changed, group().get_rank());
    status.set(is_joining_ ? ExchangeStatus::joined : ExchangeStatus::involved, group().get_rank());
    if (!has_unexchanged_) status.set(ExchangeStatus::idle, group().get_rank());
    if (!count_.is_due()) {
      status.set(ExchangeStatus::not_due, group().get_rank());
    } else if (count_.is_ambiguous()) {
      status.set(ExchangeStatus::has_two_counts, group().get_rank());
    }
    if (!has_unexchanged_) results_.note_unshared_sums();
    if (!is_joining_) drift_.report(status, group().get_rank());
    for (std::size_t index = gradients_.size(); index-- != 0;) {
      Gradient& gradient = gradients_[index];
      const at::Tensor& value = gradient.value();
      if (gradient.is_sent || value.defined()) {
        status.set(ExchangeStatus::used, index);
      } else if (!may_skip && gradient.parameter.requires_grad()) {
        throw Error("parameter " + gradient.name +
                    " got no gradient in this step; if the model can skip parameters, set "
                    "find_unused");
      }
      if (gradient.late_part().defined()) status.set(ExchangeStatus::late, index);
      if (has_unexchanged_ && gradient.altered_sum.defined())
        status.set(ExchangeStatus::altered, index);
      if (gradient.is_carried) status.set(ExchangeStatus::carried, index);
      if (gradient.is_sent) {
        gradient.require_as_sent();
        continue;
      }
      if (value.defined() && !value.is_sparse() && !gradient.view.defined()) {
        status.set(ExchangeStatus::dense, index);
      }
      results_.reduce_to_share(gradient);
      send(gradient);
    }
    return status;
  }

  // Collective. Call it after `send_remaining`, with its result. It completes the exchange, and
  // ends the step. If a rank has aborted, it returns the error to throw.
  [[nodiscard]] std::optional<Error> finish(ExchangeStatus& status) {
    std::optional<Error> failure;
    try {
      failure = exchange_.finish(status);
      if (!failure) apply_results(status);
    } catch (...) {
      discard();
      throw;
    }
    if (failure) discard();
    has_joined_ranks_ |= failure && is_joining_;
    return failure;
  }

  // Uses one exchange to tell the other ranks of a failure, without waiting for them. The step ends
  // if it is `involved` in the failure.
  void abort(const std::string& cause, bool involved) {
    wait_for_aborted_exchange();
    std::vector<std::size_t> unsent;
    for (Gradient& gradient : gradients_) {
      if (gradient.view.defined() && !gradient.is_sent) unsent.push_back(gradient.slot);
      gradient.move_out_of_bucket();
    }
    for (const std::size_t slot : unsent) exchange_.send(slot);
    ExchangeStatus status = blank_status();
    status.set(ExchangeStatus::aborted, group().get_rank());
    if (involved) status.set(ExchangeStatus::involved, group().get_rank());
    exchange_.abort(std::move(status), cause);
    has_aborted_ = true;
    if (involved) end_step(false);
  }

  // Ends the step without a word to the other ranks, if `abort` could not tell them.
  void give_up() noexcept {
    has_aborted_ = true;
    end_step(false);
  }

  // Waits for an exchange that this rank has aborted, if there is one. The step ends if the failure
  // involved this model on any rank.
  void wait_for_aborted_exchange() {
    const std::optional<ExchangeStatus> status = exchange_.wait_for_aborted();
    if (status && status->any(ExchangeStatus::involved)) end_step(false, has_unexchanged_);
  }

  // Call it before each exchange of a rank in `join`, which adds zeros.
  void prepare_joined_exchange() {
    if (has_unexchanged_ && !std::ranges::all_of(gradients_, &Gradient::is_zero)) {
      throw Error(
          "join() in the middle of a step would lose gradients; zero them, or call synchronize() "
          "and step");
    }
    has_unexchanged_ = false;
    count_.reset();
    if (!std::exchange(is_joining_, true)) results_.save_shares();
    for (const Gradient& gradient : gradients_) gradient.value().reset();
  }

  // Call it when this rank leaves `join`, however it does.
  void stop_joining() { is_joining_ = false; }

  // Collective. Call it once all ranks have joined. If some joined earlier than others, it copies
  // the model of one that joined last, and returns that rank. The replicas may differ by then,
  // since the `update` of a joined rank need not do all that the loop does, such as clipping.
  std::optional<int> copy_last_model() {
    const std::optional<int> source = std::exchange(last_with_data_, std::nullopt);
    if (!source) return source;
    NamedTensors parameters;
    for (const Gradient& each : gradients_) parameters.emplace_back(each.name, each.parameter);
    broadcast_named(parameters, *source, group(), call_);
    buffers_.refresh();
    buffers_.broadcast(*source, true, group(), call_);
    drift_.note_parameters();
    drift_.request_check();  // The optimisers' states and schedules may still differ.
    return source;
  }

 private:
  [[nodiscard]] ExchangeStatus blank_status() const {
    return {group().get_world_size(), gradients_.size()};
  }

  // Collective. Makes the further calls that `status` asks for, puts the combined gradients in
  // `grad()`, and ends the step.
  void apply_results(const ExchangeStatus& status) {
    const std::optional<int> active = status.first_without(ExchangeStatus::joined);
    drift_.check(status, !is_joining_, group(), call_);
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      Gradient& gradient = gradients_[index];
      results_.correct_carried_result(gradient, index, status, exchange_, call_);
      if (status.has(ExchangeStatus::late, index)) {
        exchange_.add_late_parts(gradient.view, gradient.late_part());
      } else if (status.has(ExchangeStatus::used, index) && !gradient.view.defined()) {
        const at::Tensor total = exchange_.combine_rows(gradient);
        gradient.value() = status.has(ExchangeStatus::dense, index) ? total.to_dense() : total;
      }
    }
    has_joined_ranks_ = active && status.any(ExchangeStatus::joined);
    if (has_joined_ranks_) last_with_data_ = active;
    if (active) {
      buffers_.broadcast(status.first_without(ExchangeStatus::idle).value_or(*active),
                         status.any(ExchangeStatus::buffers_changed), group(), call_);
    }
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      Gradient& gradient = gradients_[index];
      if (status.has(ExchangeStatus::used, index) && gradient.view.defined()) {
        gradient.unpack(unpacks_as_views_);
      }
      gradient.mark_as_result();
      gradient.is_sent = false;
    }
    results_.note_exchange(active ? status.count_without(ExchangeStatus::joined)
                                  : group().get_world_size());
    drift_.note_parameters();
    const PassCount count = count_;
    end_step(active.has_value());
    // A second count of passes (see `PassCount`) causes exchanges of its own, so it is kept only if
    // all ranks with data have one.
    if (!status.has(ExchangeStatus::has_two_counts, group().get_rank()) ||
        status.differs_among_ranks(ExchangeStatus::has_two_counts, ExchangeStatus::joined)) {
      return;
    }
    count_ = count.wrapped();
    for (Gradient& gradient : gradients_) gradient.note_local_value();
  }

  void discard() {
    results_.note_failed_exchange();
    for (Gradient& gradient : gradients_) gradient.move_out_of_bucket();
    end_step(false);
  }

  // `is_combined` says that the gradients hold an exchange's result for the optimiser to step with.
  void end_step(bool is_combined, bool keeps_unexchanged = false) {
    for (Gradient& gradient : gradients_) {
      gradient.awaits_step = is_combined;
      gradient.is_carried = false;
      gradient.altered_sum.reset();
      gradient.share_at_join.reset();
    }
    count_.reset();
    has_unexchanged_ = keeps_unexchanged;
  }

  std::vector<Gradient>& gradients_;
  bool unpacks_as_views_;
  CallOptions call_;
  PassCount count_;
  ModuleBuffers buffers_;
  Exchange exchange_;
  EarlierResults results_;
  DriftDetector drift_{gradients_};

  bool has_unexchanged_ = false;
  bool is_joining_ = false;
  bool has_joined_ranks_ = false;
  std::optional<int> last_with_data_;  // A rank that had data when others had joined.
  bool has_aborted_ = false;  // An exchange was aborted since a pass last reached these gradients.
};

}  // namespace cohort::detail
