// Elastic jobs whose state is in device memory, on the stand-in.
#include <csignal>

#include "support/on_device.hpp"

namespace cohort::test {
namespace {

constexpr std::size_t weight_count = 5000;
constexpr int elastic_steps = 8;

// Each step adds its number to the weights, in a kernel that the host does not wait for. So a step
// that was committed with the result of an aborted call would show. Returns the first and the last
// weight, and the GPU.
std::array<int, 3> train_on_device(const std::string& backend, int victim) {
  const Device gpu = backend == "nccl" ? device() : select_device();
  cudaStream_t stream = new_stream();
  const OnDevice<int> weights(weight_count, 0);
  const OnDevice<int> gradient(weight_count);
  Elastic elastic;
  elastic.track("weights", weights);
  const auto body = [&] {
    if (device() != gpu) throw std::runtime_error("the rank has moved to another GPU");
    while (elastic.step() < elastic_steps) {
      const int number = static_cast<int>(elastic.step()) + 1;
      if (number == 4 && generation() == 0 && get_rank() == victim) std::raise(SIGKILL);
      gradient.fill_by_kernel(get_rank() == get_world_size() - 1 ? number : 0, stream);
      all_reduce(gradient, Op::sum, {.stream = stream});
      elastic.commit([&] {
        standin::launch(stream, [&] {
          for (std::size_t i = 0; i < weight_count; ++i)
            weights.elements()[i] += gradient.elements()[i];
          return true;
        });
      });
    }
  };
  elastic.run(body, {.stream = stream});
  const std::vector<int> seen = weights.read_by_kernel(stream);
  return {seen.front(), seen.back(), gpu.index};
}

class ElasticOnDevice : public testing::TestWithParam<std::string> {
 protected:
  static auto train(int victim, const std::map<std::string, std::string>& settings) {
    return spawn(GetParam(),
                 [&](int /*local_rank*/) { return train_on_device(GetParam(), victim); },
                 {.nproc_per_node = 3, .timeout = std::chrono::seconds(60), .settings = settings});
  }

  static constexpr int sum = elastic_steps * (elastic_steps + 1) / 2;
};

TEST_P(ElasticOnDevice, SurvivorsKeepTheirGpusAndCommitNoAbortedStep) {
  using Result = std::array<int, 3>;
  EXPECT_THAT(train(0, {{"min_ranks", "2"}}),
              testing::ElementsAre(Result{sum, sum, 1}, Result{sum, sum, 2}));
  EXPECT_THAT(train(2, {{"min_ranks", "2"}}),
              testing::ElementsAre(Result{sum, sum, 0}, Result{sum, sum, 1}));
}

TEST_P(ElasticOnDevice, AReplacementTakesTheDeadRanksGpuAndGetsTheState) {
  using Result = std::array<int, 3>;
  EXPECT_THAT(train(0, {{"min_ranks", "3"}, {"replace_ranks", "1"}}),
              testing::ElementsAre(Result{sum, sum, 1}, Result{sum, sum, 2}, Result{sum, sum, 0}));
}

INSTANTIATE_TEST_SUITE_P(Standin, ElasticOnDevice, testing::Values("nccl", "shm"), backend_name);

}  // namespace
}  // namespace cohort::test
