// Makes a module and its optimiser part of an `Elastic`'s state.
#pragma once

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <memory>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_set>
#include <utility>
#include <vector>

#include "cohort/elastic.hpp"
#include "cohort/torch/codec.hpp"
#include "cohort/torch/model.hpp"
#include "cohort/torch/optimizer.hpp"

namespace cohort {
namespace detail {

// Parameters are copied where they lie. Buffers may be resized, and an optimiser makes its state in
// its first step, so those two travel as values. This is a template so that an application can
// still declare a `Codec<at::Tensor>` of its own.
template <class Tensor>
class TrackedTraining final : public Tracked {
 public:
  TrackedTraining(std::shared_ptr<torch::nn::Module> module, torch::optim::Optimizer& optimizer)
      : module_(std::move(module)), optimizer_(optimizer) {
    for (const auto& [name, parameter] : module_->named_parameters().pairs()) add(name, parameter);
    std::unordered_set<const void*> known;
    for (const auto& [name, parameter] : parameters_) known.insert(parameter.unsafeGetTensorImpl());
    for (const auto& group : optimizer.param_groups()) {
      for (const at::Tensor& parameter : group.params()) {
        if (known.insert(parameter.unsafeGetTensorImpl()).second)
          add("#" + std::to_string(parameters_.size()), parameter);
      }
    }
  }

  [[nodiscard]] std::string describe() const override {
    std::ostringstream text;
    for (const auto& [name, parameter] : parameters_) {
      text << "parameter " << name << " of " << parameter.scalar_type() << parameter.sizes();
      if (!parameter.is_contiguous()) text << " with strides " << parameter.strides();
      text << (parameter.is_cpu() ? "\n" : " on a device\n");
    }
    for (const auto& buffer : module_->named_buffers()) text << "buffer " << buffer.key() << '\n';
    text << "an optimiser with " << optimizer_.param_groups().size() << " groups";
    return text.str();
  }

  [[nodiscard]] std::vector<Buffer> buffers() override {
    std::vector<Buffer> memory;
    for (const auto& [name, parameter] : parameters_) {
      // The order of the elements does not matter, since it is the same on all ranks.
      memory.push_back(memory_of(parameter.detach().as_strided({parameter.numel()}, {1})));
    }
    return memory;
  }

  [[nodiscard]] std::string save() override {
    const CopyableStateGuard copyable(optimizer_, world());
    std::stringstream stream;
    torch::save(optimizer_, stream);
    return encode(Saved(module_->buffers(), stream.str(), count_parameters_with_state(optimizer_)));
  }

  void load(std::string_view bytes) override {
    auto [buffers, archive, with_state] = decode<Saved>(bytes);
    overwrite_buffers(buffers);
    std::stringstream stream(std::move(archive));
    LoadTransaction transaction(optimizer_);
    const bool has_loaded = load_optimizer(optimizer_, stream);
    if (count_parameters_with_state(optimizer_) < with_state) {
      throw Error(
          "the optimiser's state cannot be handed to another rank, since its save() and load() "
          "leave it out; override them");
    }
    transaction.commit(has_loaded);
  }

  void keep() override {
    const torch::NoGradGuard no_grad;
    const std::vector<at::Tensor> buffers = module_->buffers();
    kept_.resize(buffers.size());
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (is_alike(kept_[i], buffers[i])) {
        kept_[i].copy_(buffers[i]);
      } else {
        kept_[i] = buffers[i].defined() ? buffers[i].clone() : at::Tensor();
      }
    }
  }

  // The gradients of a step that was not committed must not be added to those of the next.
  void roll_back() override {
    overwrite_buffers(kept_);
    for (const auto& [name, parameter] : parameters_) parameter.mutable_grad().reset();
  }

 private:
  using Saved = std::tuple<std::vector<Tensor>, std::string, std::size_t>;

  static bool is_alike(const at::Tensor& a, const at::Tensor& b) {
    return a.defined() && b.defined() && a.sizes() == b.sizes() && a.dtype() == b.dtype();
  }

  void add(const std::string& name, const at::Tensor& parameter) {
    if (!parameter.defined()) return;
    require_dense(parameter, name);
    if (!parameter.is_non_overlapping_and_dense()) {
      throw Error("parameter " + name +
                  " cannot be tracked, since its elements overlap or have gaps");
    }
    parameters_.emplace_back(name, parameter);
  }

  void overwrite_buffers(const std::vector<Tensor>& values) const {
    const torch::NoGradGuard no_grad;
    const std::vector<at::Tensor> buffers = module_->buffers();
    if (buffers.size() != values.size())
      throw Error(
          "a tracked module has got a new buffer; register all of them before Elastic::run");
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (is_alike(buffers[i], values[i])) {
        buffers[i].copy_(values[i]);
      } else if (buffers[i].defined() && values[i].defined()) {
        buffers[i].set_data(
            values[i].to(buffers[i].device(), values[i].scalar_type(), false, true));
      }
    }
  }

  std::shared_ptr<torch::nn::Module> module_;
  torch::optim::Optimizer& optimizer_;
  NamedTensors parameters_;
  std::vector<at::Tensor> kept_;  ///< The module's buffers at the last commit.
};

}  // namespace detail

/// Tracks a module's parameters and buffers, and its optimiser's state and options. Step the
/// optimiser inside `commit`, and call `auto_model` inside `run`. Not collective.
///
/// A forward pass changes buffers, such as BatchNorm's statistics. So each commit copies those, and
/// a step that fails is undone: they go back, and the gradients are dropped. Parameters and the
/// optimiser's state are copied only to a rank that needs them.
///
/// `module` is what `auto_model` takes. Move it to its device and type first. The optimiser is
/// borrowed. Throws as `Elastic::track` does.
template <class Module>
void track(Elastic& elastic, const std::string& name, Module&& module,
           torch::optim::Optimizer& optimizer) {
  // The type depends on `Module`, so that nothing is instantiated unless this function is.
  using Tensor = std::conditional_t<std::is_void_v<Module>, void, at::Tensor>;
  detail::track(elastic, name,
                std::make_unique<detail::TrackedTraining<Tensor>>(
                    detail::pointer_to(std::forward<Module>(module)), optimizer));
}

}  // namespace cohort
