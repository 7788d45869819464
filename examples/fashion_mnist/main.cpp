// Data-parallel training on Fashion-MNIST. Only the backend's name differs from run to run.
#include <chrono>
#include <cohort/cohort.hpp>
#include <cstdio>

#include "accuracy.hpp"
#include "arguments.hpp"
#include "model.hpp"

namespace fashion {
namespace {

constexpr std::size_t global_batch = 128;
constexpr float rate = 0.05F;
constexpr float momentum = 0.9F;

// Returns the mean loss over the last epoch.
double train(Model& model, const Dataset& data, const Arguments& arguments) {
  const cohort::DistributedSampler sampler(data.size(),
                                           {.seed = arguments.seed, .tail = cohort::Tail::exact});
  // Each rank divides by the global batch, so the sum is right where the shares are uneven.
  cohort::GradientSync gradients(Model::parameters(), {.combine = cohort::Combine::sum});
  double loss = 0;
  int step = 0;
  for (int epoch = 0; epoch < arguments.epochs; ++epoch) {
    const auto start = std::chrono::steady_clock::now();
    double loss_sum = 0;
    for (const cohort::Batch& batch : sampler.batches(epoch, global_batch)) {
      const Score score = model.forward(data, batch.indices);
      model.backward(1.0F / batch.global_size, gradients);
      gradients.finish();
      model.update(gradients, rate, momentum);

      loss_sum += score.loss;
      if (++step <= arguments.show_steps) {
        const double mean = cohort::all_reduce_value(score.loss) / batch.global_size;
        std::printf("step=%d loss=%.6f\n", step, mean);
      }
    }
    loss = cohort::all_reduce_value(loss_sum) / data.size();
    const cohort::Seconds took = std::chrono::steady_clock::now() - start;
    std::printf("epoch=%d loss=%.4f seconds=%.3f\n", epoch + 1, loss, took.count());
    std::fflush(stdout);
  }
  return loss;
}

void run(const Dataset& training, const Dataset& test, const Arguments& arguments) {
  const cohort::SilenceOtherRanks silence;
  std::printf("backend=%s ranks=%d\n", cohort::backend().c_str(), cohort::get_world_size());

  Model model(arguments.seed);
  const std::vector<cohort::Buffer> weights = model.weights();
  cohort::broadcast_parameters(weights);
  const double loss = train(model, training, arguments);
  cohort::check_replicas({weights.begin(), weights.end()});

  const Accuracy accuracy = measure_accuracy(model, test);
  std::printf("accuracy=%.4f samples=%zu loss=%.4f\n", accuracy.share, accuracy.samples, loss);
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) try {
  const fashion::Arguments arguments = fashion::parse_arguments(argc, argv);
  fashion::use_one_thread();
  // Spawned ranks are forks, so they share this one copy of the data.
  const fashion::Dataset training(arguments.data, "train");
  const fashion::Dataset test(arguments.data, "t10k");
  cohort::Parallel parallel(arguments.backend, {.nproc_per_node = arguments.nproc});
  parallel.run([&](int /*local_rank*/) { fashion::run(training, test, arguments); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "fashion_mnist: %s\n", error.what());
  return 1;
}
