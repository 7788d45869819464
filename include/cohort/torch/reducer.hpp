// Ties a GradientSync to autograd, for `auto_model` and `auto_optim`. Only its options are public.
#pragma once

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "cohort/gradient_sync.hpp"
#include "cohort/torch/tensors.hpp"

namespace cohort {

/// How `auto_model` and `auto_optim` combine gradients. The same on every rank.
struct ReducerOptions {
  Combine combine = Combine::average;  ///< `adasum` needs CPU tensors.
  Compression compression = Compression::none;
  int passes_per_step = 1;  ///< Only the last of so many backward passes communicates.

  /// Lets ranks skip parameters. Turning it off saves one small call per step, which on a GPU also
  /// blocks the host.
  bool find_unused = true;
  std::optional<std::size_t> bucket_bytes{};

  friend bool operator==(const ReducerOptions&, const ReducerOptions&) = default;
};

namespace detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

// After a step, each parameter's gradient is the combination of what the ranks' `grad()` held. An
// undefined one counts as zero, and stays undefined if it is so everywhere.
class Reducer {
 public:
  // `after_step` runs at the end of each exchange, and may communicate.
  Reducer(const NamedTensors& parameters, const ReducerOptions& options, const Communicator& comm,
          const CallOptions& call, std::function<void()> after_step = nullptr)
      : options_(options),
        call_(call),
        after_step_(std::move(after_step)),
        sync_(make_sync(parameters, comm)) {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      entries_[index].view = view_of(sync_.buffer(index), entries_[index].parameter);
    }
    std::size_t index = 0;
    for (const auto& [name, parameter] : parameters) {
      if (!parameter.requires_grad() && hook_of(parameter) != nullptr) continue;  // It is watched.
      const auto place = parameter.requires_grad() ? std::optional(index++) : std::nullopt;
      // On the tensor itself: a hook on its accumulator would be lost to torch::load.
      torch::autograd::impl::set_post_acc_grad_hooks(parameter,
                                                     std::make_unique<Hook>(*this, name, place));
      hooked_.push_back(parameter);
    }
  }
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer() {
    for (const at::Tensor& parameter : hooked_) {
      const Hook* hook = hook_of(parameter);
      if (hook != nullptr && &hook->reducer == this)
        torch::autograd::impl::set_post_acc_grad_hooks(parameter, nullptr);
    }
  }

  // The reducer that combines this parameter's gradient, if there is one.
  static Reducer* of(const at::Tensor& parameter) {
    const Hook* hook = hook_of(parameter);
    return hook != nullptr && hook->index ? &hook->reducer : nullptr;
  }

  bool belongs_to_optimizer = false;

  void pause(int change) {
    const std::lock_guard lock(mutex_);
    pauses_ += change;
  }

  // Whether there are local gradients that no exchange has covered.
  [[nodiscard]] bool is_behind() {
    const std::lock_guard lock(mutex_);
    return behind_;
  }

  // Collective. Ends the step with the gradients as they are.
  void synchronize() {
    const std::lock_guard lock(mutex_);
    const at::NoGradGuard no_grad;
    in_pass_ = false;
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      Entry& entry = entries_[index];
      if (entry.handed_over) continue;
      if (entry.parameter.grad().defined()) {
        hand_over(index);
      } else if (entry.view.is_cuda()) {
        entry.view.zero_();
      }
    }
    sync_.finish(on_current_stream(device_, call_));
    take_results();
  }

  void join(const std::function<void()>& update) {
    if (is_behind()) throw Error("join() in the middle of a step would lose gradients");
    const auto clear = [this] {
      for (const Entry& entry : entries_) entry.parameter.mutable_grad().reset();
      if (!device_.is_cuda()) return;
      for (const at::Tensor& bucket : buckets_) bucket.zero_();
    };
    const auto keep_up = [&] {
      take_results();
      update();
      clear();
    };
    clear();
    sync_.join(keep_up, on_current_stream(device_, call_));
  }

 private:
  struct Hook final : torch::autograd::PostAccumulateGradHook {
    Hook(Reducer& owner, std::string parameter, std::optional<std::size_t> place)
        : reducer(owner), name(std::move(parameter)), index(place) {}
    void operator()(const at::Tensor& parameter) override {
      if (!index || !reducer.entries_[*index].describes(parameter)) {
        throw Error("parameter " + name +
                    (index ? " has changed its type, device or shape" : " is no longer frozen") +
                    "; drop the result of auto_model or auto_optim, and call that again");
      }
      reducer.on_gradient(*index);
    }
    Reducer& reducer;
    std::string name;
    std::optional<std::size_t> index;  // None for a frozen parameter.
  };

  struct Entry {
    at::Tensor parameter;
    at::ScalarType type = parameter.scalar_type();
    at::Tensor view{};  // Its place in a bucket.
    bool handed_over = false;

    [[nodiscard]] bool describes(const at::Tensor& now) const {
      return now.scalar_type() == type && now.device() == view.device() &&
             now.sizes() == view.sizes();
    }
  };

  static const Hook* hook_of(const at::Tensor& parameter) {
    // Asking a tensor that autograd has never seen would crash.
    torch::autograd::impl::materialize_autograd_meta(parameter);
    return dynamic_cast<const Hook*>(torch::autograd::impl::post_acc_grad_hooks(parameter).get());
  }

  GradientSync make_sync(const NamedTensors& parameters, const Communicator& comm) {
    if (options_.passes_per_step < 1) throw Error("passes_per_step must be at least 1");
    std::vector<Parameter> list;
    for (const auto& [name, tensor] : parameters) {
      if (hook_of(tensor) == nullptr && torch::autograd::impl::post_acc_grad_hooks(tensor))
        throw Error("parameter " + name + " has a post-accumulate hook already");
      if (!tensor.requires_grad()) continue;
      require_plain(tensor);
      if (!entries_.empty() && tensor.device() != device_) {
        throw Error("all parameters must be on one device, but " + name + " is not");
      }
      device_ = tensor.device();
      entries_.push_back({tensor});
      // libcohort converts only host memory, so on a GPU the buckets themselves are narrow.
      const bool narrows = device_.is_cuda() && options_.compression != Compression::none &&
                           tensor.element_size() > 2;
      const bool half = options_.compression == Compression::float16;
      // The ranks compare these names, and so the shapes.
      list.push_back({c10::str(name, ' ', tensor.sizes()), static_cast<std::size_t>(tensor.numel()),
                      !narrows ? data_type_of_scalar(tensor.scalar_type())
                      : half   ? DataType::float16
                               : DataType::bfloat16});
    }
    const auto allocator = [this](const Communicator& group, std::size_t count, DataType type) {
      return as_buffer(buckets_.emplace_back(make_bucket(group, count, type)));
    };
    return GradientSync(std::move(list),
                        {.combine = options_.combine,
                         .compression = options_.compression,
                         .find_unused = options_.find_unused,
                         .bucket_bytes = options_.bucket_bytes,
                         .allocator = allocator},
                        comm, call_);
  }

  // The tensor owns the memory, since a gradient that views it may outlive this reducer.
  [[nodiscard]] at::Tensor make_bucket(const Communicator& group, std::size_t count,
                                       DataType type) const {
    const at::ScalarType scalar = type == DataType::float16    ? at::kHalf
                                  : type == DataType::bfloat16 ? at::kBFloat16
                                  : type == DataType::float32  ? at::kFloat
                                                               : at::kDouble;
    const auto length = static_cast<std::int64_t>(count);
    if (device_.is_cuda()) return at::zeros({length}, at::dtype(scalar).device(device_));
    const auto memory = std::make_shared<Allocation<std::byte>>(
        group.allocate<std::byte>(count * size_of(type), call_));
    return at::from_blob(memory->data(), {length}, [memory](void*) {}, at::dtype(scalar));
  }

  // It has the parameter's own strides where they leave no gaps, as autograd prefers.
  [[nodiscard]] at::Tensor view_of(Buffer place, const at::Tensor& parameter) const {
    const auto address = reinterpret_cast<std::uintptr_t>(place.data());
    for (const at::Tensor& bucket : buckets_) {
      const std::uintptr_t offset = address - reinterpret_cast<std::uintptr_t>(bucket.data_ptr());
      if (offset >= bucket.nbytes() || place.count() == 0) continue;
      const at::Tensor flat = bucket.narrow(
          0, static_cast<std::int64_t>(offset / size_of(place.type())), parameter.numel());
      // variable_data gives each view a version counter of its own.
      return (parameter.is_non_overlapping_and_dense()
                  ? flat.as_strided(parameter.sizes(), parameter.strides())
                  : flat.view(parameter.sizes()))
          .variable_data();
    }
    return at::empty_like(parameter.detach());
  }

  void on_gradient(std::size_t index) {
    const std::lock_guard lock(mutex_);
    behind_ = true;
    if (pauses_ != 0) return;
    if (!std::exchange(in_pass_, true)) {
      ++passes_;
      torch::autograd::Engine::get_default_engine().queue_callback([this] { end_pass(); });
    }
    if (passes_ >= options_.passes_per_step && entries_[index].parameter.grad().defined()) {
      const at::NoGradGuard no_grad;
      hand_over(index);
    }
  }

  void end_pass() {
    in_pass_ = false;
    if (passes_ >= options_.passes_per_step) synchronize();
  }

  void hand_over(std::size_t index) {
    Entry& entry = entries_[index];
    if (entry.handed_over) {
      throw Error(
          "a parameter got a second gradient in one backward pass; wrap nested backward "
          "calls in no_sync(), and do not go on after a backward pass has thrown");
    }
    const at::Tensor& gradient = entry.parameter.grad();
    if (gradient.requires_grad()) {
      throw Error("a backward pass with create_graph cannot be combined; use autograd::grad");
    }
    if (!gradient.is_same(entry.view)) {
      entry.view.copy_(gradient.is_sparse() ? gradient.to_dense() : gradient);
    }
    entry.handed_over = true;
    sync_.ready(index, on_current_stream(device_, call_));
  }

  void take_results() {
    for (std::size_t index = 0; index < entries_.size(); ++index) {
      Entry& entry = entries_[index];
      entry.handed_over = false;
      if (sync_.used(index)) {
        entry.parameter.mutable_grad() = entry.view.to(entry.parameter.scalar_type());
      }
    }
    passes_ = 0;
    behind_ = false;
    if (after_step_) after_step_();
  }

  ReducerOptions options_;
  CallOptions call_;
  std::function<void()> after_step_;
  at::Device device_ = at::kCPU;
  std::vector<Entry> entries_;
  std::vector<at::Tensor> hooked_;
  std::vector<at::Tensor> buckets_;
  GradientSync sync_;

  std::mutex mutex_;  // Hooks run on autograd's threads.
  int pauses_ = 0;
  int passes_ = 0;
  bool in_pass_ = false;
  bool behind_ = false;
};

}  // namespace detail
}  // namespace cohort
