#include "device/gpu.hpp"

#include <dlfcn.h>
#include <fmt/format.h>

#include <filesystem>
#include <thread>

#include "cohort/error.hpp"
#include "device/module.h"
#include "plugin/folders.hpp"
#include "plugin/shared_object.hpp"

namespace cohort::detail {
namespace {

const cohort_cuda* load_module() {
  const std::string path = library_folder() / "libcohort-cuda.so";
  if (!std::filesystem::exists(path)) {
    throw Error(
        fmt::format("GPU memory needs {}, which is missing; it is built where CMake finds "
                    "the CUDA Toolkit",
                    path));
  }
  void* entry = ::dlsym(open_shared_object(path, "the CUDA module"), "cohort_cuda_entry");
  if (entry == nullptr) throw Error(fmt::format("cannot load {}: {}", path, ::dlerror()));
  const cohort_cuda* table = reinterpret_cast<decltype(&cohort_cuda_entry)>(entry)();
  if (table->release != COHORT_CUDA_RELEASE) {
    throw Error(fmt::format("{} is from another release of cohort", path));
  }
  return table;
}

const cohort_cuda& module() {
  static const cohort_cuda* const table = load_module();
  return *table;
}

template <class Function, class... Args>
int call(Function function, Args... args) {
  cohort_text error;
  const int status = function(args..., &error);
  if (status == COHORT_PLUGIN_FAILED) throw Error(error.text);
  return status;
}

}  // namespace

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

void Gpu::Destroy::operator()(void* handle) const noexcept { module().destroy(resource, handle); }

Gpu::Gpu(int index) : cuda_(&module()), index_(index) {}

Gpu Gpu::select(int local_rank) {
  int index = 0;
  call(module().select, local_rank, &index);
  return Gpu(index);
}

Gpu::Owned Gpu::create(int resource, std::size_t bytes) const {
  void* handle = nullptr;
  call(cuda_->create, index_, resource, bytes, &handle);
  return {handle, Destroy{resource}};
}

Gpu::Owned Gpu::new_memory(std::size_t bytes) const {
  return create(COHORT_CUDA_DEVICE_MEMORY, bytes);
}
Gpu::Owned Gpu::new_pinned_memory(std::size_t bytes) const {
  return create(COHORT_CUDA_PINNED_MEMORY, bytes);
}
Gpu::Owned Gpu::new_stream() const { return create(COHORT_CUDA_STREAM, 0); }
Gpu::Owned Gpu::new_event() const { return create(COHORT_CUDA_EVENT, 0); }

void Gpu::copy(void* to, const void* from, std::size_t bytes, void* stream) const {
  if (bytes != 0) call(cuda_->copy, index_, to, from, bytes, stream);
}

void Gpu::record(const Owned& event, void* stream) const {
  call(cuda_->record, index_, event.get(), stream);
}

void Gpu::order(const Owned& event, void* stream) const {
  call(cuda_->order, index_, event.get(), stream);
}

bool Gpu::has_passed(const Owned& event) const {
  return call(cuda_->test, index_, event.get()) == COHORT_PLUGIN_OK;
}

void Gpu::synchronize(const Owned& event, void* stream) const {
  record(event, stream);
  while (!has_passed(event)) std::this_thread::yield();
}

void Gpu::check_memory(const void* data) const { call(cuda_->check_memory, index_, data); }
void Gpu::check_stream(void* stream) const { call(cuda_->check_stream, index_, stream); }

}  // namespace cohort::detail
