// Data parallelism for a module, in the manner of PyTorch's DistributedDataParallel.
#pragma once

#include <torch/nn/module.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cohort/torch/reducer.hpp"

namespace cohort {

/// Keeps one module's replicas in step while it lives; the module itself is used as before. Each
/// outermost `backward()` is collective, and leaves the ranks' combined gradients in `grad()`. It
/// also copies the buffers of the first rank that has data to the others.
///
/// If `backward()` throws on one rank, it throws on all that combine gradients in that step: the
/// others get an `Error` that names the rank. The scope stays usable, and the next step begins once
/// the gradients are zeroed.
///
/// Move the module to its device and type first. Parameters that are frozen at this point stay out.
/// If either changes later, `backward()` throws `Error`.
class [[nodiscard]] Replica {
 public:
  /// Backward passes only add to the local gradients while one of these lives.
  class [[nodiscard]] NoSync {
   public:
    NoSync(const NoSync&) = delete;
    NoSync& operator=(const NoSync&) = delete;
    ~NoSync() { reducer_->pause(-1); }

   private:
    friend class Replica;
    explicit NoSync(std::shared_ptr<detail::Reducer> reducer) : reducer_(std::move(reducer)) {
      reducer_->pause(1);
    }
    std::shared_ptr<detail::Reducer> reducer_;
  };

  /// Collective. Copies rank 0's parameters and buffers to all ranks. Throws `MismatchError` if the
  /// ranks' modules differ, and `Error` if this one already has a replica or an `auto_optim`, or
  /// holds a tensor that cannot be copied. The ranks' memory formats may differ.
  explicit Replica(const std::shared_ptr<torch::nn::Module>& module,
                   const ReducerOptions& options = {}, const Communicator& comm = world(),
                   const CallOptions& call = {})
      : comm_(comm), module_(module) {
    const detail::Replicated tensors("auto_model", module->named_parameters().pairs(),
                                     module->named_buffers().pairs(), options, comm, call);
    for (const auto& [name, parameter] : tensors.parameters) {
      if (detail::Reducer::of(parameter) != nullptr) {
        throw Error("the gradient of " + name +
                    " is combined already; call auto_model once, and before auto_optim");
      }
    }
    detail::Reducer::AfterExchange share_buffers;
    if (!tensors.buffers.empty()) {
      share_buffers = [module, ignored = tensors.ignored, call](int source,
                                                                const Communicator& group) {
        detail::NamedTensors buffers = ignored.others(module->named_buffers().pairs());
        // Through variable_data, so that a graph that has saved a buffer can still run backward.
        for (auto& [name, buffer] : buffers) buffer = buffer.variable_data();
        detail::broadcast_named(buffers, source, group, call);
      };
    }
    reducer_ = detail::Reducer::make(tensors, options, comm, call, share_buffers);
    detail::broadcast_named(tensors.parameters, 0, comm, call);
    detail::broadcast_named(tensors.buffers, 0, comm, call);
  }

  /// For gradient accumulation: the first backward pass after it combines the sum. Not collective.
  NoSync no_sync() { return NoSync(reducer_); }

  /// Collective. Combines the gradients as they are: to end a step early, or in place of a backward
  /// pass on a rank whose batch is empty.
  void synchronize() { reducer_->synchronize(); }

  /// For a rank that has run out of data. Until all ranks have joined, it adds zeros to the others'
  /// steps and calls `update`, which should step the optimiser. All ranks then get the parameters
  /// and buffers of one that joined last. Collective. It cannot stand in for other collectives in
  /// their loop, such as those of `SyncBatchNorm`. Throws `Error` without `find_unused`.
  void join(const std::function<void()>& update) { reducer_->join(update); }

  /// Collective. Throws an `Error` that names the parameter, on every rank, unless all hold the
  /// same parameters bit for bit and each gradient is combined, which that of a layer added later
  /// is not.
  void check(const CallOptions& options = {}) const {
    std::vector<at::Tensor> copies;
    std::vector<ConstBuffer> buffers;
    std::vector<std::string> names;
    std::string uncombined;
    for (const auto& [name, parameter] :
         reducer_->ignored().others(module_->named_parameters().pairs())) {
      buffers.push_back(
          detail::memory_of(copies.emplace_back(detail::flat_form(parameter, name).cpu())));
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

/// `Replica(module, ...)`, for a `std::shared_ptr` to a module, a holder such as `nn::Sequential`,
/// or a module itself, which must then outlive the result.
template <class Module>
Replica auto_model(Module&& module, const ReducerOptions& options = {},
                   const Communicator& comm = world(), const CallOptions& call = {}) {
  if constexpr (requires { module.ptr(); }) {
    return Replica(module.ptr(), options, comm, call);
  } else if constexpr (std::derived_from<std::remove_cvref_t<Module>, torch::nn::Module>) {
    static_assert(std::is_lvalue_reference_v<Module>, "a temporary module cannot be trained");
    return Replica({std::shared_ptr<void>(), &module}, options, comm, call);
  } else {
    return Replica(module, options, comm, call);
  }
}

}  // namespace cohort
