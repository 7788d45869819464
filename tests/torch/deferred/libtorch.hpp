// Makes the device of device.hpp libtorch's device "deferred". Each operator becomes a task on the
// current stream, which runs the CPU's kernel.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <torch/types.h>

#include <cstring>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "torch/deferred/backend.hpp"
#include "torch/deferred/device.hpp"

namespace cohort::test::deferred {

inline at::Device device() { return {at::kPrivateUse1, 0}; }
inline c10::Stream stream(c10::StreamId id) {
  return c10::Stream(c10::Stream::UNSAFE, device(), id);
}

inline thread_local c10::StreamId current_id = 0;
inline void* current_handle() { return Machine::get().pool_stream(current_id); }
inline void synchronize() { Machine::get().wait(Machine::get().record(current_handle())); }

// CUDA's allocator hands a block to another tensor as soon as it is freed, in the order of the
// stream that allocated it. This one models the worst case: on that stream it fills the block with
// NaN before its tensor is made, and again when the tensor is freed.
class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const auto* const block = new Block{new_memory(bytes), bytes, current_handle()};
    block->overwrite();
    return {block->data, const_cast<Block*>(block), &release, device()};
  }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    Machine::get().enqueue(current_handle(), [=] { std::memmove(to, from, bytes); });
  }

  /// Keeps a block that another stream uses from being overwritten.
  static void share(const c10::DataPtr& memory) {
    if (auto* const block = memory.cast_context<Block>(&release)) block->is_shared = true;
  }

 private:
  struct Block {
    void overwrite() const {
      Machine::get().enqueue(stream, [*this] { std::memset(data, 0xFF, bytes); });
    }
    void* data;
    std::size_t bytes;
    void* stream;
    bool is_shared = false;
  };

  static void release(void* context) {
    const std::unique_ptr<Block> block(static_cast<Block*>(context));
    if (!block->is_shared) block->overwrite();
  }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  [[nodiscard]] c10::DeviceType type() const override { return at::kPrivateUse1; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return 1; }
  [[nodiscard]] at::Device getDevice() const override { return device(); }
  [[nodiscard]] at::Device exchangeDevice(at::Device /*other*/) const override { return device(); }
  void setDevice(at::Device /*other*/) const override {}
  void uncheckedSetDevice(at::Device /*other*/) const noexcept override {}

  [[nodiscard]] c10::Stream getStream(at::Device /*device*/) const override {
    return stream(current_id);
  }
  [[nodiscard]] c10::Stream getDefaultStream(at::Device /*device*/) const override {
    return stream(0);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(std::exchange(current_id, next.id()));
  }
  [[nodiscard]] void* getStreamNativeHandle(const c10::Stream of) const override {
    return Machine::get().pool_stream(of.id());
  }
  void synchronizeStream(const c10::Stream& of) const override {
    Machine::get().wait(Machine::get().record(getStreamNativeHandle(of)));
  }

  void record(void** event, const c10::Stream& on, const c10::DeviceIndex /*device*/,
              const c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Event;
    *static_cast<Event*>(*event) = Machine::get().record(getStreamNativeHandle(on));
  }
  void block(void* event, const c10::Stream& waiting) const override {
    Machine::get().order(*static_cast<Event*>(event), getStreamNativeHandle(waiting));
  }
  void destroyEvent(void* event, const c10::DeviceIndex /*device*/) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void recordDataPtrOnStream(const c10::DataPtr& memory,
                             const c10::Stream& /*user*/) const override {
    Allocator::share(memory);
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  at::Device getDeviceFromPtr(void* /*data*/) const override { return device(); }
};

inline at::Tensor new_tensor(at::IntArrayRef sizes, at::IntArrayRef strides, at::ScalarType type) {
  return at::detail::empty_strided_generic(sizes, strides, c10::GetAllocator(at::kPrivateUse1),
                                           c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                           type);
}

// A CPU tensor on the memory of a device's. Like a kernel's argument, it does not own that memory.
inline at::Tensor host_view(const at::Tensor& tensor) {
  const at::TensorOptions options = at::dtype(tensor.scalar_type());
  if (tensor.numel() == 0) return at::empty(tensor.sizes(), options);
  return at::from_blob(tensor.data_ptr(), tensor.sizes(), tensor.strides(), options);
}

// A CPU tensor of ones with the shape and strides of a device's.
inline at::Tensor look_alike(const at::Tensor& tensor) {
  const auto span = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), 1);
  return at::ones({static_cast<std::int64_t>(span)}, at::dtype(tensor.scalar_type()))
      .as_strided(tensor.sizes(), tensor.strides());
}

// An operator's arguments, with `convert` applied to the tensors that are on the device.
inline torch::jit::Stack on_host(torch::jit::Stack values,
                                 at::Tensor (*convert)(const at::Tensor&)) {
  const auto converted = [&](const at::Tensor& tensor) {
    return tensor.defined() && !tensor.is_cpu() ? convert(tensor) : tensor;
  };
  for (c10::IValue& value : values) {
    if (value.isTensor()) {
      value = converted(value.toTensor());
    } else if (value.isTensorList()) {
      std::vector<at::Tensor> list = value.toTensorVector();
      for (at::Tensor& each : list) each = converted(each);
      value = list;
    } else if (value.isDevice()) {
      value = at::Device(at::kCPU);
    }
  }
  return values;
}

// Runs the operator on look-alikes to learn the shapes of its results, and enqueues the real run.
inline void enqueue_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& formals = op.schema().arguments();
  const std::vector<c10::Argument>& returns = op.schema().returns();
  const torch::jit::Stack arguments = torch::jit::pop(*stack, formals.size());
  const torch::jit::Stack trial_arguments = on_host(arguments, look_alike);
  torch::jit::Stack trial = trial_arguments;
  op.callBoxed(trial);

  std::vector<at::Tensor> written;
  for (std::size_t i = 0; i < formals.size(); ++i) {
    const c10::AliasInfo* alias = formals[i].alias_info();
    if (alias == nullptr || !alias->isWrite() || !arguments[i].isTensor()) continue;
    const at::Tensor& tensor = written.emplace_back(arguments[i].toTensor());
    const at::Tensor& shape = trial_arguments[i].toTensor();
    if (tensor.sizes() == shape.sizes()) continue;
    const at::Tensor resized = new_tensor(shape.sizes(), shape.strides(), shape.scalar_type());
    tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(resized.storage());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape.sizes(), shape.strides(), 0);
  }
  std::vector<at::Tensor> targets(returns.size());
  for (std::size_t i = 0; i < returns.size(); ++i) {
    at::Tensor result = trial[i].toTensor();
    if (returns[i].alias_info() != nullptr) {
      result = written.at(i);
    } else if (result.defined()) {
      result = new_tensor(result.sizes(), result.strides(), result.scalar_type());
      targets[i] = host_view(result);
    }
    stack->emplace_back(std::move(result));
  }
  Machine::get().enqueue(current_handle(), [op, targets, inputs = on_host(arguments, host_view)] {
    torch::jit::Stack results = inputs;
    op.callBoxed(results);
    for (std::size_t i = 0; i < targets.size(); ++i) {
      if (targets[i].defined()) targets[i].copy_(results[i].toTensor());
    }
  });
}

inline void any_operator(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::vector<c10::Argument>& returns = op.schema().returns();
  if (returns.empty()) return enqueue_operator(op, stack);
  if (const c10::AliasInfo* alias = returns[0].alias_info(); alias && !alias->isWrite()) {
    // The kernel of a view touches no element.
    return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack);
  }
  if (returns[0].type()->kind() == c10::TypeKind::TensorType) return enqueue_operator(op, stack);
  // The result is a number, as in `item()`.
  synchronize();
  torch::jit::Stack values =
      on_host(torch::jit::pop(*stack, op.schema().arguments().size()), host_view);
  op.callBoxed(values);
  stack->insert(stack->end(), values.begin(), values.end());
}

// As in CUDA, the host waits for a copy to or from the CPU.
inline at::Tensor copy(const at::Tensor& from, const at::Tensor& to, bool /*non_blocking*/) {
  Machine::get().enqueue(current_handle(), [source = host_view(from), target = host_view(to)] {
    target.copy_(source);
  });
  if (from.is_cpu() || to.is_cpu()) synchronize();
  return to;
}

inline at::Tensor empty_strided(at::IntArrayRef sizes, at::IntArrayRef strides,
                                std::optional<at::ScalarType> type,
                                std::optional<at::Layout> /*layout*/,
                                std::optional<at::Device> /*device*/,
                                std::optional<bool> /*pinned*/) {
  return new_tensor(sizes, strides, c10::dtype_or_default(type));
}

inline at::Tensor empty(at::IntArrayRef sizes, std::optional<at::ScalarType> type,
                        std::optional<at::Layout> /*layout*/, std::optional<at::Device> /*device*/,
                        std::optional<bool> /*pinned*/, std::optional<at::MemoryFormat> format) {
  return at::detail::empty_generic(sizes, c10::GetAllocator(at::kPrivateUse1),
                                   c10::DispatchKeySet(c10::DispatchKey::PrivateUse1),
                                   c10::dtype_or_default(type), format);
}

// It lets `Module::to` give a parameter the data of another device.
inline bool may_share_data(const at::Tensor& /*to*/, const at::Tensor& /*from*/) { return true; }

/// Call it once in a process, before its first backward pass.
inline void register_with_libtorch() {
  static Allocator allocator;
  static const Guard guard;
  static Hooks hooks;
  c10::register_privateuse1_backend("deferred");
  c10::SetAllocator(at::kPrivateUse1, &allocator);
  c10::impl::registerDeviceGuard(at::kPrivateUse1, &guard);
  at::RegisterPrivateUse1HooksInterface(&hooks);

  constexpr c10::DispatchKey key = c10::DispatchKey::PrivateUse1;
  static torch::Library kernels(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  kernels.impl("empty.memory_format", &empty);
  kernels.impl("empty_strided", &empty_strided);
  kernels.impl("_copy_from", &copy);
  kernels.impl("_has_compatible_shallow_copy_type", &may_share_data);
  static torch::Library others(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
  others.fallback(torch::CppFunction::makeFromBoxedFunction<&any_operator>());
}

}  // namespace cohort::test::deferred
