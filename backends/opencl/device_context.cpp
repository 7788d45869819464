// Makes and frees the queues and the memory of one device.
#include "backends/opencl/device_context.hpp"

#include <array>
#include <new>

#include "backends/opencl/signals.hpp"

namespace cohort::opencl {
namespace {

constexpr std::size_t alignment = 64;

Context new_context(cl_platform_id platform, cl_device_id device) {
  const BlockedSignals blocked;
  const std::array<cl_context_properties, 3> properties{
      CL_CONTEXT_PLATFORM, reinterpret_cast<cl_context_properties>(platform), 0};
  cl_int code = CL_SUCCESS;
  Context context(clCreateContext(properties.data(), 1, &device, nullptr, nullptr, &code));
  check(code, "clCreateContext");
  return context;
}

template <class Value>
Value queue_info(cl_command_queue queue, cl_command_queue_info name) {
  Value value{};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): a value may be a handle.
  check(clGetCommandQueueInfo(queue, name, sizeof(Value), &value, nullptr),
        "clGetCommandQueueInfo");
  return value;
}

void CL_CALLBACK free_shared(cl_command_queue /*queue*/, cl_uint /*count*/, void** blocks,
                             void* context) {
  clSVMFree(static_cast<cl_context>(context), blocks[0]);
}

void CL_CALLBACK free_host(cl_command_queue /*queue*/, cl_uint /*count*/, void** blocks,
                           void* /*context*/) {
  ::operator delete(blocks[0], std::align_val_t{alignment});
}

}  // namespace

DeviceContext::DeviceContext(cl_platform_id platform, cl_device_id device)
    : device_(device),
      context_(new_context(platform, device)),
      default_queue_(new_queue()),
      freeing_queue_(new_queue()) {}

Queue DeviceContext::new_queue() const {
  cl_int code = CL_SUCCESS;
  Queue queue(clCreateCommandQueueWithProperties(handle(), device_, nullptr, &code));
  check(code, "clCreateCommandQueueWithProperties");
  return queue;
}

cl_command_queue DeviceContext::queue_of(void* stream) const {
  if (stream == nullptr) return default_queue_.get();
  auto* const queue = static_cast<cl_command_queue>(stream);
  if (queue_info<cl_context>(queue, CL_QUEUE_CONTEXT) != handle()) {
    throw std::runtime_error(
        "the command queue belongs to another OpenCL context; use cohort::make_stream(), or make "
        "the queue in the context of one that it has returned");
  }
  if ((queue_info<cl_command_queue_properties>(queue, CL_QUEUE_PROPERTIES) &
       CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE) != 0) {
    throw std::runtime_error(
        "the command queue is out of order; make it without "
        "CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE");
  }
  return queue;
}

cl_command_queue DeviceContext::create_queue() {
  Queue queue = new_queue();
  const std::lock_guard lock(mutex_);
  queues_.insert(queue.get());
  return queue.release();
}

void DeviceContext::destroy_queue(cl_command_queue queue) noexcept {
  const Queue owner(queue);
  const std::lock_guard lock(mutex_);
  queues_.erase(queue);
  try {
    remember_use(queue, mark(queue));
  } catch (const std::exception&) {
    return;  // A queue that refuses a marker runs nothing more.
  }
}

Event DeviceContext::mark_use(cl_command_queue queue) {
  const std::lock_guard lock(mutex_);
  Event event = mark(queue);
  remember_use(queue, event);
  return event;
}

// An event keeps its queue alive, so those that are over are dropped as further queues appear.
void DeviceContext::remember_use(cl_command_queue queue, const Event& event) {
  if (!last_uses_.contains(queue)) {
    std::erase_if(last_uses_, [](const auto& use) { return status_of(use.second) <= CL_COMPLETE; });
  }
  last_uses_[queue] = event;
}

void* DeviceContext::allocate(MemoryKind kind, std::size_t bytes) {
  void* const data = kind == MemoryKind::host
                         ? ::operator new(bytes, std::align_val_t{alignment}, std::nothrow)
                         : clSVMAlloc(handle(), CL_MEM_READ_WRITE, bytes, alignment);
  if (data == nullptr) {
    throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes of " +
                             (kind == MemoryKind::host ? "host" : "shared virtual") + " memory");
  }
  const std::lock_guard lock(mutex_);
  blocks_[reinterpret_cast<std::uintptr_t>(data)] = {bytes, kind};
  return data;
}

void DeviceContext::free(void* data) noexcept {
  try {
    enqueue_free(data);
  } catch (const std::exception&) {
    return;  // The runtime has failed, so it is not known whether the memory is still in use.
  }
}

// clSVMFree itself would not wait for the work that uses the memory.
void DeviceContext::enqueue_free(void* data) {
  const std::lock_guard lock(mutex_);
  const auto block = blocks_.extract(reinterpret_cast<std::uintptr_t>(data));
  if (block.empty()) return;
  for (cl_command_queue queue : queues_) last_uses_[queue] = mark(queue);
  std::vector<cl_event> pending;
  for (const auto& [queue, event] : last_uses_) {
    if (status_of(event) > CL_COMPLETE) pending.push_back(event.get());
  }
  check(clEnqueueSVMFree(freeing_queue_.get(), 1, &data,
                         block.mapped().kind == MemoryKind::host ? free_host : free_shared,
                         handle(), static_cast<cl_uint>(pending.size()),
                         pending.empty() ? nullptr : pending.data(), nullptr),
        "clEnqueueSVMFree");
  check(clFlush(freeing_queue_.get()), "clFlush");
}

std::optional<MemoryKind> DeviceContext::kind_of(const void* address) const {
  const auto place = reinterpret_cast<std::uintptr_t>(address);
  const std::lock_guard lock(mutex_);
  const auto next = blocks_.upper_bound(place);
  if (next == blocks_.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(next);
  return place - start < block.bytes ? std::optional(block.kind) : std::nullopt;
}

}  // namespace cohort::opencl
