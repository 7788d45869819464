// An OpenCL driver that only describes itself: one platform, whose one device is of OpenCL 1.2 and
// so has no shared virtual memory.
#include <CL/cl_icd.h>

#include <cstring>
#include <string_view>

namespace {

// The loader expects every handle to start with the driver's table.
struct Handle {
  const cl_icd_dispatch* table;
};

Handle* handle();

cl_int platform_ids(cl_uint capacity, cl_platform_id* platforms, cl_uint* count) {
  if (capacity != 0) platforms[0] = reinterpret_cast<cl_platform_id>(handle());
  if (count != nullptr) *count = 1;
  return CL_SUCCESS;
}

cl_int platform_info(cl_platform_id /*platform*/, cl_platform_info name, std::size_t capacity,
                     void* value, std::size_t* size) {
  const char* text = name == CL_PLATFORM_EXTENSIONS ? "cl_khr_icd"
                     : name == CL_PLATFORM_VERSION  ? "OpenCL 1.2 "
                                                    : "Elderly";
  const std::size_t bytes = std::strlen(text) + 1;
  if (value != nullptr && capacity < bytes) return CL_INVALID_VALUE;
  if (value != nullptr) std::memcpy(value, text, bytes);
  if (size != nullptr) *size = bytes;
  return CL_SUCCESS;
}

// It has a GPU, so the loader lists it ahead of PoCL.
cl_int device_ids(cl_platform_id /*platform*/, cl_device_type type, cl_uint capacity,
                  cl_device_id* devices, cl_uint* count) {
  if ((type & CL_DEVICE_TYPE_GPU) == 0) return CL_DEVICE_NOT_FOUND;
  if (capacity != 0) devices[0] = reinterpret_cast<cl_device_id>(handle());
  if (count != nullptr) *count = 1;
  return CL_SUCCESS;
}

cl_int device_info(cl_device_id /*device*/, cl_device_info /*name*/, std::size_t /*capacity*/,
                   void* /*value*/, std::size_t* /*size*/) {
  return CL_INVALID_VALUE;
}

Handle* handle() {
  static cl_icd_dispatch table{};
  table.clGetPlatformInfo = platform_info;
  table.clGetDeviceIDs = device_ids;
  table.clGetDeviceInfo = device_info;
  static Handle only{&table};
  return &only;
}

}  // namespace

extern "C" [[gnu::visibility("default")]] void* clGetExtensionFunctionAddress(
    const char* func_name) {
  const std::string_view name = func_name;
  if (name == "clIcdGetPlatformIDsKHR") return reinterpret_cast<void*>(platform_ids);
  return name == "clGetPlatformInfo" ? reinterpret_cast<void*>(platform_info) : nullptr;
}
