// Data parallelism for an optimiser, in the manner of Horovod's DistributedOptimizer.
#pragma once

#include <torch/optim/optimizer.h>
#include <torch/serialize.h>

#include <memory>
#include <sstream>
#include <string>

#include "cohort/torch/reducer.hpp"

namespace cohort {

/// Collective. Gives every rank's optimiser the root's state, such as momentum, and its options.
inline void broadcast_optimizer_state(torch::optim::Optimizer& optimizer, int root = 0,
                                      const Communicator& comm = world(),
                                      const CallOptions& options = {}) {
  std::stringstream stream;
  if (comm.get_rank() == root) torch::save(optimizer, stream);
  stream.str(comm.broadcast_value(stream.str(), root, options));
  if (comm.get_rank() == root) return;
  std::optional<at::Device> device;
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) device = group.params().front().device();
  }
  optimizer.state().clear();
  torch::load(optimizer, stream, device);
}

/// Steps an optimiser with the ranks' combined gradients, which travel during `backward()`. It
/// borrows the optimiser. Parameters that a `Replica` looks after are left to it.
class [[nodiscard]] DistributedOptimizer {
 public:
  /// Collective. Copies rank 0's parameters and optimiser state to all ranks. Throws `Error` for
  /// options that a `Replica` would override, and `MismatchError` if the ranks differ.
  explicit DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                const ReducerOptions& options = {},
                                const Communicator& comm = world(), const CallOptions& call = {})
      : optimizer_(&optimizer) {
    std::vector<at::Tensor> all;
    detail::NamedTensors trained;
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        all.push_back(parameter);
        if (!parameter.requires_grad()) continue;
        if (!detail::Reducer::covers(parameter)) {
          trained.emplace_back("#" + std::to_string(all.size() - 1), parameter);
        } else if (options != ReducerOptions{}) {
          throw Error("auto_model combines these gradients already; pass the options to it");
        }
      }
    }
    broadcast_tensors(all, 0, comm, call);
    broadcast_optimizer_state(optimizer, 0, comm, call);
    if (!trained.empty())
      reducer_ = std::make_unique<detail::Reducer>(trained, options, comm, call);
  }

  /// Collective. Combines the gradients as they are. `backward()` does so by itself in the last
  /// pass of a step; call this in its place on a rank whose batch is empty.
  void synchronize() {
    if (reducer_) reducer_->synchronize();
  }

  /// Updates the parameters. After fewer than `passes_per_step` passes it synchronises first.
  void step() {
    if (reducer_ && reducer_->is_behind()) reducer_->synchronize();
    optimizer_->step();
  }

  /// The optimiser's own. Not collective.
  void zero_grad(bool set_to_none = true) { optimizer_->zero_grad(set_to_none); }

  /// For a rank that has run out of data: it keeps stepping with the other ranks' gradients until
  /// all have joined. Throws `Error` where a `Replica` has the parameters; join that instead.
  void join() {
    if (!reducer_) throw Error("auto_model combines these gradients; call join() on its result");
    reducer_->join([this] { optimizer_->step(); });
  }

 private:
  torch::optim::Optimizer* optimizer_;
  std::unique_ptr<detail::Reducer> reducer_;
};

/// `DistributedOptimizer(optimizer, ...)`.
inline DistributedOptimizer auto_optim(torch::optim::Optimizer& optimizer,
                                       const ReducerOptions& options = {},
                                       const Communicator& comm = world(),
                                       const CallOptions& call = {}) {
  return DistributedOptimizer(optimizer, options, comm, call);
}

}  // namespace cohort
