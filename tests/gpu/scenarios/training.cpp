// The scenario of training steps through `GradientSync` and the `Coordinator`.
#include <memory>
#include <string>
#include <vector>

#include "model.hpp"
#include "scenarios.hpp"

namespace scenarios {
namespace {

constexpr int training_steps = 4;

// Each gradient of each step has values of its own.
int round_of(int step, std::size_t index) { return (10 * step) + static_cast<int>(index); }

// Makes later work on `later` follow what is on `earlier` now.
void follow(cudaStream_t later, cudaStream_t earlier) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
  const std::shared_ptr<void> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, earlier), "cudaEventRecord");
  check(cudaStreamWaitEvent(later, event, 0), "cudaStreamWaitEvent");
}

// The gradients are written on two streams, and the host waits only after the last step.
void train_with_sync(Workbench& bench, bool find_unused) {
  const std::shared_ptr<void> second_owner = cohort::make_stream();
  auto* const second = static_cast<cudaStream_t>(second_owner.get());
  Model model(find_unused);
  for (int step = 0; step < training_steps; ++step) {
    follow(second, bench.stream());
    for (std::size_t i = parameter_counts.size(); i-- != 0;) {
      cudaStream_t stream = i % 2 == 0 ? second : bench.stream();
      bench.write(model->buffer(i), input_of(bench.rank, round_of(step, i)), stream);
      model->ready(i, {.stream = stream});
    }
    // A loss on the host, reduced while the buckets are under way.
    require(cohort::all_reduce_value(step) == step * bench.ranks, "the loss is wrong");
    model->finish(bench.on_stream());
    for (std::size_t i = 0; i < parameter_counts.size(); ++i) {
      bench.expect("GradientSync", model->buffer(i), average_of_all(round_of(step, i)));
    }
  }
  bench.verify();
}

// Each rank submits in an order of its own, and on a stream whose handle other threads cannot use.
void train_with_coordinator(Workbench& bench) {
  std::vector<cohort::Buffer> tensors;
  tensors.reserve(parameter_counts.size());
  for (const std::size_t count : parameter_counts) tensors.push_back(bench.floats(count));
  cohort::Coordinator coordinator;
  for (int step = 0; step < training_steps; ++step) {
    std::vector<cohort::Work> works;
    for (std::size_t turn = 0; turn < tensors.size(); ++turn) {
      const std::size_t i = (turn + bench.rank + step) % tensors.size();
      cudaStream_t stream = i % 2 == 0 ? cudaStreamPerThread : bench.stream();
      bench.write(tensors[i], input_of(bench.rank, round_of(step, i)), stream);
      works.push_back(coordinator.all_reduce("tensor " + std::to_string(i), tensors[i],
                                             cohort::Op::avg, {.stream = stream}));
    }
    for (cohort::Work& work : works) work.order_stream(bench.stream());
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      bench.expect("the Coordinator", tensors[i], average_of_all(round_of(step, i)));
    }
    bench.verify();
  }
}

}  // namespace

void training(Workbench& bench) {
  train_with_sync(bench, false);
  train_with_sync(bench, true);
  train_with_coordinator(bench);
}

}  // namespace scenarios
