// The traffic of one step between the ranks' reducers. None of it is public.
//
// Every exchange reduces all buckets, whatever has happened on a rank, so the ranks' calls always
// match. Three extra elements in the last bucket say whether any rank has something unusual to
// report. Only then do the ranks also share a `Status`, and after a failure its cause.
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
#include "cohort/torch/gradient.hpp"
#include "cohort/torch/reducer_options.hpp"

namespace cohort::detail {

// Flags for each rank and for each gradient, which an exchange merges over the ranks.
class Status {
 public:
  enum RankFlag : std::uint16_t {
    gave_up = 1,      // The exchange is void.
    involved = 2,     // If it is void, so is this rank's step.
    joined = 4,       // The rank has run out of data.
    idle = 8,         // It has run no backward pass in this step.
    stepped = 16,     // It has data, and has changed its parameters since the last exchange.
    stood = 32,       // It has data, and has not.
    doubts = 64,      // It has reason to think that the ranks' parameters differ.
    recounts = 128,   // Its gradients were zeroed within a step, so it keeps two counts of passes.
    uncounted = 256,  // No count has brought it to this exchange.
  };
  enum GradientFlag : std::uint8_t {
    used = 1,      // It is defined.
    late = 2,      // Autograd added to it after it was sent.
    dense = 4,     // It travels as a sparse tensor, but is not one.
    altered = 8,   // It includes an earlier sum that the application has changed in place.
    carried = 16,  // It includes the last exchange's result.
  };

  Status(int ranks, std::size_t gradients) : ranks_(ranks), flags_(ranks + gradients) {}

  void set(RankFlag flag, int rank) { flags_[rank] |= flag; }
  void set(GradientFlag flag, std::size_t index) { flags_[ranks_ + index] |= flag; }
  [[nodiscard]] bool has(RankFlag flag, int rank) const { return (flags_[rank] & flag) != 0; }
  [[nodiscard]] bool has(GradientFlag flag, std::size_t index) const {
    return (flags_[ranks_ + index] & flag) != 0;
  }

  [[nodiscard]] bool any(RankFlag flag) const {
    return std::any_of(flags_.begin(), flags_.begin() + ranks_,
                       [&](std::uint16_t flags) { return (flags & flag) != 0; });
  }

  // Whether, apart from the ranks with `excused`, some have `flag` and some do not. Before merging,
  // only this rank has any flags, and the answer is no.
  [[nodiscard]] bool splits(RankFlag flag, RankFlag excused) const {
    std::array<bool, 2> seen{};
    for (int rank = 0; rank < ranks_; ++rank) {
      if (flags_[rank] != 0 && !has(excused, rank)) seen[has(flag, rank) ? 1 : 0] = true;
    }
    return seen[0] && seen[1];
  }

  [[nodiscard]] std::optional<int> first_without(RankFlag flag) const {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (!has(flag, rank)) return rank;
    }
    return std::nullopt;
  }

  [[nodiscard]] int count_without(RankFlag flag) const {
    return static_cast<int>(
        std::count_if(flags_.begin(), flags_.begin() + ranks_,
                      [&](std::uint16_t flags) { return (flags & flag) == 0; }));
  }

  // If this holds on all ranks, and all or none have stepped, merging tells them nothing new.
  [[nodiscard]] bool is_usual() const {
    return !any(gave_up) && !any(joined) && !any(idle) && !any(doubts) && !any(recounts) &&
           std::all_of(flags_.begin() + ranks_, flags_.end(),
                       [](std::uint16_t flags) { return (flags & ~carried) == used; });
  }

  [[nodiscard]] Buffer buffer() { return flags_; }

 private:
  int ranks_;
  std::vector<std::uint16_t> flags_;
};

// Call its methods without recording a graph, and from one thread at a time.
class Exchange {
 public:
  // Collective. Gives each gradient its `view` and `slot`, except those of the set `sparse`.
  Exchange(std::vector<Gradient>& gradients, const NamedSet& sparse, const ReducerOptions& options,
           const Communicator& comm, const CallOptions& call)
      : combine_(options.combine), call_(call), group_(comm) {
    if (!gradients.empty()) device_ = gradients.front().parameter.device();
    std::vector<Gradient*> members;
    std::vector<Parameter> slots{{"status", 3}};
    std::vector<std::vector<std::int64_t>> strides;
    for (Gradient& gradient : gradients) {
      const at::Tensor& parameter = gradient.parameter;
      if (sparse.contains(parameter)) continue;
      members.push_back(&gradient);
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
    if (!members.empty()) slots[0].type = slots[1].type;
    slot_count_ = slots.size();
    make_buckets(std::move(slots), options, comm);

    // Elements meet by their place in the bucket, so all ranks lay them out as rank 0 does.
    strides = group_.broadcast_value(strides, 0, call);
    for (Gradient* gradient : members) {
      const at::Tensor& parameter = gradient->parameter;
      gradient->view = view_of(gradient->slot, parameter.sizes(), strides[gradient->slot - 1],
                               type_in_bucket(parameter, options));
    }
    alert_ = view_of(
        0, {3}, {1},
        members.empty() ? at::kFloat : c10::toRealValueType(members[0]->view.scalar_type()));
  }

  // The same ranks, with a sequence of calls that is this object's own.
  [[nodiscard]] const Communicator& group() const { return group_; }

  // Says that a slot is filled. Its bucket may start at once.
  void send(std::size_t slot) {
    if (combine_ != Combine::adasum) sync_->ready(slot, on_current_stream(device_, call_));
  }

  // Collective. Completes an exchange whose slots have all been sent, and merges `status`. If a
  // rank has given up, it returns the error that says so, and the buckets hold rubbish.
  [[nodiscard]] std::optional<Error> finish(Status& status) {
    const CallOptions call = on_current_stream(device_, call_);
    // Adasum cannot run in the background for a rank that gives up, so there the status goes first.
    if (combine_ != Combine::adasum) {
      std::array<bool, 3> own{!status.is_usual(), status.any(Status::stepped),
                              status.any(Status::stood)};
      alert_.copy_(at::from_blob(own.data(), {3}, at::dtype(at::kBool)));
      sync_->ready(0, call);
      sync_->finish(call);
      const at::Tensor merged = alert_.to(at::Device(at::kCPU), at::kBool);
      const bool* const any = merged.const_data_ptr<bool>();
      if (!any[0] && !(any[1] && any[2])) return std::nullopt;
    }
    group_.all_reduce(status.buffer(), Op::bit_or, call_);
    if (status.any(Status::gave_up)) return failure_of_peers();
    if (combine_ == Combine::adasum) {
      for (std::size_t slot = 0; slot < slot_count_; ++slot) sync_->ready(slot, call);
      sync_->finish(call);
    }
    return std::nullopt;
  }

  // The counterpart of the other ranks' `finish` on a rank that gives up. It does not wait for
  // them, since they may first need this rank for another call. `settle` must come next.
  void abandon(Status status, const std::string& cause) {
    if (combine_ != Combine::adasum) {
      const CallOptions call = on_current_stream(device_, call_);
      alert_.fill_(1);
      sync_->ready(0, call);
      start_remaining_buckets(*sync_, call);
    }
    Abandoned& left = abandoned_.emplace(std::move(status), blank_causes());
    std::copy_n(cause.begin(), std::min(cause.size(), cause_bytes - 1),
                own_part(left.causes).begin());
    left.merging = group_.all_reduce_async(left.status.buffer(), Op::bit_or, call_);
    left.gathering = group_.all_gather_async(own_part(left.causes), left.causes, call_);
  }

  // Waits for the exchange that was abandoned, if one was, and returns its merged status.
  std::optional<Status> settle() {
    if (!abandoned_) return std::nullopt;
    if (combine_ != Combine::adasum) sync_->finish(on_current_stream(device_, call_));
    abandoned_->merging.wait();
    abandoned_->gathering.wait();
    Status status = std::move(abandoned_->status);
    abandoned_.reset();
    return status;
  }

  // Collective. Adds the ranks' combination of `part` to a bucket's result. Undefined is zero.
  void add_late_parts(const at::Tensor& view, const at::Tensor& part) const {
    const at::Tensor total = at::zeros(view.sizes(), view.options());
    if (part.defined()) total.add_(part);
    if (combine_ == Combine::average) total.div_(group_.get_world_size());
    all_reduce(total, Op::sum, group_, call_);
    view.add_(total);
  }

  // Collective. The ranks' combination of a gradient, of which only the non-zero rows travel.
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
    rows = all_gather(rows, group_, call_);
    values = all_gather(values, group_, call_);
    return at::_sparse_coo_tensor_unsafe(rows.unsqueeze(0), values, parameter.sizes(),
                                         values.options().layout(at::kSparse))
        .coalesce();
  }

 private:
  static constexpr std::size_t cause_bytes = 512;

  struct Abandoned {
    Abandoned(Status mine, std::vector<std::uint8_t> texts)
        : status(std::move(mine)), causes(std::move(texts)) {}
    Status status;
    std::vector<std::uint8_t> causes;
    Work merging;
    Work gathering;
  };

  // libcohort converts only host memory, so on a GPU the buckets themselves are narrow.
  static at::ScalarType type_in_bucket(const at::Tensor& parameter, const ReducerOptions& options) {
    if (!parameter.is_cuda() || options.compression == Compression::none ||
        parameter.is_complex() || parameter.element_size() <= 2) {
      return parameter.scalar_type();
    }
    return options.compression == Compression::float16 ? at::kHalf : at::kBFloat16;
  }

  // The buckets are cut from one block of memory, which the first of them obtains.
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
                    device_.is_cuda() ? Device::cuda(device_.index()) : Device{});
    };
    sync_.emplace(std::move(slots),
                  GradientSyncOptions{
                      .combine = options.combine,
                      .compression = device_.is_cuda() ? Compression::none : options.compression,
                      .bucket_bytes = options.bucket_bytes,
                      .allocator = allocator},
                  comm, call_);
  }

  std::byte* obtain_memory(std::size_t bytes) {
    if (device_.is_cuda()) {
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
    const Buffer place = sync_->buffer(slot);
    const at::TensorOptions options = at::dtype(type).device(device_);
    if (place.count() == 0) return at::empty_strided(sizes, strides, options);
    return at::from_blob(place.data(), sizes, strides, [memory = memory_](void*) {}, options);
  }

  [[nodiscard]] std::vector<std::uint8_t> blank_causes() const {
    return std::vector<std::uint8_t>(cause_bytes * group_.get_world_size());
  }

  // This rank's part of the ranks' causes.
  [[nodiscard]] std::span<std::uint8_t> own_part(std::vector<std::uint8_t>& causes) const {
    return std::span(causes).subspan(cause_bytes * group_.get_rank(), cause_bytes);
  }

  Error failure_of_peers() {
    std::vector<std::uint8_t> causes = blank_causes();
    group_.all_gather(own_part(causes), causes, call_);
    std::string ranks;
    std::string first_cause;
    int first = -1;
    for (int rank = 0; rank < group_.get_world_size(); ++rank) {
      const std::string cause(reinterpret_cast<const char*>(&causes[cause_bytes * rank]));
      if (cause.empty()) continue;
      ranks += c10::str(ranks.empty() ? "rank " : " and rank ", group_.to_world_rank(rank));
      if (first != -1) continue;
      first = group_.to_world_rank(rank);
      first_cause = cause;
    }
    if (first == -1) return Error("no gradients were combined, since another model's step failed");
    return Error(
        "no gradients were combined, since the step failed on " + ranks + ": " + first_cause,
        first);
  }

  Combine combine_;
  CallOptions call_;
  Communicator group_;
  at::Device device_ = at::kCPU;
  std::shared_ptr<void> memory_;
  std::optional<GradientSync> sync_;
  std::size_t slot_count_ = 0;
  at::Tensor alert_;  // Slot 0. Whether some rank is unusual, has stepped, and has stood.
  std::optional<Abandoned> abandoned_;
};

}  // namespace cohort::detail
