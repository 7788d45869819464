// Training that survives being killed or preempted:
//
//     cohort run -n 2 --max-restarts 3 -- restart auto checkpoint.bin 1000
//
// A linear model learns from generated data. Each step depends only on the checkpointed state, so a
// resumed run ends with exactly the weights of an undisturbed one.
#include <unistd.h>

#include <cohort/cohort.hpp>
#include <cstdio>
#include <fstream>
#include <random>

namespace {

constexpr std::size_t features = 64;
constexpr int samples_per_rank = 32;
constexpr int checkpoint_every = 50;

// Plain data, so it is saved and broadcast as its bytes.
struct State {
  long step = 0;
  std::array<float, features> weights{};
  std::array<float, features> velocity{};
};

// Only rank 0 needs to see the file.
State load(const std::filesystem::path& path) {
  State state;
  if (cohort::is_main_process() && std::filesystem::exists(path)) {
    if (std::filesystem::file_size(path) != sizeof state ||
        !std::ifstream(path, std::ios::binary)
             .read(reinterpret_cast<char*>(&state), sizeof state)) {
      throw std::runtime_error(path.string() + " is not a checkpoint of this program");
    }
  }
  return cohort::broadcast_value(state);
}

void train_step(State& state) {
  std::mt19937 random((state.step * cohort::get_world_size()) + cohort::get_rank());
  const auto draw = [&] { return (static_cast<float>(random() % 2001) / 1000) - 1; };
  std::array<float, features> gradient{};
  for (int sample = 0; sample < samples_per_rank; ++sample) {
    std::array<float, features> x{};
    float error = draw() / 10;
    for (std::size_t i = 0; i < features; ++i) {
      x[i] = draw();
      error += (state.weights[i] - static_cast<float>(i)) * x[i];
    }
    for (std::size_t i = 0; i < features; ++i) gradient[i] += error * x[i] / samples_per_rank;
  }
  cohort::all_reduce(gradient, cohort::Op::avg);
  for (std::size_t i = 0; i < features; ++i) {
    state.velocity[i] = (0.9F * state.velocity[i]) + gradient[i];
    state.weights[i] -= 0.01F * state.velocity[i];
  }
  ++state.step;
}

void train(int /*local_rank*/, const std::filesystem::path& path, long steps) {
  cohort::StopRequest preemption;
  State state = load(path);
  std::printf("rank %d is process %d, at step %ld\n", cohort::get_rank(), ::getpid(), state.step);
  std::fflush(stdout);
  for (bool stop = false; state.step < steps && !stop;) {
    train_step(state);
    stop = preemption.agreed();
    if (stop || state.step % checkpoint_every == 0 || state.step == steps) {
      cohort::save_on_master(path, {reinterpret_cast<const char*>(&state), sizeof state});
    }
  }
  if (cohort::is_main_process())
    std::printf("step=%ld last_weight=%.4f\n", state.step, state.weights.back());
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: restart BACKEND CHECKPOINT STEPS");
  cohort::Parallel(argv[1]).run(train, argv[2], std::stol(argv[3]));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
