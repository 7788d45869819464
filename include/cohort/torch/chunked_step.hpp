// Runs one of libtorch's element-wise optimisers on a long tensor a chunk at a time. Not public.
//
// Such an optimiser makes about ten passes over each tensor, and temporary copies of it. On the
// CPU, a chunk stays in the cache for all of those, and its copies take no memory to speak of.
#pragma once

#include <ATen/Parallel.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <utility>
#include <vector>

#include "cohort/torch/optimizer_state.hpp"

namespace cohort::detail {

// A class that derives from one of these may count its steps, so it does not qualify.
template <class Stepper>
concept StepsInChunks =
    std::same_as<Stepper, torch::optim::SGD> || std::same_as<Stepper, torch::optim::Adam> ||
    std::same_as<Stepper, torch::optim::AdamW> || std::same_as<Stepper, torch::optim::RMSprop> ||
    std::same_as<Stepper, torch::optim::Adagrad>;

// While it lives, it lends the optimiser other parameters. The real ones must be contiguous.
template <StepsInChunks Stepper>
class ChunkedStep {
 public:
  explicit ChunkedStep(Stepper& optimizer) : optimizer_(optimizer) {
    for (auto& group : optimizer.param_groups()) real_.push_back(std::exchange(group.params(), {}));
  }
  ChunkedStep(const ChunkedStep&) = delete;
  ChunkedStep& operator=(const ChunkedStep&) = delete;
  ~ChunkedStep() {
    for (std::size_t group = 0; group < real_.size(); ++group)
      lent(group) = std::move(real_[group]);
  }

  void run() {
    const at::NoGradGuard no_grad;
    const auto is_short = [&](const at::Tensor& each) {
      return !each.is_cpu() || each.numel() <= length_ || !each.grad().defined();
    };
    for (std::size_t group = 0; group < real_.size(); ++group) {
      for (const at::Tensor& parameter : real_[group]) {
        if (!is_short(parameter)) step_long(group, parameter);
      }
    }
    for (std::size_t group = 0; group < real_.size(); ++group)
      std::ranges::copy_if(real_[group], std::back_inserter(lent(group)), is_short);
    optimizer_.Stepper::step();
  }

 private:
  std::vector<at::Tensor>& lent(std::size_t group) {
    return optimizer_.param_groups()[group].params();
  }

  void step_long(std::size_t group, const at::Tensor& parameter) {
    const at::Tensor gradient = parameter.grad().flatten();
    StateFields whole(optimizer_, parameter, StateFields::Use::own);
    bool has_state = false;
    std::int64_t steps = 0;
    for (std::int64_t first = 0; first < parameter.numel(); first += length_) {
      const auto chunk_of = [&](const at::Tensor& all) {
        return all.view(-1).slice(0, first, first + length_);
      };
      const at::Tensor chunk = chunk_of(parameter);
      chunk.mutable_grad() = chunk_of(gradient);
      if (StateFields before(optimizer_, parameter); before.exists) {
        for (const auto& field : before.fields) {
          if (field.tensor->defined()) *field.tensor = chunk_of(*field.tensor);
        }
        optimizer_.state().insert_or_assign(chunk.unsafeGetTensorImpl(), std::move(before.state));
      }
      lent(group) = {chunk};
      optimizer_.Stepper::step();
      const StateFields after(optimizer_, chunk);
      optimizer_.state().erase(chunk.unsafeGetTensorImpl());

      // In its first step, the optimiser makes the chunk a state of its own.
      for (std::size_t i = 0; i < after.fields.size(); ++i) {
        const at::Tensor& part = *after.fields[i].tensor;
        at::Tensor& all = *whole.fields[i].tensor;
        if (part.defined() && !all.defined()) all = at::empty_like(parameter);
        if (part.defined() && !part.is_alias_of(all)) chunk_of(all).copy_(part);
      }
      has_state = after.exists;
      if (after.step != nullptr) steps = *after.step;
    }
    lent(group).clear();
    if (whole.step != nullptr) *whole.step = steps;
    if (has_state && !whole.exists)
      optimizer_.state().insert_or_assign(parameter.unsafeGetTensorImpl(), std::move(whole.state));
  }

  Stepper& optimizer_;
  std::vector<std::vector<at::Tensor>> real_;  // The parameters of each group.
  std::int64_t length_ = std::int64_t{32'768} * at::get_num_threads();
};

}  // namespace cohort::detail
