// One rank of recovery.py's jobs on cohort. It holds 100 MB of state, and prints the times at which
// it kills itself and at which it completes its first step after a regrouping.
//
//     bench_elastic_rank BACKEND VICTIMS CASE
//
// The launcher sets min_ranks. The first VICTIMS ranks die. CASE is one of:
//   level   a step reduces 4 kB, and the survivors are mostly at the same step
//   behind  the same, but only the last rank has made the last commit, and must hand over the state
//   full    a step reduces a gradient of 50 MB through GradientSync, and updates all of the state
#include <cohort/cohort.hpp>
#include <csignal>
#include <cstdio>
#include <string>

namespace {

constexpr std::size_t weight_count = 12'500'000;
constexpr std::uint64_t fatal_step = 10;

void print_time(const std::string& event) {
  const cohort::Seconds now = std::chrono::steady_clock::now().time_since_epoch();
  cohort::force_print(event + ' ' + std::to_string(now.count()));
}

void train(int victims, const std::string& kind) {
  std::vector<float> weights(weight_count, 1);
  std::vector<float> velocity(weight_count, 1);
  const std::size_t count = kind == "full" ? weight_count : 1000;
  cohort::Elastic elastic;
  elastic.track("weights", weights);
  elastic.track("velocity", velocity);
  bool is_survivor = false;
  int steps_since_loss = 0;
  elastic.run([&] {
    cohort::GradientSync sync({{"weights", count}});
    const std::span<float> gradient = sync.gradient(0);
    const auto update = [&] {
      for (std::size_t i = 0; i < count; ++i) {
        velocity[i] = (0.9F * velocity[i]) + gradient[i];
        weights[i] -= 0.01F * velocity[i];
      }
    };
    const bool is_first = elastic.generation() == 0;
    is_survivor = is_survivor || is_first;
    while (elastic.step() < fatal_step + 5) {
      if (is_first && elastic.step() == fatal_step) {
        if (kind == "behind" && cohort::get_rank() == cohort::get_world_size() - 1)
          elastic.commit(update);
        if (kind == "behind" || victims > 1) cohort::barrier();
        if (cohort::get_rank() < victims) print_time("killed");
        if (cohort::get_rank() < victims) std::raise(SIGKILL);
      }
      std::ranges::fill(gradient, 1.0F);
      sync.ready(0);
      sync.finish();
      elastic.commit([&] {
        update();
        if (is_survivor && !is_first && ++steps_since_loss <= 2)
          print_time(steps_since_loss == 1 ? "resumed" : "next");
      });
    }
  });
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: bench_elastic_rank BACKEND VICTIMS CASE");
  cohort::Parallel parallel(argv[1]);
  parallel.run([&](int /*local_rank*/) { train(std::stoi(argv[2]), argv[3]); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
