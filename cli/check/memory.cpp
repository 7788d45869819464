#include "check/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <string>

#include "cohort/error.hpp"

namespace cohort::check {

std::unique_ptr<Block> Memory::block(std::size_t size) {
  return std::make_unique<Block>(host_bytes(size), size);
}

std::unique_ptr<Block> Memory::allocated_block(const Communicator& comm, std::size_t size) {
  const auto owner = std::make_shared<Allocation<std::byte>>(comm.allocate<std::byte>(size));
  return std::make_unique<Block>(std::shared_ptr<std::byte>(owner, owner->data()), size);
}

std::shared_ptr<std::byte> Memory::host_bytes(std::size_t size) {
  // Pages that are never touched cost nothing, so few, generous size classes do.
  const std::size_t capacity = std::bit_ceil(std::max<std::size_t>(size, 1U << 16U));
  for (const Kept& kept : kept_) {
    if (kept.size == capacity && kept.bytes.use_count() == 1) return kept.bytes;
  }
  void* pages = ::mmap(nullptr, capacity, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (pages == MAP_FAILED) throw Error("no room for " + std::to_string(size) + " bytes");
  ::madvise(pages, capacity, MADV_HUGEPAGE);
  const auto unmap = [capacity](std::byte* bytes) { ::munmap(bytes, capacity); };
  kept_.push_back({{static_cast<std::byte*>(pages), unmap}, capacity});
  return kept_.back().bytes;
}

}  // namespace cohort::check
