// Data parallelism for an optimiser, in the manner of Horovod's DistributedOptimizer.
#pragma once

#include <torch/optim/lbfgs.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <vector>

#include "cohort/torch/reducer.hpp"

namespace cohort {

namespace detail {

// Temporarily removes from an optimiser what must not be copied between ranks: the parameters that
// the option `ignore` names, and their state.
class CopyableStateGuard {
 public:
  CopyableStateGuard(torch::optim::Optimizer& optimizer, const Communicator& comm)
      : optimizer_(optimizer) {
    const auto is_ignored = [&](const at::Tensor& each) { return Reducer::is_ignored(each, comm); };
    for (auto& group : optimizer.param_groups()) {
      parameters_.push_back(group.params());
      std::erase_if(group.params(), is_ignored);
      for (const at::Tensor& parameter : parameters_.back()) {
        const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
        if (state == optimizer.state().end()) continue;
        if (is_ignored(parameter)) {
          own_state_.emplace(state->first, std::move(state->second));
          optimizer.state().erase(state);
        } else if (auto* lbfgs =
                       dynamic_cast<torch::optim::LBFGSParamState*>(state->second.get())) {
          // This scratch list holds undefined tensors, which libtorch cannot save. LBFGS makes a
          // new one when it needs it.
          lbfgs->al(std::nullopt);
        }
      }
    }
  }
  CopyableStateGuard(const CopyableStateGuard&) = delete;
  CopyableStateGuard& operator=(const CopyableStateGuard&) = delete;
  ~CopyableStateGuard() {
    for (std::size_t i = 0; i < parameters_.size(); ++i) {
      optimizer_.param_groups()[i].params() = std::move(parameters_[i]);
    }
    for (auto& [key, state] : own_state_) optimizer_.state()[key] = std::move(state);
  }

 private:
  torch::optim::Optimizer& optimizer_;
  std::vector<std::vector<at::Tensor>> parameters_;
  std::remove_reference_t<decltype(optimizer_.state())> own_state_;
};

// Gives an optimiser a blank state and copies of its parameter groups to load into. Unless `commit`
// is called, the destructor restores the originals.
class LoadTransaction {
 public:
  explicit LoadTransaction(torch::optim::Optimizer& optimizer)
      : optimizer_(optimizer), groups_(optimizer.param_groups()) {
    swap();
  }
  LoadTransaction(const LoadTransaction&) = delete;
  LoadTransaction& operator=(const LoadTransaction&) = delete;
  ~LoadTransaction() {
    if (!is_committed_) swap();
  }

  // Keeps what was loaded. The loaded options are copied into the original option objects, because
  // the application may hold references to those. `has_loaded` is false for an optimiser whose
  // `save` writes nothing, and that one keeps its options.
  void commit(bool has_loaded) {
    is_committed_ = true;
    if (!has_loaded) return groups_.swap(optimizer_.param_groups());
    try {
      for (std::size_t i = 0; i < groups_.size(); ++i) {
        torch::serialize::OutputArchive output;
        optimizer_.param_groups().at(i).options().serialize(output);
        std::stringstream stream;
        output.save_to(stream);
        torch::serialize::InputArchive input;
        input.load_from(stream);
        groups_[i].options().serialize(input);
      }
    } catch (const c10::Error&) {
      return;  // A class of options need not be serializable. The loaded copies then stay.
    }
    groups_.swap(optimizer_.param_groups());
  }

 private:
  void swap() {
    groups_.swap(optimizer_.param_groups());
    state_.swap(optimizer_.state());
  }

  torch::optim::Optimizer& optimizer_;
  std::vector<torch::optim::OptimizerParamGroup> groups_;
  std::remove_reference_t<decltype(optimizer_.state())> state_;
  bool is_committed_ = false;
};

inline std::size_t count_parameters_with_state(const torch::optim::Optimizer& optimizer) {
  std::size_t count = 0;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      const auto state = optimizer.state().find(parameter.unsafeGetTensorImpl());
      if (state != optimizer.state().end() && state->second != nullptr) ++count;
    }
  }
  return count;
}

// The device of an optimiser's parameters. If some are on the CPU, it is that of the others.
inline at::Device device_of_parameters(const torch::optim::Optimizer& optimizer) {
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& parameter : group.params()) {
      if (!parameter.is_cpu()) return parameter.device();
    }
  }
  return at::kCPU;
}

// Loads what `torch::save` has written, onto the parameters' device. Returns false if that is
// nothing.
inline bool load_optimizer(torch::optim::Optimizer& optimizer, std::istream& stream) {
  std::optional<at::Device> device;
  for (const auto& group : optimizer.param_groups()) {
    if (!group.params().empty()) device = group.params().front().device();
  }
  torch::serialize::InputArchive archive;
  archive.load_from(stream, device);
  const bool has_entries = !archive.keys().empty();
  optimizer.load(archive);
  return has_entries;
}

// Collective. `broadcast_optimizer_state`, except that it returns false, and changes nothing, if
// the optimiser's `save` and `load` leave state out.
inline bool copy_optimizer_state(torch::optim::Optimizer& optimizer, int root,
                                 const Communicator& comm, const CallOptions& options) {
  const auto run_on = [&](bool is_this_rank, const char* verb, const auto& action) {
    std::string cause;
    try {
      if (is_this_rank) action();
    } catch (...) {
      cause = cause_of(std::current_exception());
    }
    const std::vector<std::string> causes = comm.all_gather_value(cause, options);
    for (int rank = 0; rank < comm.get_world_size(); ++rank) {
      if (causes[rank].empty()) continue;
      throw Error(c10::str("rank ", comm.to_world_rank(rank), " cannot ", verb,
                           " the optimiser's state: ", causes[rank]),
                  comm.to_world_rank(rank));
    }
  };
  const CopyableStateGuard copyable(optimizer, comm);
  const StreamDetour detour(device_of_parameters(optimizer), options);
  std::stringstream stream;
  run_on(comm.get_rank() == root, "save", [&] { torch::save(optimizer, stream); });
  stream.str(comm.broadcast_value(stream.str(), root, options));
  std::optional<LoadTransaction> load;
  bool has_loaded = false;
  run_on(comm.get_rank() != root, "load", [&] {
    load.emplace(optimizer);
    has_loaded = load_optimizer(optimizer, stream);
  });
  const auto counts = comm.all_gather_value(count_parameters_with_state(optimizer), options);
  if (std::ranges::min(counts) < counts[root]) return false;
  if (load) load->commit(has_loaded);
  return true;
}

}  // namespace detail

/// Collective. Gives every rank's optimiser the root's state, such as momentum, and its options.
/// Parameters that `ReducerOptions::ignore` names keep their own. If the optimiser's `save` or
/// `load` fails on any rank or leaves state out, all of them throw `Error` and keep what they had,
/// and the scope stays usable.
inline void broadcast_optimizer_state(torch::optim::Optimizer& optimizer, int root = 0,
                                      const Communicator& comm = world(),
                                      const CallOptions& options = {}) {
  if (detail::copy_optimizer_state(optimizer, root, comm, options)) return;
  throw Error(c10::str("the optimiser's state on rank ", comm.to_world_rank(root),
                       " cannot be copied, since its save() and load() leave it out; override "
                       "them, or call auto_optim before the first step"));
}

/// Steps an optimiser with the ranks' combined gradients, which are reduced during `backward()`. It
/// borrows the optimiser. If a `Replica` already combines a parameter's gradient, it keeps doing
/// so.
class [[nodiscard]] DistributedOptimizer {
 public:
  /// Collective. Copies rank 0's parameters and optimiser state to all ranks. Throws `Error` for
  /// options that a `Replica` would override, and `MismatchError` if the ranks differ.
  explicit DistributedOptimizer(torch::optim::Optimizer& optimizer,
                                const ReducerOptions& options = {},
                                const Communicator& comm = world(), const CallOptions& call = {})
      : optimizer_(&optimizer),
        comm_(comm),
        call_(call),
        device_(detail::device_of_parameters(optimizer)) {
    detail::NamedTensors all;
    detail::NamedTensors own;
    for (const at::Tensor& parameter : parameters()) {
      const std::string name = "#" + std::to_string(all.size());
      all.emplace_back(name, parameter);
      const detail::Reducer* other = detail::Reducer::of(parameter);
      if (other == nullptr) {
        if (!detail::Reducer::is_ignored(parameter, comm_)) own.emplace_back(name, parameter);
      } else if (other->belongs_to_optimizer) {
        throw Error("an earlier auto_optim combines these gradients; destroy its result first");
      } else if (options != ReducerOptions{}) {
        throw Error("auto_model combines these gradients already; pass the options to it");
      }
    }
    // If a `Replica` has all the trainable parameters, it also has hooks on the frozen ones that
    // remain, so no second reducer is needed.
    const auto is_trained = [](const auto& entry) { return entry.second.requires_grad(); };
    if (own.size() == all.size() || std::ranges::any_of(own, is_trained)) {
      const detail::ReplicatedTensors tensors("auto_optim", own, {}, options, comm, call);
      reducer_ = detail::Reducer::make(tensors, options, comm, call);
      reducer_->belongs_to_optimizer = true;
    }
    std::erase_if(
        all, [&](const auto& entry) { return detail::Reducer::is_ignored(entry.second, comm); });
    detail::broadcast_named(all, 0, comm, call);
    broadcast_optimizer_state(optimizer, 0, comm, call);
  }

  /// It can be moved but not copied.
  DistributedOptimizer(DistributedOptimizer&&) = default;
  DistributedOptimizer& operator=(DistributedOptimizer&&) = default;

  /// Collective. Combines the gradients as they are. `backward()` does so by itself in the last
  /// pass of a step; call this in its place on a rank whose batch is empty. Throws
  /// `Error` unless one `Replica`, or none, has all the parameters.
  void synchronize() { only_reducer().synchronize(); }

  /// Collective. Updates the parameters. It first combines what no exchange has covered: fewer than
  /// `passes_per_step` passes, or gradients that some rank has set by hand. Throws `Error` for a
  /// parameter that nothing combines, such as one that was added later.
  void step() {
    const detail::StreamDetour detour(device_, call_);
    prepare_step();
    optimizer_->step();
  }

  /// Collective. The same for an optimiser that evaluates the loss itself, such as LBFGS. `closure`
  /// computes this rank's gradients and returns its loss. The optimiser sees the ranks' mean loss,
  /// or their sum under `Combine::sum`, so all ranks take the same decisions. Returns the
  /// optimiser's result. Throws `Error` unless the loss is one number, and while a rank has joined.
  at::Tensor step(const torch::optim::Optimizer::LossClosure& closure) {
    if (!closure) throw Error("step() got an empty closure");
    const auto is_own = [&](const at::Tensor& parameter) {
      return parameter.requires_grad() && detail::Reducer::is_ignored(parameter, comm_);
    };
    if (dynamic_cast<torch::optim::LBFGS*>(optimizer_) != nullptr &&
        std::ranges::any_of(parameters(), is_own)) {
      throw Error("LBFGS cannot train ignored parameters: the ranks would take different steps");
    }
    const detail::StreamDetour detour(device_, call_);
    return optimizer_->step([&] {
      const at::Tensor loss = closure();
      if (!loss.defined() || loss.numel() != 1) {
        throw Error("the closure of step() must return a loss of one element");
      }
      prepare_step();
      bool sums = false;
      for (const ReducerParameters& part : parameters_by_reducer()) {
        if (part.reducer->has_joined_ranks()) {
          throw Error("join() cannot stand in for step() with a closure");
        }
        sums |= part.reducer->options().combine == Combine::sum;
      }
      // The loss is reduced where the parameters are, so the host does not wait for a device.
      const at::Tensor total = loss.detach().to(device_, at::kDouble, false, true);
      all_reduce(total, sums ? Op::sum : Op::avg, comm_, detour.options());
      return total.to(loss.device(), loss.scalar_type());
    });
  }

  /// Not collective. Calls the optimiser's `zero_grad`, and records that the gradients start anew.
  void zero_grad(bool set_to_none = true) {
    const detail::StreamDetour detour(device_, call_);
    optimizer_->zero_grad(set_to_none);
    for (const at::Tensor& parameter : parameters()) detail::Reducer::note_cleared(parameter);
  }

  /// Collective. Call it when this rank has run out of data. It keeps stepping with the other
  /// ranks' gradients until all have joined. All ranks then get the parameters of one that joined
  /// last, and the state and options that its optimiser saves. Throws as `synchronize()` does.
  void join() {
    detail::Reducer& reducer = only_reducer();
    if (const std::optional<int> source = reducer.join([this] { optimizer_->step(); })) {
      // The result is ignored: a state that cannot be copied is usually equal already, and if it is
      // not, the parameters differ after the next step and a warning says so.
      detail::copy_optimizer_state(*optimizer_, *source, reducer.group(), call_);
    }
  }

 private:
  // The optimiser's parameters whose gradients one reducer combines.
  struct ReducerParameters {
    detail::Reducer* reducer;
    std::vector<at::Tensor> parameters;
  };

  [[nodiscard]] std::vector<at::Tensor> parameters() const {
    std::vector<at::Tensor> all;
    for (const auto& group : optimizer_->param_groups()) {
      all.insert(all.end(), group.params().begin(), group.params().end());
    }
    return all;
  }

  // Groups the parameters by the reducer that combines them, which is this object's own or that of
  // a `Replica`. The order is the same on all ranks.
  [[nodiscard]] std::vector<ReducerParameters> parameters_by_reducer() const {
    std::vector<ReducerParameters> found;
    std::size_t index = 0;
    for (const at::Tensor& parameter : parameters()) {
      if (detail::Reducer* reducer = detail::Reducer::of(parameter)) {
        auto part = std::ranges::find(found, reducer, &ReducerParameters::reducer);
        if (part == found.end()) part = found.insert(part, {reducer, {}});
        part->parameters.push_back(parameter);
      } else if (parameter.requires_grad() && !detail::Reducer::is_ignored(parameter, comm_)) {
        throw Error(c10::str("nothing combines the gradient of this optimiser's parameter #", index,
                             "; keep the Replica alive, and after adding parameters destroy this "
                             "object and call auto_optim again"));
      }
      ++index;
    }
    return found;
  }

  // With several reducers, this rank could not know which of them the other ranks' backward passes
  // reach, and so which exchanges to match.
  [[nodiscard]] detail::Reducer& only_reducer() const {
    const std::vector<ReducerParameters> all = parameters_by_reducer();
    if (all.size() == 1) return *all.front().reducer;
    throw Error("synchronize() and join() need one auto_model for all parameters, or none");
  }

  // All exchanges come before any comparison, and in the order of the reducers' creation, because
  // that is the order of the calls on a rank whose backward pass has made the exchanges.
  void prepare_step() const {
    const std::vector<ReducerParameters> all = parameters_by_reducer();
    for (const auto& observer : detail::PassObserver::all()) {
      for (const ReducerParameters& part : all) {
        if (part.reducer == observer.get()) part.reducer->exchange_if_needed(part.parameters);
      }
    }
    for (const ReducerParameters& part : all) part.reducer->reconcile_gradients(part.parameters);
  }

  torch::optim::Optimizer* optimizer_;
  Communicator comm_;
  CallOptions call_;
  at::Device device_;
  std::shared_ptr<detail::Reducer> reducer_;
};

/// Collective. Makes a `DistributedOptimizer`, and throws as its constructor does. The optimiser
/// must outlive the result.
inline DistributedOptimizer auto_optim(torch::optim::Optimizer& optimizer,
                                       const ReducerOptions& options = {},
                                       const Communicator& comm = world(),
                                       const CallOptions& call = {}) {
  return DistributedOptimizer(optimizer, options, comm, call);
}

}  // namespace cohort
