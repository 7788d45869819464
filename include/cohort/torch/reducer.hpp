// Combines the ranks' gradients while autograd produces them, for `auto_model` and `auto_optim`.
// Not public.
#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/torch/backward_pass.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"
#include "cohort/torch/gradient_streams.hpp"
#include "cohort/torch/reducer_options.hpp"
#include "cohort/torch/step.hpp"

namespace cohort::detail {

// A hook on each parameter sends its gradient (`on_gradient`), and the last pass of a step makes
// the exchange when it ends. step.hpp defines these words, and keeps the state of the step.
//
// On a device, a hook works on the stream on which autograd has accumulated its gradient. All else
// is on the caller's current stream, with a `StreamDetour` if the options name another.
class Reducer final : public PassObserver, public std::enable_shared_from_this<Reducer> {
 public:
  // Collective. Each exchange also copies `buffers`, from a rank that still has data.
  static std::shared_ptr<Reducer> make(const ReplicatedTensors& tensors,
                                       const ReducerOptions& options, const Communicator& comm,
                                       const CallOptions& call, ModuleBuffers buffers = {}) {
    const std::shared_ptr<Reducer> reducer(
        new Reducer(tensors, options, comm, call, std::move(buffers)));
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
  [[nodiscard]] at::Device device() const { return step_.device(); }

  // Whether some rank was in `join` at the last exchange.
  [[nodiscard]] bool has_joined_ranks() const { return step_.has_joined_ranks(); }

  // While the depth is above zero, passes only accumulate, and do not count towards a step.
  void change_no_sync_depth(int change) {
    const std::lock_guard lock(mutex_);
    no_sync_depth_ += change;
  }

  // Collective. Ends the step with the gradients as they are.
  void synchronize() {
    const Lock lock(*this);
    const StreamDetour detour(device(), call_);
    if (pass_ == nullptr) step_.detect_outside_changes();
    exchange(options_.find_unused);
  }

  // Call it before the optimiser steps these parameters. It makes an exchange unless all of their
  // gradients have been combined since the last step.
  void exchange_if_needed(const std::vector<at::Tensor>& parameters) {
    const Lock lock(*this);
    if (step_.is_joining()) return;
    const StreamDetour detour(device(), call_);
    step_.wait_for_aborted_exchange();
    step_.detect_outside_changes();
    const auto is_stale = [](const at::Tensor& each) { return !gradient_of(each)->awaits_step; };
    if (step_.has_unexchanged() || std::ranges::any_of(parameters, is_stale)) {
      exchange(options_.find_unused || !step_.has_unexchanged());
    }
  }

  // Collective. Call it after `exchange_if_needed`. It exchanges again if the application has
  // changed the gradients differently on different ranks, so that all step with the same ones.
  void reconcile_gradients(const std::vector<at::Tensor>& parameters) {
    const Lock lock(*this);
    const StreamDetour detour(device(), call_);
    // The comparison is skipped while any rank is in `join`, which takes part only in exchanges.
    if (!step_.is_joining() && !step_.has_joined_ranks() &&
        changes_need_exchange(gradients_, options_.combine == Combine::sum, group(), call_)) {
      exchange(true);
    }
    for (const at::Tensor& parameter : parameters) gradient_of(parameter)->awaits_step = false;
    step_.restart_count();
  }

  // Collective. Adds zeros to the other ranks' exchanges until all ranks have joined. If some
  // joined earlier than others, all then get the model of a rank that joined last, and that rank is
  // returned.
  std::optional<int> join(const std::function<void()>& update) {
    if (!options_.find_unused) throw Error("join() needs the option find_unused");
    const auto leave = [](Step* step) { step->stop_joining(); };
    const std::unique_ptr<Step, decltype(leave)> joining(&step_, leave);
    for (bool is_first = true; is_first || step_.has_joined_ranks(); is_first = false) {
      if (exchange_while_joined() && update) update();
    }
    const Lock lock(*this);
    const StreamDetour detour(device(), call_);
    return step_.copy_last_model();
  }

  // A private group of the same ranks, whose calls cannot interleave with the application's.
  [[nodiscard]] const Communicator& group() const { return step_.group(); }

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
          const CallOptions& call, ModuleBuffers buffers)
      : PassObserver(comm),
        options_(options),
        call_(call),
        ignored_(tensors.ignored),
        gradients_(gradients_of(tensors, options)),
        step_(gradients_, tensors.sparse, std::move(buffers), options, comm, call),
        streams_(step_.device()) {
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

  bool is_between_steps() override {
    const Lock lock(*this);
    return step_.earlier_results().are_fresh() &&
           std::ranges::all_of(
               gradients_, [](const Gradient& gradient) { return gradient.is_result_tensor(); }) &&
           std::ranges::any_of(gradients_, [](const Gradient& gradient) {
             return gradient.parameter_was_written() && !gradient.is_zero();
           });
  }

  void on_pass_begin() override {
    const Lock lock(*this);
    if (pass_ != nullptr) return;
    const StreamDetour detour(device(), call_);
    step_.detect_outside_changes();
    if (step_.earlier_results().stash_results()) stashed_before_pass_ = true;
  }

  void on_gradient(const Hook& hook) {
    const Lock lock(*this);
    streams_.note_current();
    const bool is_first = pass_ == nullptr;
    if (is_first) enter_pass();
    if (!hook.index) {
      throw Error("parameter " + hook.name +
                  " is no longer frozen; drop the result of auto_model or auto_optim, and call "
                  "that again");
    }
    Gradient& gradient = gradients_[*hook.index];
    gradient.require_same_parameter();
    if (is_first && !stashed_before_pass_ && options_.combine == Combine::sum) {
      step_.earlier_results().reduce_to_shares_late(gradient);
      streams_.fork(gradients_);
    }
    ++gradient.accumulations;
    if (gradient.is_sent && !gradient.is_stashed()) {
      throw Error("parameter " + hook.name +
                  " got a second gradient after its first was sent; a nested backward needs an "
                  "outermost one that is called from C++, and one pass runs at a time");
    }
    if (no_sync_depth_ != 0) return;
    if (!std::exchange(pass_is_counted_, true)) step_.count_pass();

    // Autograd cannot tell whether a later nested backward will add to this gradient, so the number
    // of accumulations in earlier passes serves as a guess. A wrong guess only costs time:
    // the exchange reduces the part that came late.
    const bool looks_complete = gradient.most_accumulations == 0
                                    ? !pass_->has_nested()
                                    : gradient.accumulations >= gradient.most_accumulations;
    if (step_.is_due() && looks_complete && !gradient.is_sent &&
        options_.combine != Combine::adasum && gradient.value().defined()) {
      step_.send(gradient);
      if (gradient.is_sent && pass_->has_nested()) gradient.stash();
    }
  }

  void enter_pass() {
    pass_ = BackwardPass::current();
    if (pass_ == nullptr) pass_ = BackwardPass::adopt_running_backward().get();
    pass_->enter(shared_from_this());
    const bool has_stashed = std::ranges::any_of(gradients_, &Gradient::is_stashed);
    step_.enter_pass();
    if (has_stashed) streams_.fork(gradients_);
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
    if (pass_ != nullptr && pass_is_counted_ && step_.is_due()) {
      const StreamDetour detour(device(), call_);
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
    streams_.forget();
    pass_ = nullptr;
    pass_is_counted_ = stashed_before_pass_ = false;
  }

  // Collective. Makes the step's exchange, and returns whether it has succeeded. If any rank has
  // failed it throws, except on a rank in `join`. Unless `may_skip` is set, a trainable parameter
  // without a gradient is a failure.
  bool exchange(bool may_skip) {
    std::optional<ExchangeStatus> status;
    try {
      status = step_.send_remaining(may_skip);
    } catch (...) {
      const std::string cause = cause_of(std::current_exception());
      abort_locked(cause, true);
      abort_related_exchanges(cause);
      throw;
    }
    std::optional<Error> failure;
    try {
      failure = step_.finish(*status);
    } catch (...) {
      leave_pass();
      throw;
    }
    leave_pass();
    if (!failure) return true;
    abort_related_exchanges("");
    if (!step_.is_joining()) throw Error(*failure);
    return false;
  }

  void abort_exchange(const std::string& cause, bool involved) noexcept override {
    const Lock lock(*this);
    abort_locked(cause, involved || pass_ != nullptr);
  }

  void abort_locked(const std::string& cause, bool involved) noexcept {
    try {
      const StreamDetour detour(device(), call_);
      streams_.join();
      step_.abort(cause, involved);
    } catch (...) {
      // The job or the device has failed, and every later call says so. The caller has an error to
      // throw already.
      step_.give_up();
    }
    leave_pass();
  }

  // Takes part in one exchange with zeros, for `join`. Returns whether that has left gradients to
  // step with.
  bool exchange_while_joined() {
    const Lock lock(*this);
    const StreamDetour detour(device(), call_);
    step_.prepare_joined_exchange();
    // Otherwise the optimiser would apply their last gradients in every step.
    ignored_.reset_gradients();
    return exchange(true) && step_.has_joined_ranks();
  }

  ReducerOptions options_;
  CallOptions call_;
  TensorSelection ignored_;
  std::vector<Gradient> gradients_;
  Step step_;
  GradientStreams streams_;
  std::vector<at::Tensor> hooked_;

  std::mutex mutex_;
  BackwardPass* pass_ = nullptr;  // The running pass, once it has produced one of these gradients.
  // That pass counts towards the step, so it is not under `no_sync`.
  bool pass_is_counted_ = false;
  bool stashed_before_pass_ = false;  // `on_pass_begin` has stashed the last exchange's results.
  int no_sync_depth_ = 0;
};

}  // namespace cohort::detail
