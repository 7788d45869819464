// One parameter's gradient on its way into a bucket and back. None of it is public.
#pragma once

#include <torch/types.h>

#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "cohort/error.hpp"

namespace cohort::detail {

// Call its methods without recording a graph.
class Gradient {
 public:
  Gradient(std::string parameter_name, at::Tensor tensor)
      : name(std::move(parameter_name)), parameter(std::move(tensor)) {}

  std::string name;
  at::Tensor parameter;
  at::Tensor view;       // Its place in a bucket. Undefined if it travels as a sparse tensor.
  std::size_t slot = 0;  // The number of that place.

  int arrivals = 0;          // How often autograd has added to it in this pass.
  int most_arrivals = 0;     // The most in any earlier pass.
  bool is_sent = false;      // The bucket holds it, and may be on its way.
  bool awaits_step = false;  // It has been exchanged since the optimiser's last step.
  bool is_cleared = false;   // The optimiser has zeroed it since the exchange.
  bool is_carried = false;   // This step began with the last exchange's result.
  at::Tensor altered_sum;    // That result, if this step began with it changed in place.
  at::Tensor left_share;     // On a rank that has just joined: its share of that result.

  [[nodiscard]] at::Tensor& value() const { return parameter.mutable_grad(); }

  void require_same_parameter() const {
    if (parameter.scalar_type() != type_ || parameter.device() != device_ ||
        parameter.sizes() != sizes_) {
      throw Error("parameter " + name +
                  " has changed its type, device or shape; drop the result of auto_model or "
                  "auto_optim, and call that again");
    }
  }

  // Throws unless the value, which is defined, can be combined.
  void require_usable() {
    require_same_parameter();
    if (value().sizes() != sizes_) {
      throw Error(c10::str("the gradient of ", name, " is ", value().sizes(),
                           ", but the parameter is ", parameter.sizes()));
    }
    if (arrivals != 0 && value().requires_grad()) {
      throw Error("a backward pass with create_graph cannot be combined; use autograd::grad");
    }
    if (is_lost_ && !value().is_sparse() && value().isnan().all().item<bool>()) {
      throw Error("the gradient of " + name +
                  " was lost when a backward pass failed; zero the gradients before going on");
    }
    is_lost_ = false;
  }

  // Puts the value in the bucket. An undefined one counts as zero.
  void pack() {
    const at::Tensor& now = value();
    if (!now.defined()) {
      view.zero_();
    } else if (now.layout() != at::kStrided) {
      view.copy_(now.to_dense());
    } else if (!is_in_bucket(now)) {
      view.copy_(now);
    } else if (!is_view(now)) {
      view.copy_(now.clone());
    }
    is_sent = true;
    note_local_value();
  }

  // Throws if the application has changed the value since `pack`, since the bucket lacks that.
  void require_as_sent() const {
    const at::Tensor& now = aside_.defined() ? aside_ : value();
    if (now.unsafeGetTensorImpl() == local_._unsafe_get_target() &&
        (is_part_ ? sample_of(now) == local_stamp_.sample
                  : version_of(now) == local_stamp_.version)) {
      return;
    }
    throw Error("the gradient of " + name +
                " was changed during backward, after it was sent; change it after backward, or "
                "run that pass under no_sync() and then call synchronize()");
  }

  // Remembers this rank's own value and the parameter's stamp, to see what becomes of them.
  void note_local_value() {
    const at::Tensor& now = value();
    local_ = Weak(now.getIntrusivePtr());
    has_local_ = now.defined();
    local_stamp_ = stamp_of(now);
    // Parts of one tensor share a version, which then says nothing about any one of them.
    is_part_ =
        now.defined() && now.has_storage() && now.storage().use_count() > 1 && !is_in_bucket(now);
    parameter_stamp_at_local_ = stamp_of(parameter);
  }

  // What has happened since `note_local_value`.
  [[nodiscard]] bool has_dropped_local_value() const {
    const bool is_untouched = value().unsafeGetTensorImpl() == local_._unsafe_get_target() &&
                              stamp_of(value()) == local_stamp_;
    return has_local_ && !is_untouched && is_zero();
  }
  [[nodiscard]] bool has_stepped_since_local_value() const {
    const Stamp now = stamp_of(parameter);
    return parameter.is_cpu() ? now.sample != parameter_stamp_at_local_.sample
                              : now != parameter_stamp_at_local_;
  }

  // Since `note_parameter`: whether the parameter has been written, as an optimiser does, and
  // whether it is seen to hold other values, which a clamp or a swap and its undoing leave alone.
  [[nodiscard]] bool has_stepped() const { return stamp_of(parameter) != parameter_stamp_; }
  [[nodiscard]] bool has_moved() const { return sample_of(parameter) != parameter_stamp_.sample; }
  void note_parameter() { parameter_stamp_ = stamp_of(parameter); }

  [[nodiscard]] bool is_zero() const {
    const at::Tensor& now = value();
    return !now.defined() || !(now.is_sparse() ? now._values() : now).any().item<bool>();
  }

  // Hides the value from autograd, so that what arrives next makes a tensor of its own.
  void set_aside() {
    if (!aside_.defined()) aside_ = std::exchange(value(), {});
  }
  // The same for a sum that was changed in place. `keep_share` then fills `altered_sum`.
  void set_aside_altered() {
    set_aside();
    is_altered_ = true;
  }
  [[nodiscard]] bool is_set_aside() const { return aside_.defined(); }

  // What has arrived since `set_aside`, if anything has.
  [[nodiscard]] at::Tensor late_part() const { return aside_.defined() ? value() : at::Tensor(); }

  // `put_back`, with the hidden value divided.
  void keep_share(double divisor) {
    if (!aside_.defined()) return;
    if (is_altered_) altered_sum = aside_.clone();
    if (divisor != 1) aside_.div_(divisor);
    put_back();
  }

  // Undoes `set_aside`: the value is the hidden one plus what came later.
  void put_back() {
    is_altered_ = false;
    if (!aside_.defined()) return;
    const at::Tensor hidden = std::exchange(aside_, {});
    if (!value().defined()) {
      value() = hidden;
    } else {
      value() = hidden.is_sparse() ? value() + hidden : hidden.add_(value());
    }
  }

  // For a failed exchange, which leaves rubbish in the buckets. A value that was sent from within
  // its bucket is gone, and becomes NaN until the application zeroes it.
  void leave_bucket() {
    const at::Tensor held = aside_.defined() ? aside_ : value();
    if (is_sent && is_in_bucket(held)) {
      aside_.reset();
      value() = at::full_like(held, std::numeric_limits<double>::quiet_NaN());
      is_lost_ = true;
    }
    put_back();
    if (is_in_bucket(value())) {
      const bool was_result = is_result();
      const bool was_marked = is_marked_tensor();
      value() = value().clone();
      if (was_result) {
        mark_as_result();
      } else if (was_marked) {
        result_ = Weak(value().getIntrusivePtr());
        result_stamp_.version = version() - 2;  // More than autograd's one addition.
      }
    }
    is_sent = false;
  }

  // Makes the bucket's contents the value. That is a copy if `may_view` is off, or if this rank's
  // parameter has another type or memory format than the bucket.
  void unpack(bool may_view) {
    require_same_parameter();
    const at::Tensor local = aside_.defined() ? std::exchange(aside_, {}) : value();
    const bool has_own_format =
        parameter.is_non_overlapping_and_dense() && parameter.strides() != view.strides();
    if (may_view && !has_own_format && view.scalar_type() == type_) {
      // The application never gets `view` itself, which it could point at other memory.
      value() = is_in_bucket(local) && is_view(local) ? local : view.variable_data();
    } else if (arrivals != 0 && local.defined() && local.layout() == at::kStrided &&
               !is_in_bucket(local)) {
      // Autograd has made this tensor, or has just added to it in place.
      value() = local.copy_(view);
    } else {
      value() = at::empty_like(parameter.detach()).copy_(view);
    }
  }

  // Notes that the value is the same on all ranks.
  void mark_as_result() {
    result_ = Weak(value().getIntrusivePtr());
    result_stamp_ = stamp_of(value());
    is_cleared = false;
  }

  // Whether the value is the tensor that was marked, with at most so many changes in place since.
  [[nodiscard]] bool is_marked_tensor(std::int64_t changes = INT64_MAX) const {
    return value().unsafeGetTensorImpl() == result_._unsafe_get_target() &&
           version() - result_stamp_.version <= changes;
  }

  // Whether the value is as it was marked.
  [[nodiscard]] bool is_result() const {
    return is_marked_tensor(0) && sample_of(value()) == result_stamp_.sample;
  }

 private:
  using Weak = c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;

  static std::int64_t version_of(const at::Tensor& tensor) {
    return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
  }
  [[nodiscard]] std::int64_t version() const { return version_of(value()); }

  // The version alone would miss libtorch's SGD, which writes through `data()`.
  struct Stamp {
    std::int64_t version = 0;
    std::uint64_t sample = 0;
    bool operator==(const Stamp&) const = default;
  };
  static Stamp stamp_of(const at::Tensor& tensor) {
    return {version_of(tensor), sample_of(tensor)};
  }

  // Writes through `data()` or a pointer do not move the version. The address and a few elements
  // give most of them away.
  static std::uint64_t sample_of(const at::Tensor& now) {
    if (!now.defined() || now.layout() != at::kStrided) return 0;
    const auto* const bytes = static_cast<const char*>(now.const_data_ptr());
    std::uint64_t hash = reinterpret_cast<std::uintptr_t>(bytes);
    if (!now.is_cpu() || bytes == nullptr || !now.is_non_overlapping_and_dense()) return hash;
    const std::size_t size = now.element_size();
    for (std::int64_t i = 0; i < now.numel(); i += (now.numel() / 8) + 1) {
      hash = (hash * 31) + std::hash<std::string_view>()({bytes + (i * size), size});
    }
    return hash;
  }

  [[nodiscard]] bool is_in_bucket(const at::Tensor& tensor) const {
    return view.defined() && tensor.defined() && tensor.has_storage() && view.numel() != 0 &&
           tensor.is_alias_of(view);
  }

  // For a tensor in the bucket: whether it shows the same elements as `view`.
  [[nodiscard]] bool is_view(const at::Tensor& tensor) const {
    return tensor.storage_offset() == 0 && tensor.strides() == view.strides() &&
           !tensor.is_conj() && !tensor.is_neg() && !tensor.requires_grad();
  }

  at::ScalarType type_ = parameter.scalar_type();
  at::Device device_ = parameter.device();
  std::vector<std::int64_t> sizes_ = parameter.sizes().vec();
  at::Tensor aside_;
  Weak result_{at::Tensor().getIntrusivePtr()};
  Stamp result_stamp_;
  Weak local_{at::Tensor().getIntrusivePtr()};
  Stamp local_stamp_;
  Stamp parameter_stamp_at_local_;
  Stamp parameter_stamp_;
  bool is_part_ = false;
  bool has_local_ = false;
  bool is_altered_ = false;
  bool is_lost_ = false;
};

}  // namespace cohort::detail
