// Broadcasts many tensors in few calls. Not public.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cohort/detail/replicas.hpp"
#include "cohort/detail/tensor_calls.hpp"
#include "cohort/torch/devices.hpp"
#include "cohort/torch/elements.hpp"

namespace cohort::detail {

// Tensors with names such as "norm.running_mean", which the ranks compare and errors show.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// The one device, other than the CPU, that holds any of the tensors; or else the CPU. Throws
// `Error` if there are several, or if a tensor cannot be sent.
inline at::Device common_device(const NamedTensors& tensors) {
  at::Device device = at::kCPU;
  for (const auto& [name, tensor] : tensors) {
    require_dense(tensor, name);
    if (tensor.is_cpu()) continue;
    if (!device.is_cpu() && tensor.device() != device) {
      throw Error(c10::str(name, " is on ", tensor.device(), ", but an earlier tensor is on ",
                           device, "; apart from the CPU, one call takes one device"));
    }
    device = tensor.device();
  }
  return device;
}

// Collective. Throws `MismatchError` unless the ranks' lists have the same names, lengths and
// types, and the same tensors on the CPU.
inline void require_same_list(const NamedTensors& tensors, const Communicator& comm,
                              const CallOptions& options) {
  std::vector<std::string> descriptions;
  for (const auto& [name, tensor] : tensors) {
    const DataType type = find_data_type(tensor.scalar_type()).value_or(DataType::byte);
    std::string& text = descriptions.emplace_back(name);
    text.append(" of ").append(std::to_string(tensor.nbytes() / size_of(type))).append(" ");
    text.append(name_of(type)).append(tensor.is_cpu() ? "" : " on a device");
    const std::string elements = describe_elements(tensor, {});
    if (!elements.empty()) text.append(" (").append(elements).append(")");
  }
  require_agreement(comm, "broadcast_tensors", descriptions, options);
}

// Broadcasts the small tensors of one device as packs of bytes, whatever their types. A pack costs
// one call and one copy by libtorch, on the current stream.
class DevicePacker {
 public:
  // Borrows the arguments.
  DevicePacker(std::string_view description, int root, const Communicator& comm,
               const CallOptions& options)
      : description_(description), root_(root), comm_(comm), options_(options) {}

  // Whether a tensor is better sent in a pack than in a call of its own.
  static bool takes(const at::Tensor& tensor) {
    return !tensor.is_cpu() && tensor.nbytes() <= largest_member;
  }

  // Collective. `contiguous` is a contiguous form, which must live until `flush` has returned.
  void add(const at::Tensor& contiguous) {
    const auto bytes = static_cast<std::int64_t>(contiguous.nbytes());
    if (bytes == 0) return;
    if (bytes_ + bytes > capacity) flush();
    // Unlike a view, this may be written even if it shows an inference tensor.
    members_.push_back(at::for_blob(contiguous.data_ptr(), {bytes})
                           .options(at::dtype(at::kByte).device(contiguous.device()))
                           .target_device(contiguous.device())
                           .make_tensor());
    lengths_.push_back(bytes);
    bytes_ += bytes;
  }

  // Collective. Broadcasts what has been added.
  void flush() {
    if (members_.size() == 1) {
      broadcast(members_.front());
    } else if (!members_.empty() && comm_.get_rank() == root_) {
      broadcast(at::cat(members_));
    } else if (!members_.empty()) {
      const at::Tensor pack = at::empty({bytes_}, members_.front().options());
      broadcast(pack);
      at::_foreach_copy_(members_, pack.split_with_sizes(lengths_));
    }
    members_.clear();
    lengths_.clear();
    bytes_ = 0;
  }

 private:
  static constexpr std::size_t largest_member = 4 << 20;
  static constexpr std::int64_t capacity = 32 << 20;

  void broadcast(const at::Tensor& pack) const {
    const Buffer memory = memory_of(pack);
    call_on_tensors({Operation::broadcast, memory, memory, description_, {}, root_}, comm_,
                    options_);
  }

  std::string_view description_;
  int root_;
  const Communicator& comm_;
  const CallOptions& options_;
  std::vector<at::Tensor> members_;
  std::vector<std::int64_t> lengths_;
  std::int64_t bytes_ = 0;
};

// Collective. Overwrites each tensor with the root's. The ranks must know that their lists are the
// same, since they compare only each call's length and `description`.
inline void broadcast_list(const NamedTensors& tensors, std::string_view description, int root,
                           const Communicator& comm, const CallOptions& options) {
  const at::Device device = common_device(tensors);
  const StreamDetour detour(device, options);
  const CallOptions call = on_current_stream(device, detour.options());
  DevicePacker packer(description, root, comm, call);
  std::vector<at::Tensor> forms;
  std::vector<Buffer> others;
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor& contiguous = forms.emplace_back(contiguous_form(tensor, name));
    if (DevicePacker::takes(contiguous)) {
      packer.add(contiguous);
    } else {
      others.push_back(memory_of(contiguous));
    }
  }
  packer.flush();
  broadcast_packed(others, description, root, comm, call);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    write_back(tensors[i].second, forms[i], tensors[i].first);
  }
}

// Collective. The same, but the ranks first compare their lists.
inline void broadcast_named(const NamedTensors& tensors, int root, const Communicator& comm,
                            const CallOptions& options) {
  common_device(tensors);  // A tensor that cannot be sent is refused before any call.
  require_same_list(tensors, comm, options);
  broadcast_list(tensors, {}, root, comm, options);
}

}  // namespace cohort::detail
