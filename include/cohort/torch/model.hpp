// Data parallelism for a module, in the manner of PyTorch's DistributedDataParallel.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cohort/torch/reducer.hpp"

namespace cohort {
namespace detail {

// Takes a module in any of the forms that `auto_model` names.
template <class Module>
std::shared_ptr<torch::nn::Module> pointer_to(Module&& module) {
  if constexpr (requires { module.ptr(); }) {
    return module.ptr();
  } else if constexpr (std::derived_from<std::remove_cvref_t<Module>, torch::nn::Module>) {
    static_assert(std::is_lvalue_reference_v<Module>, "a temporary module cannot be trained");
    return {std::shared_ptr<void>(), &module};
  } else {
    return module;
  }
}

}  // namespace detail

/// Keeps a module equal on all ranks while this object lives; the module itself is used as before.
/// Each outermost `backward()` is collective, and leaves the ranks' combined gradients in `grad()`.
/// It also copies the buffers of the first rank that has data to the others. On a device, both are
/// ordered on the caller's stream, and on the stream in `call` if that names one.
///
/// If `backward()` throws on one rank, it throws on all that combine gradients in that step: the
/// others get an `Error` that names the rank. The scope stays usable, and the next step begins once
/// the gradients are zeroed.
///
/// Move the module to its device and type first. Parameters that are frozen at this point are not
/// combined. If a parameter is later moved or unfrozen, `backward()` throws `Error`.
class [[nodiscard]] Replica {
 public:
  /// Backward passes only add to the local gradients while one of these lives.
  class [[nodiscard]] NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() { reducer_->change_no_sync_depth(-1); }

   private:
    friend class Replica;
    explicit NoSync(std::shared_ptr<detail::Reducer> reducer) : reducer_(std::move(reducer)) {
      reducer_->change_no_sync_depth(1);
    }
    std::shared_ptr<detail::Reducer> reducer_;
  };

  /// Collective. Shares ownership of the module, and copies rank 0's parameters and buffers to all
  /// ranks, whose memory formats may differ. Throws `MismatchError` if the ranks' modules differ,
  /// and `Error` if this one already has a replica or an `auto_optim`, or holds a tensor that
  /// cannot be copied.
  explicit Replica(const std::shared_ptr<torch::nn::Module>& module,
                   const ReducerOptions& options = {}, const Communicator& comm = world(),
                   const CallOptions& call = {})
      : comm_(comm), module_(module) {
    const detail::ReplicatedTensors tensors("auto_model", module->named_parameters().pairs(),
                                            module->named_buffers().pairs(), options, comm, call);
    for (const auto& [name, parameter] : tensors.parameters) {
      if (detail::Reducer::of(parameter) != nullptr) {
        throw Error("the gradient of " + name +
                    " is combined already; call auto_model once, and before auto_optim");
      }
    }
    reducer_ = detail::Reducer::make(tensors, options, comm, call,
                                     detail::ModuleBuffers::of(module, tensors));
    detail::broadcast_named(tensors.parameters, 0, comm, call);
    detail::broadcast_named(tensors.buffers, 0, comm, call);
  }

  /// Not collective. Suspends the exchange of gradients while the result lives, for gradient
  /// accumulation. The first backward pass after that combines what has accumulated.
  NoSync no_sync() { return NoSync(reducer_); }

  /// Collective. Combines the gradients as they are. Call it to end a step early, or in place of a
  /// backward pass on a rank whose batch is empty. Throws `Error` if the step fails on any rank.
  void synchronize() { reducer_->synchronize(); }

  /// Collective. Call it when this rank has run out of data. Until all ranks have joined, it adds
  /// zeros to the others' steps and calls `update`, which should step the optimiser. All ranks then
  /// get the parameters and buffers of one that joined last. It does not take part in other
  /// collectives of the loop, such as those of `SyncBatchNorm`. Throws `Error` without
  /// `find_unused`.
  void join(const std::function<void()>& update) { reducer_->join(update); }

  /// Collective. Checks that all ranks hold the same parameters bit for bit, and that every
  /// gradient is being combined; that of a layer that was added later is not. Otherwise every rank
  /// throws an `Error` that names the parameter.
  void check(const CallOptions& options = {}) const {
    const detail::StreamDetour detour(reducer_->device(), options);
    std::vector<at::Tensor> copies;
    std::vector<ConstBuffer> buffers;
    std::vector<std::string> names;
    std::string uncombined;
    for (const auto& [name, parameter] :
         reducer_->ignored().removed_from(module_->named_parameters().pairs())) {
      buffers.push_back(
          detail::memory_of(copies.emplace_back(detail::contiguous_form(parameter, name).cpu())));
      names.push_back("parameter " + name);
      if (parameter.requires_grad() && detail::Reducer::of(parameter) == nullptr &&
          uncombined.empty()) {
        uncombined = name;
      }
    }
    for (const std::string& name : comm_.all_gather_value(uncombined, options)) {
      if (name.empty()) continue;
      throw Error("nothing combines the gradient of parameter " + name +
                  ", which was added or unfrozen after auto_model; drop the Replica, and call "
                  "that again");
    }
    detail::check_named_replicas(buffers, names, comm_, options);
  }

 private:
  Communicator comm_;
  std::shared_ptr<torch::nn::Module> module_;
  std::shared_ptr<detail::Reducer> reducer_;
};

/// Collective. Makes a `Replica`, and throws as its constructor does. `module` is a
/// `std::shared_ptr` to a module, a holder such as `nn::Sequential`, or a module itself, which must
/// then outlive the result.
template <class Module>
Replica auto_model(Module&& module, const ReducerOptions& options = {},
                   const Communicator& comm = world(), const CallOptions& call = {}) {
  return Replica(detail::pointer_to(std::forward<Module>(module)), options, comm, call);
}

}  // namespace cohort
