// Combines gradients as autograd produces them, for `auto_model` and `auto_optim`. Not public.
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
#include "cohort/torch/drift_watch.hpp"
#include "cohort/torch/earlier_results.hpp"
#include "cohort/torch/exchange.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/gradient_changes.hpp"
#include "cohort/torch/pass_count.hpp"
#include "cohort/torch/reducer_options.hpp"

namespace cohort::detail {

// A step is `passes_per_step` backward passes, and its last pass makes one exchange. After that,
// each parameter's gradient is the combination of what the ranks' `grad()` held. An undefined one
// counts as zero, and stays undefined if it is so everywhere. A pass that fails ends the step at
// once, with an exchange that tells the other ranks.
class Reducer final : public PassMember, public std::enable_shared_from_this<Reducer> {
 public:
  // Runs after each exchange, and may communicate in `group`. `source` is a rank there with data.
  using AfterExchange = std::function<void(int source, const Communicator& group)>;

  // Collective.
  static std::shared_ptr<Reducer> make(const Replicated& tensors, const ReducerOptions& options,
                                       const Communicator& comm, const CallOptions& call,
                                       AfterExchange after_exchange = nullptr) {
    const std::shared_ptr<Reducer> reducer(
        new Reducer(tensors, options, comm, call, std::move(after_exchange)));
    BackwardPass::watch_engine();
    add(reducer);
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
    return std::ranges::any_of(all(), [&](const auto& member) {
      const auto* reducer = dynamic_cast<const Reducer*>(member.get());
      return reducer != nullptr && reducer->ignored_.contains(tensor) &&
             reducer->has_ranks_of(comm);
    });
  }

  // Notes that the optimiser has zeroed this parameter's gradient.
  static void note_cleared(const at::Tensor& parameter) {
    if (Gradient* gradient = gradient_of(parameter)) gradient->is_cleared = true;
  }

  bool belongs_to_optimizer = false;

  [[nodiscard]] const ReducerOptions& options() const { return options_; }
  [[nodiscard]] const NamedSet& ignored() const { return ignored_; }

  // Whether some rank was in `join` at the last exchange.
  [[nodiscard]] bool has_joined_ranks() const { return has_joined_ranks_; }

  void pause(int change) {
    const std::lock_guard lock(mutex_);
    pauses_ += change;
  }

  // Collective. Ends the step with the gradients as they are.
  void synchronize() {
    const Access access(*this);
    if (pass_ == nullptr) notice_changes();
    exchange(options_.find_unused);
  }

  // Before the optimiser steps these parameters: makes the exchange that they still lack, if any.
  void catch_up(const std::vector<at::Tensor>& parameters) {
    const Access access(*this);
    if (is_joining_) return;
    settle();
    notice_changes();
    const auto is_stale = [](const at::Tensor& each) { return !gradient_of(each)->awaits_step; };
    if (is_behind_ || std::ranges::any_of(parameters, is_stale)) {
      exchange(options_.find_unused || !is_behind_);
    }
  }

  // Collective. After `catch_up`: sees to it that the ranks step with the same gradients.
  void confirm_step(const std::vector<at::Tensor>& parameters) {
    const Access access(*this);
    // A rank in `join` takes part in exchanges only.
    if (!is_joining_ && !has_joined_ranks_ &&
        changes_need_exchange(gradients_, options_.combine == Combine::sum, group(), call_)) {
      exchange(true);
    }
    for (const at::Tensor& parameter : parameters) gradient_of(parameter)->awaits_step = false;
    count_.reset();
  }

  // Collective. Adds zeros to the other ranks' exchanges until all of them have joined. If some did
  // so earlier than others, all then get the model of one of the last, whose rank is returned.
  std::optional<int> join(const std::function<void()>& update) {
    if (!options_.find_unused) throw Error("join() needs the option find_unused");
    const auto leave = [](Reducer* reducer) { reducer->is_joining_ = false; };
    const std::unique_ptr<Reducer, decltype(leave)> joining(this, leave);
    for (bool is_first = true; is_first || has_joined_ranks_; is_first = false) {
      if (shadow_one_exchange() && update) update();
    }
    const Access access(*this);
    const std::optional<int> source = std::exchange(last_with_data_, std::nullopt);
    if (source) copy_model(*source);
    return source;
  }

  // The same ranks, with a sequence of calls that is this object's own.
  [[nodiscard]] const Communicator& group() const { return exchange_.group(); }

 private:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    Hook(Reducer& owner, std::string parameter, std::optional<std::size_t> place)
        : reducer(owner), name(std::move(parameter)), index(place) {}
    void operator()(const at::Tensor& /*parameter*/) override { reducer.on_gradient(*this); }
    Reducer& reducer;
    std::string name;
    std::optional<std::size_t> index;  // None for a frozen parameter.
  };

  // Every entry point holds one of these, since hooks run on autograd's threads.
  struct Access {
    explicit Access(Reducer& reducer) : lock(reducer.mutex_) {}
    std::lock_guard<std::mutex> lock;
    at::NoGradGuard no_grad;
  };

  Reducer(const Replicated& tensors, const ReducerOptions& options, const Communicator& comm,
          const CallOptions& call, AfterExchange after_exchange)
      : PassMember(comm),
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
      if (!parameter.requires_grad() && hook_of(parameter) != nullptr) continue;  // It is watched.
      const auto place = parameter.requires_grad() ? std::optional(index++) : std::nullopt;
      // On the tensor itself: a hook on its accumulator would be lost to torch::load.
      torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                     std::make_unique<Hook>(*this, name, place));
      hooked_.push_back(parameter);
    }
  }

  static std::vector<Gradient> gradients_of(const Replicated& tensors,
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
    // Asking a tensor that autograd has never seen would crash.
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

  [[nodiscard]] Status blank_status() const {
    return {group().get_world_size(), gradients_.size()};
  }

  bool is_between_steps() override {
    const Access access(*this);
    return results_.are_fresh() &&
           std::ranges::all_of(
               gradients_, [](const Gradient& gradient) { return gradient.is_marked_tensor(); }) &&
           std::ranges::any_of(gradients_, [](const Gradient& gradient) {
             return gradient.has_stepped() && !gradient.is_zero();
           });
  }

  void pass_begins() override {
    const Access access(*this);
    if (pass_ != nullptr) return;
    notice_changes();
    if (results_.set_aside()) saw_pass_begin_ = true;
  }

  // Looks at what the application has done since the last pass of an unfinished step.
  void notice_changes() {
    results_.forget_zeroed();
    const auto any = [&](auto test) { return std::ranges::any_of(gradients_, test); };
    if (!is_behind_ && !count_.is_zero() && any(&Gradient::has_moved)) count_.note_step();
    if (!is_behind_ && count_.is_zero()) return;
    const bool has_written = any(&Gradient::has_stepped_since_local_value);
    if (is_behind_ && has_written) drift_.doubt();
    if (count_.is_zero() || !any(&Gradient::has_dropped_local_value)) return;
    count_.note_zeroing(has_written);
    // The failure of another model's pass may have reached each rank at a different count.
    if (has_given_up_) end_step(false);
  }

  void on_gradient(const Hook& hook) {
    const Access access(*this);
    const bool is_first = pass_ == nullptr;
    if (is_first) enter_pass();
    if (!hook.index) {
      throw Error("parameter " + hook.name +
                  " is no longer frozen; drop the result of auto_model or auto_optim, and call "
                  "that again");
    }
    Gradient& gradient = gradients_[*hook.index];
    gradient.require_same_parameter();
    if (is_first && !saw_pass_begin_) results_.keep_shares_unannounced(gradient);
    ++gradient.arrivals;
    if (gradient.is_sent && !gradient.is_set_aside()) {
      throw Error("parameter " + hook.name +
                  " got a second gradient after its first was sent; a nested backward needs an "
                  "outermost one that is called from C++, and one pass runs at a time");
    }
    if (pauses_ != 0) return;
    if (!std::exchange(pass_counts_, true)) {
      settle();
      count_.add_pass();
    }

    // Nothing says whether a later nested backward will add to this gradient, so earlier passes
    // serve as the guide. A wrong guess costs time, and is made good in `take_results`.
    const bool looks_complete = gradient.most_arrivals == 0
                                    ? !pass_->has_nested()
                                    : gradient.arrivals >= gradient.most_arrivals;
    if (count_.is_due() && looks_complete && !gradient.is_sent &&
        options_.combine != Combine::adasum && gradient.value().defined()) {
      send(gradient);
      if (gradient.is_sent && pass_->has_nested()) gradient.set_aside();
    }
  }

  void enter_pass() {
    pass_ = BackwardPass::current();
    if (pass_ == nullptr) pass_ = BackwardPass::adopt_running_backward().get();
    pass_->enter(shared_from_this());
    is_behind_ = true;
    has_given_up_ = false;
    results_.keep_shares();
  }

  // Autograd must not add to a bucket that is on its way.
  void pass_nests() override {
    const Access access(*this);
    for (Gradient& gradient : gradients_) {
      if (gradient.is_sent) gradient.set_aside();
    }
  }

  void pass_ends() override {
    const Access access(*this);
    if (pass_ != nullptr && pass_counts_ && count_.is_due()) {
      exchange(options_.find_unused);
    } else if (pass_ != nullptr || saw_pass_begin_) {
      for (Gradient& gradient : gradients_) {
        gradient.put_back();
        if (pass_ != nullptr) gradient.note_local_value();
      }
      leave_pass();
    }
  }

  void leave_pass() {
    for (Gradient& gradient : gradients_) {
      gradient.most_arrivals =
          std::max(gradient.most_arrivals, std::exchange(gradient.arrivals, 0));
    }
    pass_ = nullptr;
    pass_counts_ = saw_pass_begin_ = false;
  }

  void end_step(bool is_combined, bool stays_behind = false) {
    for (Gradient& gradient : gradients_) {
      gradient.awaits_step = is_combined;
      gradient.is_carried = false;
      gradient.altered_sum.reset();
      gradient.left_share.reset();
    }
    count_.reset();
    is_behind_ = stays_behind;
  }

  void send(Gradient& gradient) {
    if (gradient.value().defined()) gradient.require_usable();
    if (!gradient.view.defined()) return;
    gradient.pack();
    exchange_.send(gradient.slot);
  }

  // Sends what autograd has not, and returns what this rank has to report.
  Status send_the_rest(bool may_skip) {
    Status status = blank_status();
    status.set(is_joining_ ? Status::joined : Status::involved, group().get_rank());
    if (!is_behind_) status.set(Status::idle, group().get_rank());
    if (!count_.is_due()) {
      status.set(Status::uncounted, group().get_rank());
    } else if (count_.is_ambiguous()) {
      status.set(Status::recounts, group().get_rank());
    }
    if (!is_behind_) results_.note_unshared_sums();
    if (!is_joining_) drift_.report(status, group().get_rank());
    for (std::size_t index = gradients_.size(); index-- != 0;) {
      Gradient& gradient = gradients_[index];
      const at::Tensor& value = gradient.value();
      if (gradient.is_sent || value.defined()) {
        status.set(Status::used, index);
      } else if (!may_skip && gradient.parameter.requires_grad()) {
        throw Error("parameter " + gradient.name +
                    " got no gradient in this step; if the model can skip parameters, set "
                    "find_unused");
      }
      if (gradient.late_part().defined()) status.set(Status::late, index);
      if (is_behind_ && gradient.altered_sum.defined()) status.set(Status::altered, index);
      if (gradient.is_carried) status.set(Status::carried, index);
      if (gradient.is_sent) {
        gradient.require_as_sent();
        continue;
      }
      if (value.defined() && !value.is_sparse() && !gradient.view.defined()) {
        status.set(Status::dense, index);
      }
      results_.keep_share_of(gradient);
      send(gradient);
    }
    return status;
  }

  // Collective. Returns the merged status, which says `gave_up` only on a rank that is joining.
  Status exchange(bool may_skip) {
    Status status = blank_status();
    try {
      settle();
      status = send_the_rest(may_skip);
    } catch (...) {
      const std::string cause = cause_of(std::current_exception());
      abandon(cause, true);
      give_up_others(cause);
      throw;
    }
    std::optional<Error> failure;
    try {
      failure = exchange_.finish(status);
      if (!failure) take_results(status);
    } catch (...) {
      discard_step();
      throw;
    }
    if (failure) {
      discard_step();
      give_up_others("");
      if (!is_joining_) throw Error(*failure);
    }
    return status;
  }

  void take_results(const Status& status) {
    const std::optional<int> active = status.first_without(Status::joined);
    drift_.check(status, !is_joining_, group(), call_);
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      Gradient& gradient = gradients_[index];
      results_.make_good(gradient, index, status, exchange_, call_);
      if (status.has(Status::late, index)) {
        exchange_.add_late_parts(gradient.view, gradient.late_part());
      } else if (status.has(Status::used, index) && !gradient.view.defined()) {
        const at::Tensor total = exchange_.combine_rows(gradient);
        gradient.value() = status.has(Status::dense, index) ? total.to_dense() : total;
      }
    }
    has_joined_ranks_ = active && status.any(Status::joined);
    if (has_joined_ranks_) last_with_data_ = active;
    if (active && after_exchange_) {
      after_exchange_(status.first_without(Status::idle).value_or(*active), group());
    }
    for (std::size_t index = 0; index < gradients_.size(); ++index) {
      Gradient& gradient = gradients_[index];
      if (status.has(Status::used, index) && gradient.view.defined()) {
        gradient.unpack(options_.gradient_as_bucket_view);
      }
      gradient.mark_as_result();
      gradient.is_sent = false;
    }
    results_.note_exchange(active ? status.count_without(Status::joined)
                                  : group().get_world_size());
    drift_.note_parameters();
    leave_pass();
    const PassCount count = count_;
    end_step(active.has_value());
    // A second count brings exchanges of its own, so all ranks with data must keep it, or none.
    if (!status.has(Status::recounts, group().get_rank()) ||
        status.splits(Status::recounts, Status::joined)) {
      return;
    }
    count_ = count.wrapped();
    for (Gradient& gradient : gradients_) gradient.note_local_value();
  }

  void discard_step() {
    results_.note_failed_exchange();
    for (Gradient& gradient : gradients_) gradient.leave_bucket();
    leave_pass();
    end_step(false);
  }

  void give_up(const std::string& cause, bool involved) noexcept override {
    const Access access(*this);
    abandon(cause, involved || pass_ != nullptr);
  }

  void abandon(const std::string& cause, bool involved) noexcept {
    try {
      settle();
      std::vector<std::size_t> unsent;
      for (Gradient& gradient : gradients_) {
        if (gradient.view.defined() && !gradient.is_sent) unsent.push_back(gradient.slot);
        gradient.leave_bucket();
      }
      for (const std::size_t slot : unsent) exchange_.send(slot);
      Status status = blank_status();
      status.set(Status::gave_up, group().get_rank());
      if (involved) status.set(Status::involved, group().get_rank());
      exchange_.abandon(std::move(status), cause);
    } catch (...) {
      // The job has failed, and every later call says so. The caller has an error to throw already.
      involved = true;
    }
    leave_pass();
    has_given_up_ = true;
    if (involved) end_step(false);
  }

  // Waits for an exchange that this rank gave up. Another rank's step may have been involved.
  void settle() {
    const std::optional<Status> status = exchange_.settle();
    if (status && status->any(Status::involved)) end_step(false, is_behind_);
  }

  // One exchange of a rank in `join`. Returns whether it has left gradients to step with.
  bool shadow_one_exchange() {
    const Access access(*this);
    if (is_behind_ && !std::ranges::all_of(gradients_, &Gradient::is_zero)) {
      throw Error(
          "join() in the middle of a step would lose gradients; zero them, or call synchronize() "
          "and step");
    }
    is_behind_ = false;
    count_.reset();
    if (!std::exchange(is_joining_, true)) results_.save_shares();
    for (const Gradient& gradient : gradients_) gradient.value().reset();
    ignored_.reset_gradients();  // Or the optimiser would apply the last ones again and again.
    const bool is_void = exchange(true).any(Status::gave_up);
    has_joined_ranks_ |= is_void;
    return !is_void && has_joined_ranks_;
  }

  // Collective. An `update` in `join` need not do all that the loop does, such as clipping.
  void copy_model(int source) {
    NamedTensors parameters;
    for (const Gradient& each : gradients_) parameters.emplace_back(each.name, each.parameter);
    broadcast_named(parameters, source, group(), call_);
    if (after_exchange_) after_exchange_(source, group());
    drift_.note_parameters();
    drift_.doubt();  // The optimisers' states and schedules may still differ.
  }

  ReducerOptions options_;
  CallOptions call_;
  PassCount count_;
  NamedSet ignored_;
  AfterExchange after_exchange_;
  std::vector<Gradient> gradients_;
  Exchange exchange_;
  EarlierResults results_;
  DriftWatch drift_{gradients_};
  std::vector<at::Tensor> hooked_;

  std::mutex mutex_;
  BackwardPass* pass_ = nullptr;  // The running pass, once it has produced one of these gradients.
  bool pass_counts_ = false;      // It has done so outside `no_sync`.
  bool saw_pass_begin_ = false;
  int pauses_ = 0;
  bool is_behind_ = false;  // A pass has produced gradients that no exchange has covered.
  bool is_joining_ = false;
  bool has_joined_ranks_ = false;
  std::optional<int> last_with_data_;  // A rank that had data when others had joined.
  bool has_given_up_ = false;  // An exchange was given up since the last of these passes began.
};

}  // namespace cohort::detail
