// A model for the scenarios that train: a `GradientSync` with several buckets on the GPU.
#pragma once

#include <array>
#include <cohort/cohort.hpp>
#include <cstddef>
#include <string>
#include <vector>

namespace scenarios {

inline constexpr std::array<std::size_t, 5> parameter_counts{4097, 3, 20001, 640, 7001};

class Model {
 public:
  explicit Model(bool find_unused) : sync_(parameters(), options(find_unused)) {}

  cohort::GradientSync* operator->() { return &sync_; }

 private:
  static std::vector<cohort::Parameter> parameters() {
    std::vector<cohort::Parameter> all;
    all.reserve(parameter_counts.size());
    for (const std::size_t count : parameter_counts) {
      all.push_back({"layer " + std::to_string(all.size()), count});
    }
    return all;
  }

  cohort::GradientSyncOptions options(bool find_unused) {
    const auto allocate = [this](const cohort::Communicator& comm, std::size_t count,
                                 cohort::DataType type) -> cohort::Buffer {
      return buckets_.emplace_back(comm.allocate_device(count, type));
    };
    return {.find_unused = find_unused, .bucket_bytes = 32768, .allocator = allocate};
  }

  std::vector<cohort::DeviceAllocation> buckets_;
  cohort::GradientSync sync_;
};

}  // namespace scenarios
