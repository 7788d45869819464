// Times cohort's all_reduce against ncclAllReduce called directly, in turn and in one run.
//
//   versus_nccl [MAX_BYTES [ROUNDS]]     under any launcher
//
// A sample is the mean of 20 calls on one stream, up to the stream's end, on the slowest rank. The
// target is NCCL's non-blocking mode, which cohort needs for its deadlines, plus 2 % or 2 us.
// Exit status: 0, 1 for an error or a wrong result, and 3 if the target is missed.
#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <stdexcept>
#include <vector>

#include "benchmarks/nccl/direct_nccl.hpp"

namespace {

using namespace versus;

constexpr int calls_per_sample = 20;

double sample(const std::function<void()>& call, cudaStream_t stream) {
  cohort::barrier();
  const auto start = std::chrono::steady_clock::now();
  for (int i = 0; i < calls_per_sample; ++i) call();
  check(cudaStreamSynchronize(stream), "cudaStreamSynchronize");
  const std::chrono::duration<double, std::micro> took = std::chrono::steady_clock::now() - start;
  return cohort::all_reduce_value(took.count() / calls_per_sample, cohort::Op::max);
}

bool compare(std::size_t max_bytes, int rounds) {
  const cohort::Device gpu = cohort::select_device();
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "cudaStreamCreate");
  const auto input = device_floats(max_bytes / sizeof(float));
  const auto output = device_floats(max_bytes / sizeof(float));
  DirectNccl blocking(true);
  DirectNccl non_blocking(false);
  if (cohort::is_main_process()) {
    std::printf(
        "all_reduce of float32, ranks: %d; medians in us, and the quartiles of the excess\n",
        cohort::get_world_size());
    std::printf("%10s %12s %12s %12s %20s  target\n", "bytes", "blocking", "non-blocking", "cohort",
                "excess");
  }
  bool all_met = true;
  for (std::size_t bytes = 8; bytes <= max_bytes; bytes *= bytes == 8 ? 128 : 4) {
    const cohort::Buffer in(static_cast<float*>(input.get()), bytes / sizeof(float), gpu);
    const cohort::Buffer out(static_cast<float*>(output.get()), in.count(), gpu);
    const std::array<std::function<void()>, 3> calls{
        [&] { blocking.all_reduce(in, out, stream); },
        [&] { non_blocking.all_reduce(in, out, stream); },
        [&] { cohort::all_reduce(in, out, cohort::Op::sum, {.stream = stream}); }};
    upload(in, static_cast<float>(cohort::get_rank() + 1));
    for (const auto& call : calls) {
      upload(out, 0);
      sample(call, stream);
      verify(out);
    }
    std::array<std::vector<double>, 3> times;
    std::vector<double> excess;
    for (int round = 0; round < rounds; ++round) {
      for (std::size_t i = 0; i < calls.size(); ++i)
        times.at(i).push_back(sample(calls.at(i), stream));
      excess.push_back(times[2].back() - times[1].back());
    }
    const bool met = quantile(excess, 0.5) <= std::max(2.0, 0.02 * quantile(times[1], 0.5));
    all_met = all_met && met;
    if (!cohort::is_main_process()) continue;
    std::printf("%10zu %12.2f %12.2f %12.2f %9.2f..%9.2f  %s\n", bytes, quantile(times[0], 0.5),
                quantile(times[1], 0.5), quantile(times[2], 0.5), quantile(excess, 0.25),
                quantile(excess, 0.75), met ? "met" : "missed");
  }
  cohort::barrier();
  check(cudaStreamDestroy(stream), "cudaStreamDestroy");
  return all_met;
}

}  // namespace

int main(int argc, char** argv) try {
  const long long max_bytes = argc > 1 ? std::strtoll(argv[1], nullptr, 10) : 64 << 20;
  const long long rounds = argc > 2 ? std::strtoll(argv[2], nullptr, 10) : 21;
  if (max_bytes < 8 || rounds < 1 || rounds > 100'000) {
    throw std::runtime_error("usage: versus_nccl [MAX_BYTES (8 or more) [ROUNDS (1 to 100000)]]");
  }
  const auto run = [&](int /*local_rank*/) { return compare(max_bytes, static_cast<int>(rounds)); };
  return cohort::spawn("nccl", run).front() ? 0 : 3;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
