// Maps each entry of cohort's table for devices onto OpenCL.
#include "backends/opencl/svm_accelerator.hpp"

#include <utility>

namespace cohort::opencl {
namespace {

constexpr int own_memory_kind = COHORT_MEMORY_FIRST_OWN + 30;

// DLPack's kDLExtDev. The `data` of a kDLOpenCL tensor is a cl_mem and no address, so such a tensor
// must stay refused.
constexpr int dlpack_extension_device = 12;

// An OpenCL event belongs to one command, while cohort records an event again and again.
class ReusableEvent {
 public:
  void set(Event event) {
    const std::lock_guard lock(mutex_);
    std::swap(latest_, event);
  }

  /// Null until it has been recorded.
  [[nodiscard]] Event latest() const {
    const std::lock_guard lock(mutex_);
    return latest_;
  }

 private:
  mutable std::mutex mutex_;
  Event latest_;
};

ReusableEvent& reusable(void* event) { return *static_cast<ReusableEvent*>(event); }

}  // namespace

SvmAccelerator::SvmAccelerator()
    : Accelerator("opencl", own_memory_kind, dlpack_extension_device) {}

SvmAccelerator& SvmAccelerator::instance() {
  static auto* const accelerator = new SvmAccelerator;
  return *accelerator;
}

void SvmAccelerator::start(const std::optional<std::string>& wanted) {
  const std::lock_guard lock(mutex_);
  if (!platform_) {
    // A search that fails has started the drivers too.
    has_started_ = true;
    platform_ = find_platform(wanted);
    contexts_.resize(platform_->devices.size());
  } else if (wanted && !platform_->is_called(*wanted)) {
    throw std::runtime_error("the setting opencl_platform asks for \"" + *wanted +
                             "\", but this process already uses \"" + platform_->name + '"');
  }
}

int SvmAccelerator::count() {
  start(std::nullopt);
  const std::lock_guard lock(mutex_);
  return static_cast<int>(contexts_.size());
}

DeviceContext& SvmAccelerator::context_of(int device) {
  if (const int devices = count(); device < 0 || device >= devices) {
    throw std::runtime_error("there is no OpenCL device " + std::to_string(device) +
                             "; this process sees " + std::to_string(devices));
  }
  const std::lock_guard lock(mutex_);
  std::unique_ptr<DeviceContext>& context = contexts_[device];
  if (context == nullptr)
    context = std::make_unique<DeviceContext>(platform_->id, platform_->devices[device]);
  return *context;
}

void* SvmAccelerator::create(int device, cohort_resource resource, std::size_t bytes) {
  DeviceContext& context = context_of(device);
  switch (resource) {
    case COHORT_RESOURCE_DEVICE_MEMORY:
      return context.allocate(MemoryKind::shared_virtual, bytes);
    case COHORT_RESOURCE_PINNED_MEMORY:  // OpenCL copies any host memory without blocking.
      return context.allocate(MemoryKind::host, bytes);
    case COHORT_RESOURCE_STREAM:
      return context.create_queue();
    case COHORT_RESOURCE_EVENT:
      return new ReusableEvent;
  }
  throw std::runtime_error("the opencl backend does not know resource " + std::to_string(resource));
}

void SvmAccelerator::destroy(int device, cohort_resource resource, void* handle) noexcept {
  if (resource == COHORT_RESOURCE_EVENT) {
    delete &reusable(handle);
  } else if (resource == COHORT_RESOURCE_STREAM) {
    context_of(device).destroy_queue(static_cast<cl_command_queue>(handle));
  } else {
    context_of(device).free(handle);
  }
}

void SvmAccelerator::copy(int device, void* to, const void* from, std::size_t bytes,
                          cohort_direction /*direction*/, void* stream) {
  if (bytes == 0 || to == from) return;  // OpenCL refuses both.
  DeviceContext& context = context_of(device);
  cl_command_queue queue = context.queue_of(stream);
  check(clEnqueueSVMMemcpy(queue, CL_FALSE, to, from, bytes, 0, nullptr, nullptr),
        "clEnqueueSVMMemcpy");
  context.mark_use(queue);
}

void SvmAccelerator::record(int device, void* event, void* stream) {
  reusable(event).set(mark(context_of(device).queue_of(stream)));
}

void SvmAccelerator::order(int device, void* event, void* stream) {
  cl_command_queue queue = context_of(device).queue_of(stream);
  if (const Event latest = reusable(event).latest()) order_after(latest, queue);
}

bool SvmAccelerator::test(int /*device*/, void* event) {
  const Event latest = reusable(event).latest();
  return latest == nullptr || is_complete(latest);
}

// OpenCL cannot be asked what a pointer is. So an address that this backend did not allocate is
// taken to be from the application's own clSVMAlloc.
void SvmAccelerator::check_memory(int device, const void* data) {
  context_of(device);
  const std::lock_guard lock(mutex_);
  for (std::size_t owner = 0; owner < contexts_.size(); ++owner) {
    const auto kind = contexts_[owner] != nullptr ? contexts_[owner]->kind_of(data) : std::nullopt;
    if (kind == MemoryKind::host) throw std::runtime_error("it is host memory");
    if (kind && std::cmp_not_equal(owner, device))
      throw std::runtime_error("it is on OpenCL device " + std::to_string(owner));
  }
}

void SvmAccelerator::describe_stream(int device, void* stream, cohort_stream_facts& /*facts*/) {
  static_cast<void>(context_of(device).queue_of(stream));
}

}  // namespace cohort::opencl
