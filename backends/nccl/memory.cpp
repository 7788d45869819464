// Allocates and registers device memory with functions that NCCL 2.18 lacks.
#include "backends/nccl/memory.hpp"

#include <dlfcn.h>

#include <optional>
#include <utility>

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

class RegisteredMemory {
 public:
  explicit RegisteredMemory(Membership membership) : membership_(std::move(membership)) {}
  RegisteredMemory(const RegisteredMemory&) = delete;
  RegisteredMemory& operator=(const RegisteredMemory&) = delete;

  ~RegisteredMemory() {
    if (data_ == nullptr) return;
    const cuda::RelaxedCapture relaxed;
    // This fails while the process exits, when the memory has gone with the context.
    if (cudaSetDevice(membership_.family->device()) != cudaSuccess) return;
    if (!nccl_) {
      static_cast<void>(cudaFree(data_));
      return;
    }
    wait_for_gpu();
    // A communicator that has ended has dropped its registrations itself.
    if (registration_ != nullptr) {
      membership_.family->if_open(*membership_.comm, [&](ncclComm_t comm) {
        static_cast<void>(nccl_->remove(comm, registration_));
      });
    }
    static_cast<void>(nccl_->free(data_));
  }

  void* allocate(std::size_t bytes) {
    const cuda::RelaxedCapture relaxed;
    cuda::use_device(membership_.family->device());
    void* data = nullptr;
    if (!nccl_) {
      cuda::check(cudaMalloc(&data, bytes), "cudaMalloc");
      return data_ = data;
    }
    check(nccl_->allocate(&data, bytes), "ncclMemAlloc");
    data_ = data;
    // The registration stays null if NCCL has no use for one.
    membership_.family->if_open(*membership_.comm, [&](ncclComm_t comm) {
      check(nccl_->add(comm, data_, bytes, &registration_), "ncclCommRegister");
    });
    return data_;
  }

 private:
  Membership membership_;
  std::optional<MemoryFunctions> nccl_ = find_memory_functions();
  void* data_ = nullptr;
  void* registration_ = nullptr;
};

}  // namespace

std::shared_ptr<void> allocate_registered(const Membership& membership, std::size_t bytes) {
  if (bytes == 0) return nullptr;
  const auto memory = std::make_shared<RegisteredMemory>(membership);
  return {memory, memory->allocate(bytes)};
}

}  // namespace cohort::nccl
