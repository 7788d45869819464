// The reductions of a backend such as "shm+gloo". A node first reduces its own ranks' data, and its
// carriers then take a slice of the result each across the network.
#pragma once

#include <optional>
#include <vector>

#include "host/owner_reduction.hpp"
#include "scope/hierarchy_parts.hpp"

namespace cohort::detail {

/// The only average that it takes is that of float16, and only if the rails have COHORT_EXCHANGE.
/// Core derives the other averages from sums.
class HierarchyReductions {
 public:
  HierarchyReductions(HierarchyParts& parts, Scratch& scratch);

  void all_reduce(const Call& call);
  void reduce(const Call& call);
  void reduce_scatter(const Call& call);

 private:
  Buffer slice_for_rails(const Buffer& whole);
  void reduce_in_node(const Call& cause, const ConstBuffer& in, const Buffer& whole,
                      const Buffer& carried, Counts carried_counts);
  void reduce_on_rail(const Call& cause, const Request& request);
  void scale_node_sum(const Call& cause, const ConstBuffer& in, const Buffer& out);
  void average_node_sums(std::span<const void* const> sums, const Buffer& out);

  HierarchyParts& parts_;
  Scratch& scratch_;
  Scratch widened_;
  std::vector<std::size_t> slice_counts_;
  /// Whether each node can send its own average, and the result is the plain average of those.
  bool averages_by_node_;
  std::optional<OwnerReduction> rail_owners_;
};

}  // namespace cohort::detail
