// Records which parameters are pieces of a larger one, as those of tensor-parallel layers are. Not
// public. Checkpoints, the norm of the gradients and data parallelism all need to know, and some of
// them see only tensors, so the record is looked up by the tensor.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "cohort/communicator.hpp"

namespace cohort::detail {

// Its visibility lets all libraries of a program share the registry.
struct [[gnu::visibility("default")]] CutRegistry {
  static CutRegistry& get() {
    static auto* const instance = new CutRegistry;
    return *instance;
  }

  std::mutex mutex;
  std::unordered_map<const void*, std::weak_ptr<const void>> cuts;
};

// Which part of one dimension of the whole tensor this rank holds. The dimension consists of equal
// blocks, such as a query, a key and a value, and the rank has the same stretch of each.
struct CutRange {
  std::int64_t blocks = 1;
  std::int64_t block_length = 0;
  std::int64_t first = 0;
  std::int64_t length = 0;

  [[nodiscard]] std::int64_t whole_length() const { return blocks * block_length; }

  // A view of this rank's stretches, with `dim` split into the blocks and the stretch.
  [[nodiscard]] at::Tensor stretches_of(const at::Tensor& whole, std::int64_t dim) const {
    return whole.unflatten(dim, {blocks, block_length}).narrow(dim + 1, first, length);
  }
};

struct ParameterCut {
  at::Tensor parameter;
  Communicator comm;  // The ranks that share the whole tensor.
  std::int64_t dim;
  CutRange range;

  // `of` finds the cut for as long as the result lives.
  static std::shared_ptr<const ParameterCut> record(ParameterCut given) {
    auto cut = std::make_shared<const ParameterCut>(std::move(given));
    CutRegistry& registry = CutRegistry::get();
    const std::lock_guard lock(registry.mutex);
    std::erase_if(registry.cuts, [](const auto& entry) { return entry.second.expired(); });
    registry.cuts[cut->parameter.unsafeGetTensorImpl()] = cut;
    return cut;
  }

  // Null for a tensor that is whole.
  static std::shared_ptr<const ParameterCut> of(const at::Tensor& tensor) {
    CutRegistry& registry = CutRegistry::get();
    const std::lock_guard lock(registry.mutex);
    const auto found = registry.cuts.find(tensor.unsafeGetTensorImpl());
    if (found == registry.cuts.end()) return nullptr;
    return std::static_pointer_cast<const ParameterCut>(found->second.lock());
  }

  [[nodiscard]] bool has_ranks_of(const Communicator& other) const {
    bool is_same = comm.get_world_size() == other.get_world_size();
    for (int rank = 0; is_same && rank < comm.get_world_size(); ++rank)
      is_same = comm.to_world_rank(rank) == other.to_world_rank(rank);
    return is_same;
  }

  [[nodiscard]] std::string describe() const {
    return c10::str(" (piece ", comm.get_rank(), " of a tensor-parallel layer, whose replicas are ",
                    "only the ranks with that piece)");
  }
};

// The groups over which any of a model's parameters are cut. Along each, the other parameters are
// replicated.
class CutGroups {
 public:
  void add(const at::Tensor& parameter) {
    const std::shared_ptr<const ParameterCut> cut = ParameterCut::of(parameter);
    const auto is_known = [&](const Communicator& group) { return cut->has_ranks_of(group); };
    if (cut != nullptr && std::ranges::none_of(groups_, is_known)) groups_.push_back(cut->comm);
  }

  [[nodiscard]] const std::vector<Communicator>& all() const { return groups_; }

  // Whether this rank is the first of those that hold the same piece along these groups.
  [[nodiscard]] bool holds_first_copy(const at::Tensor& parameter) const {
    const std::shared_ptr<const ParameterCut> cut = ParameterCut::of(parameter);
    return std::ranges::all_of(groups_, [&](const Communicator& group) {
      return group.is_main_process() || (cut != nullptr && cut->has_ranks_of(group));
    });
  }

 private:
  std::vector<Communicator> groups_;
};

}  // namespace cohort::detail
