// Usage: bench_shard_optim [LAYERS [WIDTH [BATCH [BACKEND]]]]
// Trains a stack of square linear layers with float32 Adam on 1, 2 and 4 ranks. It prints the peak
// memory of shard_optim and of auto_model, each in new processes, and their step times, in turns.
#include <torch/torch.h>

#include <cohort/torch.hpp>
#include <cstdio>

#include "measure.hpp"

namespace {

struct Sizes {
  int layers;
  int width;
  int batch;
};

// Returns one step of training, which owns the model.
std::function<void()> make_step(const Sizes& sizes, bool is_sharded) {
  torch::nn::Sequential model;
  for (int layer = 0; layer < sizes.layers; ++layer) {
    model->push_back(torch::nn::Linear(sizes.width, sizes.width));
    model->push_back(torch::nn::Tanh());
  }
  const auto step_with = [&](const auto& optimizer,
                             const std::shared_ptr<cohort::Replica>& replica) {
    return [model, optimizer, replica, x = torch::randn({sizes.batch, sizes.width})]() mutable {
      optimizer->zero_grad();
      (model->forward(x) - x).square().mean().backward();
      optimizer->step();
    };
  };
  using torch::optim::Adam;
  const torch::optim::AdamOptions options(1e-4);
  if (is_sharded) {
    return step_with(
        std::make_shared<cohort::ShardedOptimizer<Adam>>(cohort::shard_optim<Adam>(model, options)),
        nullptr);
  }
  return step_with(std::make_shared<Adam>(model->parameters(), options),
                   std::make_shared<cohort::Replica>(cohort::auto_model(model)));
}

// A small model runs first, so that libtorch's own code and memory are not counted.
double peak_growth(const Sizes& sizes, bool is_sharded) {
  make_step({2, 256, sizes.batch}, is_sharded)();
  const double before = bench::peak_mib();
  const std::function<void()> step = make_step(sizes, is_sharded);
  for (int i = 0; i < 4; ++i) step();
  return bench::peak_mib() - before;
}

// The median times of shard_optim and of auto_model.
std::array<double, 2> step_times(const Sizes& sizes) {
  const std::array steps{make_step(sizes, true), make_step(sizes, false)};
  std::array<std::vector<double>, 2> times;
  for (int round = 0; round < 11; ++round) {
    for (const int which : {0, 1}) times[which].push_back(bench::seconds_of(steps[which]));
  }
  return {bench::median(times[0]), bench::median(times[1])};
}

}  // namespace

int main(int argc, char** argv) try {
  const auto number = [&](int index, int usual) {
    return argc > index ? std::stoi(argv[index]) : usual;
  };
  const Sizes sizes{number(1, 48), number(2, 1024), number(3, 32)};
  const double mib = sizes.layers * (sizes.width + 1.0) * sizes.width / (1 << 20);
  std::printf("ranks  4P+12P/N  shard_optim  auto_model | shard_optim  auto_model  ratio\n");
  for (const int ranks : {1, 2, 4}) {
    const auto on_ranks = [&](const auto& body) {
      cohort::Parallel parallel(argc > 4 ? argv[4] : "shm", {.nproc_per_node = ranks});
      return parallel.run([&](int) {
        torch::set_num_threads(1);
        return body();
      })[0];
    };
    const double sharded = on_ranks([&] { return peak_growth(sizes, true); });
    const double replicated = on_ranks([&] { return peak_growth(sizes, false); });
    const auto times = on_ranks([&] { return step_times(sizes); });
    std::printf("%5d  %4.0f MiB  %7.0f MiB  %6.0f MiB | %8.2f ms  %7.2f ms  %5.2f\n", ranks,
                (4 + (12.0 / ranks)) * mib, sharded, replicated, 1e3 * times[0], 1e3 * times[1],
                times[0] / times[1]);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
