// NCCL's own allocator, and the registration of buffers with a communicator.
#include <algorithm>

#include "cuda_standin/nccl/comm.hpp"

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0)

namespace standin {
namespace {

std::map<const void*, std::size_t>& nccl_allocations() {
  static auto* const all = new std::map<const void*, std::size_t>;
  return *all;
}

bool is_registered(const void* data, std::size_t bytes) {
  const void* end = static_cast<const std::byte*>(data) + bytes;
  for (const auto& [handle, comm] : open_comms()) {
    for (const void* start : comm->registrations) {
      if (!std::less()(start, data) && std::less()(start, end)) return true;
    }
  }
  return false;
}

// NCCL does not check this, and the thread that launches the call reads the registrations.
Comm& idle_comm_of(ncclComm_t handle) {
  Comm& comm = comm_of(handle);
  if (comm.state == ncclInProgress) violation("a registration changed during a call in progress");
  return comm;
}

}  // namespace
}  // namespace standin

using namespace standin;

ncclResult_t ncclMemAlloc(void** ptr, size_t size) {
  require_version(__func__, NCCL_VERSION(2, 19, 0));
  const auto guard = lock();
  if (const int code = injected(__func__); code != 0) return static_cast<ncclResult_t>(code);
  if (const ncclResult_t error = from_cuda(cudaMalloc(ptr, size))) return error;
  if (size == 0) return ncclSuccess;
  nccl_allocations()[*ptr] = size;
  ++mutable_counters().nccl_allocations;
  return ncclSuccess;
}

ncclResult_t ncclMemFree(void* ptr) {
  require_version(__func__, NCCL_VERSION(2, 19, 0));
  if (ptr == nullptr) return ncclSuccess;
  auto guard = lock();
  auto allocation = nccl_allocations().extract(ptr);
  if (!allocation) violation("ncclMemFree got memory that is not from ncclMemAlloc");
  if (is_registered(ptr, allocation.mapped())) violation("memory was freed while registered");
  guard.unlock();
  const ncclResult_t result = from_cuda(cudaFree(ptr));
  guard.lock();
  if (result == ncclSuccess) {
    --mutable_counters().nccl_allocations;
  } else {
    nccl_allocations().insert(std::move(allocation));
  }
  return result;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buff, size_t size, void** handle) {
  require_version(__func__, NCCL_VERSION(2, 19, 0));
  const auto guard = lock();
  Comm& self = idle_comm_of(comm);
  if (const int code = injected(__func__); code != 0) return static_cast<ncclResult_t>(code);
  if (view(buff, size) == nullptr || device_of(buff) != self.device) {
    violation("a registered buffer is not within memory on the communicator's GPU");
  }
  *handle = &self.registrations.emplace_back(buff);
  ++mutable_counters().registered;
  return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  require_version(__func__, NCCL_VERSION(2, 19, 0));
  const auto guard = lock();
  auto& registrations = idle_comm_of(comm).registrations;
  if (handle == nullptr) return ncclSuccess;
  const auto found = std::find_if(registrations.begin(), registrations.end(),
                                  [&](const void*& each) { return &each == handle; });
  if (found == registrations.end()) return refuse(ncclInvalidUsage, "no such registration");
  registrations.erase(found);
  --mutable_counters().registered;
  return ncclSuccess;
}

#endif
