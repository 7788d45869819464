// Lets a stream-ordered backend, which takes only GPU memory, carry calls on host memory. Each call
// is copied to the GPU chunk by chunk, and returns when its result is back.
#pragma once

#include <memory>

#include "plugin/instance.hpp"

namespace cohort::detail {

class StagingTransport final : public Transport {
 public:
  /// Null unless the instance is stream-ordered.
  static std::unique_ptr<StagingTransport> make_if_needed(const BackendInstance& instance);

  explicit StagingTransport(const BackendInstance& instance);

  void submit(const cohort_call& call) const override;

 private:
  const BackendInstance& instance_;
};

}  // namespace cohort::detail
