// Compiles OpenCL kernels for a command queue's device, and enqueues them on that queue.
#pragma once

#include <CL/cl.h>

#include <cohort/buffer.hpp>
#include <memory>
#include <stdexcept>
#include <string>
#include <type_traits>

inline void check(cl_int code, const std::string& what) {
  if (code != CL_SUCCESS) throw std::runtime_error(what + " failed: " + std::to_string(code));
}

class Program {
 public:
  Program(cl_command_queue queue, const char* source, const std::string& options) : queue_(queue) {
    // The backend owns the context, and every queue leads to it.
    cl_context context = nullptr;
    check(clGetCommandQueueInfo(queue, CL_QUEUE_CONTEXT, sizeof(cl_context), &context, nullptr),
          "clGetCommandQueueInfo");
    cl_int code = CL_SUCCESS;
    program_.reset(clCreateProgramWithSource(context, 1, &source, nullptr, &code));
    check(code, "clCreateProgramWithSource");
    check(clBuildProgram(program_.get(), 0, nullptr, options.c_str(), nullptr, nullptr),
          "clBuildProgram");
  }

  /// Enqueues a kernel with one work item for each of `items`, and does not wait for it.
  template <class... Arguments>
  void launch(const char* name, std::size_t items, const Arguments&... arguments) const {
    cl_int code = CL_SUCCESS;
    const Owned<cl_kernel> kernel(clCreateKernel(program_.get(), name, &code), clReleaseKernel);
    check(code, name);
    cl_uint index = 0;
    (check(set_argument(kernel.get(), index++, arguments), name), ...);
    check(clEnqueueNDRangeKernel(queue_, kernel.get(), 1, nullptr, &items, nullptr, 0, nullptr,
                                 nullptr),
          name);
  }

  /// Copies between the host and the device, behind the enqueued work, and waits for that.
  void copy(cohort::ConstBuffer from, cohort::Buffer to) const {
    check(clEnqueueSVMMemcpy(queue_, CL_TRUE, to.data(), from.data(), from.size_bytes(), 0, nullptr,
                             nullptr),
          "clEnqueueSVMMemcpy");
  }

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cl_int (*)(Handle)>;

  static cl_int set_argument(cl_kernel kernel, cl_uint index, cohort::ConstBuffer buffer) {
    return clSetKernelArgSVMPointer(kernel, index, buffer.data());
  }
  static cl_int set_argument(cl_kernel kernel, cl_uint index, cl_ulong number) {
    return clSetKernelArg(kernel, index, sizeof number, &number);
  }

  cl_command_queue queue_;
  Owned<cl_program> program_{nullptr, clReleaseProgram};
};
