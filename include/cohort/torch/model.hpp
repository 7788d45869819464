// Data parallelism for a module, in the manner of PyTorch's DistributedDataParallel.
#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "cohort/torch/reducer.hpp"

namespace cohort {

/// Keeps one module's replicas in step while it lives; the module itself is used as before. Each
/// `backward()` is collective, and leaves the ranks' combined gradients in `grad()`, which then
/// views a bucket that the next step overwrites. It also copies rank 0's buffers to the others.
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
  /// ranks' modules differ, and `Error` if this one already has a replica or an `auto_optim`.
  explicit Replica(const std::shared_ptr<torch::nn::Module>& module,
                   const ReducerOptions& options = {}, const Communicator& comm = world(),
                   const CallOptions& call = {})
      : comm_(comm) {
    detail::NamedTensors named;
    std::unordered_set<const void*> seen;  // Tied weights appear under several names.
    for (const auto& item : module->named_parameters()) {
      const at::Tensor& parameter = item.value();
      if (!seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
      parameters_.push_back(parameter);
      if (detail::Reducer::of(parameter) != nullptr) {
        throw Error("the gradient of " + item.key() +
                    " is combined already; call auto_model once, and before auto_optim");
      }
      named.emplace_back(item.key(), parameter);
    }

    std::function<void()> share_buffers;
    if (!module->buffers().empty()) {
      // Through variable_data, so that a graph that has saved a buffer can still run backward.
      share_buffers = [module, comm, call] {
        std::vector<at::Tensor> buffers = module->buffers();
        for (at::Tensor& buffer : buffers) buffer = buffer.variable_data();
        broadcast_tensors(buffers, 0, comm, call);
      };
    }
    reducer_ = std::make_shared<detail::Reducer>(named, options, comm, call, share_buffers);
    broadcast_tensors(parameters_, 0, comm, call);
    broadcast_tensors(module->buffers(), 0, comm, call);
  }

  /// For gradient accumulation: the first backward pass after it combines the sum. Not collective.
  NoSync no_sync() { return NoSync(reducer_); }

  /// Collective. Combines the gradients as they are: to end a step early, or in place of a backward
  /// pass on a rank whose batch is empty.
  void synchronize() { reducer_->synchronize(); }

  /// For a rank that has run out of data. Until all ranks have joined, it adds zeros to the others'
  /// steps and calls `update`, which should step the optimiser. It cannot stand in for other
  /// collectives in their loop, such as those of `SyncBatchNorm`. Needs `find_unused`.
  void join(const std::function<void()>& update) { reducer_->join(update); }

  /// Collective. Throws `Error` on every rank unless all hold the same parameters, bit for bit.
  void check(const CallOptions& options = {}) const {
    std::vector<at::Tensor> copies;
    std::vector<ConstBuffer> buffers;
    buffers.reserve(parameters_.size());
    for (const at::Tensor& parameter : parameters_) {
      buffers.push_back(as_buffer(copies.emplace_back(detail::flat_form(parameter).cpu())));
    }
    check_replicas(buffers, comm_, options);
  }

 private:
  Communicator comm_;
  std::vector<at::Tensor> parameters_;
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
