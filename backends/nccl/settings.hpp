// The nccl backend's own settings, which become the fields of an ncclConfig_t.
#pragma once

#include <nccl.h>

#include <optional>
#include <string>

#include "cohort/host.hpp"

namespace cohort::nccl {

/// The settings of one job. docs/nccl.md describes them.
class Settings {
 public:
  /// For `BackendFacts::settings`.
  static constexpr const char* names =
      "nccl_min_ctas nccl_max_ctas nccl_cga_cluster_size nccl_net nccl_split_share "
      "nccl_traffic_class";

  /// Collective on the world. Throws for a bad value, for a setting that this NCCL lacks, and for
  /// one that must be the same as on rank 0 and is not.
  explicit Settings(const Host& host);

  /// The configuration of a non-blocking communicator. It points into this object.
  [[nodiscard]] ncclConfig_t config() const;

  /// Whether groups use the connections of the world.
  [[nodiscard]] bool groups_share() const noexcept { return groups_share_; }

 private:
  std::optional<int> min_ctas_;
  std::optional<int> max_ctas_;
  std::optional<int> cga_cluster_size_;
  std::optional<int> traffic_class_;
  std::optional<std::string> net_;
  bool groups_share_;
};

}  // namespace cohort::nccl
