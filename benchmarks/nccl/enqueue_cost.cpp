// Measures the host time that cohort, with checks on, adds to enqueueing one all_reduce.
//
//   enqueue_cost [ROUNDS]     alone for one rank, or under any launcher
//
// A sample is the mean host time of 20 calls in a row. The wait for the GPU comes after it and is
// not counted. Each round takes one sample of every way to call, in an order that rotates. The
// direct call is NCCL's non-blocking one, polled until it is on its stream. Its async form also
// moves to a second stream by an event and records its end, as a program would need to.
// Exit status: 0, 1 for an error or a wrong result, and 3 if cohort adds more than 2 us.
#include <cuda_runtime_api.h>

#include <array>
#include <chrono>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <stdexcept>
#include <vector>

#include "benchmarks/nccl/direct_nccl.hpp"

namespace {

using namespace versus;

constexpr int calls_per_sample = 20;
constexpr int warmup_rounds = 5;
constexpr std::size_t elements = 256;
constexpr double target_us = 2;

std::shared_ptr<CUstream_st> new_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  return {stream, cudaStreamDestroy};
}

std::shared_ptr<CUevent_st> new_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "cudaEventCreate");
  return {event, cudaEventDestroy};
}

// `started` holds the async calls that `call` makes.
double sample(const std::function<void()>& call, std::vector<cohort::Work>& started) {
  cohort::barrier();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls_per_sample; ++i) call();
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
  for (cohort::Work& work : started) work.wait();
  started.clear();
  check(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
  return took.count() / calls_per_sample;
}

// Prints the figures of the rank to which cohort adds most. Returns whether they meet the target.
bool report(const char* name, const std::vector<double>& direct, const std::vector<double>& ours) {
  std::vector<double> added(direct.size());
  for (std::size_t i = 0; i < added.size(); ++i) added[i] = ours[i] - direct[i];
  std::vector<double> worst{quantile(direct, 0.5), quantile(ours, 0.5), quantile(added, 0.5),
                            quantile(added, 0.25), quantile(added, 0.75)};
  const std::vector<std::vector<double>> all = cohort::all_gather_value(worst);
  for (const std::vector<double>& figures : all) {
    if (figures[2] > worst[2]) worst = figures;
  }
  const bool met = worst[2] <= target_us;
  if (cohort::is_main_process()) {
    std::printf("%-18s %8.2f %8.2f %8.2f %8.2f..%8.2f  %s\n", name, worst[0], worst[1], worst[2],
                worst[3], worst[4], met ? "met" : "missed");
  }
  return met;
}

bool measure(int rounds) {
  const cohort::Device gpu = cohort::select_device();
  const auto stream = new_stream();
  const auto second_stream = new_stream();
  const auto ready = new_event();
  const auto done = new_event();
  const auto input = device_floats(elements);
  const auto output = device_floats(elements);
  const cohort::Buffer in(static_cast<float*>(input.get()), elements, gpu);
  const cohort::Buffer out(static_cast<float*>(output.get()), elements, gpu);
  const cohort::CallOptions options{.stream = stream.get()};
  DirectNccl nccl(false);
  std::vector<cohort::Work> started;
  started.reserve(calls_per_sample);

  const std::array<std::function<void()>, 4> calls{
      [&] { nccl.all_reduce(in, out, stream.get()); },
      [&] { cohort::all_reduce(in, out, cohort::Op::sum, options); },
      [&] {
        check(cudaEventRecord(ready.get(), stream.get()), "cudaEventRecord");
        check(cudaStreamWaitEvent(second_stream.get(), ready.get(), 0), "cudaStreamWaitEvent");
        nccl.all_reduce(in, out, second_stream.get());
        check(cudaEventRecord(done.get(), second_stream.get()), "cudaEventRecord");
      },
      [&] { started.push_back(cohort::all_reduce_async(in, out, cohort::Op::sum, options)); }};

  upload(in, static_cast<float>(cohort::get_rank() + 1));
  for (const auto& call : calls) {
    upload(out, 0);
    for (int round = 0; round < warmup_rounds; ++round) sample(call, started);
    verify(out);
  }
  std::array<std::vector<double>, 4> times;
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t turn = 0; turn < calls.size(); ++turn) {
      const std::size_t i = (turn + round) % calls.size();
      times.at(i).push_back(sample(calls.at(i), started));
    }
  }

  if (cohort::is_main_process()) {
    std::printf("host time to enqueue %zu float32, ranks: %d; medians of %d samples, in us\n",
                elements, cohort::get_world_size(), rounds);
    std::printf("%-18s %8s %8s %8s %18s  target\n", "call", "direct", "cohort", "added",
                "its quartiles");
  }
  const bool blocking_met = report("all_reduce", times[0], times[1]);
  return report("all_reduce_async", times[2], times[3]) && blocking_met;
}

}  // namespace

int main(int argc, char** argv) try {
  char* end = nullptr;
  const long long rounds = argc > 1 ? std::strtoll(argv[1], &end, 10) : 101;
  if (argc > 2 || (end != nullptr && *end != '\0') || rounds < 1 || rounds > 100'000) {
    throw std::runtime_error("usage: enqueue_cost [ROUNDS (1 to 100000)]");
  }
  cohort::Options options;
  options.settings["checks"] = "on";
  const auto run = [&](int /*local_rank*/) { return measure(static_cast<int>(rounds)); };
  return cohort::spawn("nccl", run, options).front() ? 0 : 3;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
