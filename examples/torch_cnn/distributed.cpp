// Trains a small CNN on Fashion-MNIST. single.cpp and distributed.cpp differ only in what cohort
// needs. Usage: PROGRAM [DATA_DIR [EPOCHS]]
#include <cohort/torch.hpp>
#include <iostream>

#include "cnn.hpp"

int main(int argc, char** argv) try {
  const cohort::Parallel parallel("auto");
  const cohort::SilenceOtherRanks silence;
  const std::string folder = argc > 1 ? argv[1] : fashion::default_folder;
  const int epochs = argc > 2 ? std::stoi(argv[2]) : 2;

  torch::manual_seed(0);
  torch::nn::Sequential model = fashion::make_cnn();
  const cohort::Replica replica = cohort::auto_model(model);
  torch::optim::SGD optimizer(model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  const auto loader = cohort::auto_dataloader(fashion::Images(folder, "train"), 128);
  const fashion::Images test(folder, "t10k");

  for (int epoch = 1; epoch <= epochs; ++epoch) {
    for (const auto& batch : *loader) {
      optimizer.zero_grad();
      torch::cross_entropy_loss(model->forward(batch.data), batch.target).backward();
      optimizer.step();
    }
    std::cout << "epoch=" << epoch << " accuracy=" << fashion::accuracy(model, test) << '\n';
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
