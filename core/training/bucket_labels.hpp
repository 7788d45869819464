// Says what a GradientSync's calls are, such as "bucket 2 of step 41", in warnings and errors. It
// works that out from a call's number when asked, so the calls themselves pay nothing.
#pragma once

#include <fmt/format.h>

#include <array>
#include <atomic>
#include <string>

#include "health/recorder.hpp"

namespace cohort::detail {

/// One thread at a time calls its methods, while the watchdog may read the labels.
class BucketLabels {
 public:
  /// A step begins with one call for each of `buckets`, in order; pass 0 if it does not.
  BucketLabels(const Recorder& recorder, std::size_t buckets)
      : recorder_(recorder), buckets_(buckets) {}

  /// Comes before a step's first call, while the group has none queued. Repeating it does nothing.
  void begin_step() {
    if (std::exchange(is_in_step_, true)) return;
    first_calls_[steps_begun_ % first_calls_.size()] = recorder_.entered() + 1;
    ++steps_begun_;
  }
  void end_step() { is_in_step_ = false; }

  /// Names the bucket of the calls that follow, where it takes several; -1 ends that.
  void set_bucket(std::int64_t bucket) { bucket_ = bucket; }

  /// A `Recorder::Labeller`.
  [[nodiscard]] std::string describe(std::uint64_t number) const {
    const std::uint64_t begun = steps_begun_;
    // A call on a GPU may be of an earlier step than the host has reached.
    for (std::uint64_t age = 0; age < std::min<std::uint64_t>(begun, first_calls_.size()); ++age) {
      const std::uint64_t step = begun - 1 - age;
      if (number == 0) return fmt::format("step {}", step);
      const std::uint64_t first = first_calls_[step % first_calls_.size()];
      if (number < first) continue;
      const std::int64_t bucket =
          number - first < buckets_ ? static_cast<std::int64_t>(number - first) : bucket_.load();
      return bucket >= 0 ? fmt::format("bucket {} of step {}", bucket, step)
                         : fmt::format("the end of step {}", step);
    }
    return "";
  }

 private:
  const Recorder& recorder_;
  std::size_t buckets_;
  bool is_in_step_ = false;
  std::atomic<std::uint64_t> steps_begun_ = 0;
  std::array<std::atomic<std::uint64_t>, 16> first_calls_{};  // Of the latest steps.
  std::atomic<std::int64_t> bucket_ = -1;
};

}  // namespace cohort::detail
