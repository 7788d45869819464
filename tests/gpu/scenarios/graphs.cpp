// The scenario of calls that are captured into CUDA graphs, and replayed with new inputs.
#include <algorithm>
#include <functional>
#include <memory>

#include "model.hpp"
#include "scenarios.hpp"

namespace scenarios {
namespace {

// Runs `calls` directly, then from a graph, and then directly again. Each time `source` holds new
// values, and `expect` gets the round that they are of.
void capture_and_replay(Workbench& bench, cohort::Buffer source, const std::function<void()>& calls,
                        const std::function<void(int)>& expect) {
  int round = 0;
  const auto run = [&](const std::function<void()>& work) {
    bench.write(source, input_of(bench.rank, ++round));
    work();
    expect(round);
  };
  run(calls);
  bench.verify();

  // In the global mode, an unsafe call on any of cohort's threads breaks the capture.
  check(cudaStreamBeginCapture(bench.stream(), cudaStreamCaptureModeGlobal),
        "cudaStreamBeginCapture");
  calls();
  cudaGraph_t graph = nullptr;
  check(cudaStreamEndCapture(bench.stream(), &graph), "cudaStreamEndCapture");
  const std::shared_ptr<void> graph_owner(graph, cudaGraphDestroy);
  cudaGraphExec_t replay = nullptr;
  check(cudaGraphInstantiateWithFlags(&replay, graph, 0), "cudaGraphInstantiate");
  const std::shared_ptr<void> replay_owner(replay, cudaGraphExecDestroy);

  for (int i = 0; i < 3; ++i) {
    run([&] { check(cudaGraphLaunch(replay, bench.stream()), "cudaGraphLaunch"); });
  }
  run(calls);
  bench.verify();
}

void capture_collectives(Workbench& bench) {
  const cohort::Buffer source = bench.floats(20001);
  const cohort::Buffer sum = bench.floats(source.count());
  const cohort::Buffer average = bench.floats(source.count());
  const cohort::Buffer received = bench.floats(source.count());
  const cohort::Buffer gathered = bench.floats(source.count() * bench.ranks);
  const auto calls = [&] {
    cohort::all_reduce(source, sum, cohort::Op::sum, bench.on_stream());
    cohort::Work work =
        cohort::all_reduce_async(source, average, cohort::Op::avg, bench.on_stream());
    cohort::all_gather(source, gathered, bench.on_stream());
    cohort::send_recv(source, bench.next, received, bench.previous, bench.on_stream());
    work.order_stream(bench.stream());
  };
  capture_and_replay(bench, source, calls, [&](int round) {
    bench.expect("all_reduce", sum, sum_of_all(round));
    bench.expect("all_reduce_async", average, average_of_all(round));
    bench.expect("all_gather", gathered.slice(bench.next * source.count(), source.count()),
                 input_of(bench.next, round));
    bench.expect("send_recv", received, input_of(bench.previous, round));
  });
}

void capture_training_step(Workbench& bench) {
  const cohort::Buffer source = bench.floats(std::ranges::max(parameter_counts));
  Model model(false);
  const auto step = [&] {
    for (std::size_t i = parameter_counts.size(); i-- != 0;) {
      const cohort::Buffer gradient = model->buffer(i);
      check(cudaMemcpyAsync(gradient.data(), source.data(), gradient.size_bytes(),
                            cudaMemcpyDeviceToDevice, bench.stream()),
            "cudaMemcpyAsync");
      model->ready(i, bench.on_stream());
    }
    model->finish(bench.on_stream());
  };
  capture_and_replay(bench, source, step, [&](int round) {
    for (std::size_t i = 0; i < parameter_counts.size(); ++i) {
      bench.expect("GradientSync", model->buffer(i), average_of_all(round));
    }
  });
}

}  // namespace

void graphs(Workbench& bench) {
  capture_collectives(bench);
  capture_training_step(bench);
}

}  // namespace scenarios
