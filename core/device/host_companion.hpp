// The host backend beside one instance of a stream-ordered backend. It carries that communicator's
// host buffers, signatures and envelopes, so that none of them waits for the device.
#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "plugin/instance.hpp"

namespace cohort::detail {

class HostCompanion {
 public:
  /// Collective. `parent` is the companion of the instance that `served` was made from, or null.
  HostCompanion(const BackendInstance& served, const HostCompanion* parent);

  [[nodiscard]] const BackendInstance& instance() const { return *instance_; }

  /// An instance of two ranks for the envelopes of one direction of transfers. The sender is its
  /// rank 0. The first call waits for the other end's. One thread at a time may ask for each link.
  [[nodiscard]] const BackendInstance& link(int source, int destination);

  /// Whether some instance here has COHORT_CLOSES_TOGETHER.
  [[nodiscard]] bool closes_together();

 private:
  /// What all ranks of the job have agreed on.
  struct Choice {
    Backend within_node;
    Backend across_nodes;
  };

  static std::shared_ptr<const Choice> choose(const BackendInstance& served);
  [[nodiscard]] Backend backend_for(const Topology& topology) const;
  [[nodiscard]] std::unique_ptr<BackendInstance> start(Topology topology,
                                                       const BackendInstance* parent,
                                                       std::vector<int> parent_ranks) const;

  PluginServices services_;
  std::shared_ptr<const Choice> choice_;
  std::unique_ptr<BackendInstance> instance_;
  std::mutex mutex_;  ///< Guards `links_`.
  std::map<std::pair<int, int>, std::unique_ptr<BackendInstance>> links_;
};

}  // namespace cohort::detail
