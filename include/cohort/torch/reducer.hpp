// Combines the ranks' gradients while autograd produces them, for `auto_model` and `auto_optim`.
// Not public.
#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "cohort/torch/backward_pass.hpp"
#include "cohort/torch/drift_detector.hpp"
#include "cohort/torch/earlier_results.hpp"
#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"
#include "cohort/torch/pass_count.hpp"
#include "cohort/torch/reducer_options.hpp"

namespace cohort::detail {

// A "pass" is one outermost call of `backward`, and a "step" is `passes_per_step` passes. The last
// pass of a step makes one "exchange", after which each parameter's `grad()` is the sum or average
// of what the ranks' `grad()` held. An undefined gradient counts as zero, and stays undefined if it
// is so on all ranks. A pass that fails ends the step at once, with an aborted exchange that tells
// the other ranks.
//
// A hook on each parameter puts its gradient into a bucket (`on_gradient`), `Exchange` reduces the
// buckets, and `apply_results` hands them back when the pass ends.
class Reducer final : public PassObserver, public std::enable_shared_from_this<Reducer> {
 public:
  // Runs after each exchange, and may communicate in `group`. `source` is a rank of that group that
  // still has data.
  using AfterExchange = std::function<void(int source, const Communicator& group)>;

  // Collective.
  static std::shared_ptr<Reducer> make(const ReplicatedTensors& tensors,
                                       const ReducerOptions& options, const Communicator& comm,
                                       const CallOptions& call,
                                       AfterExchange after_exchange = nullptr) {
    const std::shared_ptr<Reducer> reducer(
        new Reducer(tensors, options, comm, call, std::move(after_exchange)));
    BackwardPass::install_engine();
    register_observer(reducer);
    return reducer;
  }

  ~Reducer() override {
    for (const at::Tensor& parameter : hooked_) {
      const Hook* hook = hook_of(parameter);
      if (hook != nullptr && &hook->reducer == this)
        torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
    }
  }

  // The reducer that combines this parameter's gradient, if there is one.
  static Reducer* of(const at::Tensor& parameter) {
    const Hook* hook = hook_of(parameter);
    return hook != nullptr && hook->index ? &hook->reducer : nullptr;
  }

  // Whether the option `ignore` of some reducer on these ranks names this tensor.
  static bool is_ignored(const at::Tensor& tensor, const Communicator& comm) {
    return std::ranges::any_of(all(), [&](const auto& observer) {
      const auto* reducer = dynamic_cast<const Reducer*>(observer.get());
      return reducer != nullptr && reducer->ignored_.contains(tensor) &&
             reducer->has_ranks_of(comm);
    });
  }

  // Records that the optimiser has zeroed this parameter's gradient.
  static void note_cleared(const at::Tensor& parameter) {
    if (Gradient* gradient = gradient_of(parameter)) gradient->is_cleared = true;
  }

  bool belongs_to_optimizer = false;  // It was made by `auto_optim`, not by `auto_model`.

  [[nodiscard]] const ReducerOptions& options() const { return options_; }
  [[nodiscard]] const TensorSelection& ignored() const { return ignored_; }

  // Whether some rank was in `join` at the last exchange.
  [[nodiscard]] bool has_joined_ranks() const { return has_joined_ranks_; }

  // While the depth is above zero, passes only accumulate, and do not count towards a step.
  void change_no_sync_depth(int change) {
    const std::lock_guard lock(mutex_);
    no_sync_depth_ += change;
  }

  // Collective. Ends the step with the gradients as they are.
  void synchronize() {
    const Lock lock(*this);
    if (pass_ == nullptr) detect_outside_changes();
    exchange(options_.find_unused);
  }

  // Call it before the optimiser steps these parameters. It makes an exchange unless all of their
  // gradients have been combined since the last step.
  void exchange_if_needed(const std::vector<at::Tensor>& parameters) {
    const Lock lock(*this);
    if (is_joining_) return;
    wait_for_aborted_exchange();
    detect_outside_changes();
    const auto is_stale = [](const at::Tensor& each) { return !gradient_of(each)->awaits_step; };
    if (has_unexchanged_ || std::ranges::any_of(parameters, is_stale)) {
      exchange(options_.find_unused || !has_unexchanged_);
    }
  }

  // Collective. Call it after `exchange_if_needed`. It exchanges again if the application has
  // changed the gradients differently on different ranks, so that all step with the same ones.
  void reconcile_gradients(const std::vector<at::Tensor>& parameters) {
    const Lock lock(*this);
    // The comparison is skipped while any rank is in `join`, which takes part only in exchanges.
    if (!is_joining_ && !has_joined_ranks_ &&
        changes_need_exchange(gradients_, options_.combine == Combine::sum, group(), call_)) {
      exchange(true);
    }
    for (const at::Tensor& parameter : parameters) gradient_of(parameter)->awaits_step = false;
    count_.reset();
  }

  // Collective. Adds zeros to the other ranks' exchanges until all ranks have joined. If some
  // joined earlier than others, all then get the model of a rank that joined last, and that rank is
  // returned.
  std::optional<int> join(const std::function<void()>& update) {
    if (!options_.find_unused) throw Error("join() needs the option find_unused");
    const auto leave = [](Reducer* reducer) { reducer->is_joining_ = false; };
    const std::unique_ptr<Reducer, decltype(leave)> joining(this, leave);
    for (bool is_first = true; is_first || has_joined_ranks_; is_first = false) {
      if (exchange_while_joined() && update) update();
    }
    const Lock lock(*this);
    const std::optional<int> source = std::exchange(last_with_data_, std::nullopt);
    if (source) copy_model(*source);
    return source;
  }

  // A private group of the same ranks, whose calls cannot interleave with the application's.
  [[nodiscard]] const Communicator& group() const { return exchange_.group(); }

 private:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    Hook(Reducer& owner, std::string parameter, std::optional<std::size_t> gradient_index)
        : reducer(owner), name(std::move(parameter)), index(gradient_index) {}
    void operator()(const at::Tensor& /*parameter*/) override { reducer.on_gradient(*this); }
    Reducer& reducer;
    std::string name;
    std::optional<std::size_t> index;  // None for a frozen parameter.
  };

  // Every entry point holds one of these. It locks because hooks run on autograd's threads, and
  // turns grad mode off so that the work on gradients is not recorded.
  struct Lock {
    explicit Lock(Reducer& reducer) : lock(reducer.mutex_) {}
    std::lock_guard<std::mutex> lock;
    at::NoGradGuard no_grad;
  };

  Reducer(const ReplicatedTensors& tensors, const ReducerOptions& options, const Communicator& comm,
          const CallOptions& call, AfterExchange after_exchange)
      : PassObserver(comm),
        options_(options),
        call_(call),
        count_(options.passes_per_step),
        ignored_(tensors.ignored),
        after_exchange_(std::move(after_exchange)),
        gradients_(gradients_of(tensors, options)),
        exchange_(gradients_, tensors.sparse, options, comm, call),
        results_(gradients_, options.combine, comm) {
    std::size_t index = 0;
    for (const auto& [name, parameter] : tensors.parameters) {
      // A frozen parameter needs only one hook, which reports it if it is unfrozen.
      if (!parameter.requires_grad() && hook_of(parameter) != nullptr) continue;
      const auto gradient_index = parameter.requires_grad() ? std::optional(index++) : std::nullopt;
      // The hook goes on the tensor, because one on its AccumulateGrad node would not survive
      // torch::load.
      torch::autograd::impl::set_post_acc_grad_hooks(
          parameter, std::make_unique<Hook>(*this, name, gradient_index));
      hooked_.push_back(parameter);
    }
  }

  static std::vector<Gradient> gradients_of(const ReplicatedTensors& tensors,
                                            const ReducerOptions& options) {
    std::vector<Gradient> gradients;
    for (const auto& [name, tensor] : tensors.parameters) {
      if (hook_of(tensor) == nullptr && torch::autograd::impl::post_acc_grad_hooks(tensor))
        throw Error("parameter " + name + " has a post-accumulate hook already");
      if (!tensor.requires_grad()) continue;
      if (!gradients.empty() && tensor.device() != gradients[0].parameter.device()) {
        throw Error("all parameters must be on one device, but " + name + " is not");
      }
      if (tensors.sparse.contains(tensor) &&
          (options.combine == Combine::adasum || tensor.dim() == 0)) {
        throw Error("the option sparse names " + name + ", but takes neither adasum nor a scalar");
      }
      gradients.emplace_back(name, tensor);
    }
    return gradients;
  }

  static const Hook* hook_of(const at::Tensor& parameter) {
    // libtorch crashes if it is asked for the hooks of a tensor that has no autograd metadata yet.
    torch::autograd::impl::materialize_autograd_meta(parameter);
    return dynamic_cast<const Hook*>(torch::autograd::impl::post_acc_grad_hooks(parameter).get());
  }

  static Gradient* gradient_of(const at::Tensor& parameter) {
    const Hook* hook = hook_of(parameter);
    return hook != nullptr && hook->index ? &hook->reducer.gradients_[*hook->index] : nullptr;
  }

  [[nodiscard]] bool trains(const at::Tensor& parameter) const override {
    const Hook* hook = hook_of(parameter);
    return hook != nullptr && &hook->reducer == this;
  }

  [[nodiscard]] ExchangeStatus blank_status() const {
    return {group().get_world_size(), gradients_.size()};
  }

  bool is_between_steps() override {
    const Lock lock(*this);
    return results_.are_fresh() &&
           std::ranges::all_of(
               gradients_, [](const Gradient& gradient) { return gradient.is_result_tensor(); }) &&
           std::ranges::any_of(gradients_, [](const Gradient& gradient) {
             return gradient.parameter_was_written() && !gradient.is_zero();
           });
  }

  void on_pass_begin() override {
    const Lock lock(*this);
    if (pass_ != nullptr) return;
    detect_outside_changes();
    if (results_.stash_results()) stashed_before_pass_ = true;
  }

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

  void on_gradient(const Hook& hook) {
    const Lock lock(*this);
    const bool is_first = pass_ == nullptr;
    if (is_first) enter_pass();
    if (!hook.index) {
      throw Error("parameter " + hook.name +
                  " is no longer frozen; drop the result of auto_model or auto_optim, and call "
                  "that again");
    }
    Gradient& gradient = gradients_[*hook.index];
    gradient.require_same_parameter();
    if (is_first && !stashed_before_pass_) results_.reduce_to_shares_late(gradient);
    ++gradient.accumulations;
    if (gradient.is_sent && !gradient.is_stashed()) {
      throw Error("parameter " + hook.name +
                  " got a second gradient after its first was sent; a nested backward needs an "
                  "outermost one that is called from C++, and one pass runs at a time");
    }
    if (no_sync_depth_ != 0) return;
    if (!std::exchange(pass_is_counted_, true)) {
      wait_for_aborted_exchange();
      count_.add_pass();
    }

    // Autograd cannot tell whether a later nested backward will add to this gradient, so the number
    // of accumulations in earlier passes serves as a guess. A wrong guess only costs time:
    // `apply_results` reduces the part that came late.
    const bool looks_complete = gradient.most_accumulations == 0
                                    ? !pass_->has_nested()
                                    : gradient.accumulations >= gradient.most_accumulations;
    if (count_.is_due() && looks_complete && !gradient.is_sent &&
        options_.combine != Combine::adasum && gradient.value().defined()) {
      send(gradient);
      if (gradient.is_sent && pass_->has_nested()) gradient.stash();
    }
  }

  void enter_pass() {
    pass_ = BackwardPass::current();
    if (pass_ == nullptr) pass_ = BackwardPass::adopt_running_backward().get();
    pass_->enter(shared_from_this());
    has_unexchanged_ = true;
    has_aborted_ = false;
    results_.unstash_shares();
  }

  // A nested backward may add to a gradient again, but must not write to a bucket in flight.
  void on_nested_backward() override {
    const Lock lock(*this);
    for (Gradient& gradient : gradients_) {
      if (gradient.is_sent) gradient.stash();
    }
  }

  void on_pass_end() override {
    const Lock lock(*this);
    if (pass_ != nullptr && pass_is_counted_ && count_.is_due()) {
      exchange(options_.find_unused);
    } else if (pass_ != nullptr || stashed_before_pass_) {
      for (Gradient& gradient : gradients_) {
        gradient.unstash();
        if (pass_ != nullptr) gradient.note_local_value();
      }
      leave_pass();
    }
  }

  void leave_pass() {
    for (Gradient& gradient : gradients_) {
      gradient.most_accumulations =
          std::max(gradient.most_accumulations, std::exchange(gradient.accumulations, 0));
    }
    pass_ = nullptr;
    pass_is_counted_ = stashed_before_pass_ = false;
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

  void send(Gradient& gradient) {
    if (gradient.value().defined()) gradient.require_usable();
    if (!gradient.view.defined()) return;
    gradient.pack();
    exchange_.send(gradient.slot);
  }

  // Sends the gradients that the hooks have not sent, and returns this rank's status. Unless
  // `may_skip` is set, it throws `Error` for a trainable parameter without a gradient.
  ExchangeStatus send_remaining(bool may_skip) {
    ExchangeStatus status = blank_status();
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

  // Collective. Makes the step's exchange, and returns its status. If any rank has failed it
  // throws, except on a rank in `join`, where the status has the flag `aborted` instead.
  ExchangeStatus exchange(bool may_skip) {
    ExchangeStatus status = blank_status();
    try {
      wait_for_aborted_exchange();
      status = send_remaining(may_skip);
    } catch (...) {
      const std::string cause = cause_of(std::current_exception());
      abort_locked(cause, true);
      abort_related_exchanges(cause);
      throw;
    }
    std::optional<Error> failure;
    try {
      failure = exchange_.finish(status);
      if (!failure) apply_results(status);
    } catch (...) {
      discard_step();
      throw;
    }
    if (failure) {
      discard_step();
      abort_related_exchanges("");
      if (!is_joining_) throw Error(*failure);
    }
    return status;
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
    if (active && after_exchange_) {
      after_exchange_(status.first_without(ExchangeStatus::idle).value_or(*active), group());
    }
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      Gradient& gradient = gradients_[index];
      if (status.has(ExchangeStatus::used, index) && gradient.view.defined()) {
        gradient.unpack(options_.gradient_as_bucket_view);
      }
      gradient.mark_as_result();
      gradient.is_sent = false;
    }
    results_.note_exchange(active ? status.count_without(ExchangeStatus::joined)
                                  : group().get_world_size());
    drift_.note_parameters();
    leave_pass();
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

  void discard_step() {
    results_.note_failed_exchange();
    for (Gradient& gradient : gradients_) gradient.move_out_of_bucket();
    leave_pass();
    end_step(false);
  }

  void abort_exchange(const std::string& cause, bool involved) noexcept override {
    const Lock lock(*this);
    abort_locked(cause, involved || pass_ != nullptr);
  }

  void abort_locked(const std::string& cause, bool involved) noexcept {
    try {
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
    } catch (...) {
      // The job has failed, and every later call says so. The caller has an error to throw already.
      involved = true;
    }
    leave_pass();
    has_aborted_ = true;
    if (involved) end_step(false);
  }

  // Waits for an exchange that this rank has aborted, if there is one. The step ends if the failure
  // involved this model on any rank.
  void wait_for_aborted_exchange() {
    const std::optional<ExchangeStatus> status = exchange_.wait_for_aborted();
    if (status && status->any(ExchangeStatus::involved)) end_step(false, has_unexchanged_);
  }

  // Takes part in one exchange with zeros, for `join`. Returns whether that has left gradients to
  // step with.
  bool exchange_while_joined() {
    const Lock lock(*this);
    if (has_unexchanged_ && !std::ranges::all_of(gradients_, &Gradient::is_zero)) {
      throw Error(
          "join() in the middle of a step would lose gradients; zero them, or call synchronize() "
          "and step");
    }
    has_unexchanged_ = false;
    count_.reset();
    if (!std::exchange(is_joining_, true)) results_.save_shares();
    for (const Gradient& gradient : gradients_) gradient.value().reset();
    // Otherwise the optimiser would apply their last gradients in every step.
    ignored_.reset_gradients();
    const bool was_aborted = exchange(true).any(ExchangeStatus::aborted);
    has_joined_ranks_ |= was_aborted;
    return !was_aborted && has_joined_ranks_;
  }

  // Collective. Copies the model of `source` at the end of `join`. The replicas may differ by then,
  // since the `update` of a joined rank need not do all that the loop does, such as clipping.
  void copy_model(int source) {
    NamedTensors parameters;
    for (const Gradient& each : gradients_) parameters.emplace_back(each.name, each.parameter);
    broadcast_named(parameters, source, group(), call_);
    if (after_exchange_) after_exchange_(source, group());
    drift_.note_parameters();
    drift_.request_check();  // The optimisers' states and schedules may still differ.
  }

  ReducerOptions options_;
  CallOptions call_;
  PassCount count_;
  TensorSelection ignored_;
  AfterExchange after_exchange_;
  std::vector<Gradient> gradients_;
  Exchange exchange_;
  EarlierResults results_;
  DriftDetector drift_{gradients_};
  std::vector<at::Tensor> hooked_;

  std::mutex mutex_;
  BackwardPass* pass_ = nullptr;  // The running pass, once it has produced one of these gradients.
  // That pass has been added to `count_`, so it is not under `no_sync`.
  bool pass_is_counted_ = false;
  bool stashed_before_pass_ = false;  // `on_pass_begin` has stashed the last exchange's results.
  int no_sync_depth_ = 0;
  bool has_unexchanged_ = false;  // A pass has produced gradients since the last exchange.
  bool is_joining_ = false;
  bool has_joined_ranks_ = false;
  std::optional<int> last_with_data_;  // A rank that had data when others had joined.
  bool has_aborted_ = false;  // An exchange was aborted since a pass last reached these gradients.
};

}  // namespace cohort::detail
