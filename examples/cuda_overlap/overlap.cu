// Reduces each layer's gradient while a kernel computes the next one, as a backward pass does.
//
//   cuda_overlap nccl 2      two ranks, one GPU each
//   cuda_overlap shm 4       any number of ranks, staged through the host
//   srun cuda_overlap nccl   under a launcher
#include <cuda_runtime.h>

#include <chrono>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr int layers = 8;
constexpr int layer_size = 4 << 20;

void check(cudaError_t result) {
  if (result != cudaSuccess) throw std::runtime_error(cudaGetErrorString(result));
}

// Slow on purpose: x converges on `value`.
__global__ void compute_gradient(float* gradient, float value) {
  float x = static_cast<float>(threadIdx.x);
  for (int i = 0; i < 2000; ++i) x = 0.5F * (x + value);
  gradient[blockIdx.x * blockDim.x + threadIdx.x] = x;
}

// Returns the milliseconds that one backward pass took.
double backward(cohort::Buffer gradients, cudaStream_t stream, bool overlap) {
  cohort::barrier();
  const auto start = std::chrono::steady_clock::now();
  std::vector<cohort::Work> reductions;
  for (int layer = 0; layer < layers; ++layer) {
    const cohort::Buffer gradient = gradients.slice(layer * layer_size, layer_size);
    compute_gradient<<<layer_size / 256, 256, 0, stream>>>(static_cast<float*>(gradient.data()),
                                                           1.0F + layer + cohort::get_rank());
    check(cudaGetLastError());
    if (overlap) {
      // It starts after this layer's kernel, and runs beside the next one.
      reductions.push_back(cohort::all_reduce_async(gradient, cohort::Op::sum, {.stream = stream}));
    } else {
      cohort::all_reduce(gradient, cohort::Op::sum, {.stream = stream});
    }
  }
  // An optimiser's kernel could follow on the stream from here.
  for (cohort::Work& reduction : reductions) reduction.order_stream(stream);
  check(cudaStreamSynchronize(stream));
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start)
      .count();
}

void verify(cohort::ConstBuffer gradients) {
  std::vector<float> values(gradients.count());
  check(cudaMemcpy(values.data(), gradients.data(), gradients.size_bytes(), cudaMemcpyDefault));
  const int ranks = cohort::get_world_size();
  for (int i = 0; i < layers * layer_size; ++i) {
    const float expected = ranks * (1.0F + i / layer_size) + ranks * (ranks - 1) / 2;
    if (!(std::abs(values[i] - expected) < 1e-4F * expected)) {
      throw std::runtime_error("element " + std::to_string(i) + " is wrong");
    }
  }
}

void train(int /*local_rank*/) {
  const cohort::Device gpu = cohort::select_device();
  cudaStream_t stream = nullptr;
  float* memory = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaMalloc(&memory, sizeof(float) * layers * layer_size));
  const cohort::Buffer gradients(memory, layers * layer_size, gpu);

  backward(gradients, stream, true);  // The first calls connect the ranks.
  for (const bool overlap : {false, true}) {
    const double milliseconds = backward(gradients, stream, overlap);
    verify(gradients);
    if (cohort::is_main_process()) {
      std::printf("%s: %.2f ms\n", overlap ? "overlapped" : "one after another", milliseconds);
    }
  }
  check(cudaFree(memory));
  check(cudaStreamDestroy(stream));
}

}  // namespace

int main(int argc, char** argv) try {
  cohort::Options options;
  if (argc > 2) options.settings["nproc_per_node"] = argv[2];
  cohort::spawn(argc > 1 ? argv[1] : "nccl", train, options);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
