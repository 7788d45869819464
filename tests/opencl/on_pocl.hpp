// Queues, memory and gates for tests on PoCL. Each test's process sees no other OpenCL driver, and
// has a kernel cache of its own.
#pragma once

#define CL_TARGET_OPENCL_VERSION 200
#include <CL/cl.h>

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "support/ranks.hpp"

namespace cohort::test {

/// Makes these the drivers of the processes that start OpenCL from now on.
void register_drivers(bool has_pocl, bool has_driver_without_svm);

/// An in-order command queue from `make_stream`, unless it is given another.
class CommandQueue {
 public:
  CommandQueue() : stream_(make_stream()) {}
  /// A queue of the application's own, in the backend's context if `context` is null.
  static CommandQueue own(cl_command_queue_properties properties = 0, cl_context context = nullptr);

  [[nodiscard]] cl_command_queue get() const {
    return static_cast<cl_command_queue>(stream_.get());
  }
  [[nodiscard]] cl_context context() const;
  [[nodiscard]] cl_device_id device_id() const;

  /// Only enqueues.
  template <class T>
  void fill(Buffer data, T value) const {
    EXPECT_EQ(clEnqueueSVMMemFill(get(), data.data(), &value, sizeof value, data.size_bytes(), 0,
                                  nullptr, nullptr),
              CL_SUCCESS);
  }
  /// Only enqueues. Either side may be host memory.
  void copy(ConstBuffer from, Buffer to) const;
  void finish() const { EXPECT_EQ(clFinish(get()), CL_SUCCESS); }

  /// What work at the end of the queue sees.
  template <class T>
  [[nodiscard]] std::vector<T> read(ConstBuffer data) const {
    std::vector<T> seen(data.count());
    copy(data, seen);
    finish();
    return seen;
  }

 private:
  explicit CommandQueue(std::shared_ptr<void> stream) : stream_(std::move(stream)) {}

  std::shared_ptr<void> stream_;
};

/// Memory from the application's own clSVMAlloc, on this rank's device. Making it is not
/// collective, and it lives as long as its rank.
Buffer allocate_svm(std::size_t count, DataType type);

template <class T>
Buffer svm_of(std::size_t count, T value) {
  const Buffer data = allocate_svm(count, data_type_of<T>);
  const CommandQueue queue;
  if (count != 0) queue.fill(data, value);
  queue.finish();
  return data;
}

/// What is there now, whatever is still on the queues.
template <class T>
std::vector<T> peek(ConstBuffer data) {
  return CommandQueue().read<T>(data);
}

/// Quicker than GoogleMock's `Each` for millions of elements.
template <class T>
bool all_equal(const std::vector<T>& values, std::type_identity_t<T> expected) {
  return std::all_of(values.begin(), values.end(), [&](T value) { return value == expected; });
}

/// A user event that holds a queue until `open` is called.
class QueueGate {
 public:
  explicit QueueGate(const CommandQueue& queue);
  QueueGate(const QueueGate&) = delete;
  QueueGate& operator=(const QueueGate&) = delete;
  ~QueueGate();

  /// With a negative status, the work behind the gate fails.
  void open(cl_int status = CL_COMPLETE);

 private:
  cl_event event_ = nullptr;
  cl_event barrier_ = nullptr;
  bool is_open_ = false;
};

/// Lets one rank wait for another without any call of cohort's. Make it before they are forked.
class SharedFlag {
 public:
  SharedFlag();

  void set() const { *is_set_ = true; }
  void await() const;

 private:
  std::shared_ptr<std::atomic<bool>> is_set_;
};

}  // namespace cohort::test
