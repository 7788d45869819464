// The collective calls with which the ranks combine the gradients of one step. Not public.
//
// Every exchange reduces all buckets, even on a rank whose backward pass has failed, so the ranks'
// calls always match. Three extra elements in the last bucket, the summary, say whether any rank
// has something unusual to report. Only then do the ranks also merge their `ExchangeStatus`, and
// after a failure gather its cause. The host could not read a summary on a device without waiting
// for the whole backward pass, so there the ranks always merge the status, which is host memory.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cohort/gradient_sync.hpp"
#include "cohort/torch/exchange_status.hpp"
#include "cohort/torch/failure_causes.hpp"
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/reducer_options.hpp"

namespace cohort::detail {

// Owns the buckets and their group. Call its methods with grad mode off, from one thread at a time.
// On a device, each works on the stream that is current when it is called.
class Exchange {
 public:
  // Collective. Gives each gradient its `view` and `slot`, except those that `sparse` selects.
  Exchange(std::vector<Gradient>& gradients, const TensorSelection& sparse,
           const ReducerOptions& options, const Communicator& comm, const CallOptions& call)
      : combine_(options.combine), call_(call), group_(comm) {
    call_.stream = nullptr;
    if (!gradients.empty()) device_ = gradients.front().parameter.device();
    std::vector<Gradient*> bucketed;
    std::vector<Parameter> slots{{"status", 3}};
    std::vector<std::vector<std::int64_t>> strides;
    for (Gradient& gradient : gradients) {
      const at::Tensor& parameter = gradient.parameter;
      if (sparse.contains(parameter)) continue;
      bucketed.push_back(&gradient);
      gradient.slot = slots.size();
      slots.push_back(
          {gradient.name,
           static_cast<std::size_t>(parameter.numel() * (parameter.is_complex() ? 2 : 1)),
           data_type_of_scalar(c10::toRealValueType(type_in_bucket(parameter, options)))});
      // Autograd prefers a gradient with the parameter's own strides, where they leave no gaps.
      strides.push_back(parameter.is_non_overlapping_and_dense()
                            ? parameter.strides().vec()
                            : at::empty(parameter.sizes(), at::device(at::kMeta)).strides().vec());
    }
    if (!bucketed.empty()) slots[0].type = slots[1].type;
    slot_count_ = slots.size();
    make_buckets(std::move(slots), options, comm);

    // The reduction combines elements by their offset in the bucket, so all ranks must use the same
    // strides. They take rank 0's.
    strides = group_.broadcast_value(strides, 0, call);
    for (Gradient* gradient : bucketed) {
      const at::Tensor& parameter = gradient->parameter;
      gradient->view = view_of(gradient->slot, parameter.sizes(), strides[gradient->slot - 1],
                               type_in_bucket(parameter, options));
    }
    summary_ = view_of(
        0, {3}, {1},
        bucketed.empty() ? at::kFloat : c10::toRealValueType(bucketed[0]->view.scalar_type()));
  }

  // A private group of the same ranks, whose calls cannot interleave with the application's.
  [[nodiscard]] const Communicator& group() const { return group_; }

  // The device that holds the buckets.
  [[nodiscard]] at::Device device() const { return device_; }

  // Marks a slot as filled by the work on the current stream. The reduction of its bucket starts
  // once all of the bucket's slots are.
  void send(std::size_t slot) {
    if (combine_ != Combine::adasum) sync_->ready(slot, on_current_stream(device_, call_));
  }

  // Collective. Completes an exchange whose slots have all been sent, and merges `status` if any
  // rank has something to report. If a rank has aborted, it returns the error to throw, and the
  // buckets hold garbage.
  [[nodiscard]] std::optional<Error> finish(ExchangeStatus& status) {
    const CallOptions call = on_current_stream(device_, call_);
    // A rank that aborts cannot run Adasum in the background. So with Adasum the status is merged
    // first, and the buckets are reduced only if no rank has aborted.
    if (combine_ != Combine::adasum) {
      if (device_.is_cpu()) write_summary(status);
      sync_->ready(0, call);
      sync_->finish(call);
      if (device_.is_cpu() && summary_is_usual()) return std::nullopt;
    }
    group_.all_reduce(status.buffer(), Op::bit_or, call_);
    if (status.any(ExchangeStatus::aborted)) return FailureCauses(group_, "").hear(call_);
    if (combine_ == Combine::adasum) {
      for (std::size_t slot = 0; slot < slot_count_; ++slot) sync_->ready(slot, call);
      sync_->finish(call);
    }
    return std::nullopt;
  }

  // On a rank that has failed, starts the calls that match the other ranks' `finish`. It does not
  // wait for those ranks, since they may first need this one in another collective. The next call
  // on this object must be `wait_for_aborted`.
  void abort(ExchangeStatus status, const std::string& cause) {
    if (combine_ != Combine::adasum) {
      const CallOptions call = on_current_stream(device_, call_);
      if (device_.is_cpu()) summary_.fill_(1);
      sync_->ready(0, call);
      start_remaining_buckets(*sync_, call);
    }
    AbortedExchange& pending = aborted_.emplace(std::move(status), FailureCauses(group_, cause));
    pending.merging = group_.all_reduce_async(pending.status.buffer(), Op::bit_or, call_);
    pending.gathering = pending.causes.tell(call_);
  }

  // Waits for the calls that `abort` has started, and returns their merged status. Returns nothing
  // if there are none.
  std::optional<ExchangeStatus> wait_for_aborted() {
    if (!aborted_) return std::nullopt;
    if (combine_ != Combine::adasum) sync_->finish(on_current_stream(device_, call_));
    // This may run in a hook, and later hooks may write to the buckets on other streams.
    if (!device_.is_cpu()) current_stream(device_).synchronize();
    aborted_->merging.wait();
    aborted_->gathering.wait();
    ExchangeStatus status = std::move(aborted_->status);
    aborted_.reset();
    return status;
  }

  // Collective. Adds the ranks' combination of `part` to a result in a bucket. An undefined `part`
  // counts as zero.
  void add_late_parts(const at::Tensor& view, const at::Tensor& part) const {
    const at::Tensor total = at::zeros(view.sizes(), view.options());
    if (part.defined()) total.add_(part);
    if (combine_ == Combine::average) total.div_(group_.get_world_size());
    all_reduce(total, Op::sum, group_, call_);
    view.add_(total);
  }

  // Collective. Combines a sparse gradient by gathering each rank's non-zero rows.
  [[nodiscard]] at::Tensor combine_rows(const Gradient& gradient) const {
    const at::Tensor& parameter = gradient.parameter;
    at::Tensor local = gradient.value();
    if (local.defined() && !(local.is_sparse() && local.sparse_dim() == 1)) {
      local = local.to_dense().to_sparse(1);
    }
    at::Tensor rows = at::empty({0}, parameter.options().dtype(at::kLong));
    at::Tensor values = parameter.detach().slice(0, 0, 0);
    if (local.defined()) {
      local = local.coalesce();
      rows = local.indices()[0];
      values = local.values();
    }
    if (combine_ == Combine::average) values = values / group_.get_world_size();
    const TensorCollectives calls{group_, call_};
    const Rows counts = calls.rows_of_ranks(rows, "a sparse gradient");
    rows = calls.all_gather(contiguous_form(rows), counts);
    values = calls.all_gather(contiguous_form(values), counts);
    return at::_sparse_coo_tensor_unsafe(rows.unsqueeze(0), values, parameter.sizes(),
                                         values.options().layout(at::kSparse))
        .coalesce();
  }

 private:
  struct AbortedExchange {
    AbortedExchange(ExchangeStatus mine, FailureCauses texts)
        : status(std::move(mine)), causes(std::move(texts)) {}
    ExchangeStatus status;
    FailureCauses causes;
    Work merging;
    Work gathering;
  };

  void write_summary(const ExchangeStatus& status) const {
    std::array<bool, 3> own{!status.is_usual(), status.any(ExchangeStatus::stepped),
                            status.any(ExchangeStatus::not_stepped)};
    summary_.copy_(at::from_blob(own.data(), {3}, at::dtype(at::kBool)));
  }

  // Whether the reduced summary says that the status need not be merged.
  [[nodiscard]] bool summary_is_usual() const {
    const at::Tensor merged = summary_.to(at::kBool);
    const bool* const any = merged.const_data_ptr<bool>();
    return !any[0] && !(any[1] && any[2]);
  }

  // libcohort can compress only host memory, so on a device the buckets themselves have the 16-bit
  // type.
  static at::ScalarType type_in_bucket(const at::Tensor& parameter, const ReducerOptions& options) {
    if (parameter.is_cpu() || options.compression == Compression::none || parameter.is_complex() ||
        parameter.element_size() <= 2) {
      return parameter.scalar_type();
    }
    return options.compression == Compression::float16 ? at::kHalf : at::kBFloat16;
  }

  // All buckets lie in one block of memory, which is allocated when `GradientSync` asks for the
  // first of them. That callback is also how this object learns its private group.
  void make_buckets(std::vector<Parameter> slots, const ReducerOptions& options,
                    const Communicator& comm) {
    const auto padded = [](std::size_t count, DataType type) {
      return ((count * size_of(type)) + 63) / 64 * 64;
    };
    std::size_t total = 0;
    for (const Parameter& slot : slots) total += padded(slot.count, slot.type);
    std::byte* unused = nullptr;
    const auto allocator = [&](const Communicator& group, std::size_t count, DataType type) {
      if (unused == nullptr) {
        group_ = group;
        unused = obtain_memory(total);
      }
      return Buffer(std::exchange(unused, unused + padded(count, type)), count, type,
                    device_of(device_));
    };
    sync_.emplace(std::move(slots),
                  GradientSyncOptions{
                      .combine = options.combine,
                      .compression = device_.is_cpu() ? options.compression : Compression::none,
                      .bucket_bytes = options.bucket_bytes,
                      .allocator = allocator},
                  comm, call_);
  }

  std::byte* obtain_memory(std::size_t bytes) {
    if (!device_.is_cpu()) {
      const auto memory = std::make_shared<at::Tensor>(
          at::zeros({static_cast<std::int64_t>(bytes)}, at::dtype(at::kByte).device(device_)));
      memory_ = memory;
      return static_cast<std::byte*>(memory->data_ptr());
    }
    const auto memory =
        std::make_shared<Allocation<std::byte>>(group_.allocate<std::byte>(bytes, call_));
    memory_ = memory;
    return memory->data();
  }

  // The tensor shares ownership of the memory, since a gradient may outlive this object.
  [[nodiscard]] at::Tensor view_of(std::size_t slot, at::IntArrayRef sizes, at::IntArrayRef strides,
                                   at::ScalarType type) const {
    const Buffer memory = sync_->buffer(slot);
    const at::TensorOptions options = at::dtype(type).device(device_);
    if (memory.count() == 0) return at::empty_strided(sizes, strides, options);
    return at::from_blob(
        memory.data(), sizes, strides, [owner = memory_](void*) {}, options, device_);
  }

  Combine combine_;
  CallOptions call_;
  Communicator group_;
  at::Device device_ = at::kCPU;
  std::shared_ptr<void> memory_;
  std::optional<GradientSync> sync_;
  std::size_t slot_count_ = 0;
  at::Tensor summary_;  // Slot 0: whether any rank is unusual, has stepped, and has not stepped.
  std::optional<AbortedExchange> aborted_;
};

}  // namespace cohort::detail
