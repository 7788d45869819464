// Connects a sharded optimiser's rounds of reduce-scatters with autograd and with the optimiser's
// calls. Not public.
#pragma once

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/torch/backward_pass.hpp"
#include "cohort/torch/gradient_norm.hpp"
#include "cohort/torch/gradient_streams.hpp"
#include "cohort/torch/scatter_round.hpp"

namespace cohort::detail {

// Each backward pass that reaches the parameters makes one round (see scatter_round.hpp).
class ShardedReducer final : public PassObserver,
                             public std::enable_shared_from_this<ShardedReducer> {
 public:
  struct Setup {
    NamedTensors parameters;  // They are equal on all ranks. Frozen ones are only watched.
    ModuleBuffers buffers;
    Op op;
    std::size_t bucket_bytes;
  };

  // Collective.
  static std::shared_ptr<ShardedReducer> make(Setup setup, const Communicator& comm,
                                              const CallOptions& call) {
    const at::NoGradGuard no_grad;
    const std::shared_ptr<ShardedReducer> reducer(new ShardedReducer(setup, comm, call));
    reducer->install_hooks(setup.parameters);
    BackwardPass::install_engine();
    register_observer(reducer);
    return reducer;
  }

  ~ShardedReducer() override {
    for (const at::Tensor& parameter : hooked_) {
      if (trains(parameter)) torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
    }
    for (std::size_t index = 0; index < hooks_before_.size(); ++index) {
      parameters_[index].parameter.remove_hook(hooks_before_[index]);
      parameters_[index].clear_local_gradient();
    }
  }

  // Whether libtorch's one post-accumulate hook of this tensor is taken.
  static bool has_hook(const at::Tensor& parameter) { return hook_of(parameter) != nullptr; }

  [[nodiscard]] const std::vector<ShardedParameter>& parameters() const { return parameters_; }
  [[nodiscard]] at::Device device() const { return device_; }
  [[nodiscard]] const CallOptions& call() const { return call_; }
  // A private group of the same ranks, whose calls cannot interleave with the application's.
  [[nodiscard]] const Communicator& group() const { return group_; }

  // Collective. Makes a round with the local gradients as they are.
  void synchronize() {
    const Lock lock(*this);
    const StreamDetour detour(device_, call_);
    make_round();
  }

  // Collective. Afterwards the slices hold the combined gradients.
  void complete_gradients() {
    const Lock lock(*this);
    const StreamDetour detour(device_, call_);
    if (rounds_.await_aborted()) has_round_ = false;
    lift_placeholders();
    if (!has_round_) return make_round();
    for (const ShardedParameter& each : parameters_) {
      if (each.parameter.grad().defined()) refuse_change(each);
    }
    put_placeholders();
  }

  // Collective. Call it once the optimiser has updated the slices. The ranks compare `description`.
  void gather_parameters(std::string_view description) {
    const Lock lock(*this);
    has_round_ = false;
    for (const ShardBucket& bucket : rounds_.buckets())
      bucket.gather(description, group_, without_stream());
  }

  // Call it when the slices' gradients are zeroed.
  void note_zeroing() {
    const Lock lock(*this);
    has_round_ = false;
    for (ShardedParameter& each : parameters_) each.clear_local_gradient();
  }

  void refresh_slices() {
    const Lock lock(*this);
    for (const ShardedParameter& each : parameters_) each.refresh_slice();
  }

 private:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    Hook(ShardedReducer& owner, std::string parameter, std::optional<std::size_t> trained_index)
        : reducer(owner), name(std::move(parameter)), index(trained_index) {}
    void operator()(const at::Tensor& /*parameter*/) override { reducer.on_gradient(*this); }
    ShardedReducer& reducer;
    std::string name;
    std::optional<std::size_t> index;  // None for a frozen parameter.
  };

  // Every entry point holds one of these. It locks because hooks run on autograd's threads, and
  // turns grad mode off so that the work on gradients is not recorded.
  struct Lock {
    explicit Lock(ShardedReducer& reducer) : lock(reducer.mutex_) {}
    std::lock_guard<std::mutex> lock;
    at::NoGradGuard no_grad;
  };

  ShardedReducer(Setup& setup, const Communicator& comm, const CallOptions& call)
      : PassObserver(comm),
        call_(call),
        group_(*comm.split(0, comm.get_rank(), call)),
        parameters_(shard_parameters(setup.parameters, comm)),
        device_(parameters_.empty() ? at::kCPU : parameters_[0].parameter.device()),
        rounds_(parameters_, std::move(setup.buffers), setup.op, setup.bucket_bytes, group_,
                without_stream()),
        streams_(device_) {
    group_.set_name("shard_optim");
  }

  static std::vector<ShardedParameter> shard_parameters(const NamedTensors& tensors,
                                                        const Communicator& comm) {
    // Pieces of tensor-parallel layers have loads of their own. Their shapes may differ between the
    // groups that shard them, and the other parameters must still be cut alike in all of those.
    std::array<std::vector<std::int64_t>, 2> loads;
    loads.fill(std::vector<std::int64_t>(comm.get_world_size()));
    std::vector<ShardedParameter> parameters;
    for (const auto& [name, tensor] : tensors) {
      if (!tensor.requires_grad()) continue;
      if (!parameters.empty() && tensor.device() != parameters[0].parameter.device())
        throw Error("all parameters must be on one device, but " + name + " is not");
      parameters.emplace_back(name, tensor, comm.get_rank(),
                              loads[ParameterCut::of(tensor) != nullptr ? 1 : 0]);
    }
    return parameters;
  }

  void install_hooks(const NamedTensors& tensors) {
    for (const auto& [name, tensor] : tensors) {
      if (has_hook(tensor)) continue;  // It is frozen, and another object watches it.
      std::optional<std::size_t> index;
      if (tensor.requires_grad()) {
        index = hooks_before_.size();
        hooks_before_.push_back(tensor.register_hook([this](const at::Tensor& /*gradient*/) {
          const Lock lock(*this);
          lift_placeholders();
        }));
      }
      torch::autograd::impl::set_post_acc_grad_hooks(tensor,
                                                     std::make_unique<Hook>(*this, name, index));
      hooked_.push_back(tensor);
    }
  }

  static torch::autograd::PostAccumulateGradHook* hook_of(const at::Tensor& parameter) {
    // libtorch crashes if it is asked for the hooks of a tensor that has no autograd metadata yet.
    torch::autograd::impl::materialize_autograd_meta(parameter);
    return torch::autograd::impl::post_acc_grad_hooks(parameter).get();
  }

  [[nodiscard]] CallOptions without_stream() const {
    CallOptions options = call_;
    options.stream = nullptr;
    return options;
  }

  [[nodiscard]] bool trains(const at::Tensor& parameter) const override {
    const auto* hook = dynamic_cast<const Hook*>(hook_of(parameter));
    return hook != nullptr && &hook->reducer == this;
  }

  bool is_between_steps() override {
    const Lock lock(*this);
    return !has_round_ && std::ranges::any_of(parameters_, [](const ShardedParameter& each) {
      return each.slice.grad().defined() && each.parameter.grad().defined();
    });
  }

  [[noreturn]] static void refuse_change(const ShardedParameter& each) {
    throw Error(
        "grad() of parameter " + each.name +
        " was changed after backward, but shard_optim keeps the gradients in pieces; use "
        "the optimiser's clip_grad_norm and zero_grad, or the gradients in its param_groups()");
  }

  void put_placeholders() {
    for (ShardedParameter& each : parameters_) each.put_placeholder();
    has_placeholders_ = true;
  }

  void lift_placeholders() {
    using Change = ShardedParameter::Change;
    if (!std::exchange(has_placeholders_, false)) return;
    const ShardedParameter* changed = nullptr;
    bool some_are_zeroed = false;
    bool some_are_kept = false;
    for (ShardedParameter& each : parameters_) {
      const Change change = each.lift_placeholder();
      some_are_zeroed |= change == Change::zeroed;
      some_are_kept |= change == Change::none;
      if (change == Change::altered || (change == Change::overwritten && has_round_))
        changed = &each;
    }
    if (changed != nullptr) refuse_change(*changed);
    if (some_are_zeroed && !some_are_kept) has_round_ = false;
  }

  void on_pass_begin() override {}
  void on_nested_backward() override {}

  void on_gradient(const Hook& hook) {
    const Lock lock(*this);
    if (pass_ == nullptr) {
      pass_ = BackwardPass::current();
      if (pass_ == nullptr) pass_ = BackwardPass::adopt_running_backward().get();
      pass_->enter(shared_from_this());
    }
    if (!hook.index) {
      throw Error("parameter " + hook.name +
                  " is no longer frozen; drop the result of shard_optim, and call that again");
    }
    streams_.note_current();
    streams_.join();
    rounds_.note_gradient(*hook.index, pass_->has_nested());
  }

  void on_pass_end() override {
    const Lock lock(*this);
    if (pass_ == nullptr) return put_placeholders();
    const StreamDetour detour(device_, call_);
    make_round();
  }

  void leave_pass() {
    pass_ = nullptr;
    streams_.forget();
  }

  // Collective. Throws if the round fails on any rank.
  void make_round() {
    try {
      lift_placeholders();
      streams_.join();
      rounds_.send_remaining();
    } catch (...) {
      const std::string cause = cause_of(std::current_exception());
      abort_locked(cause, true);
      abort_related_exchanges(cause);
      throw;
    }
    pass_ = nullptr;
    has_round_ = false;
    const std::optional<Error> failure = rounds_.finish();
    leave_pass();
    if (failure) {
      abort_related_exchanges("");
      throw Error(*failure);
    }
    has_round_ = true;
    put_placeholders();
  }

  void abort_exchange(const std::string& cause, bool involved) noexcept override {
    const Lock lock(*this);
    abort_locked(cause, involved || pass_ != nullptr);
  }

  void abort_locked(const std::string& cause, bool involved) noexcept {
    has_round_ = has_round_ && !involved;
    try {
      const StreamDetour detour(device_, call_);
      streams_.join();
      rounds_.abort(cause, involved);
      leave_pass();
    } catch (...) {
      // The job or the device has failed, and every later call says so. The caller has an error to
      // throw already.
      pass_ = nullptr;
    }
  }

  CallOptions call_;
  Communicator group_;
  std::vector<ShardedParameter> parameters_;
  at::Device device_;
  ScatterRounds rounds_;
  GradientStreams streams_;
  std::vector<at::Tensor> hooked_;
  std::vector<unsigned> hooks_before_;  // Those that run before a parameter's gradient is added to.

  std::mutex mutex_;
  BackwardPass* pass_ = nullptr;  // The running pass, once it has produced one of these gradients.
  bool has_round_ = false;        // A round has succeeded since the last step or zeroing.
  bool has_placeholders_ = false;
};

}  // namespace cohort::detail
