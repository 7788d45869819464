#include "backends/nccl/probe.hpp"

#include <dlfcn.h>
#include <nccl.h>

#include <algorithm>
#include <limits>
#include <sstream>

#include "backends/cuda/runtime.hpp"

namespace cohort::nccl {
namespace {

constexpr int unknown = std::numeric_limits<int>::max();

// The driver's libraries stay loaded: they do not expect to be unloaded.
template <class Function>
Function* find_function(const char* library, const char* name) {
  void* handle = ::dlopen(library, RTLD_LAZY | RTLD_LOCAL);
  return handle != nullptr ? reinterpret_cast<Function*>(::dlsym(handle, name)) : nullptr;
}

std::string library_version() {
  int code = 0;
  static_cast<void>(ncclGetVersion(&code));
  const int scale = code < NCCL_VERSION(2, 9, 0) ? 1000 : 10000;
  std::string name = "NCCL " + std::to_string(code / scale) + '.' +
                     std::to_string(code % scale / 100) + '.' + std::to_string(code % 100);
  if (code < NCCL_VERSION(2, 18, 0)) {
    throw std::runtime_error("this process has loaded " + name + ", but 2.18 or later is needed");
  }
  return name;
}

// Unlike the runtime's calls, this one works before cuInit.
void require_driver() {
  const auto get_version = find_function<int(int*)>("libcuda.so.1", "cuDriverGetVersion");
  int version = 0;
  if (get_version == nullptr || get_version(&version) != 0) throw cuda::no_driver();
  if (version / 1000 < CUDART_VERSION / 1000) throw cuda::old_driver(version);
}

// NVML counts GPUs without CUDA. Some systems have a driver but no NVML.
int installed_gpus() {
  constexpr const char* nvml = "libnvidia-ml.so.1";
  constexpr int driver_not_loaded = 9;
  const auto init = find_function<int()>(nvml, "nvmlInit_v2");
  const auto get_count = find_function<int(unsigned*)>(nvml, "nvmlDeviceGetCount_v2");
  const auto shutdown = find_function<int()>(nvml, "nvmlShutdown");
  if (init == nullptr || get_count == nullptr || shutdown == nullptr) return unknown;
  if (const int status = init(); status != 0) return status == driver_not_loaded ? 0 : unknown;
  unsigned count = 0;
  const bool counted = get_count(&count) == 0;
  shutdown();
  return counted ? static_cast<int>(count) : unknown;
}

// CUDA reads CUDA_VISIBLE_DEVICES up to its first entry that names no GPU.
int visible_gpus(int installed) {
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

}  // namespace

BackendFacts probe_machine() {
  BackendFacts facts{.version = library_version()};
  require_driver();
  const int gpus = visible_gpus(installed_gpus());
  if (gpus == 0) throw cuda::no_device();
  // Where nothing could count the GPUs, the backend must be asked for by name.
  facts.priority = gpus == unknown ? 0 : 30;
  facts.local_rank_limit = gpus;
  return facts;
}

}  // namespace cohort::nccl
