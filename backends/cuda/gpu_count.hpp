// Counts NVIDIA's GPUs without starting CUDA, and without its headers.
#pragma once

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <sstream>
#include <string>

namespace cohort::cuda {

/// The count where it cannot be determined. It is the largest int, so that it limits nothing.
inline constexpr int unknown_count = std::numeric_limits<int>::max();

// Loads a library and returns one of its functions, or null. The library stays loaded, because
// those of NVIDIA's driver do not support being unloaded.
template <class Function>
Function* find_function(const char* library, const char* name) {
  void* handle = ::dlopen(library, RTLD_LAZY | RTLD_LOCAL);
  return handle != nullptr ? reinterpret_cast<Function*>(::dlsym(handle, name)) : nullptr;
}

// The number of GPUs according to NVML, or `unknown_count`. Some systems have a driver but no NVML.
inline int installed_gpus() {
  constexpr const char* nvml = "libnvidia-ml.so.1";
  constexpr int driver_not_loaded = 9;
  const auto init = find_function<int()>(nvml, "nvmlInit_v2");
  const auto get_count = find_function<int(unsigned*)>(nvml, "nvmlDeviceGetCount_v2");
  const auto shutdown = find_function<int()>(nvml, "nvmlShutdown");
  if (init == nullptr || get_count == nullptr || shutdown == nullptr) return unknown_count;
  if (const int status = init(); status != 0)
    return status == driver_not_loaded ? 0 : unknown_count;
  unsigned count = 0;
  const bool counted = get_count(&count) == 0;
  shutdown();
  return counted ? static_cast<int>(count) : unknown_count;
}

// The number of GPUs that CUDA would see, or `unknown_count`. CUDA reads CUDA_VISIBLE_DEVICES up to
// its first entry that names no GPU.
inline int visible_gpus() {
  const int installed = installed_gpus();
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) return installed;
  std::istringstream list(variable);
  int count = 0;
  for (std::string entry; std::getline(list >> std::ws, entry, ','); ++count) {
    if (entry.starts_with("GPU-") || entry.starts_with("MIG-")) continue;
    int ordinal = -1;
    if (!(std::istringstream(entry) >> ordinal) || ordinal < 0 || ordinal >= installed) break;
  }
  return std::min(count, installed);
}

}  // namespace cohort::cuda
