// Describes tensors as the shards of a checkpoint, however they are cut among the ranks. Not
// public.
#pragma once

#include <torch/types.h>

#include <algorithm>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "cohort/sharded.hpp"
#include "cohort/torch/parameter_cut.hpp"
#include "cohort/torch/sharded_parameter.hpp"

namespace cohort::detail {

// It owns the contiguous copies that some shards need. Call its methods with grad mode off.
class TensorShards {
 public:
  using Stored = std::map<std::string, StoredTensor>;

  // For a load, `stored` is what the checkpoint holds, and is borrowed. Floating-point tensors are
  // then read in the type that they have there, and converted.
  explicit TensorShards(const Stored* stored = nullptr) : stored_(stored) {}

  [[nodiscard]] const std::vector<Shard>& all() const { return shards_; }

  // Adds a tensor that is laid out as `parameter` is or, if `sharded` is set, as its slice is.
  void add(const std::string& name, const at::Tensor& tensor, const at::Tensor& parameter,
           const ShardedParameter* sharded = nullptr) {
    require_dense(tensor, name);
    const std::shared_ptr<const ParameterCut> cut = ParameterCut::of(parameter);
    if (parameter.dim() == 0) {
      if (tensor.numel() != 0) add_piece(name, tensor.view(at::IntArrayRef()), {}, {});
      return;
    }
    if (cut == nullptr && sharded == nullptr) return add_piece(name, tensor, {}, {});
    Numbers whole(parameter.sizes().begin(), parameter.sizes().end());
    Numbers offsets(whole.size());
    if (sharded != nullptr) offsets[sharded->dim()] = sharded->first_row();
    if (cut == nullptr) return add_piece(name, tensor, whole, offsets);

    // The tensor holds a part of this rank's stretches, which lie apart in the whole.
    const CutRange& range = cut->range;
    const auto first = static_cast<std::int64_t>(offsets[cut->dim]);
    whole[cut->dim] = range.whole_length();
    for (std::int64_t block = 0; block < range.blocks; ++block) {
      const std::int64_t start = std::max(first, block * range.length);
      const std::int64_t end = std::min(first + tensor.size(cut->dim), (block + 1) * range.length);
      if (start >= end) continue;
      offsets[cut->dim] = (block * (range.block_length - range.length)) + range.first + start;
      add_piece(name, tensor.slice(cut->dim, start - first, end - first), whole, offsets);
    }
  }

  // Adds a number, which is borrowed.
  void add(const std::string& name, Buffer number) { shards_.push_back({name, number, {}}); }

  // Returns once the devices have done the work so far on their current streams.
  void await_devices() const {
    const auto on_device =
        std::ranges::find_if(pieces_, [](const auto& piece) { return !piece.second.is_cpu(); });
    if (on_device != pieces_.end()) current_stream(on_device->second.device()).synchronize();
  }

  // Call it when the shards have been loaded.
  void write_back_all() const {
    for (const auto& [tensor, contiguous] : pieces_) write_back(tensor, contiguous);
  }

 private:
  using Numbers = std::vector<std::size_t>;

  [[nodiscard]] at::Tensor form_of(const std::string& name, const at::Tensor& piece) const {
    if (stored_ != nullptr && stored_->contains(name) && piece.is_floating_point()) {
      for (const at::ScalarType type : {at::kHalf, at::kBFloat16, at::kFloat, at::kDouble}) {
        if (type != piece.scalar_type() && find_data_type(type) == stored_->at(name).type)
          return at::empty(piece.sizes(), piece.options().dtype(type));
      }
    }
    return contiguous_form(piece, name);
  }

  void add_piece(const std::string& name, const at::Tensor& piece, Numbers whole, Numbers offsets) {
    const at::Tensor& form = pieces_.emplace_back(piece, form_of(name, piece)).second;
    Shard shard{name, memory_of(form), Numbers(form.sizes().begin(), form.sizes().end()),
                std::move(whole), std::move(offsets)};
    if (form.is_complex()) {
      shard.shape.push_back(2);
      if (!shard.whole.empty()) {
        shard.whole.push_back(2);
        shard.offsets.push_back(0);
      }
    }
    shards_.push_back(std::move(shard));
  }

  const Stored* stored_;
  std::vector<Shard> shards_;
  std::vector<std::pair<at::Tensor, at::Tensor>> pieces_;  // Each with its contiguous form.
};

}  // namespace cohort::detail
