// The instances that a backend such as "shm+gloo" is made of, and which ranks each of them joins.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cohort/host.hpp"
#include "device/host_companion.hpp"
#include "host/host_executor.hpp"
#include "plugin/instance.hpp"

namespace cohort::detail {

/// An instance of one of the two backends on some of the ranks. Its calls need no queue and no
/// signature check, since they are steps of a call that has had both: their `cause`.
class HierarchyPart {
 public:
  /// Collective among `ranks`, which are ranks of `whole`.
  HierarchyPart(const BackendInstance& whole, const Backend& backend, const std::string& name,
                std::vector<int> ranks, const HierarchyPart* parent, std::vector<int> parent_ranks);

  void run(const Call& cause, Request request);
  void broadcast(const Call& cause, const Buffer& data, int root);
  /// Runs a gather, scatter or all_to_all as it is, on a part that has all ranks.
  void forward(const Call& call);
  /// Runs a small exchange whose only peer is this part's rank `peer`, as sends and receives.
  void exchange_by_transfers(const Call& call, int peer) const;

  [[nodiscard]] const BackendInstance& instance() const { return instance_; }
  [[nodiscard]] const Transport& transport() const {
    return companion_ ? companion_->instance() : instance_;
  }

 private:
  BackendInstance instance_;
  std::optional<HostCompanion> companion_;
  std::optional<HostExecutor> executor_;
};

/// There are three kinds of parts: one among all ranks, one inside each node, and the rails between
/// the nodes. Rail i joins local rank i of every node, which is called the rail's carrier there.
/// There are no more rails than the smallest node has ranks, so nodes may differ in size.
class HierarchyParts {
 public:
  /// Collective. A group gives its parent's parts, and each member's rank in the parent.
  HierarchyParts(const BackendInstance& whole, const HierarchyParts* parent,
                 std::vector<int> parent_ranks);

  [[nodiscard]] HierarchyPart& all() { return *all_; }
  [[nodiscard]] const HierarchyPart& all() const { return *all_; }
  [[nodiscard]] HierarchyPart& node() { return *node_; }
  /// Only for a carrier.
  [[nodiscard]] HierarchyPart& rail() { return *rail_; }

  [[nodiscard]] const Topology& topology() const { return topology_; }
  /// The ranks of each node, by local rank.
  [[nodiscard]] const std::vector<std::vector<int>>& by_node() const { return by_node_; }
  [[nodiscard]] int own_node() const { return topology_.nodes[topology_.rank]; }
  [[nodiscard]] int local_rank_of(int rank) const;

  [[nodiscard]] int rail_count() const { return rail_count_; }
  /// How many of the rails are worth using for so much data.
  [[nodiscard]] int rails_for(std::size_t bytes) const;

 private:
  const Topology& topology_;
  std::vector<std::vector<int>> by_node_;
  int rail_count_;
  std::optional<HierarchyPart> all_;
  std::optional<HierarchyPart> node_;
  std::optional<HierarchyPart> rail_;
};

}  // namespace cohort::detail
