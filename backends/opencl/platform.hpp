// Finds the OpenCL platform and the devices that the backend can use.
#pragma once

#include <CL/cl.h>

#include <optional>
#include <string>
#include <vector>

namespace cohort::opencl {

struct Platform {
  cl_platform_id id = nullptr;
  std::string name;
  std::vector<cl_device_id> devices;  ///< Those that have shared virtual memory.

  /// Whether the name contains `part`, in any case.
  [[nodiscard]] bool is_called(const std::string& part) const;
};

/// Throws unless a driver is registered with OpenCL's loader. It loads no driver: that takes tens
/// of milliseconds, and some drivers do not survive a fork once they are loaded.
void require_registered_driver();

/// Starts the drivers, and returns the first platform that has a usable device and whose name
/// contains `wanted`. Throws, with a list of what there is, if there is none.
Platform find_platform(const std::optional<std::string>& wanted);

}  // namespace cohort::opencl
