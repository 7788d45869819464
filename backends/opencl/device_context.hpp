// One OpenCL device's context, with the queues and the memory that the backend has made in it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "backends/opencl/handles.hpp"

namespace cohort::opencl {

enum class MemoryKind : std::uint8_t { shared_virtual, host };

/// Any thread may use it.
class DeviceContext {
 public:
  DeviceContext(cl_platform_id platform, cl_device_id device);

  [[nodiscard]] cl_context handle() const { return context_.get(); }

  /// The queue that a stream of cohort's means; null means this device's default queue. Throws for
  /// a queue that is out of order, or of another context.
  [[nodiscard]] cl_command_queue queue_of(void* stream) const;

  cl_command_queue create_queue();
  /// The queue's work goes on.
  void destroy_queue(cl_command_queue queue) noexcept;

  /// Like `mark`, behind work that uses memory. `free` keeps all memory until that work is done.
  Event mark_use(cl_command_queue queue);

  void* allocate(MemoryKind kind, std::size_t bytes);
  /// Returns at once. The memory goes when the work that is now on the queues from `create_queue`,
  /// and all that has been passed to `mark_use`, is done.
  void free(void* data) noexcept;
  /// The kind of the block from `allocate` that holds this address, if one does.
  [[nodiscard]] std::optional<MemoryKind> kind_of(const void* address) const;

 private:
  struct Block {
    std::size_t bytes;
    MemoryKind kind;
  };

  [[nodiscard]] Queue new_queue() const;
  void remember_use(cl_command_queue queue, const Event& event);
  void enqueue_free(void* data);

  cl_device_id device_;
  Context context_;
  Queue default_queue_;
  Queue freeing_queue_;

  mutable std::mutex mutex_;  // Guards the members below.
  std::set<cl_command_queue> queues_;
  std::map<cl_command_queue, Event> last_uses_;
  std::map<std::uintptr_t, Block> blocks_;
};

}  // namespace cohort::opencl
