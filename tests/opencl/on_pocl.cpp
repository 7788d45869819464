// Sets up each test's drivers and kernel cache, and implements the helpers.
#include "opencl/on_pocl.hpp"

#include <sys/mman.h>

#include <array>
#include <utility>

#include "support/command.hpp"

namespace cohort::test {
namespace {

class OwnFolder : public testing::Environment {
 public:
  void SetUp() override {
    folder = new TempDir;
    ::setenv("POCL_CACHE_DIR", (folder->path() / "cache").c_str(), 1);
    ::unsetenv("OCL_ICD_FILENAMES");
    register_drivers(true, false);
  }
  void TearDown() override { delete folder; }

  // It has no owner, so that a forked rank which calls `exit` leaves it alone.
  TempDir* folder = nullptr;
};

auto* const own_folder = static_cast<OwnFolder*>(testing::AddGlobalTestEnvironment(new OwnFolder));

template <class Handle>
Handle queue_property(cl_command_queue queue, cl_command_queue_info name) {
  Handle handle = nullptr;
  EXPECT_EQ(clGetCommandQueueInfo(queue, name, sizeof(void*), &handle, nullptr), CL_SUCCESS);
  return handle;
}

}  // namespace

void register_drivers(bool has_pocl, bool has_driver_without_svm) {
  const TempDir& folder = *own_folder->folder;
  const std::filesystem::path vendors = folder.path() / "vendors";
  std::filesystem::remove_all(vendors);
  std::filesystem::create_directory(vendors);
  if (has_pocl) std::filesystem::copy_file(POCL_ICD, vendors / "pocl.icd");
  if (has_driver_without_svm) folder.put("vendors/elderly.icd", DRIVER_WITHOUT_SVM);
  ::setenv("OCL_ICD_VENDORS", vendors.c_str(), 1);
}

CommandQueue CommandQueue::own(cl_command_queue_properties properties, cl_context context) {
  const CommandQueue of_backend;
  const std::array<cl_queue_properties, 3> list{CL_QUEUE_PROPERTIES, properties, 0};
  cl_command_queue queue =
      clCreateCommandQueueWithProperties(context != nullptr ? context : of_backend.context(),
                                         of_backend.device_id(), list.data(), nullptr);
  EXPECT_NE(queue, nullptr);
  return CommandQueue(std::shared_ptr<void>(queue, clReleaseCommandQueue));
}

cl_context CommandQueue::context() const {
  return queue_property<cl_context>(get(), CL_QUEUE_CONTEXT);
}

cl_device_id CommandQueue::device_id() const {
  return queue_property<cl_device_id>(get(), CL_QUEUE_DEVICE);
}

void CommandQueue::copy(ConstBuffer from, Buffer to) const {
  if (from.count() == 0) return;
  EXPECT_EQ(clEnqueueSVMMemcpy(get(), CL_FALSE, to.data(), from.data(), from.size_bytes(), 0,
                               nullptr, nullptr),
            CL_SUCCESS);
}

Buffer allocate_svm(std::size_t count, DataType type) {
  void* const data = clSVMAlloc(CommandQueue().context(), CL_MEM_READ_WRITE,
                                std::max<std::size_t>(count * size_of(type), 1), 0);
  EXPECT_NE(data, nullptr);
  return {data, count, type, device()};
}

QueueGate::QueueGate(const CommandQueue& queue)
    : event_(clCreateUserEvent(queue.context(), nullptr)) {
  EXPECT_EQ(clEnqueueBarrierWithWaitList(queue.get(), 1, &event_, &barrier_), CL_SUCCESS);
}

QueueGate::~QueueGate() {
  open();
  clReleaseEvent(barrier_);
  clReleaseEvent(event_);
}

void QueueGate::open(cl_int status) {
  if (std::exchange(is_open_, true)) return;
  EXPECT_EQ(clSetUserEventStatus(event_, status), CL_SUCCESS);
}

SharedFlag::SharedFlag() {
  constexpr std::size_t bytes = sizeof(std::atomic<bool>);
  void* const memory =
      ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  is_set_ = {new (memory) std::atomic<bool>(false), [](void* flag) { ::munmap(flag, bytes); }};
}

void SharedFlag::await() const {
  EXPECT_TRUE(comes_true([&] { return is_set_->load(); })) << "the other rank is held up";
}

}  // namespace cohort::test
