// Parameters of a sharded optimiser that share one call: a reduce-scatter of their gradients, or an
// all-gather of their values. Not public.
//
// A large parameter is alone in its bucket, and is sent from where it lies, since its rows are in
// rank order already. Small ones are packed: rank 0's rows of each, then rank 1's, and so on.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <map>
#include <vector>

#include "cohort/torch/discard.hpp"
#include "cohort/torch/sharded_parameter.hpp"

namespace cohort::detail {

// Copies between contiguous tensors of one type, by flat positions. On a device the copies are made
// together by `finish`, and on the CPU at once, without the cost of two views for each.
class FlatCopies {
 public:
  void add(const at::Tensor& to, std::int64_t to_first, const at::Tensor& from,
           std::int64_t from_first, std::int64_t count) {
    if (count == 0) return;
    if (to.is_cpu()) {
      const std::int64_t width = to.element_size();
      std::memcpy(static_cast<std::byte*>(to.data_ptr()) + (to_first * width),
                  static_cast<const std::byte*>(from.data_ptr()) + (from_first * width),
                  count * width);
      return;
    }
    targets_.push_back(to.view(-1).narrow(0, to_first, count));
    sources_.push_back(from.view(-1).narrow(0, from_first, count));
  }

  void finish() const {
    if (!targets_.empty()) at::_foreach_copy_(targets_, sources_);
  }

 private:
  std::vector<at::Tensor> targets_;
  std::vector<at::Tensor> sources_;
};

// Call its methods with grad mode off. On a device, they work on the current stream.
struct ShardBucket {
  std::vector<ShardedParameter*> members;  // They have one type.
  std::size_t gradient_bytes = 0;

  // Sorts parameters into buckets, which are in the order in which their last members are.
  static std::vector<ShardBucket> plan(const std::vector<ShardedParameter*>& order,
                                       std::size_t bucket_bytes) {
    std::vector<ShardBucket> buckets;
    std::map<at::ScalarType, ShardBucket> open;
    for (ShardedParameter* each : order) {
      if (each->gradient_bytes() >= bucket_bytes / 8) {
        buckets.push_back({{each}, each->gradient_bytes()});
        continue;
      }
      ShardBucket& bucket = open[each->parameter.scalar_type()];
      bucket.members.push_back(each);
      bucket.gradient_bytes += each->gradient_bytes();
      if (bucket.gradient_bytes >= bucket_bytes) buckets.push_back(std::exchange(bucket, {}));
    }
    for (auto& entry : open) {
      if (!entry.second.members.empty()) buckets.push_back(std::move(entry.second));
    }
    return buckets;
  }

  [[nodiscard]] std::int64_t count_of(int rank) const {
    std::int64_t count = 0;
    for (const ShardedParameter* each : members) count += each->count_of(rank);
    return count;
  }

  // Takes the members' local gradients, as the input of the reduce-scatter.
  [[nodiscard]] at::Tensor take_gradients(int ranks) const {
    if (members.size() == 1) return members[0]->take_local_gradient();
    std::vector<at::Tensor> locals;
    locals.reserve(members.size());
    for (const ShardedParameter* each : members) locals.push_back(each->take_local_gradient());
    at::Tensor pack = at::empty({total_count()}, locals[0].options());
    FlatCopies copies;
    for_each_run(ranks, [&](std::size_t index, int rank, std::int64_t place) {
      const ShardedParameter& each = *members[index];
      copies.add(pack, place, locals[index], each.first_of(rank), each.count_of(rank));
    });
    copies.finish();
    for (at::Tensor& local : locals) discard(local);
    return pack;
  }

  // The memory for the result of the reduce-scatter.
  [[nodiscard]] at::Tensor new_result(int rank) const {
    const ShardedParameter& first = *members[0];
    if (members.size() == 1 && !first.slice.grad().defined()) return first.gradient_memory;
    return at::empty({count_of(rank)}, first.slice.options());
  }

  // Adds that result to the slices' gradients.
  void accumulate(const at::Tensor& result) const {
    FlatCopies copies;
    std::int64_t place = 0;
    for (const ShardedParameter* each : members) {
      at::Tensor& gradient = each->slice.mutable_grad();
      const std::int64_t count = each->slice.numel();
      if (gradient.defined()) {
        gradient.add_(result.narrow(0, place, count).view(gradient.sizes()));
      } else {
        gradient = each->gradient_memory;
        if (!gradient.is_same(result)) copies.add(gradient, 0, result, place, count);
      }
      place += count;
    }
    copies.finish();
  }

  // For a group of one rank, whose slices are the whole parameters: does all of the above.
  void keep_gradients() const {
    for (const ShardedParameter* each : members) {
      if (!each->parameter.grad().defined()) continue;
      const at::Tensor local =
          each->take_local_gradient().view(each->slice.sizes()).variable_data();
      at::Tensor& gradient = each->slice.mutable_grad();
      gradient = gradient.defined() ? gradient.add_(local) : local;
    }
  }

  // Starts the reduce-scatter. The tensors have the type of the gradients, and may be too long.
  Work start_scatter(const at::Tensor& in, const at::Tensor& out, Op op, const Communicator& group,
                     const CallOptions& call) const {
    const std::vector<std::size_t> counts = buffer_counts(group.get_world_size());
    const Buffer all = memory_of(in).slice(0, std::reduce(counts.begin(), counts.end()));
    const Buffer own = memory_of(out).slice(0, counts[group.get_rank()]);
    const CallOptions options = on_current_stream(in.device(), call);
    return are_even(counts) ? group.reduce_scatter_async(all, own, op, options)
                            : group.reduce_scatter_v_async(all, own, counts, op, options);
  }

  // Collective. Fills the parameters from all ranks' slices. The ranks compare `description`.
  void gather(std::string_view description, const Communicator& group,
              const CallOptions& call) const {
    const int ranks = group.get_world_size();
    const int self = group.get_rank();
    std::vector<at::Tensor> forms;
    for (const ShardedParameter* each : members) {
      const at::Tensor& form = forms.emplace_back(contiguous_form(each->parameter, each->name));
      if (each->slice_views(form)) continue;
      form.view(-1)
          .narrow(0, each->first_of(self), each->count_of(self))
          .copy_(each->slice.view(-1));
    }
    const bool is_packed = members.size() > 1 && ranks > 1;
    const at::Tensor pack = is_packed ? at::empty({total_count()}, forms[0].options()) : forms[0];
    const auto copy_runs = [&](bool is_packing) {
      FlatCopies copies;
      for_each_run(ranks, [&](std::size_t index, int rank, std::int64_t place) {
        const std::int64_t first = members[index]->first_of(rank);
        const std::int64_t count = members[index]->count_of(rank);
        if (is_packing && rank == self) copies.add(pack, place, forms[index], first, count);
        if (!is_packing && rank != self) copies.add(forms[index], first, pack, place, count);
      });
      copies.finish();
    };
    if (is_packed) copy_runs(true);
    if (ranks > 1)
      gather_in_place(memory_of(pack), description, group, on_current_stream(pack.device(), call));
    if (is_packed) copy_runs(false);
    for (std::size_t i = 0; i < members.size(); ++i)
      write_back(members[i]->parameter, forms[i], members[i]->name);
  }

 private:
  [[nodiscard]] std::int64_t total_count() const {
    return static_cast<std::int64_t>(gradient_bytes) / members[0]->slice.element_size();
  }

  // Calls `visit(index of a member, rank, place in the pack)` in the order of the pack.
  template <class Visit>
  void for_each_run(int ranks, const Visit& visit) const {
    std::int64_t place = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      for (std::size_t index = 0; index < members.size(); ++index) {
        visit(index, rank, place);
        place += members[index]->count_of(rank);
      }
    }
  }

  // In a `Buffer`, a complex number is two elements.
  [[nodiscard]] std::vector<std::size_t> buffer_counts(int ranks) const {
    std::vector<std::size_t> counts(ranks);
    for (int rank = 0; rank < ranks; ++rank)
      counts[rank] = count_of(rank) * (members[0]->slice.is_complex() ? 2 : 1);
    return counts;
  }

  void gather_in_place(const Buffer& all, std::string_view description, const Communicator& group,
                       const CallOptions& call) const {
    const std::vector<std::size_t> counts = buffer_counts(group.get_world_size());
    const auto own = counts.begin() + group.get_rank();
    const Buffer in = all.slice(std::reduce(counts.begin(), own), *own);
    TensorCall request{Operation::all_gather, in, all, description};
    if (!are_even(counts)) {
      request.operation = Operation::all_gather_v;
      request.out_counts = counts;
    }
    call_on_tensors(request, group, call);
  }
};

}  // namespace cohort::detail
