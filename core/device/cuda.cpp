#include "device/cuda.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>

#include "cohort/error.hpp"
#include "plugin/folders.hpp"
#include "plugin/shared_object.hpp"

namespace cohort::detail {
namespace {

const cohort_accelerator* load_cuda_module() {
  const std::string path = library_folder() / "libcohort-cuda.so";
  if (!std::filesystem::exists(path)) {
    throw Error(
        fmt::format("GPU memory needs {}, which is missing; it is built where CMake finds "
                    "the CUDA Toolkit",
                    path));
  }
  void* entry = ::dlsym(open_shared_object(path, "the CUDA module"), "cohort_cuda_accelerator");
  const cohort_accelerator* table =
      entry != nullptr ? reinterpret_cast<const cohort_accelerator* (*)()>(entry)() : nullptr;
  if (table == nullptr || table->size < sizeof *table) {
    throw Error(fmt::format("{} is from an older release of cohort", path));
  }
  return table;
}

}  // namespace

const cohort_accelerator& cuda_accelerator() {
  static const cohort_accelerator* const table = load_cuda_module();
  return *table;
}

bool cuda_has_started() {
  // Asking the driver finds every runtime, also one that is linked statically.
  void* driver = ::dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  if (driver == nullptr) return false;
  const auto get_context = reinterpret_cast<int (*)(void**)>(::dlsym(driver, "cuCtxGetCurrent"));
  void* context = nullptr;
  const bool started = get_context != nullptr && get_context(&context) == 0;
  ::dlclose(driver);
  return started;
}

}  // namespace cohort::detail
