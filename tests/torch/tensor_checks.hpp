// What the tests of tensors, their collectives and their loaders have in common.
#pragma once

#include <torch/torch.h>

#include "support/ranks.hpp"

namespace cohort::test {

/// Runs `body(rank)` on ranks that each compute with one thread.
inline void with_torch(int count, const std::function<void(int)>& body,
                       const std::string& backend = "shm") {
  on_ranks(backend, count, [&](int rank) {
    at::set_num_threads(1);
    body(rank);
  });
}

/// Whether two tensors have the same type and shape, and no element is further off than
/// `tolerance`.
inline testing::AssertionResult is_near(const at::Tensor& got, const at::Tensor& expected,
                                        double tolerance = 0) {
  if (!got.defined()) return testing::AssertionFailure() << "the tensor is undefined";
  if (got.sizes() != expected.sizes() || got.scalar_type() != expected.scalar_type()) {
    return testing::AssertionFailure() << c10::str("got ", got.toString(), got.sizes(), ", not ",
                                                   expected.toString(), expected.sizes());
  }
  if (got.numel() == 0) return testing::AssertionSuccess();
  const at::Tensor difference = got.to(at::kComplexDouble) - expected.to(at::kComplexDouble);
  const auto gap = difference.abs().max().item<double>();
  if (gap <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "an element is off by " << gap;
}

}  // namespace cohort::test
