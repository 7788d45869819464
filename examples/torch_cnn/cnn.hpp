// What the two programs share: the network, the images and the test. None of it knows about ranks.
#pragma once

#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/pooling.h>
#include <torch/optim/sgd.h>

#include <memory>

#include "dataset.hpp"

namespace fashion {

inline torch::nn::Sequential make_cnn() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Conv2d(nn::Conv2dOptions(1, 8, 5).stride(2)), nn::ReLU(),
                        nn::Conv2d(8, 16, 3), nn::ReLU(), nn::Flatten(),
                        nn::Linear(16 * 10 * 10, classes));
}

class Images : public torch::data::datasets::BatchDataset<Images, torch::data::Example<>> {
 public:
  Images(const std::string& folder, const std::string& part)
      : data_(std::make_shared<Dataset>(folder, part)) {}

  torch::data::Example<> get_batch(c10::ArrayRef<std::size_t> indices) override {
    const auto count = static_cast<std::int64_t>(indices.size());
    torch::data::Example<> batch(torch::empty({count, 1, side, side}),
                                 torch::empty({count}, torch::kLong));
    for (std::size_t i = 0; i < indices.size(); ++i) {
      data_->copy_image(indices[i], batch.data.data_ptr<float>() + (i * pixels));
      batch.target.data_ptr<std::int64_t>()[i] = data_->label(indices[i]);
    }
    return batch;
  }

  [[nodiscard]] std::optional<std::size_t> size() const override { return data_->size(); }

 private:
  std::shared_ptr<const Dataset> data_;
};

inline double accuracy(torch::nn::Sequential& model, const Images& images) {
  const torch::NoGradGuard no_grad;
  double correct = 0;
  const auto loader = torch::data::make_data_loader(images, 1000);
  for (const auto& batch : *loader) {
    correct += model->forward(batch.data).argmax(1).eq(batch.target).sum().item<double>();
  }
  return correct / static_cast<double>(*images.size());
}

}  // namespace fashion
