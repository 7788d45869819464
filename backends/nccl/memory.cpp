// Allocates and registers device memory with functions that NCCL 2.18 lacks.
#include "backends/nccl/memory.hpp"

#include <dlfcn.h>

#include <optional>
#include <vector>

#include "backends/cuda/runtime.hpp"

namespace cohort::nccl {
namespace {

struct MemoryFunctions {
  ncclResult_t (*allocate)(void**, std::size_t) = nullptr;
  ncclResult_t (*free)(void*) = nullptr;
  ncclResult_t (*add)(ncclComm_t, void*, std::size_t, void**) = nullptr;
  ncclResult_t (*remove)(ncclComm_t, void*) = nullptr;
};

template <class Function>
bool look_up(const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(::dlsym(RTLD_DEFAULT, name));
  return function != nullptr;
}

std::optional<MemoryFunctions> find_memory_functions() {
  MemoryFunctions found;
  const bool has_all =
      loaded_version() >= NCCL_VERSION(2, 19, 0) && look_up("ncclMemAlloc", found.allocate) &&
      look_up("ncclMemFree", found.free) && look_up("ncclCommRegister", found.add) &&
      look_up("ncclCommDeregister", found.remove);
  return has_all ? std::optional(found) : std::nullopt;
}

// Waits for all work on the GPU, as cudaFree does and ncclMemFree does not. cudaDeviceSynchronize
// would break a graph capture in any mode, so it is only the last resort.
void wait_for_gpu() noexcept {
  void* block = nullptr;
  if (cudaMalloc(&block, std::size_t{2} << 20U) == cudaSuccess) {
    static_cast<void>(cudaFree(block));
  } else {
    static_cast<void>(cudaGetLastError());
    static_cast<void>(cudaDeviceSynchronize());
  }
}

// Runs `release` on any thread, with the GPU current and without breaking a graph capture.
template <class Release>
void release_on(int device, const Release& release) noexcept {
  const cuda::RelaxedCapture relaxed;
  // This fails while the process exits, when the memory goes with the context.
  if (cudaSetDevice(device) == cudaSuccess) static_cast<void>(release());
}

std::shared_ptr<void> allocate_plain(int device, std::size_t bytes) {
  void* data = nullptr;
  cuda::check(cudaMalloc(&data, bytes), "cudaMalloc");
  return {data, [device](void* block) { release_on(device, [&] { return cudaFree(block); }); }};
}

std::shared_ptr<void> allocate_with_nccl(const MemoryFunctions& nccl, int device,
                                         std::size_t bytes) {
  void* data = nullptr;
  check(nccl.allocate(&data, bytes), "ncclMemAlloc");
  return {data, [device, free = nccl.free](void* block) {
            release_on(device, [&] { return free(block); });
          }};
}

}  // namespace

// The application and the communicator both own registered memory. If the application lets go while
// the communicator is being destroyed or aborted, the memory is freed once that is done.
std::shared_ptr<void> allocate_registered(const Membership& membership, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const int device = membership.family->device();
  const cuda::RelaxedCapture relaxed;
  cuda::use_device(device);
  const std::optional<MemoryFunctions> nccl = find_memory_functions();
  if (!nccl) return allocate_plain(device, bytes);

  std::shared_ptr<void> memory = allocate_with_nccl(*nccl, device, bytes);
  void* registration = nullptr;  // It stays null if NCCL has no use for one.
  membership.family->if_open(*membership.comm, [&](ncclComm_t comm) {
    check(nccl->add(comm, memory.get(), bytes, &registration), "ncclCommRegister");
    if (registration != nullptr) membership.comm->registered.push_back(memory);
  });
  void* const data = memory.get();
  return {data, [membership, memory, registration, remove = nccl->remove](void* /*data*/) mutable {
            release_on(membership.family->device(), [&] {
              wait_for_gpu();
              if (registration == nullptr) return;
              membership.family->if_open(*membership.comm, [&](ncclComm_t comm) {
                if (remove(comm, registration) == ncclSuccess)
                  std::erase(membership.comm->registered, memory);
              });
            });
            memory.reset();
          }};
}

}  // namespace cohort::nccl
