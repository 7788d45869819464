// Checks the libtorch adapter on a real GPU, for scripts/test-gpu. Start it under a launcher:
//
//   gpu_training BACKEND [cpu]
//
// With `cpu` it uses CPU tensors, and leaves out the checks that need a stream. It uses no test
// framework, so that one compiler command builds it against any PyTorch.
#include <c10/core/StreamGuard.h>
#include <torch/torch.h>

#include <cohort/torch.hpp>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#if __has_include(<c10/cuda/impl/cuda_cmake_macros.h>) && __has_include(<cuda_runtime_api.h>)
#include <ATen/cuda/CUDAGraph.h>
#define HAS_CUDA_GRAPHS
#endif

namespace {

using at::Tensor;
namespace nn = torch::nn;

constexpr int rows_per_rank = 4;

void require_near(const Tensor& got, const Tensor& expected, const std::string& what) {
  if (got.sizes() != expected.sizes() || !got.cpu().allclose(expected, 1e-7, 1e-9)) {
    throw std::runtime_error(what + " is wrong");
  }
}

c10::Stream side_stream(at::Device device) {
  if (device.is_cpu()) return c10::Stream(c10::Stream::DEFAULT, device);
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

// Gives the current stream of a GPU some tens of milliseconds of work, so that a missing wait
// shows.
void keep_busy(at::Device device) {
  if (device.is_cpu()) return;
  const Tensor square = torch::zeros({4096, 4096}, device);
  for (int i = 0; i < 16; ++i) static_cast<void>(square.mm(square));
}

// The input is transposed, so each call copies it. Half of it is written on each of two streams,
// one of which is late, and the result is read on both.
void check_collectives(at::Device device) {
  const int rank = cohort::get_rank();
  const int ranks = cohort::get_world_size();
  const auto grid = [&](int owner) {
    return torch::arange(ranks * 4, at::kDouble).view({ranks * 2, 2}) + (100 * owner);
  };
  std::vector<Tensor> grids(ranks);
  for (int owner = 0; owner < ranks; ++owner) grids[owner] = grid(owner);
  const Tensor all = torch::stack(grids);
  const Tensor values = grid(rank).to(device);
  const std::vector streams{c10::impl::VirtualGuardImpl(device.type()).getStream(device),
                            side_stream(device)};
  const cohort::CallOptions options = [&] {
    const c10::StreamGuard guard(streams[1]);
    return cohort::on_stream_of(values);
  }();

  const auto check = [&](const std::string& name, const Tensor& expected,
                         const std::function<Tensor(const Tensor&)>& call) {
    for (int late = 0; late < 2; ++late) {
      const Tensor x = torch::zeros({2, ranks * 2}, at::kDouble).to(device).t();
      for (int i = 0; i < 2; ++i) {
        const c10::StreamGuard guard(streams[i]);
        if (i == late) keep_busy(device);
        x.select(1, i).copy_(values.select(1, i));
      }
      const Tensor result = call(x);
      for (const int i : {1 - late, late}) {
        const c10::StreamGuard guard(streams[i]);
        require_near(result, expected, name);
      }
    }
  };
  const cohort::Communicator comm = cohort::world();
  check("all_reduce", all.sum(0), [&](const Tensor& x) {
    cohort::all_reduce(x, cohort::Op::sum, comm, options);
    return x;
  });
  check("broadcast_tensors", grid(ranks - 1), [&](const Tensor& x) {
    cohort::broadcast_tensors({x[0], x.slice(0, 1)}, ranks - 1, comm, options);
    return x;
  });
  check("all_gather", all.flatten(0, 1),
        [&](const Tensor& x) { return cohort::all_gather(x, comm, options); });
  check("an uneven all_gather", all.flatten(0, 1).slice(0, 1), [&](const Tensor& x) {
    return cohort::all_gather(x.slice(0, rank == 0 ? 1 : 0), comm, options);
  });
  check("reduce_scatter", all.sum(0).chunk(ranks)[rank],
        [&](const Tensor& x) { return cohort::reduce_scatter(x, cohort::Op::sum, comm, options); });
  check("all_to_all", all.chunk(ranks, 1)[rank].flatten(0, 1),
        [&](const Tensor& x) { return cohort::all_to_all(x, comm, options); });
}

template <class Norm>
nn::Sequential network(at::Device device) {
  torch::manual_seed(1);
  nn::Sequential net(nn::Linear(3, 16), Norm(nn::BatchNormOptions(16)), nn::Tanh(),
                     nn::Linear(16, 16), nn::Tanh(), nn::Linear(16, 1));
  net->to(at::kDouble);
  net->to(device);
  return net;
}

Tensor batch(int step) {
  const int rows = rows_per_rank * cohort::get_world_size();
  return (torch::arange(rows * 3, at::kDouble).view({rows, 3}) * (step + 1)).sin();
}

Tensor share(int step) { return batch(step).split(rows_per_rank)[cohort::get_rank()]; }

struct Trainer {
  explicit Trainer(nn::Sequential module)
      : net(std::move(module)),
        optimizer(net->parameters(), torch::optim::SGDOptions(0.05).momentum(0.5)) {}

  void step(const Tensor& input) {
    optimizer.zero_grad();
    (net->forward(input) - 1).square().mean().backward();
    optimizer.step();
  }

  void require_state_of_one_process(int steps) const {
    Trainer single(network<nn::BatchNorm1d>(at::kCPU));
    for (int i = 0; i < steps; ++i) single.step(batch(i));
    for (const auto& each : single.net->named_parameters())
      require_near(net->named_parameters()[each.key()], *each, "parameter " + each.key());
    for (const auto& each : single.net->named_buffers())
      require_near(net->named_buffers()[each.key()], *each, "buffer " + each.key());
  }

  nn::Sequential net;
  torch::optim::SGD optimizer;
};

void check_training(at::Device device) {
  Trainer trainer(network<cohort::SyncBatchNorm>(device));
  const cohort::Replica replica = cohort::auto_model(trainer.net, {.bucket_bytes = 1024});
  for (int i = 0; i < 10; ++i) trainer.step(share(i).to(device));
  trainer.require_state_of_one_process(10);
  replica.check();
}

// The stream has about a second of work, and must still have some when a step has been enqueued.
void check_that_the_host_goes_on(at::Device device) {
  Trainer trainer(network<cohort::SyncBatchNorm>(device));
  const cohort::Replica replica = cohort::auto_model(trainer.net, {.bucket_bytes = 1024});
  // The first steps load kernels, allocate and connect, any of which may wait for the GPU.
  for (int i = 0; i < 3; ++i) {
    keep_busy(device);
    trainer.step(share(i).to(device));
  }
  const Tensor input = share(3).to(device);
  cohort::barrier();
  for (int i = 0; i < 20; ++i) keep_busy(device);
  c10::Event busy(device.type());
  busy.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  trainer.step(input);
  if (busy.query()) throw std::runtime_error("a step has waited for the GPU");
  trainer.require_state_of_one_process(4);
}

void check_graph([[maybe_unused]] at::Device device) {
#ifdef HAS_CUDA_GRAPHS
  const c10::Stream stream = side_stream(device);
  const c10::StreamGuard guard(stream);
  Trainer trainer(network<cohort::SyncBatchNorm>(device));
  const cohort::Replica replica = cohort::auto_model(trainer.net, {.bucket_bytes = 1024});
  for (int i = 0; i < 3; ++i) trainer.step(share(i).to(device));
  const Tensor input = share(3).to(device);
  trainer.optimizer.zero_grad();
  stream.synchronize();
  at::cuda::CUDAGraph graph;
  graph.capture_begin();
  trainer.step(input);
  graph.capture_end();
  for (int i = 3; i < 10; ++i) {
    input.copy_(share(i));
    graph.replay();
  }
  trainer.require_state_of_one_process(10);
#else
  throw std::runtime_error("this program was compiled without the headers of CUDA");
#endif
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const bool uses_cpu = arguments.size() == 2 && arguments[1] == "cpu";
  if (arguments.size() != 1 && !uses_cpu)
    throw std::runtime_error("the arguments are BACKEND [cpu]");
  at::set_num_threads(1);
  const cohort::Parallel parallel(arguments[0]);
  const at::Device device =
      uses_cpu
          ? at::Device(at::kCPU)
          : at::Device(at::kCUDA, static_cast<c10::DeviceIndex>(cohort::select_device().index));
  const bool only_enqueues = !uses_cpu && cohort::world().backend() == "nccl";

  const auto run = [&](const char* name, void (*check)(at::Device), bool applies) {
    if (applies) check(device);
    cohort::barrier();
    if (cohort::get_rank() != 0) return;
    std::cout << name << (applies ? ": passed\n" : ": skipped, since it needs a GPU and nccl\n")
              << std::flush;
  };
  run("tensor collectives on a side stream", check_collectives, true);
  run("training equals one process", check_training, true);
  run("a step does not wait for the GPU", check_that_the_host_goes_on, only_enqueues);
  run("a step replays from a CUDA graph", check_graph, only_enqueues);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "gpu_training: " << error.what() << '\n';
  return 1;
}
