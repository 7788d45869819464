// Frees a tensor so that its memory really leaves the process. Not public.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <sys/mman.h>
#include <torch/types.h>
#include <unistd.h>

#include <cstddef>
#include <memory>
#include <utility>

namespace cohort::detail {

// glibc often cannot fit an aligned block into the hole that one of the same size has left. A
// backward pass that frees each gradient at once would then still end with all of them resident.
inline void discard(at::Tensor& given) {
  constexpr std::size_t least_bytes = 128 << 10;
  const at::Tensor tensor = std::move(given);
  const c10::Storage& storage = tensor.storage();
  if (tensor.use_count() != 1 || storage.use_count() != 1 || storage.nbytes() < least_bytes ||
      storage.allocator() != c10::GetDefaultCPUAllocator()) {
    return;
  }
  const std::size_t page = ::sysconf(_SC_PAGESIZE);
  void* start = storage.mutable_data();
  std::size_t bytes = storage.nbytes();
  if (std::align(page, page, start, bytes) != nullptr)
    ::madvise(start, bytes / page * page, MADV_DONTNEED);
}

}  // namespace cohort::detail
