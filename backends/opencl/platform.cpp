// Reads the loader's registry of drivers, and asks the drivers for their devices.
#include "backends/opencl/platform.hpp"

#include <CL/cl_ext.h>
#include <dlfcn.h>

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <filesystem>

#include "backends/opencl/handles.hpp"
#include "backends/opencl/signals.hpp"

namespace cohort::opencl {
namespace {

namespace fs = std::filesystem;

constexpr const char* install_a_driver =
    "install the device's OpenCL driver, or PoCL for the CPU (Debian's pocl-opencl-icd)";

const char* variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr && *value != '\0' ? value : nullptr;
}

bool lists_a_driver(const fs::path& folder) {
  std::error_code ignored;
  return std::any_of(fs::directory_iterator(folder, ignored), fs::directory_iterator(),
                     [](const auto& entry) { return entry.path().extension() == ".icd"; });
}

// A loader that is installed under a prefix, as conda's is, has its registry there.
fs::path registry_beside_loader() {
  Dl_info loader{};
  if (::dladdr(reinterpret_cast<void*>(&clGetPlatformIDs), &loader) == 0) return {};
  return fs::path(loader.dli_fname).parent_path() / "../etc/OpenCL/vendors";
}

std::vector<cl_platform_id> all_platforms() {
  cl_uint count = 0;
  const cl_int code = clGetPlatformIDs(0, nullptr, &count);
  if (code == CL_PLATFORM_NOT_FOUND_KHR || (code == CL_SUCCESS && count == 0)) {
    throw std::runtime_error(std::string("there is no OpenCL platform; ") + install_a_driver);
  }
  check(code, "clGetPlatformIDs");
  std::vector<cl_platform_id> platforms(count);
  check(clGetPlatformIDs(count, platforms.data(), nullptr), "clGetPlatformIDs");
  return platforms;
}

std::string name_of_platform(cl_platform_id platform) {
  std::size_t size = 0;
  check(clGetPlatformInfo(platform, CL_PLATFORM_NAME, 0, nullptr, &size), "clGetPlatformInfo");
  std::vector<char> name(size + 1);
  check(clGetPlatformInfo(platform, CL_PLATFORM_NAME, size, name.data(), nullptr),
        "clGetPlatformInfo");
  return name.data();
}

// A device from before OpenCL 2.0 refuses the question.
bool lacks_shared_memory(cl_device_id device) {
  cl_device_svm_capabilities kinds = 0;
  return clGetDeviceInfo(device, CL_DEVICE_SVM_CAPABILITIES, sizeof kinds, &kinds, nullptr) !=
             CL_SUCCESS ||
         (kinds & CL_DEVICE_SVM_COARSE_GRAIN_BUFFER) == 0;
}

// A platform whose driver fails has none, so that it does not hide the other platforms.
std::vector<cl_device_id> devices_of(cl_platform_id platform) {
  cl_uint count = 0;
  if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, 0, nullptr, &count) != CL_SUCCESS) return {};
  std::vector<cl_device_id> devices(count);
  if (clGetDeviceIDs(platform, CL_DEVICE_TYPE_ALL, count, devices.data(), nullptr) != CL_SUCCESS)
    return {};
  return devices;
}

}  // namespace

bool Platform::is_called(const std::string& part) const {
  const auto lower = [](unsigned char letter) { return std::tolower(letter); };
  return part.empty() || !std::ranges::search(name, part, {}, lower, lower).empty();
}

void require_registered_driver() {
  if (variable("OCL_ICD_FILENAMES") != nullptr) return;
  const char* chosen = variable("OCL_ICD_VENDORS");
  // This variable may also name a single driver.
  if (std::error_code ignored; chosen != nullptr && !fs::is_directory(chosen, ignored)) return;
  if (chosen == nullptr) chosen = variable("OPENCL_VENDOR_PATH");
  const std::string folder = chosen != nullptr ? chosen : "/etc/OpenCL/vendors";
  if (lists_a_driver(folder)) return;
  if (chosen == nullptr && lists_a_driver(registry_beside_loader())) return;
  throw std::runtime_error("no OpenCL driver is registered in " + folder + "; " + install_a_driver);
}

Platform find_platform(const std::optional<std::string>& wanted) {
  const BlockedSignals blocked;
  const KeptHandlers kept;
  std::string passed_over;
  for (cl_platform_id id : all_platforms()) {
    Platform platform{id, name_of_platform(id), {}};
    std::string reason = "has another name";
    if (platform.is_called(wanted.value_or(""))) {
      platform.devices = devices_of(id);
      reason = platform.devices.empty() ? "has no device" : "has no device with SVM";
      std::erase_if(platform.devices, lacks_shared_memory);
      if (!platform.devices.empty()) return platform;
    }
    passed_over += (passed_over.empty() ? "\"" : "; \"") + platform.name + "\" " + reason;
  }
  throw std::runtime_error(
      "found no OpenCL platform with shared virtual memory (SVM)" +
      (wanted ? " whose name contains \"" + *wanted + "\", the setting opencl_platform" : "") +
      ": " + passed_over);
}

}  // namespace cohort::opencl
