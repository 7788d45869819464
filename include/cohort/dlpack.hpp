// DLPack tensors as buffers. Optional: it needs <dlpack/dlpack.h>, version 0.6 or later.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <string>

#include "cohort/buffer.hpp"
#include "cohort/device.hpp"
#include "cohort/error.hpp"
#include "cohort/world.hpp"

namespace cohort {
namespace detail {

inline DataType dlpack_type(DLDataType type) {
  constexpr std::uint8_t boolean = 6;  // kDLBool, which DLPack 0.8 added.
  struct Known {
    std::uint8_t code;
    DataType type;
  };
  constexpr Known known[] = {
      {boolean, DataType::boolean},  {kDLInt, DataType::int8},      {kDLUInt, DataType::uint8},
      {kDLInt, DataType::int16},     {kDLUInt, DataType::uint16},   {kDLInt, DataType::int32},
      {kDLUInt, DataType::uint32},   {kDLInt, DataType::int64},     {kDLUInt, DataType::uint64},
      {kDLFloat, DataType::float16}, {kDLFloat, DataType::float32}, {kDLBfloat, DataType::bfloat16},
      {kDLFloat, DataType::float64}};
  for (const Known& entry : known) {
    if (type.lanes == 1 && type.code == entry.code && type.bits == 8 * size_of(entry.type)) {
      return entry.type;
    }
  }
  throw Error("a DLPack tensor has the type code " + std::to_string(type.code) + " with " +
              std::to_string(type.bits) + " bits and " + std::to_string(type.lanes) +
              " lanes, which is not one of cohort's element types");
}

inline Device dlpack_device(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  const cohort_accelerator* accelerator = backend_accelerator();
  if (accelerator != nullptr) {
    if (accelerator->dlpack_type != 0 &&
        static_cast<int>(device.device_type) == accelerator->dlpack_type) {
      return {static_cast<Device::Kind>(accelerator->memory), device.device_id};
    }
    throw Error("a DLPack tensor is on device type " + std::to_string(device.device_type) +
                ", but this backend takes only host memory" +
                (accelerator->dlpack_type == 0
                     ? ", since DLPack has no type for its device"
                     : " and type " + std::to_string(accelerator->dlpack_type)) +
                " (" + accelerator->name + ")");
  }
  if (device.device_type == kDLCUDA) return Device::cuda(device.device_id);
  if (device.device_type == kDLCUDAManaged) {
    // Every GPU can reach managed memory, and DLPack gives it the device_id 0.
    const Device selected = cohort::device();
    return selected.kind == Device::Kind::cuda ? selected : select_device();
  }
  throw Error("a DLPack tensor is on device type " + std::to_string(device.device_type) +
              ", but must be in host or CUDA memory");
}

inline std::size_t dlpack_count(const DLTensor& tensor) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && tensor.shape == nullptr)) {
    throw Error("a DLPack tensor has no valid shape");
  }
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
  }
  std::int64_t count = 1;
  for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
    const std::int64_t extent = tensor.shape[axis];
    // The stride of an axis with one element is never used, and frameworks store any value there.
    if (tensor.strides != nullptr && extent > 1 && tensor.strides[axis] != count) {
      throw Error("a DLPack tensor is not contiguous: axis " + std::to_string(axis) +
                  " has stride " + std::to_string(tensor.strides[axis]) + ", not " +
                  std::to_string(count) + "; pass a contiguous copy");
    }
    if (extent < 0 || __builtin_mul_overflow(count, extent, &count)) {
      throw Error("a DLPack tensor has no valid shape: axis " + std::to_string(axis) +
                  " has the length " + std::to_string(extent));
    }
  }
  return static_cast<std::size_t>(count);
}

}  // namespace detail

/// A flat view of a row-major, contiguous tensor in host memory, or in the backend's kind of device
/// memory: that of `backend_accelerator()`, or else CUDA's. The tensor's owner keeps the memory.
/// Managed memory counts as being on this rank's GPU; if none has been selected, this calls
/// `select_device`. Not collective. Throws `Error` for other strides, types and devices.
[[nodiscard]] inline Buffer from_dlpack(const DLTensor& tensor) {
  const DataType type = detail::dlpack_type(tensor.dtype);
  const Device device = detail::dlpack_device(tensor.device);
  const std::size_t count = detail::dlpack_count(tensor);
  if (count == 0) return {nullptr, 0, type, device};
  if (tensor.data == nullptr) throw Error("a DLPack tensor has elements but no data");
  return {static_cast<std::byte*>(tensor.data) + tensor.byte_offset, count, type, device};
}

// DLPack has versioned tensors since its release 1.0.
#ifdef DLPACK_FLAG_BITMASK_READ_ONLY

/// A view of a tensor that its producer may have marked read-only. Any call can take it as input.
class DLPackView : public ConstBuffer {
 public:
  /// For a call that writes. Throws `Error` if the tensor is read-only.
  operator Buffer() const {
    if (is_read_only_) {
      throw Error("a DLPack tensor is read-only, so a call cannot write to it; pass a copy");
    }
    return {const_cast<void*>(data()), count(), type(), device()};
  }

 private:
  friend DLPackView from_dlpack(const DLManagedTensorVersioned& tensor);
  DLPackView(ConstBuffer elements, bool is_read_only) noexcept
      : ConstBuffer(elements), is_read_only_(is_read_only) {}

  bool is_read_only_;
};

/// The same for a versioned tensor, whose read-only flag it honours. It does not call the deleter.
/// Also throws `Error` if the tensor is of a major version other than that of DLPack's header.
[[nodiscard]] inline DLPackView from_dlpack(const DLManagedTensorVersioned& tensor) {
  if (tensor.version.major != DLPACK_MAJOR_VERSION) {
    throw Error("a DLPack tensor has the major version " + std::to_string(tensor.version.major) +
                ", but this program was compiled for " + std::to_string(DLPACK_MAJOR_VERSION));
  }
  return {from_dlpack(tensor.dl_tensor), (tensor.flags & DLPACK_FLAG_BITMASK_READ_ONLY) != 0};
}

#endif

}  // namespace cohort
