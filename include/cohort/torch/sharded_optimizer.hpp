// Data parallelism in which each rank keeps only its own rows of the gradients and of the
// optimiser's state, as in stage 2 of ZeRO. docs/sharding.md is its manual.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <concepts>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cohort/torch/chunked_step.hpp"
#include "cohort/torch/model.hpp"
#include "cohort/torch/sharded_reducer.hpp"

namespace cohort {

/// How `shard_optim` combines gradients. Every rank passes the same options.
struct ShardOptions {
  Combine combine = Combine::average;  ///< Or `sum`.
  /// Gradients of less than an eighth of this are packed into calls of about this size.
  std::size_t bucket_bytes = 8 << 20;
  /// Whether one rank's buffers are copied to the others, at the start and after each backward
  /// pass.
  bool broadcast_buffers = true;
  /// Names of parameters, buffers or modules that are neither copied nor trained.
  std::vector<std::string> ignore{};
};

namespace detail {

using ParamGroups = std::vector<torch::optim::OptimizerParamGroup>;

// What a `ShardedOptimizer` is, apart from its type of optimiser.
class ShardedOptimizerBase {
 public:
  [[nodiscard]] ShardedReducer& sharded_reducer() const { return *reducer_; }

 protected:
  // Collective.
  ShardedOptimizerBase(const std::shared_ptr<torch::nn::Module>& module, const ParamGroups& groups,
                       const ShardOptions& options, const Communicator& comm,
                       const CallOptions& call) {
    const ReplicatedTensors tensors(
        "shard_optim", module->named_parameters().pairs(), module->named_buffers().pairs(),
        {.broadcast_buffers = options.broadcast_buffers, .ignore = options.ignore}, comm, call);
    ShardedReducer::Setup setup{{},
                                ModuleBuffers::of(module, tensors),
                                options.combine == Combine::sum ? Op::sum : Op::avg,
                                options.bucket_bytes};
    std::vector<std::string> items{c10::str("combine = ", static_cast<int>(options.combine)),
                                   c10::str("bucket_bytes = ", options.bucket_bytes)};
    auto unclaimed = group_numbers(groups);
    for (const auto& [name, tensor] : tensors.parameters) {
      const auto group = unclaimed.extract(tensor.unsafeGetTensorImpl());
      if (group.empty()) continue;
      items.push_back(c10::str("parameter ", name, " in group ", group.mapped()));
      setup.parameters.emplace_back(name, tensor);
      if (!tensor.requires_grad() || !ShardedReducer::has_hook(tensor)) continue;
      throw Error("parameter " + name + " has a post-accumulate hook already; shard_optim takes " +
                  "the place of auto_model, auto_optim and an earlier shard_optim");
    }
    require_agreement(comm, "shard_optim", items, call);
    if (options.combine == Combine::adasum) throw Error("shard_optim cannot combine by adasum");
    for (const auto& group : groups) {
      for (const at::Tensor& tensor : group.params()) {
        if (!unclaimed.contains(tensor.unsafeGetTensorImpl()) || tensors.ignored.contains(tensor))
          continue;
        throw Error(c10::str("shard_optim: a group holds a tensor of shape ", tensor.sizes(),
                             " that is not a parameter of the module"));
      }
    }
    broadcast_named(tensors.parameters, 0, comm, call);
    broadcast_named(tensors.buffers, 0, comm, call);
    const StreamDetour detour(common_device(setup.parameters), call);
    reducer_ = ShardedReducer::make(std::move(setup), comm, call);
  }

  // The groups with this rank's slices in place of the parameters that are trained.
  [[nodiscard]] ParamGroups groups_of_slices(ParamGroups groups) const {
    std::unordered_map<const void*, at::Tensor> slices;
    for (const ShardedParameter& each : reducer_->parameters())
      slices[each.parameter.unsafeGetTensorImpl()] = each.slice;
    for (auto& group : groups) {
      for (const at::Tensor& parameter : std::exchange(group.params(), {})) {
        if (auto slice = slices.extract(parameter.unsafeGetTensorImpl()))
          group.params().push_back(slice.mapped());
      }
    }
    return groups;
  }

  // What the ranks compare in each step. Each updates other rows, so unlike learning rates would
  // never show as replicas that drift apart.
  [[nodiscard]] std::string describe_step(const ParamGroups& groups) {
    std::size_t slices = 0;
    std::string text = "after a step with the learning rates";
    for (const auto& group : groups) {
      slices += group.params().size();
      try {
        if (has_rates_) text += c10::str(' ', group.options().get_lr());
      } catch (const c10::Error&) {
        has_rates_ = false;
      }
    }
    if (slices != reducer_->parameters().size())
      throw Error("parameters were added or removed after shard_optim; call that again instead");
    return text;
  }

  std::shared_ptr<ShardedReducer> reducer_;

 private:
  // The number of each tensor's group.
  static std::unordered_map<const void*, std::size_t> group_numbers(const ParamGroups& groups) {
    std::unordered_map<const void*, std::size_t> numbers;
    for (std::size_t number = 0; number < groups.size(); ++number) {
      for (const at::Tensor& tensor : groups[number].params()) {
        const std::size_t first =
            numbers.try_emplace(tensor.unsafeGetTensorImpl(), number).first->second;
        if (first == number) continue;
        throw Error(c10::str("shard_optim: a parameter of shape ", tensor.sizes(), " is in group ",
                             first, " and in group ", number));
      }
    }
    return numbers;
  }

  bool has_rates_ = true;  // A class of options need not implement `get_lr`.
};

template <class Options>
concept OptimizerOptions = std::derived_from<Options, torch::optim::OptimizerOptions>;

}  // namespace detail

/// An `Optimizer` whose parameters are this rank's rows of a module's, so schedulers take it as any
/// other. It must treat each element by itself, as SGD, Adam, AdamW, RMSprop and Adagrad do. 16-bit
/// parameters are updated through float32 copies of those rows.
///
/// Each outermost `backward()` is collective, and adds the ranks' combined gradients to those of
/// the rows. The module's own `grad()` holds NaN instead, which may be zeroed but not changed. If
/// `backward()` throws on one rank, it throws on all: the others get an `Error` that names the
/// rank. The gradients are then dropped, and the scope stays usable.
template <std::derived_from<torch::optim::Optimizer> Optimizer>
class [[nodiscard]] ShardedOptimizer final : public detail::ShardedOptimizerBase, public Optimizer {
  static_assert(!std::derived_from<Optimizer, torch::optim::LBFGS>,
                "LBFGS needs whole gradients; use auto_optim");

 public:
  /// Collective. See `shard_optim`.
  template <detail::OptimizerOptions Defaults>
  ShardedOptimizer(const std::shared_ptr<torch::nn::Module>& module,
                   const std::vector<torch::optim::OptimizerParamGroup>& groups,
                   const Defaults& defaults, const ShardOptions& options = {},
                   const Communicator& comm = world(), const CallOptions& call = {})
      : ShardedOptimizerBase(module, groups, options, comm, call),
        Optimizer(groups_of_slices(groups), defaults) {}

  /// Collective. Updates this rank's rows, and gathers the parameters. If this rank has run no
  /// backward pass since the last step or zeroing, it first calls `synchronize()`. Throws
  /// `MismatchError` if the ranks' learning rates differ. A closure is called once, and its result
  /// returned.
  at::Tensor step(torch::optim::Optimizer::LossClosure closure = nullptr) override {
    at::Tensor loss;
    if (closure) {
      const at::AutoGradMode with_grad(true);
      loss = closure();
    }
    reducer_->complete_gradients();
    const std::string description = describe_step(this->param_groups());
    const detail::StreamDetour detour(reducer_->device(), reducer_->call());
    reducer_->refresh_slices();
    if constexpr (detail::StepsInChunks<Optimizer>) {
      detail::ChunkedStep<Optimizer>(*this).run();
    } else {
      Optimizer::step();
    }
    reducer_->gather_parameters(description);
    return loss;
  }

  /// Not collective. The module's `zero_grad` works as well.
  void zero_grad(bool set_to_none = true) {
    const detail::StreamDetour detour(reducer_->device(), reducer_->call());
    Optimizer::zero_grad(set_to_none);
    reducer_->note_zeroing();
  }

  /// Collective. Stands in for one backward pass, on a rank whose batch is empty. It also combines
  /// gradients that were put into the module's `grad()` by hand since the last zeroing.
  void synchronize() { reducer_->synchronize(); }

  /// Collective, also on the groups of any tensor-parallel layers. Scales the gradients so that
  /// their 2-norm over all ranks is at most `max_norm`, and returns what it was, the same on every
  /// rank. It calls `synchronize()` where `step()` would.
  double clip_grad_norm(double max_norm) {
    reducer_->complete_gradients();
    std::vector<std::pair<at::Tensor, at::Tensor>> parts;
    for (const detail::ShardedParameter& each : reducer_->parameters())
      parts.emplace_back(each.parameter, each.slice.grad());
    const detail::StreamDetour detour(reducer_->device(), reducer_->call());
    return detail::clip_gradient_parts(parts, max_norm, &reducer_->group(), detour.options());
  }

  /// These throw `Error`, since an archive would hold one rank's rows only. Use a `StateDict`.
  void save(torch::serialize::OutputArchive& /*archive*/) const override { refuse_archive(); }
  void load(torch::serialize::InputArchive& /*archive*/) override { refuse_archive(); }

 private:
  [[noreturn]] static void refuse_archive() {
    throw Error(
        "no rank holds all of a sharded optimiser's state; add it to a StateDict, and use "
        "save_sharded and load_sharded");
  }
};

/// Collective. Makes a `ShardedOptimizer` for these groups of a module's parameters, and copies
/// rank 0's parameters and buffers to all ranks. It takes the place of `auto_model`, and takes
/// `module` as that does. Move the module to its device and type first. Frozen parameters are left
/// out.
///
/// Throws `MismatchError` if the ranks' modules or groups differ, and `Error` if something else
/// combines these gradients already.
template <class Optimizer, class Module, detail::OptimizerOptions Defaults>
ShardedOptimizer<Optimizer> shard_optim(
    Module&& module, const std::vector<torch::optim::OptimizerParamGroup>& groups,
    const Defaults& defaults, const ShardOptions& options = {}, const Communicator& comm = world(),
    const CallOptions& call = {}) {
  return {detail::pointer_to(std::forward<Module>(module)), groups, defaults, options, comm, call};
}

/// The same with all of the module's parameters in one group.
template <class Optimizer, class Module, detail::OptimizerOptions Defaults>
ShardedOptimizer<Optimizer> shard_optim(Module&& module, const Defaults& defaults,
                                        const ShardOptions& options = {},
                                        const Communicator& comm = world(),
                                        const CallOptions& call = {}) {
  const std::shared_ptr<torch::nn::Module> all = detail::pointer_to(std::forward<Module>(module));
  return {all, detail::ParamGroups(1, all->parameters()), defaults, options, comm, call};
}

}  // namespace cohort
