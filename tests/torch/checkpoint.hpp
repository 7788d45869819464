// For tests of backward passes: activation checkpointing, and a backward that throws.
#pragma once

#include <torch/torch.h>

#include <functional>
#include <stdexcept>

namespace cohort::test {

using Segment = std::function<torch::Tensor(const torch::Tensor&)>;

/// Runs a segment without a graph, and again in a nested backward, as PyTorch's reentrant
/// `checkpoint` does. The outer graph does not hold the segment's parameters.
struct Checkpoint : torch::autograd::Function<Checkpoint> {
  struct Saved : torch::CustomClassHolder {
    explicit Saved(Segment code) : segment(std::move(code)) {}
    Segment segment;
  };

  static torch::Tensor forward(torch::autograd::AutogradContext* context, const torch::Tensor& x,
                               const Segment& segment) {
    context->save_for_backward({x});
    context->saved_data["segment"] = c10::IValue::make_capsule(c10::make_intrusive<Saved>(segment));
    return segment(x).clone();
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* context,
                                                 const torch::autograd::variable_list& gradients) {
    const torch::Tensor x = context->get_saved_variables()[0].detach().requires_grad_();
    const auto saved = context->saved_data["segment"].toCapsule();
    const torch::AutoGradMode record(true);
    static_cast<Saved&>(*saved).segment(x).backward(gradients[0]);
    return {x.grad(), {}};
  }
};

inline constexpr const char* planned_failure = "a planned failure";

/// The same values, but a backward pass that comes here throws `planned_failure`.
inline torch::Tensor fail_in_backward(const torch::Tensor& x) {
  torch::Tensor copy = x.clone();
  if (copy.requires_grad()) {
    copy.register_hook([](const torch::Tensor&) { throw std::runtime_error(planned_failure); });
  }
  return copy;
}

}  // namespace cohort::test
