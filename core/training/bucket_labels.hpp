// Says what a GradientSync's calls are, such as "bucket 2 of step 41", in warnings and errors. It
// works that out from a call's number when asked, so the calls themselves pay nothing.
#pragma once

#include <fmt/core.h>

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "communicator/access.hpp"

namespace cohort::detail {

struct BucketLabels {
  /// Makes the labels for the calls that follow on `group`. Each step is one call for each of
  /// `buckets`, in order, and with `shares_usage` one more.
  static std::shared_ptr<BucketLabels> attach(const Communicator& group, std::size_t buckets,
                                              bool shares_usage) {
    Recorder& recorder = Access::group(group).recorder();
    auto labels = std::make_shared<BucketLabels>();
    recorder.set_subject([=, first = recorder.entered() + 1](std::uint64_t number) {
      const std::uint64_t calls_per_step = buckets + (shares_usage ? 1 : 0);
      std::uint64_t step = labels->step;
      if (number < first) return fmt::format("step {}", step);
      if (const std::int64_t bucket = labels->bucket; bucket >= 0) {
        return fmt::format("bucket {} of step {}", bucket, step);
      }
      // A call on a GPU may be of an earlier step than the host has reached.
      if (buckets != 0) step = (number - first) / calls_per_step;
      const std::uint64_t place = (number - first) % std::max<std::uint64_t>(calls_per_step, 1);
      return place < buckets ? fmt::format("bucket {} of step {}", place, step)
                             : fmt::format("the end of step {}", step);
    });
    return labels;
  }

  std::atomic<std::uint64_t> step = 0;  ///< How many have ended.
  /// Set while a bucket that takes several calls is under way, and otherwise -1.
  std::atomic<std::int64_t> bucket = -1;
};

}  // namespace cohort::detail
