// Compiles the manual's libtorch samples. It declares the names that they leave to the reader.
#include <torch/torch.h>

#include <map>

#include "cohort/torch.hpp"

namespace cohort::test {

struct ManualSamples {
  struct Images : torch::data::datasets::BatchDataset<Images, torch::data::Example<>> {
    torch::data::Example<> get_batch(c10::ArrayRef<std::size_t> /*indices*/) override { return {}; }
    [[nodiscard]] std::optional<std::size_t> size() const override { return 0; }
  };

  // Never called, so it is compiled but leaves no code.
  void compile() {
#pragma GCC diagnostic ignored "-Wshadow"
#include "manual_samples.inc"
  }

  Images images;
  ShardLoader<Images> loader;
  torch::nn::Linear model = nullptr;
  std::function<void(const torch::data::Example<>&)> train;
  bool resuming = false;
  std::uint64_t epochs = 0;
  at::Tensor local_keys, queries, targets, boxes, losses;
};

}  // namespace cohort::test
