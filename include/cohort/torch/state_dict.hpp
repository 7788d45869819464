// Saves and loads modules and optimisers through sharded checkpoints, however they are cut among
// the ranks. docs/sharding.md is its manual.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <deque>
#include <filesystem>
#include <memory>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "cohort/sharded.hpp"
#include "cohort/torch/optimizer_state.hpp"
#include "cohort/torch/sharded_optimizer.hpp"
#include "cohort/torch/tensor_shards.hpp"

namespace cohort {

class StateDict;

/// Collective. Loads all that `state` names, and makes the optimisers' state where they have none
/// yet. Floating-point types are converted, and other tensors in the checkpoint are ignored. It
/// throws as the `load_sharded` for shards does.
template <std::same_as<StateDict> State>  // So that `{}` means no shards.
void load_sharded(const std::filesystem::path& folder, const State& state,
                  const Communicator& comm = world(), const CallOptions& options = {});

/// Names what a checkpoint holds. The tensors are looked up at each save and load, and have the
/// names and the shapes that they would have in one process. So a checkpoint loads on any number of
/// ranks, and with any mix of data, sharded and tensor parallelism.
class StateDict {
 public:
  /// A module's parameters and buffers, as `<prefix>.<name>`. The prefix may be empty. A tied
  /// weight is saved under its first name, and loaded from any. It takes a module as `auto_model`
  /// does.
  template <class Module>
    requires(!std::derived_from<std::remove_cvref_t<Module>, torch::optim::Optimizer> &&
             !std::same_as<std::remove_cvref_t<Module>, at::Tensor>)
  StateDict& add(const std::string& prefix, Module&& module) {
    modules_.emplace_back(with_dot(prefix), detail::pointer_to(std::forward<Module>(module)));
    return *this;
  }

  /// The state and the learning rates of an SGD, Adam, AdamW, RMSprop or Adagrad, sharded or not.
  /// It is borrowed. Its parameters must be added too, since their names are part of the state's.
  StateDict& add(const std::string& prefix, torch::optim::Optimizer& optimizer) {
    optimizers_.emplace_back(with_dot(prefix), &optimizer);
    return *this;
  }

  /// One tensor, which is the same on all ranks. It is this very tensor, so change it in place.
  StateDict& add(const std::string& name, const at::Tensor& tensor) {
    tensors_.emplace_back(name, tensor);
    return *this;
  }

  /// Not collective. This rank's pieces, for `save_sharded` or a `CheckpointManager`. They are
  /// valid until the next call on this object or step of training. Throws `Error` for a sparse
  /// tensor.
  [[nodiscard]] const std::vector<Shard>& shards() {
    const at::NoGradGuard no_grad;
    saved_ = collect(nullptr);
    saved_.pieces.await_devices();
    return saved_.pieces.all();
  }

 private:
  template <std::same_as<StateDict> State>
  friend void load_sharded(const std::filesystem::path& folder, const State& state,
                           const Communicator& comm, const CallOptions& options);

  using Stored = detail::TensorShards::Stored;
  using Optimizer = torch::optim::Optimizer;

  // The pieces for one save or load, and the optimisers' states to which they belong.
  struct Collection {
    struct State {
      Optimizer* optimizer;
      at::Tensor slice;
      detail::StateFields fields;
    };

    const Stored* stored = nullptr;  // What the checkpoint holds; null for a save.
    detail::TensorShards pieces;
    std::unordered_map<const void*, std::string> names;  // Of the tensors that have been added.
    detail::CutGroups groups;
    std::deque<State> states;
    std::deque<std::pair<torch::optim::OptimizerOptions*, double>> rates;  // Of each group.
  };

  static std::string with_dot(const std::string& prefix) {
    return prefix.empty() || prefix.ends_with('.') ? prefix : prefix + '.';
  }

  [[nodiscard]] Collection collect(const Stored* stored) const {
    detail::NamedTensors all = tensors_;
    for (const auto& [prefix, module] : modules_) {
      for (const auto& list : {module->named_parameters(), module->named_buffers()}) {
        for (const auto& item : list) all.emplace_back(prefix + item.key(), item.value());
      }
    }
    if (stored != nullptr) {
      // The names that the checkpoint has go first, since a tied weight takes the first of its
      // names.
      detail::NamedTensors known = all;
      std::erase_if(known, [&](const auto& each) { return !stored->contains(each.first); });
      all.insert(all.begin(), known.begin(), known.end());
    }
    Collection found;
    found.stored = stored;
    found.pieces = detail::TensorShards(stored);
    std::unordered_set<std::string> taken;
    for (const auto& [name, tensor] : all) {
      if (!found.names.emplace(tensor.unsafeGetTensorImpl(), name).second) continue;
      if (!taken.insert(name).second) throw Error("StateDict: two tensors are named " + name);
      found.pieces.add(name, tensor, tensor);
      found.groups.add(tensor);
    }
    for (const auto& [prefix, optimizer] : optimizers_)
      collect_optimizer(prefix, *optimizer, found);
    return found;
  }

  static void collect_optimizer(const std::string& prefix, Optimizer& optimizer,
                                Collection& found) {
    std::unordered_map<const void*, const detail::ShardedParameter*> by_slice;
    if (const auto* sharded = dynamic_cast<const detail::ShardedOptimizerBase*>(&optimizer)) {
      sharded->sharded_reducer().refresh_slices();
      for (const detail::ShardedParameter& each : sharded->sharded_reducer().parameters())
        by_slice[each.slice.unsafeGetTensorImpl()] = &each;
    }
    collect_kind(prefix, optimizer, found);
    std::unordered_set<const void*> seen;
    for (auto& group : optimizer.param_groups()) {
      double& rate = found.rates.emplace_back(&group.options(), group.options().get_lr()).second;
      for (const at::Tensor& slice : group.params()) {
        if (!seen.insert(slice.unsafeGetTensorImpl()).second) continue;
        const detail::ShardedParameter* sharded = by_slice[slice.unsafeGetTensorImpl()];
        const at::Tensor& parameter = sharded != nullptr ? sharded->parameter : slice;
        const auto name = found.names.find(parameter.unsafeGetTensorImpl());
        if (name == found.names.end()) {
          throw Error(c10::str("StateDict: an optimiser has a parameter of shape ",
                               parameter.sizes(), " that has no name; add its module too"));
        }
        // Replicas in a tensor-parallel group may differ by rounding, so only the first is saved.
        if (found.stored == nullptr && !found.groups.holds_first_copy(parameter)) continue;
        const std::string base = prefix + name->second + '.';
        // Each parameter has the rate, so that the groups may come in another order.
        if (found.stored == nullptr || slice.is_same(group.params()[0]))
          found.pieces.add(base + "lr", Buffer(&rate, 1));
        if (sharded != nullptr && sharded->has_master()) {
          const bool lacks_master =
              found.stored != nullptr && !found.stored->contains(base + "master");
          found.pieces.add(lacks_master ? name->second : base + "master", slice, parameter,
                           sharded);
        }
        collect_state(base, optimizer, group.options(), slice, sharded, found);
      }
    }
  }

  // The kind is the name of an empty tensor.
  static void collect_kind(const std::string& prefix, const Optimizer& optimizer,
                           Collection& found) {
    const std::string start = prefix + "kind.";
    const std::string name = c10::str(start, detail::kind_of(optimizer));
    if (found.stored != nullptr && !found.stored->contains(name)) {
      const auto other = found.stored->lower_bound(start);
      if (other != found.stored->end() && other->first.starts_with(start)) {
        throw Error(c10::str("the checkpoint has the state of ", other->first.substr(start.size()),
                             ", not of ", detail::kind_of(optimizer), "; load the module alone"));
      }
    }
    const at::Tensor none = at::empty({0}, at::kByte);
    found.pieces.add(name, none, none);
  }

  // Without `sharded`, the slice is the parameter itself.
  static void collect_state(const std::string& base, Optimizer& optimizer,
                            const torch::optim::OptimizerOptions& options, const at::Tensor& slice,
                            const detail::ShardedParameter* sharded, Collection& found) {
    const at::Tensor& parameter = sharded != nullptr ? sharded->parameter : slice;
    found.states.push_back({&optimizer, slice, {optimizer, slice}});
    detail::StateFields& state = found.states.back().fields;
    if (found.stored != nullptr) {
      state.exists = state.is_needed || found.stored->contains(base + state.fields[0].name);
      for (const auto& field : state.fields) {
        if (!state.exists || !detail::uses_field(options, field.name)) {
          field.tensor->reset();
        } else if (!field.tensor->defined()) {
          *field.tensor = at::empty_like(slice);
        }
      }
    }
    if (!state.exists) return;
    if (state.step != nullptr) found.pieces.add(base + "step", Buffer(state.step, 1));
    for (const auto& field : state.fields) {
      if (field.tensor->defined())
        found.pieces.add(base + field.name, *field.tensor, parameter, sharded);
    }
  }

  void load(const std::filesystem::path& folder, const Communicator& comm,
            const CallOptions& options) const {
    const at::NoGradGuard no_grad;
    const Stored stored = list_sharded(folder, comm, options);
    Collection found = collect(&stored);
    found.pieces.await_devices();
    load_sharded(folder, found.pieces.all(), comm, options);
    found.pieces.write_back_all();
    for (const auto& [group, rate] : found.rates) group->set_lr(rate);
    for (auto& [optimizer, slice, fields] : found.states) {
      if (fields.exists) {
        optimizer->state()[slice.unsafeGetTensorImpl()] = std::move(fields.state);
      } else {
        optimizer->state().erase(slice.unsafeGetTensorImpl());
      }
    }
  }

  std::vector<std::pair<std::string, std::shared_ptr<torch::nn::Module>>> modules_;
  std::vector<std::pair<std::string, Optimizer*>> optimizers_;
  detail::NamedTensors tensors_;
  Collection saved_;
};

template <std::same_as<StateDict> State>
void load_sharded(const std::filesystem::path& folder, const State& state, const Communicator& comm,
                  const CallOptions& options) {
  state.load(folder, comm, options);
}

/// Collective. Saves `state.shards()`.
inline void save_sharded(const std::filesystem::path& folder, StateDict& state,
                         const Communicator& comm = world(), const CallOptions& options = {}) {
  save_sharded(folder, state.shards(), comm, options);
}

}  // namespace cohort
