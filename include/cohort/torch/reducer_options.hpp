// The options of `auto_model` and `auto_optim`, and the code that selects tensors by them.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <utility>
#include <vector>

#include "cohort/gradient_sync.hpp"
#include "cohort/torch/parameter_cut.hpp"
#include "cohort/torch/tensors.hpp"

namespace cohort {

/// How `auto_model` and `auto_optim` combine gradients. Every rank passes the same options.
///
/// A name in `ignore` or `sparse` is that of a tensor, such as "head.weight", or that of a module,
/// which selects all of its tensors. `auto_optim` calls the optimiser's parameters "#0", "#1" and
/// so on. A name that matches nothing on any rank is an `Error`.
struct ReducerOptions {
  Combine combine = Combine::average;  ///< `adasum` needs CPU tensors.
  Compression compression = Compression::none;
  int passes_per_step = 1;  ///< Only the last of so many backward passes communicates.

  /// Lets ranks skip parameters. Without it, a parameter that has no gradient is an `Error`.
  bool find_unused = true;
  std::optional<std::size_t> bucket_bytes{};  ///< As in `GradientSyncOptions`.

  /// Whether one rank's buffers are copied to the others, at the start and with each exchange.
  bool broadcast_buffers = true;

  /// Whether `grad()` views a bucket, which the next step overwrites. If not, each gradient has its
  /// own memory, at the cost of that memory and one more copy.
  bool gradient_as_bucket_view = true;

  /// Parameters and buffers to leave alone: they are never copied, combined or compared.
  std::vector<std::string> ignore{};

  /// Parameters whose gradients are sent as their non-zero rows and stay sparse, such as that of an
  /// `Embedding` with `sparse(true)`. They are not compressed, and `adasum` refuses them.
  std::vector<std::string> sparse{};

  friend bool operator==(const ReducerOptions&, const ReducerOptions&) = default;
};

namespace detail {

// The tensors that one list of names, `ignore` or `sparse`, selects.
class TensorSelection {
 public:
  // Collective. A tensor with several names, such as a tied weight, is selected if any of them is.
  // Throws `Error` on every rank for a name that matches nothing on any rank.
  TensorSelection(std::string_view option, std::vector<std::string> names,
                  const NamedTensors& tensors, const Communicator& comm, const CallOptions& call)
      : names_(std::move(names)) {
    std::vector<std::string> matched;
    std::vector<std::string> unmatched;
    for (const std::string& name : names_) {
      bool found = false;
      for (const auto& [full_name, tensor] : tensors) {
        if (!matches(name, full_name)) continue;
        tensors_.emplace(tensor.unsafeGetTensorImpl(), tensor);
        found = true;
      }
      (found ? matched : unmatched).push_back(name);
    }
    std::unordered_set<std::string> known;
    for (const auto& list : comm.all_gather_value(matched, call)) {
      known.insert(list.begin(), list.end());
    }
    for (const auto& list : comm.all_gather_value(unmatched, call)) {
      for (const std::string& name : list) {
        if (known.contains(name)) continue;
        throw Error(c10::str("the option ", option, " names \"", name, "\", which matches nothing",
                             tensors.empty() ? "" : "; the first tensor is " + tensors[0].first));
      }
    }
  }

  [[nodiscard]] bool contains(const at::Tensor& tensor) const {
    return tensors_.contains(tensor.unsafeGetTensorImpl());
  }

  void reset_gradients() const {
    for (const auto& entry : tensors_) {
      if (entry.second.requires_grad()) entry.second.mutable_grad().reset();
    }
  }

  // Those of `tensors` that are not selected, each once and under its first name.
  [[nodiscard]] NamedTensors removed_from(NamedTensors tensors) const {
    std::unordered_set<const void*> seen;
    std::erase_if(tensors, [&](const auto& entry) {
      const auto is_named = [&](const std::string& name) { return matches(name, entry.first); };
      return contains(entry.second) || std::ranges::any_of(names_, is_named) ||
             !seen.insert(entry.second.unsafeGetTensorImpl()).second;
    });
    return tensors;
  }

 private:
  static bool matches(std::string_view name, std::string_view full_name) {
    return full_name.starts_with(name) &&
           (full_name.size() == name.size() || full_name[name.size()] == '.');
  }

  std::vector<std::string> names_;
  std::unordered_map<const void*, at::Tensor> tensors_;
};

// A model's tensors, sorted by the options into those that the ranks keep equal and those that they
// ignore.
struct ReplicatedTensors {
  // Collective. Throws `MismatchError` unless the ranks agree on the options and on each tensor,
  // and `Error` for a tensor that cannot be sent. Both name the tensor.
  ReplicatedTensors(std::string_view caller, const NamedTensors& all_parameters,
                    const NamedTensors& all_buffers, const ReducerOptions& options,
                    const Communicator& comm, const CallOptions& call)
      : ignored("ignore", options.ignore, concatenate(all_parameters, all_buffers), comm, call),
        sparse("sparse", options.sparse, all_parameters, comm, call),
        parameters(ignored.removed_from(all_parameters)),
        buffers(options.broadcast_buffers ? ignored.removed_from(all_buffers) : NamedTensors()) {
    const auto flag = [](const char* name, bool value) {
      return c10::str(name, value ? " = true" : " = false");
    };
    std::vector<std::string> items{c10::str("passes_per_step = ", options.passes_per_step),
                                   flag("find_unused", options.find_unused),
                                   flag("broadcast_buffers", options.broadcast_buffers)};
    for (const auto& [name, tensor] : parameters) {
      items.push_back(c10::str(tensor.requires_grad() ? "" : "frozen ", "parameter ",
                               describe(name, tensor),
                               sparse.contains(tensor) ? " with a sparse gradient" : ""));
    }
    for (const auto& [name, tensor] : buffers) items.push_back("buffer " + describe(name, tensor));
    require_agreement(comm, caller, items, call);

    for (const auto& [name, tensor] : concatenate(parameters, buffers)) {
      if (tensor.layout() != at::kStrided) {
        throw Error(c10::str(caller, " cannot copy ", name, ", which is not dense; to leave it ",
                             "alone, name it in the option ignore"));
      }
      require_dense(tensor, name);
    }
  }

  TensorSelection ignored;
  TensorSelection sparse;
  NamedTensors parameters;
  NamedTensors buffers;

 private:
  static NamedTensors concatenate(NamedTensors first, const NamedTensors& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  static std::string describe(const std::string& name, const at::Tensor& tensor) {
    // Ranks that hold different pieces of a tensor-parallel layer must not be taken for replicas.
    const std::shared_ptr<const ParameterCut> cut = ParameterCut::of(tensor);
    return c10::str(name, ' ', tensor.sizes(), " of ", tensor.toString(),
                    cut != nullptr ? cut->describe() : "");
  }
};

}  // namespace detail
}  // namespace cohort
