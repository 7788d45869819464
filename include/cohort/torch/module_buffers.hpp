// Copies a module's buffers from one rank to the others, in each step of training. Not public.
//
// The module may replace, add or resize buffers between steps. Each rank notices that by itself, so
// the ranks compare their lists only after one of them has.
#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "cohort/torch/list_broadcast.hpp"
#include "cohort/torch/reducer_options.hpp"

namespace cohort::detail {

class ModuleBuffers {
 public:
  // No buffers, and so no calls.
  ModuleBuffers() = default;

  // Those of a module that are not ignored. The ranks have compared `agreed`.
  static ModuleBuffers of(const std::shared_ptr<torch::nn::Module>& module,
                          const ReplicatedTensors& agreed) {
    ModuleBuffers buffers;
    if (agreed.buffers.empty()) return buffers;
    buffers.list_ = [module, ignored = agreed.ignored] {
      return ignored.removed_from(module->named_buffers().pairs());
    };
    buffers.agreed_ = std::vector<Entry>(agreed.buffers.begin(), agreed.buffers.end());
    return buffers;
  }

  // Lists the buffers for the next `broadcast`. Returns whether they differ from the list that the
  // ranks last compared. Throws `Error` for one that cannot be sent.
  bool refresh() {
    if (!list_) return false;
    buffers_ = list_();
    common_device(buffers_);
    // Writing through variable_data leaves the version counter alone, so a graph that has saved a
    // buffer can still run backward.
    for (auto& [name, buffer] : buffers_) buffer = buffer.variable_data();
    return !std::ranges::equal(agreed_, buffers_, &Entry::describes);
  }

  // Collective. `has_changed` says that `refresh` has returned true on some rank.
  void broadcast(int root, bool has_changed, const Communicator& comm, const CallOptions& call) {
    if (!list_) return;
    const NamedTensors buffers = std::exchange(buffers_, {});
    if (has_changed) {
      require_same_list(buffers, comm, call);
      agreed_ = std::vector<Entry>(buffers.begin(), buffers.end());
    }
    broadcast_list(buffers, "a module's buffers", root, comm, call);
  }

 private:
  // What `require_same_list` compares of one buffer.
  struct Entry {
    explicit Entry(const NamedTensors::value_type& buffer)
        : name(buffer.first),
          count(buffer.second.numel()),
          type(buffer.second.scalar_type()),
          is_on_cpu(buffer.second.is_cpu()) {}

    [[nodiscard]] bool describes(const NamedTensors::value_type& buffer) const {
      return name == buffer.first && count == buffer.second.numel() &&
             type == buffer.second.scalar_type() && is_on_cpu == buffer.second.is_cpu();
    }

    std::string name;
    std::int64_t count;
    at::ScalarType type;
    bool is_on_cpu;
  };

  std::function<NamedTensors()> list_;  // Returns the buffers as they are at the time.
  std::vector<Entry> agreed_;
  NamedTensors buffers_;
};

}  // namespace cohort::detail
