// Data parallelism for an optimiser, in the manner of Horovod's DistributedOptimizer.
#pragma once

#include <torch/optim/optimizer.h>
#include <torch/serialize.h>

#include <algorithm>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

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
    detail::NamedTensors named;
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        all.push_back(parameter);
        const detail::Reducer* other = detail::Reducer::of(parameter);
        if (other == nullptr) {
          named.emplace_back("#" + std::to_string(all.size() - 1), parameter);
        } else if (other->belongs_to_optimizer) {
          throw Error("an earlier auto_optim combines these gradients; destroy its result first");
        } else if (options != ReducerOptions{}) {
          throw Error("auto_model combines these gradients already; pass the options to it");
        }
      }
    }
    // With only frozen ones left over, a `Replica` is watching them.
    const auto is_trained = [](const auto& entry) { return entry.second.requires_grad(); };
    if (named.size() == all.size() || std::any_of(named.begin(), named.end(), is_trained)) {
      reducer_ = std::make_unique<detail::Reducer>(named, options, comm, call);
      reducer_->belongs_to_optimizer = true;
    }
    broadcast_tensors(all, 0, comm, call);
    broadcast_optimizer_state(optimizer, 0, comm, call);
  }

  /// Collective. Combines the gradients as they are. `backward()` does so by itself in the last
  /// pass of a step; call this in its place on a rank whose batch is empty. Throws
  /// `Error` unless one `Replica`, or none, has all the parameters.
  void synchronize() { only_reducer().synchronize(); }

  /// Updates the parameters. After fewer than `passes_per_step` passes it synchronises first.
  /// Throws `Error` for a parameter that nothing combines, such as one that was added later.
  void step() {
    for (detail::Reducer* reducer : reducers()) {
      if (reducer->is_behind()) reducer->synchronize();
    }
    optimizer_->step();
  }

  /// The optimiser's own. Not collective.
  void zero_grad(bool set_to_none = true) { optimizer_->zero_grad(set_to_none); }

  /// For a rank that has run out of data: it keeps stepping with the other ranks' gradients until
  /// all have joined. Throws as `synchronize()` does.
  void join() {
    only_reducer().join([this] { optimizer_->step(); });
  }

 private:
  // With several, the other ranks finish them in the order of their backward pass, unknown here.
  [[nodiscard]] detail::Reducer& only_reducer() const {
    const std::vector<detail::Reducer*> all = reducers();
    if (all.size() == 1) return *all.front();
    throw Error("synchronize() and join() need one auto_model for all parameters, or none");
  }

  // Its own and those of replicas, in the same order on all ranks.
  [[nodiscard]] std::vector<detail::Reducer*> reducers() const {
    std::vector<detail::Reducer*> found;
    for (const auto& group : optimizer_->param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        detail::Reducer* reducer = detail::Reducer::of(parameter);
        if (reducer == nullptr && parameter.requires_grad()) {
          throw Error(
              "nothing combines one of this optimiser's gradients; keep the Replica alive, "
              "and after adding parameters destroy this object and call auto_optim again");
        }
        if (reducer != nullptr && std::count(found.begin(), found.end(), reducer) == 0)
          found.push_back(reducer);
      }
    }
    return found;
  }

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
