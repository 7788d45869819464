// Trains a network with one hidden layer on OpenCL devices. Kernels write the gradients into
// GradientSync's buckets, and a step only enqueues: the host first waits when it wants the loss.
//
//   opencl_training 2                      spawns two ranks
//   cohort run -n 2 -- opencl_training     joins a launcher's job
#include <cmath>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "program.hpp"

namespace {

constexpr std::size_t inputs = 4;
constexpr std::size_t units = 16;
constexpr std::size_t all_samples = 240;
constexpr int steps = 200;

// Each rank's gradient is the sum over its own samples, divided by ALL_SAMPLES.
constexpr const char* kernels = R"(
kernel void forward(global const float* x, global const float* y, global const float* w1,
                    global const float* w2, global float* hidden, global float* error) {
  const int sample = get_global_id(0);
  float prediction = 0;
  for (int unit = 0; unit < UNITS; ++unit) {
    float sum = 0;
    for (int i = 0; i < INPUTS; ++i) sum += w1[unit * INPUTS + i] * x[sample * INPUTS + i];
    hidden[sample * UNITS + unit] = tanh(sum);
    prediction += w2[unit] * tanh(sum);
  }
  error[sample] = prediction - y[sample];
}

kernel void w2_gradient(global const float* hidden, global const float* error, ulong samples,
                        global float* out) {
  const int unit = get_global_id(0);
  float sum = 0;
  for (int sample = 0; sample < samples; ++sample)
    sum += error[sample] * hidden[sample * UNITS + unit];
  out[unit] = sum / ALL_SAMPLES;
}

kernel void w1_gradient(global const float* x, global const float* w2, global const float* hidden,
                        global const float* error, ulong samples, global float* out) {
  const int unit = get_global_id(0) / INPUTS, i = get_global_id(0) % INPUTS;
  float sum = 0;
  for (int sample = 0; sample < samples; ++sample) {
    const float h = hidden[sample * UNITS + unit];
    sum += error[sample] * w2[unit] * (1 - h * h) * x[sample * INPUTS + i];
  }
  out[get_global_id(0)] = sum / ALL_SAMPLES;
}

kernel void descend(global float* weights, global const float* gradient) {
  weights[get_global_id(0)] -= 0.5f * gradient[get_global_id(0)];
}
)";

// The same numbers from -1 to 1 on every rank.
std::vector<float> random_values(std::size_t count, unsigned seed) {
  std::mt19937 random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = (static_cast<float>(random() % 2001) / 1000) - 1;
  return values;
}

float target_of(const float* x) {
  return std::sin(2 * x[0]) + (0.5F * x[1]) - std::tanh(x[2] + x[3]);
}

void train(int /*local_rank*/) {
  const std::size_t first = all_samples * cohort::get_rank() / cohort::get_world_size();
  const std::size_t samples =
      (all_samples * (cohort::get_rank() + 1) / cohort::get_world_size()) - first;
  if (samples == 0) throw std::runtime_error("there are more ranks than samples");

  const std::shared_ptr<void> queue = cohort::make_stream();
  const cohort::CallOptions on_queue{.stream = queue.get()};
  const Program program(static_cast<cl_command_queue>(queue.get()), kernels,
                        "-DINPUTS=" + std::to_string(inputs) + " -DUNITS=" + std::to_string(units) +
                            " -DALL_SAMPLES=" + std::to_string(all_samples));
  const auto upload = [&](cohort::ConstBuffer values) {
    cohort::DeviceAllocation copy = cohort::allocate_device<float>(values.count());
    program.copy(values, copy);
    return copy;
  };

  const std::vector<float> all_x = random_values(all_samples * inputs, 1);
  std::vector<float> targets(samples);
  for (std::size_t i = 0; i < samples; ++i) targets[i] = target_of(&all_x[(first + i) * inputs]);
  const auto x = upload(cohort::ConstBuffer(all_x).slice(first * inputs, samples * inputs));
  const auto y = upload(targets);
  const auto w1 = upload(random_values(units * inputs, 2));
  const auto w2 = cohort::allocate_device<float>(units);
  const auto hidden = cohort::allocate_device<float>(samples * units);
  const auto error = cohort::allocate_device<float>(samples);

  // Each layer has a bucket of its own, so the second is reduced beside the first one's kernel.
  std::vector<cohort::DeviceAllocation> buckets;
  cohort::GradientSyncOptions options{.combine = cohort::Combine::sum, .bucket_bytes = 0};
  options.allocator = [&](const cohort::Communicator& comm, std::size_t count,
                          cohort::DataType type) -> cohort::Buffer {
    return buckets.emplace_back(comm.allocate_device(count, type));
  };
  cohort::GradientSync sync({{"w1", w1.count()}, {"w2", w2.count()}}, options);

  const auto print_loss = [&](int step) {
    std::vector<float> errors(samples);
    program.launch("forward", samples, x, y, w1, w2, hidden, error);
    program.copy(error, errors);
    double sum = 0;
    for (const float each : errors) sum += each * each;
    const double loss = cohort::all_reduce_value(sum) / all_samples;
    if (cohort::is_main_process()) std::printf("step=%d loss=%.7f\n", step, loss);
  };

  print_loss(0);
  for (int step = 0; step < steps; ++step) {
    program.launch("forward", samples, x, y, w1, w2, hidden, error);
    program.launch("w2_gradient", w2.count(), hidden, error, samples, sync.buffer(1));
    sync.ready(1, on_queue);
    program.launch("w1_gradient", w1.count(), x, w2, hidden, error, samples, sync.buffer(0));
    sync.ready(0, on_queue);
    sync.finish(on_queue);  // The queue waits for the sums, and the host does not.
    program.launch("descend", w1.count(), w1, sync.buffer(0));
    program.launch("descend", w2.count(), w2, sync.buffer(1));
  }
  print_loss(steps);
}

}  // namespace

int main(int argc, char** argv) try {
  cohort::Options options;
  if (argc > 1) options.settings["nproc_per_node"] = argv[1];
  cohort::Parallel("opencl", options).run(train);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
