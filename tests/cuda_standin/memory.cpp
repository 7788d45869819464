// The stand-in's device and pinned memory, and the copies between them.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "cuda_standin/machine.hpp"

namespace standin {
namespace {

// The start of the allocation that holds an address, and the allocation; or nulls.
std::pair<const std::byte*, const Block*> block_of(const void* data) {
  const auto* address = static_cast<const std::byte*>(data);
  auto found = gpu().blocks.upper_bound(address);
  if (found == gpu().blocks.begin()) return {};
  --found;
  if (address >= found->first + found->second.bytes) return {};
  return {found->first, &found->second};
}

std::byte* map_pages(std::size_t bytes, int protection) {
  void* data =
      ::mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) violation("out of memory");
  return static_cast<std::byte*>(data);
}

std::size_t free_memory(int device) {
  return gpu().memory - std::min(gpu().memory, gpu().memory_used[device]);
}

cudaError_t allocate(void** data, std::size_t bytes, int device) {
  if (const cudaError_t error = check_unsafe_call(); error != cudaSuccess) return error;
  *data = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (device >= 0 && bytes > free_memory(device)) return cudaErrorMemoryAllocation;
  std::byte* backing = map_pages(bytes, PROT_READ | PROT_WRITE);
  std::memset(backing, poison, bytes);
  std::byte* address = device < 0 ? backing : map_pages(bytes, PROT_NONE);
  gpu().blocks[address] = {backing, bytes, device};
  gpu().memory_used[device] += bytes;
  ++gpu().counters.created;
  *data = address;
  return cudaSuccess;
}

cudaError_t release(const char* name, void* data) {
  if (data == nullptr) return cudaSuccess;
  if (const cudaError_t error = call(name, check_unsafe_call); error != cudaSuccess) return error;
  wait_for_all_work();
  const auto guard = lock();
  const auto block = gpu().blocks.extract(static_cast<std::byte*>(data));
  if (!block) violation("memory was freed that is not allocated");
  gpu().memory_used[block.mapped().device] -= block.mapped().bytes;
  ::munmap(block.mapped().backing, block.mapped().bytes);
  if (block.mapped().device >= 0) ::munmap(data, block.mapped().bytes);
  return cudaSuccess;
}

std::byte* require_view(const void* data, std::size_t bytes) {
  std::byte* found = view(data, bytes);
  if (found == nullptr) violation("an asynchronous copy reaches beyond device or pinned memory");
  return found;
}

}  // namespace

std::byte* view(const void* data, std::size_t bytes) {
  const auto guard = lock();
  const auto [start, block] = block_of(data);
  if (block == nullptr) return nullptr;
  const auto offset = static_cast<std::size_t>(static_cast<const std::byte*>(data) - start);
  return offset + bytes <= block->bytes ? block->backing + offset : nullptr;
}

int device_of(const void* data) {
  const auto guard = lock();
  const Block* block = block_of(data).second;
  return block != nullptr ? block->device : -1;
}

}  // namespace standin

using namespace standin;

cudaError_t cudaMalloc(void** devPtr, size_t size) {
  return call(__func__, [&] { return allocate(devPtr, size, current_device); });
}

cudaError_t cudaHostAlloc(void** pHost, size_t size, unsigned /*flags*/) {
  return call(__func__, [&] { return allocate(pHost, size, -1); });
}

cudaError_t cudaMallocHost(void** ptr, size_t size) { return cudaHostAlloc(ptr, size, 0); }

cudaError_t cudaFree(void* devPtr) { return release(__func__, devPtr); }
cudaError_t cudaFreeHost(void* ptr) { return release(__func__, ptr); }

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call(__func__, [&] {
    *free = free_memory(current_device);
    *total = gpu().memory;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return call(__func__, [&] {
    *attributes = {};
    if (const Block* block = block_of(ptr).second) {
      attributes->type = block->device < 0 ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
      attributes->device = block->device;
    }
  });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return call(__func__, [&] {
    if (count == 0) return cudaSuccess;
    require_view(dst, count);
    require_view(src, count);
    const auto copy = [=] {
      std::memmove(require_view(dst, count), require_view(src, count), count);
      return true;
    };
    return submit(stream_of(stream), {.step = copy, .is_copy = true});
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind /*kind*/) {
  Mark copied;
  const cudaError_t result = call(__func__, [&] {
    const auto stream = stream_of(nullptr);
    if (const cudaError_t error = check_uncaptured(*stream); error != cudaSuccess) return error;
    if (const cudaError_t error = check_unsafe_call(); error != cudaSuccess) return error;
    const auto resolve = [&](const void* data) {
      return device_of(data) >= 0 ? require_view(data, count) : const_cast<void*>(data);
    };
    const auto copy = [to = resolve(dst), from = resolve(src), count] {
      if (count != 0) std::memmove(to, from, count);
      return true;
    };
    copied = enqueue(stream, {}, {.step = copy});
    return cudaSuccess;
  });
  if (result == cudaSuccess) wait_for(copied);
  return result;
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return call(__func__, [&] {
    if (count == 0) return cudaSuccess;
    if (view(devPtr, count) == nullptr) return cudaErrorInvalidValue;
    const auto fill = [=] {
      std::memset(require_view(devPtr, count), value, count);
      return true;
    };
    return submit(stream_of(stream), {.step = fill});
  });
}

// On device memory, this does not wait.
cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return cudaMemsetAsync(devPtr, value, count, nullptr);
}
