// A libtorch module and its optimiser in an elastic job.
#include <csignal>

#include "cohort/torch.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

namespace nn = torch::nn;

constexpr std::int64_t rows = 12;
constexpr std::uint64_t total_steps = 8;

// Every rank draws the same batch for a step, and takes its rows of it.
at::Tensor rows_of_step(std::uint64_t step) {
  torch::manual_seed(100 + step);
  const std::int64_t share = rows / get_world_size();
  return torch::randn({rows, 2, 3, 3}, at::kDouble).narrow(0, get_rank() * share, share);
}

// Returns all parameters and buffers in a row. In generation 0, rank 0 dies between the forward and
// the backward pass of step 5, by which time the others have changed their statistics.
at::Tensor train_elastically(bool loses_a_rank) {
  torch::set_num_threads(1);
  torch::manual_seed(get_rank() + (10 * generation()));
  nn::Sequential model(nn::Conv2d(2, 4, 2), SyncBatchNorm(4), nn::Tanh(), nn::Flatten(),
                       nn::Linear(16, 1));
  model->to(at::kDouble);
  const at::Tensor kernel = model->parameters().front();
  kernel.set_data(kernel.contiguous(at::MemoryFormat::ChannelsLast));
  torch::optim::Adam optimizer(model->parameters(), 0.01);
  Elastic elastic;
  track(elastic, "model", model, optimizer);
  elastic.run([&] {
    const Replica replica = auto_model(model);
    while (elastic.step() < total_steps) {
      const at::Tensor loss = (model->forward(rows_of_step(elastic.step())) - 1).square().mean();
      if (loses_a_rank && elastic.step() == 5 && generation() == 0 && get_rank() == 0)
        std::raise(SIGKILL);
      loss.backward();
      elastic.commit([&] {
        optimizer.step();
        optimizer.zero_grad();
        auto& options = optimizer.param_groups().front().options();
        options.set_lr(options.get_lr() * 0.8);
      });
    }
  });
  std::vector<at::Tensor> all;
  for (const auto& list : {model->parameters(), model->buffers()}) {
    for (const at::Tensor& tensor : list) all.push_back(tensor.detach().to(at::kDouble).flatten());
  }
  return at::cat(all);
}

void expect_as_one_process(const std::map<std::string, std::string>& settings, std::size_t ranks) {
  const auto train = [](int /*local_rank*/, bool loses) { return train_elastically(loses); };
  const at::Tensor alone = spawn("shm", train, {.nproc_per_node = 1}, false).front();
  const auto results =
      spawn("shm", train,
            {.nproc_per_node = 3, .timeout = std::chrono::seconds(60), .settings = settings}, true);
  EXPECT_EQ(results.size(), ranks);
  // Adam magnifies the rounding errors of the bias that BatchNorm cancels.
  for (const at::Tensor& result : results)
    EXPECT_LT((result - alone).abs().max().item<double>(), 1e-7);
}

TEST(ElasticTorch, AFailedStepLeavesNoTraceInStatisticsOrGradients) {
  expect_as_one_process({{"min_ranks", "2"}}, 2);
}

TEST(ElasticTorch, AReplacementGetsTheParametersTheStatisticsAndTheOptimisersState) {
  expect_as_one_process({{"min_ranks", "3"}, {"replace_ranks", "1"}}, 3);
}

}  // namespace
}  // namespace cohort::test
