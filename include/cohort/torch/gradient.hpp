// Moves one parameter's gradient into its bucket and back, and tracks what the application does to
// it in between. Not public.
//
// The "value" is the tensor in the parameter's `grad()`. An "exchange" combines all ranks' buckets,
// and the "result" is the value that it leaves, which is the same on all ranks.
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

// Call its methods with grad mode off.
class Gradient {
 public:
  Gradient(std::string parameter_name, at::Tensor tensor)
      : name(std::move(parameter_name)), parameter(std::move(tensor)) {}

  std::string name;
  at::Tensor parameter;
  at::Tensor view;       // Its memory in a bucket. Undefined if it is sent as a sparse tensor.
  std::size_t slot = 0;  // Its index in the `GradientSync` that owns the buckets.

  int accumulations = 0;       // How often autograd has added to it in this backward pass.
  int most_accumulations = 0;  // The highest such count in any earlier pass.
  bool is_sent = false;        // It is in its bucket, which may be in flight.
  bool awaits_step = false;    // It has been exchanged since the optimiser's last step.
  bool is_cleared = false;     // The optimiser has zeroed it since the exchange.
  bool is_carried = false;     // This step adds to the last exchange's result.
  at::Tensor altered_sum;      // A copy of that result, if the application had changed it in place.
  at::Tensor share_at_join;    // This rank's share of that result, saved as it enters `join`.

  [[nodiscard]] at::Tensor& value() const { return parameter.mutable_grad(); }

  void require_same_parameter() const {
    if (parameter.scalar_type() != type_ || parameter.device() != device_ ||
        parameter.sizes() != sizes_) {
      throw Error("parameter " + name +
                  " has changed its type, device or shape; drop the result of auto_model or "
                  "auto_optim, and call that again");
    }
  }

  // Throws `Error` unless the value can be combined. The value must be defined.
  void require_usable() {
    require_same_parameter();
    if (value().sizes() != sizes_) {
      throw Error(c10::str("the gradient of ", name, " is ", value().sizes(),
                           ", but the parameter is ", parameter.sizes()));
    }
    if (accumulations != 0 && value().requires_grad()) {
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

  // Throws `Error` if the application has changed the value since `pack`, because the bucket lacks
  // that change.
  void require_as_sent() const {
    const at::Tensor& now = stashed_.defined() ? stashed_ : value();
    if (now.unsafeGetTensorImpl() == local_._unsafe_get_target() &&
        (shares_storage_ ? sampled_hash_of(now) == local_stamp_.sampled_hash
                         : version_of(now) == local_stamp_.version)) {
      return;
    }
    throw Error("the gradient of " + name +
                " was changed during backward, after it was sent; change it after backward, or "
                "run that pass under no_sync() and then call synchronize()");
  }

  // Records the value before it is combined, and the state of the parameter, to detect later
  // changes.
  void note_local_value() {
    const at::Tensor& now = value();
    local_ = Weak(now.getIntrusivePtr());
    has_local_ = now.defined();
    local_stamp_ = stamp_of(now);
    // Views of one tensor share a version counter, which then says nothing about any one of them.
    shares_storage_ =
        now.defined() && now.has_storage() && now.storage().use_count() > 1 && !is_in_bucket(now);
    parameter_stamp_at_local_ = stamp_of(parameter);
  }

  // Whether the application has zeroed or reset the value since `note_local_value`.
  [[nodiscard]] bool has_dropped_local_value() const {
    const bool is_untouched = value().unsafeGetTensorImpl() == local_._unsafe_get_target() &&
                              stamp_of(value()) == local_stamp_;
    return has_local_ && !is_untouched && is_zero();
  }
  [[nodiscard]] bool parameter_changed_since_local_value() const {
    const Stamp now = stamp_of(parameter);
    return parameter.is_cpu() ? now.sampled_hash != parameter_stamp_at_local_.sampled_hash
                              : now != parameter_stamp_at_local_;
  }

  // Whether the parameter has been written since `note_parameter`, as an optimiser's step does.
  [[nodiscard]] bool parameter_was_written() const {
    return stamp_of(parameter) != parameter_stamp_;
  }
  // Whether a sample of its elements has changed since then. A write need not change them: a clamp
  // may have no effect, and a swap may have been undone.
  [[nodiscard]] bool parameter_values_changed() const {
    return sampled_hash_of(parameter) != parameter_stamp_.sampled_hash;
  }
  void note_parameter() { parameter_stamp_ = stamp_of(parameter); }

  [[nodiscard]] bool is_zero() const {
    const at::Tensor& now = value();
    return !now.defined() || !(now.is_sparse() ? now._values() : now).any().item<bool>();
  }

  // Takes the value out of `grad()`, so that autograd puts later gradients in a new tensor.
  void stash() {
    if (!stashed_.defined()) stashed_ = std::exchange(value(), {});
  }
  // `stash` for a summed result that was changed in place. `unstash_share` then fills
  // `altered_sum`.
  void stash_altered() {
    stash();
    is_altered_ = true;
  }
  [[nodiscard]] bool is_stashed() const { return stashed_.defined(); }

  // What autograd has accumulated since `stash`; undefined if nothing.
  [[nodiscard]] at::Tensor late_part() const { return stashed_.defined() ? value() : at::Tensor(); }

  // Divides the stashed value by `divisor`, and then calls `unstash`.
  void unstash_share(double divisor) {
    if (!stashed_.defined()) return;
    if (is_altered_) altered_sum = stashed_.clone();
    if (divisor != 1) stashed_.div_(divisor);
    unstash();
  }

  // Undoes `stash`: the value becomes the stashed one plus what autograd has accumulated since.
  void unstash() {
    is_altered_ = false;
    if (!stashed_.defined()) return;
    const at::Tensor stashed = std::exchange(stashed_, {});
    if (!value().defined()) {
      value() = stashed;
    } else {
      value() = stashed.is_sparse() ? value() + stashed : stashed.add_(value());
    }
  }

  // Gives the value memory of its own, because a failed exchange leaves garbage in the buckets. A
  // value that was sent from within its bucket is lost, and is NaN until the application zeroes it.
  void move_out_of_bucket() {
    const at::Tensor held = stashed_.defined() ? stashed_ : value();
    if (is_sent && is_in_bucket(held)) {
      stashed_.reset();
      value() = at::full_like(held, std::numeric_limits<double>::quiet_NaN());
      is_lost_ = true;
    }
    unstash();
    if (is_in_bucket(value())) {
      const bool was_unchanged = is_unchanged_result();
      const bool was_result_tensor = is_result_tensor();
      value() = value().clone();
      if (was_unchanged) {
        mark_as_result();
      } else if (was_result_tensor) {
        result_ = Weak(value().getIntrusivePtr());
        // The clone must look changed by more than the one addition that autograd makes.
        result_stamp_.version = version() - 2;
      }
    }
    is_sent = false;
  }

  // Makes the bucket's contents the value. That is a copy if `may_view` is off, or if this rank's
  // parameter has another type or memory format than the bucket.
  void unpack(bool may_view) {
    require_same_parameter();
    const at::Tensor local = stashed_.defined() ? std::exchange(stashed_, {}) : value();
    const bool has_own_format =
        parameter.is_non_overlapping_and_dense() && parameter.strides() != view.strides();
    if (may_view && !has_own_format && view.scalar_type() == type_) {
      // The application never gets `view` itself, which it could point at other memory.
      value() = is_in_bucket(local) && is_view(local) ? local : view.variable_data();
    } else if (accumulations != 0 && local.defined() && local.layout() == at::kStrided &&
               !is_in_bucket(local)) {
      // Autograd has made this tensor, or has just added to it in place.
      value() = local.copy_(view);
    } else {
      value() = at::empty_like(parameter.detach()).copy_(view);
    }
  }

  // Records that the value is a result, which means that it is the same on all ranks.
  void mark_as_result() {
    result_ = Weak(value().getIntrusivePtr());
    result_stamp_ = stamp_of(value());
    is_cleared = false;
  }

  // Whether the value is still the tensor of `mark_as_result`, changed in place at most `changes`
  // times since.
  [[nodiscard]] bool is_result_tensor(std::int64_t changes = INT64_MAX) const {
    return value().unsafeGetTensorImpl() == result_._unsafe_get_target() &&
           version() - result_stamp_.version <= changes;
  }

  // Whether the value is still that tensor, and unchanged.
  [[nodiscard]] bool is_unchanged_result() const {
    return is_result_tensor(0) && sampled_hash_of(value()) == result_stamp_.sampled_hash;
  }

 private:
  using Weak = c10::weak_intrusive_ptr<at::TensorImpl, at::UndefinedTensorImpl>;

  static std::int64_t version_of(const at::Tensor& tensor) {
    return tensor.defined() && !tensor.is_inference() ? tensor._version() : 0;
  }
  [[nodiscard]] std::int64_t version() const { return version_of(value()); }

  // Detects writes to a tensor. The version counter alone would miss libtorch's SGD, which writes
  // through `data()`.
  struct Stamp {
    std::int64_t version = 0;
    std::uint64_t sampled_hash = 0;
    bool operator==(const Stamp&) const = default;
  };
  static Stamp stamp_of(const at::Tensor& tensor) {
    return {version_of(tensor), sampled_hash_of(tensor)};
  }

  // A hash of the tensor's address and, on the CPU, of up to eight elements. It reveals most of the
  // writes that bypass the version counter.
  static std::uint64_t sampled_hash_of(const at::Tensor& now) {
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

  // The parameter's type, device and shape when the bucket was laid out.
  at::ScalarType type_ = parameter.scalar_type();
  at::Device device_ = parameter.device();
  std::vector<std::int64_t> sizes_ = parameter.sizes().vec();
  at::Tensor stashed_;
  Weak result_{at::Tensor().getIntrusivePtr()};  // The value at `mark_as_result`.
  Stamp result_stamp_;
  Weak local_{at::Tensor().getIntrusivePtr()};  // The value at `note_local_value`.
  Stamp local_stamp_;
  Stamp parameter_stamp_at_local_;
  Stamp parameter_stamp_;
  bool shares_storage_ = false;
  bool has_local_ = false;
  bool is_altered_ = false;
  bool is_lost_ = false;  // `move_out_of_bucket` has replaced the value by NaN.
};

}  // namespace cohort::detail
