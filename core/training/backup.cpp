#include "training/backup.hpp"

#include <fmt/format.h>
#include <sys/mman.h>

#include <cstring>
#include <utility>

#include "call/buffers.hpp"
#include "cohort/device.hpp"
#include "device/staging_buffers.hpp"
#include "os/system.hpp"

namespace cohort::detail {

Backup::Backup(std::vector<Buffer> buffers, void* stream)
    : buffers_(std::move(buffers)), stream_(stream) {
  std::size_t bytes = 0;
  for (const Buffer& buffer : buffers_) bytes += buffer.size_bytes();
  if (bytes == 0) return;
  void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (data == MAP_FAILED) throw_errno(fmt::format("cannot copy {} bytes of tracked state", bytes));
  memory_ = {data, [bytes](void* mapping) { ::munmap(mapping, bytes); }};
  // Faults on small pages would take several times as long as the copying.
  ::madvise(data, bytes, MADV_HUGEPAGE);
  copy(false);
}

void Backup::restore() const { copy(true); }

void Backup::copy(bool is_restoring) const {
  auto* next = static_cast<std::byte*>(memory_.get());
  for (const Buffer& buffer : buffers_) {
    const Buffer original = as_bytes(buffer);
    if (original.count() == 0) continue;
    const Buffer saved(std::exchange(next, next + original.count()), original.count(),
                       DataType::byte);
    const Buffer& from = is_restoring ? saved : original;
    const Buffer& to = is_restoring ? original : saved;
    if (original.device() == Device{}) {
      std::memcpy(to.data(), from.data(), from.count());
      continue;
    }
    const DeviceRuntime runtime(backend_accelerator(), original.device());
    StagingLease staging(runtime);
    runtime.record(staging->event(0), stream_);
    runtime.order(staging->event(0), staging->stream.get());
    // The job may have failed, and the copy must go on all the same.
    staging->copy_through(from, to, FailureLatch());
  }
}

}  // namespace cohort::detail
