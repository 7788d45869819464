// The training of main.cpp as an elastic job. Kill any of the processes that it names, and it goes
// on from where it was:
//
//     COHORT_REPLACE_RANKS=3 fashion_mnist_elastic --nproc 4
#include <unistd.h>

#include <cohort/cohort.hpp>
#include <cstdio>
#include <cstdlib>

#include "accuracy.hpp"
#include "arguments.hpp"
#include "model.hpp"

namespace fashion {
namespace {

constexpr std::size_t global_batch = 128;
constexpr float rate = 0.05F;
constexpr float momentum = 0.9F;

template <class... Values>
void print_once(const char* format, Values... values) {
  if (cohort::is_main_process()) std::printf(format, values...);
  std::fflush(stdout);
}

// Trains from the last commit on. `loss_sum` is that of the epoch so far.
void train(cohort::Elastic& elastic, Model& model, double& loss_sum, const Dataset& data,
           const Arguments& arguments) {
  const cohort::DistributedSampler sampler(data.size(),
                                           {.seed = arguments.seed, .tail = cohort::Tail::exact});
  const std::size_t steps_per_epoch = (data.size() + global_batch - 1) / global_batch;
  cohort::GradientSync gradients(Model::parameters(), {.combine = cohort::Combine::sum});

  for (int epoch = elastic.step() / steps_per_epoch; epoch < arguments.epochs; ++epoch) {
    // A step's samples depend on its number alone, so no change of ranks loses or repeats one.
    for (const cohort::Batch& batch :
         sampler.batches(epoch, global_batch, elastic.step() % steps_per_epoch)) {
      const Score score = model.forward(data, batch.indices);
      model.backward(1.0F / batch.global_size, gradients);
      gradients.finish();
      const double loss = cohort::all_reduce_value(score.loss);

      elastic.commit([&] {
        model.update(gradients, rate, momentum);
        loss_sum = (elastic.step() % steps_per_epoch == 0 ? 0 : loss_sum) + loss;
        const int step = elastic.step() + 1;
        if (step <= arguments.show_steps)
          print_once("step=%d loss=%.6f\n", step, loss / batch.global_size);
        if (step % steps_per_epoch == 0)
          print_once("epoch=%d loss=%.4f\n", epoch + 1, loss_sum / data.size());
      });
    }
  }
}

void run(const Dataset& training, const Dataset& test, const Arguments& arguments) {
  Model model(arguments.seed);
  double loss_sum = 0;
  cohort::Elastic elastic;
  const std::vector<cohort::Parameter> parameters = Model::parameters();
  for (std::size_t i = 0; i < parameters.size(); ++i) {
    elastic.track(parameters[i].name, model.weights()[i]);
    elastic.track(parameters[i].name + ".velocity", model.velocities()[i]);
  }
  elastic.track_value("loss_sum", loss_sum);

  elastic.run([&] {
    std::printf("generation=%zu step=%zu rank=%d/%d process=%d\n", elastic.generation(),
                elastic.step(), cohort::get_rank(), cohort::get_world_size(), ::getpid());
    std::fflush(stdout);
    train(elastic, model, loss_sum, training, arguments);
    // This is inside `run` too, so that it is done again if a rank is lost.
    const std::vector<cohort::Buffer> weights = model.weights();
    cohort::check_replicas({weights.begin(), weights.end()});
    const Accuracy accuracy = measure_accuracy(model, test);
    print_once("accuracy=%.4f samples=%zu loss=%.4f\n", accuracy.share, accuracy.samples,
               loss_sum / training.size());
  });
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) try {
  const fashion::Arguments arguments = fashion::parse_arguments(argc, argv);
  fashion::use_one_thread();
  const fashion::Dataset training(arguments.data, "train");
  const fashion::Dataset test(arguments.data, "t10k");
  cohort::Options options{.nproc_per_node = arguments.nproc};
  if (std::getenv("COHORT_MIN_RANKS") == nullptr) options.settings["min_ranks"] = "1";
  cohort::Parallel parallel(arguments.backend, options);
  parallel.run([&](int /*local_rank*/) { fashion::run(training, test, arguments); });
} catch (const cohort::LeftJob& left) {
  std::puts(left.what());
} catch (const std::exception& error) {
  std::fprintf(stderr, "fashion_mnist_elastic: %s\n", error.what());
  return 1;
}
