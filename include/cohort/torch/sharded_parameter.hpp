// One parameter of a sharded optimiser: which rows each rank updates, and this rank's part of its
// gradient. Not public.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "cohort/torch/tensors.hpp"

namespace cohort::detail {

// The "slice" is this rank's rows, and is what the optimiser updates. It views the parameter where
// it can. For a 16-bit parameter it is a float32 copy, the "master".
//
// The slice's `grad()` holds the combined gradient. The parameter's own holds this rank's local
// gradient only until that is sent. Between passes it holds a "placeholder" instead: NaN in the
// parameter's shape, with one element of memory. That shows when a module's `zero_grad` is called,
// and makes code fail that would otherwise clip or scale nothing in silence.
//
// Call the methods with grad mode off.
class ShardedParameter {
 public:
  // `loads` counts the elements that each rank has so far. The remainder of the rows goes to those
  // with the fewest.
  ShardedParameter(std::string tensor_name, at::Tensor tensor, int rank,
                   std::vector<std::int64_t>& loads)
      : name(std::move(tensor_name)),
        parameter(std::move(tensor)),
        shape_(parameter.sizes().vec()),
        type_(parameter.scalar_type()),
        rank_(rank) {
    // Leading dimensions of length 1 leave a slice of the next one contiguous.
    while (dim_ + 1 < parameter.dim() && parameter.size(dim_) == 1) ++dim_;
    const std::int64_t total = parameter.dim() == 0 ? 1 : parameter.size(dim_);
    row_length_ = total == 0 ? 0 : parameter.numel() / total;
    const std::int64_t ranks = std::ssize(loads);
    std::vector<int> by_load(ranks);
    std::iota(by_load.begin(), by_load.end(), 0);
    std::ranges::sort(by_load, {}, [&](int each) { return std::pair(loads[each], each); });
    starts_.assign(ranks + 1, 0);
    for (std::int64_t place = 0; place < ranks; ++place) {
      starts_[by_load[place] + 1] = (total / ranks) + (place < total % ranks ? 1 : 0);
      loads[by_load[place]] += starts_[by_load[place] + 1] * row_length_;
    }
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());

    const at::Tensor rows = own_rows();
    slice = rows.to(parameter.element_size() == 2 ? at::kFloat : type_).contiguous().detach();
    gradient_memory = at::empty(slice.sizes(), slice.options());
  }

  [[nodiscard]] bool has_master() const { return slice.scalar_type() != type_; }
  // The dimension along which it is cut, and where this rank's rows start in it.
  [[nodiscard]] std::int64_t dim() const { return dim_; }
  [[nodiscard]] std::int64_t first_row() const { return starts_[rank_]; }
  // Where a rank's elements start in the contiguous parameter, and how many it has.
  [[nodiscard]] std::int64_t first_of(int rank) const { return starts_[rank] * row_length_; }
  [[nodiscard]] std::int64_t count_of(int rank) const {
    return (starts_[rank + 1] - starts_[rank]) * row_length_;
  }
  // Of the whole gradient, in the type in which it is reduced.
  [[nodiscard]] std::size_t gradient_bytes() const {
    return row_length_ * starts_.back() * slice.element_size();
  }

  void require_unmoved() const {
    if (parameter.scalar_type() == type_ && parameter.device() == slice.device() &&
        parameter.sizes() == at::IntArrayRef(shape_)) {
      return;
    }
    throw Error("parameter " + name +
                " has changed its type, device or shape since shard_optim; do that first");
  }

  // Makes the slice follow what the application has written to the parameter, such as by loading
  // it. A master keeps its precision wherever it still rounds to the parameter's value.
  void refresh_slice() const {
    require_unmoved();
    if (has_master()) {
      const at::Tensor rows = own_rows();
      slice.copy_(at::where(slice.to(type_) == rows, slice, rows));
    } else if (!slice_views(parameter)) {
      slice.set_data(own_rows().contiguous());
    }
  }

  // Whether the slice is a part of this tensor's memory, so that updating one updates the other.
  [[nodiscard]] bool slice_views(const at::Tensor& whole) const {
    return whole.is_contiguous() && slice.is_alias_of(whole) &&
           slice.storage_offset() == whole.storage_offset() + first_of(rank_);
  }

  // Takes the local gradient out of the parameter, as a contiguous tensor of the slice's type.
  [[nodiscard]] at::Tensor take_local_gradient() const {
    const at::Tensor local = std::exchange(parameter.mutable_grad(), at::Tensor());
    if (!local.defined()) return at::zeros(shape_, slice.options());
    require_unmoved();
    if (local.sizes() != parameter.sizes() || local.device() != parameter.device())
      throw Error("the gradient of parameter " + name + " does not have its shape and device");
    if (local.has_storage()) note_use_on_current_stream(local.storage().data_ptr());
    return contiguous_form(local.to_dense().to(slice.scalar_type()), name);
  }

  void put_placeholder() {
    if (has_placeholder_ || !slice.grad().defined() || parameter.grad().defined() ||
        parameter.numel() == 0)
      return;
    if (!placeholder_.defined()) {
      cell_ = at::empty({}, slice.options().dtype(type_));
      placeholder_ = cell_.expand(shape_).detach();
    }
    cell_.fill_(NAN);
    placeholder_version_ = placeholder_._version();
    parameter.mutable_grad() = placeholder_;
    has_placeholder_ = true;
  }

  enum class Change : std::uint8_t {
    no_placeholder,
    none,
    zeroed,       // By the `zero_grad` of a module or an optimiser.
    overwritten,  // Replaced, or zeroed by hand. The placeholder cannot show if only a part was.
    altered,
  };

  // Removes the placeholder, and applies what the application has done to it to the slice.
  Change lift_placeholder() {
    if (!std::exchange(has_placeholder_, false)) return Change::no_placeholder;
    at::Tensor& local = parameter.mutable_grad();
    if (!local.defined() || !local.has_storage() || !local.is_alias_of(placeholder_)) {
      const bool had_gradient = std::exchange(slice.mutable_grad(), at::Tensor()).defined();
      return local.defined() && had_gradient ? Change::overwritten : Change::zeroed;
    }
    // A module detaches a gradient before it zeroes it.
    const bool is_detached = !std::exchange(local, at::Tensor()).is_same(placeholder_);
    if (!slice.grad().defined()) return Change::zeroed;
    // Reading the value would make the host wait for a device.
    if (placeholder_._version() == placeholder_version_ &&
        (!cell_.is_cpu() || std::isnan(cell_.item().toComplexDouble().real()))) {
      return Change::none;
    }
    if (cell_.item().toComplexDouble().real() != 0) return Change::altered;
    slice.grad().zero_();
    return is_detached ? Change::zeroed : Change::overwritten;
  }

  // Drops the local gradient or the placeholder.
  void clear_local_gradient() {
    has_placeholder_ = false;
    parameter.mutable_grad().reset();
  }

  std::string name;
  at::Tensor parameter;
  at::Tensor slice;
  // Where the slice's gradient goes. It is kept, since new memory costs page faults in each step.
  at::Tensor gradient_memory;

 private:
  [[nodiscard]] at::Tensor own_rows() const {
    const at::Tensor whole = parameter.detach();
    return (whole.dim() == 0 ? whole.unsqueeze(0) : whole)
        .slice(dim_, starts_[rank_], starts_[rank_ + 1]);
  }

  std::vector<std::int64_t> shape_;
  at::ScalarType type_;
  int rank_;
  std::int64_t dim_ = 0;
  std::int64_t row_length_ = 0;
  std::vector<std::int64_t> starts_;  // Each rank's first row, and then the number of rows.

  at::Tensor cell_;  // The placeholder's one element.
  at::Tensor placeholder_;
  std::int64_t placeholder_version_ = 0;
  bool has_placeholder_ = false;
};

}  // namespace cohort::detail
