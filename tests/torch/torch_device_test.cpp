// The adapter on a device with streams: what it orders, how many calls it makes, and that it does
// not make the host wait. The device is that of the folder `deferred`.
#include <c10/core/StreamGuard.h>
#include <dlpack/dlpack.h>

#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "cohort/dlpack.hpp"
#include "cohort/torch.hpp"
#include "support/command.hpp"
#include "torch/deferred/libtorch.hpp"
#include "torch/tensor_checks.hpp"

namespace cohort::test {
namespace {

using at::Tensor;
using deferred::Backend;
using deferred::Machine;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
namespace nn = torch::nn;

void on_device(int ranks, const std::function<void(int)>& body,
               const std::string& backend = "deferred") {
  Backend::prepare_job();
  with_torch(
      ranks,
      [&](int rank) {
        deferred::register_with_libtorch();
        body(rank);
      },
      backend);
}

Tensor upload(const Tensor& tensor) { return tensor.to(deferred::device()); }
void* handle(int stream) { return Machine::get().pool_stream(stream); }

template <class Body>
auto on_stream(int stream, const Body& body) {
  const c10::StreamGuard guard(deferred::stream(stream));
  return body();
}

// Runs `body` while the device does nothing, and then the device, with one stream as late as it can
// be. Returns how often `body` has waited for the device.
int waits_of(const std::function<void()>& body, int last_stream = 0) {
  Machine::get().pause();
  try {
    body();
  } catch (...) {
    Machine::get().resume(nullptr);
    throw;
  }
  return Machine::get().resume(handle(last_stream));
}

std::vector<Operation> device_calls_of(const std::function<void()>& body) {
  Backend::submitted.clear();
  body();
  return Backend::submitted;
}

Tensor grid(int rank) { return torch::arange(8.0F).view({4, 2}) + (10 * rank); }

TEST(DeviceTensors, ThatNeedACopyAreOrderedOnTheNamedAndTheCurrentStream) {
  on_device(2, [](int rank) {
    using Collective = std::function<Tensor(const Tensor&, const CallOptions&)>;
    const auto in_place = [](auto call) {
      return [call](const Tensor& x, const CallOptions& options) { return call(x, options), x; };
    };
    const Tensor sum = grid(0) + grid(1);
    const Tensor both = torch::cat({grid(0), grid(1)});
    const Tensor swapped = torch::cat({grid(0).chunk(2)[rank], grid(1).chunk(2)[rank]});
    const std::map<std::string, std::pair<Collective, Tensor>> cases{
        {"all_reduce",
         {in_place([](auto& x, auto& o) { all_reduce(x, Op::sum, world(), o); }), sum}},
        {"broadcast", {in_place([](auto& x, auto& o) { broadcast(x, 1, world(), o); }), grid(1)}},
        {"broadcast_tensors",
         {in_place(
              [](auto& x, auto& o) { broadcast_tensors({x[0], x.slice(0, 1)}, 1, world(), o); }),
          grid(1)}},
        {"all_gather", {[](auto& x, auto& o) { return all_gather(x, world(), o); }, both}},
        {"reduce_scatter",
         {[](auto& x, auto& o) { return reduce_scatter(x, Op::sum, world(), o); },
          sum.chunk(2)[rank]}},
        {"all_to_all", {[](auto& x, auto& o) { return all_to_all(x, world(), o); }, swapped}},
        {"autograd::all_reduce",
         {[](auto& x, auto& o) { return autograd::all_reduce(x, Op::sum, world(), o); }, sum}},
        {"autograd::all_gather",
         {[](auto& x, auto& o) { return autograd::all_gather(x, world(), o); }, both}}};
    const Tensor values = upload(grid(rank));
    for (const auto& entry : cases) {
      for (const int last : {0, 1}) {
        SCOPED_TRACE(entry.first + " with stream " + std::to_string(last) + " last");
        const Tensor x = upload(torch::zeros({2, 4})).t();
        Tensor result;
        std::vector<Tensor> seen;
        const auto run = [&] {
          for (const int stream : {0, 1})
            on_stream(stream, [&] { x.select(1, stream).copy_(values.select(1, stream)); });
          result = entry.second.first(x, {.stream = handle(1)});
          for (const int stream : {0, 1})
            seen.push_back(on_stream(stream, [&] { return result.clone(); }));
        };
        EXPECT_EQ(waits_of(run, last), 0);
        for (const Tensor& each : seen) EXPECT_TRUE(is_near(each.cpu(), entry.second.second));
      }
    }
  });
}

TEST(DeviceTensors, ThatNeedNoCopyLeaveTheCurrentStreamAlone) {
  on_device(2, [](int rank) {
    const Tensor x = upload(grid(rank));
    std::vector<int> order;
    waits_of([&] {
      Machine::get().enqueue(handle(0), [&] { order.push_back(0); });
      all_reduce(x, Op::sum, world(), {.stream = handle(1)});
      Machine::get().enqueue(handle(1), [&] { order.push_back(1); });
    });
    EXPECT_THAT(order, ElementsAre(1, 0));
    EXPECT_TRUE(is_near(x.cpu(), grid(0) + grid(1)));
  });
}

TEST(DeviceTensors, UseTheUnevenFormsOnlyForUnevenCounts) {
  on_device(2, [](int rank) {
    const Tensor x = upload(grid(rank));
    const Tensor sum = grid(0) + grid(1);
    const auto calls = device_calls_of([&] {
      EXPECT_TRUE(is_near(all_gather(x).cpu(), torch::cat({grid(0), grid(1)})));
      EXPECT_TRUE(is_near(reduce_scatter(x).cpu(), sum.chunk(2)[rank]));
      EXPECT_TRUE(
          is_near(all_gather(x.slice(0, rank)).cpu(), torch::cat({grid(0), grid(1).slice(0, 1)})));
      EXPECT_TRUE(is_near(reduce_scatter(x.slice(0, 1)).cpu(), sum.slice(0, 1).chunk(2)[rank]));
    });
    EXPECT_THAT(calls, ElementsAre(Operation::all_gather, Operation::reduce_scatter,
                                   Operation::all_gather_v, Operation::reduce_scatter_v));
  });
}

TEST(DeviceTensors, OfAnyTypeShareABroadcastUnlessTheyAreLarge) {
  on_device(2, [](int rank) {
    const auto list_of = [](int owner) {
      return std::vector{torch::full({3}, owner + 1, at::kChar),     grid(owner).t(),
                         torch::full({(1 << 20) + 1}, owner + 2.0F), torch::empty({0}),
                         torch::tensor(owner + 0.5, at::kDouble),    torch::tensor({owner + 3})};
    };
    std::vector<Tensor> tensors = list_of(rank);
    for (std::size_t i = 0; i + 1 < tensors.size(); ++i) tensors[i] = upload(tensors[i]);
    EXPECT_THAT(device_calls_of([&] { broadcast_tensors(tensors, 1); }),
                ElementsAre(Operation::broadcast, Operation::broadcast));
    const std::vector<Tensor> expected = list_of(1);
    for (std::size_t i = 0; i < tensors.size(); ++i)
      EXPECT_TRUE(tensors[i].cpu().equal(expected[i])) << i;
  });
}

TEST(DeviceTensors, AreBuffersOfTheBackendsKindOrAreRefused) {
  on_device(2, [](int rank) {
    const Tensor x = upload(grid(rank));
    EXPECT_EQ(static_cast<int>(as_buffer(x).device().kind), deferred::memory_kind);
    EXPECT_EQ(on_stream(2, [&] { return on_stream_of(x).stream; }), handle(2));
    EXPECT_THAT(
        error_of([] { all_reduce(torch::empty({1}, at::kMeta)); }),
        HasSubstr("on the device meta, but this backend takes only \"cpu\" and \"deferred\""));

    std::int64_t length = x.numel();
    const auto type = static_cast<DLDeviceType>(deferred::dlpack_type);
    DLTensor tensor{x.data_ptr(), {type, 0}, 1, {kDLFloat, 32, 1}, &length, nullptr, 0};
    EXPECT_THAT(device_calls_of([&] { all_reduce(from_dlpack(tensor)); }),
                ElementsAre(Operation::all_reduce));
    EXPECT_TRUE(is_near(x.cpu(), grid(0) + grid(1)));
    tensor.device.device_type = kDLCUDA;
    EXPECT_THAT(error_of([&] { return from_dlpack(tensor); }),
                AllOf(HasSubstr("device type 2"), HasSubstr("type 12 (deferred)")));
  });
  const auto refuse = [](int /*rank*/) {
    EXPECT_THAT(error_of([] { all_reduce(upload(grid(0))); }),
                HasSubstr("deferred:0, but this backend takes only \"cpu\" and \"cuda\""));
  };
  on_device(1, refuse, "shm");
}

// A network with buffers of two types, and a parameter that it never uses.
template <class Norm>
nn::Sequential network(at::Device device) {
  torch::manual_seed(1);
  nn::Sequential net(nn::Linear(3, 4), Norm(nn::BatchNormOptions(4)), nn::Tanh(), nn::Linear(4, 4),
                     Norm(nn::BatchNormOptions(4).momentum(std::nullopt)), nn::Linear(4, 1));
  net->register_parameter("unused", torch::ones({2}));
  net->to(at::kDouble);
  net->to(device);
  return net;
}

Tensor batch(int step) { return (torch::arange(24, at::kDouble).view({8, 3}) * (step + 1)).sin(); }
Tensor loss_of(nn::Sequential& net, const Tensor& x) {
  return (net->forward(x) - 1).square().mean();
}
torch::optim::SGD sgd_for(const nn::Sequential& net) {
  return torch::optim::SGD(net->parameters(), torch::optim::SGDOptions(0.1).momentum(0.5));
}

void expect_state_of_one_process(const nn::Sequential& net, int steps) {
  nn::Sequential single = network<nn::BatchNorm1d>(at::kCPU);
  torch::optim::SGD optimizer = sgd_for(single);
  for (int step = 0; step < steps; ++step) {
    optimizer.zero_grad();
    loss_of(single, batch(step)).backward();
    optimizer.step();
  }
  for (const auto& each : single->named_parameters())
    EXPECT_TRUE(is_near(net->named_parameters()[each.key()].cpu(), *each, 1e-9)) << each.key();
  for (const auto& each : single->named_buffers())
    EXPECT_TRUE(is_near(net->named_buffers()[each.key()].cpu(), *each, 1e-9)) << each.key();
}

TEST(DeviceTraining, EqualsOneProcessAndNeverWaitsForTheDevice) {
  on_device(2, [](int rank) {
    nn::Sequential net = network<SyncBatchNorm>(deferred::device());
    Replica replica = auto_model(net, {.bucket_bytes = 200});
    torch::optim::SGD plain = sgd_for(net);
    DistributedOptimizer optimizer = auto_optim(plain);
    std::vector<Tensor> shares(4);
    for (int step = 0; step < 4; ++step) shares[step] = upload(batch(step).chunk(2)[rank]);
    const auto train = [&] {
      for (int step = 0; step < 2; ++step) {
        plain.zero_grad(false);
        loss_of(net, shares[step]).backward();
        plain.step();
      }
      optimizer.zero_grad();
      {
        const Replica::NoSync local = replica.no_sync();
        loss_of(net, shares[2]).backward();
      }
      optimizer.step();
      optimizer.step([&] {
        optimizer.zero_grad();
        const Tensor loss = loss_of(net, shares[3]);
        loss.backward();
        return loss;
      });
    };
    EXPECT_EQ(waits_of(train), 0);
    expect_state_of_one_process(net, 4);
    replica.check();
  });
}

TEST(DeviceTraining, WithAShardedOptimiserNeverWaitsForTheDeviceAndResumes) {
  const TempDir folder;
  for (const int first : {0, 2}) {
    on_device(2, [&](int rank) {
      nn::Sequential net = network<SyncBatchNorm>(deferred::device());
      auto optimizer = shard_optim<torch::optim::SGD>(
          net, torch::optim::SGDOptions(0.1).momentum(0.5), {.bucket_bytes = 800});
      StateDict state;
      state.add("model", net).add("optimizer", optimizer);
      if (first != 0) load_sharded(folder.path(), state);
      for (int step = first; step < first + 2; ++step) {
        const Tensor share = upload(batch(step).chunk(2)[rank]);
        const auto train = [&] {
          optimizer.zero_grad();
          loss_of(net, share).backward();
          optimizer.step();
        };
        EXPECT_EQ(waits_of(train), 0);
      }
      save_sharded(folder.path(), state);
      expect_state_of_one_process(net, first + 2);
    });
  }
}

TEST(DeviceTraining, TensorParallelLayersAndTransfersStayOnTheDevice) {
  on_device(2, [](int rank) {
    const auto train = [](auto first, auto second, const Tensor& input) {
      nn::Sequential net(first(), nn::Tanh());
      net->push_back(second());
      net->to(at::kDouble);
      net->to(input.device());
      const Tensor x = input.clone().requires_grad_();
      loss_of(net, x);  // The first pass compares the ranks' inputs.
      EXPECT_EQ(waits_of([&] { loss_of(net, x).backward(); }), 0);
      return x.grad();
    };
    torch::manual_seed(2);
    const Tensor expected =
        train([] { return nn::Linear(3, 5); }, [] { return nn::Linear(5, 1); }, batch(0));
    torch::manual_seed(2);
    Tensor got = train([] { return ColumnParallelLinear(3, 5); },
                       [] { return RowParallelLinear(5, 1); }, upload(batch(0)));
    if (rank == 0) send(got, 1);
    if (rank == 1) got = recv(0);
    EXPECT_EQ(got.device(), deferred::device());
    EXPECT_TRUE(is_near(got.cpu(), expected, 1e-12));
  });
}

TEST(DeviceTraining, CanBeCapturedAndReplayed) {
  on_device(2, [](int rank) {
    nn::Sequential net = network<SyncBatchNorm>(deferred::device());
    const Replica replica = auto_model(net, {.bucket_bytes = 200});
    torch::optim::SGD optimizer = sgd_for(net);
    const Tensor input = upload(batch(0).chunk(2)[rank]);
    const auto step = [&] {
      loss_of(net, input).backward();
      optimizer.step();
    };
    step();
    optimizer.zero_grad();
    Machine::get().resume(nullptr);
    const c10::StreamGuard guard(deferred::stream(1));
    const std::vector<deferred::Task> graph = Machine::get().capture(handle(1), step);
    for (int replay = 1; replay < 4; ++replay) {
      input.copy_(batch(replay).chunk(2)[rank]);
      for (const deferred::Task& task : graph) Machine::get().enqueue(handle(1), task);
    }
    expect_state_of_one_process(net, 4);
  });
}

TEST(DeviceTraining, CopiesAllBuffersInOneCall) {
  on_device(2, [](int rank) {
    nn::Sequential net = network<nn::BatchNorm1d>(deferred::device());
    const Replica replica = auto_model(net);
    const Tensor share = upload(batch(0).chunk(2)[rank]);
    EXPECT_THAT(device_calls_of([&] { loss_of(net, share).backward(); }),
                ElementsAre(Operation::all_reduce, Operation::broadcast));
    nn::Sequential first = network<nn::BatchNorm1d>(at::kCPU);
    loss_of(first, batch(0).chunk(2)[0]);
    for (const auto& each : first->named_buffers())
      EXPECT_TRUE(is_near(net->named_buffers()[each.key()].cpu(), *each, 1e-9)) << each.key();
  });
}

TEST(DeviceTraining, WaitsOnceToCompareGradientsThatWereChanged) {
  on_device(2, [](int rank) {
    nn::Sequential net = network<nn::BatchNorm1d>(deferred::device());
    torch::optim::SGD plain = sgd_for(net);
    DistributedOptimizer optimizer = auto_optim(plain);
    for (const bool is_same_change : {true, false}) {
      optimizer.zero_grad();
      loss_of(net, upload(batch(rank))).backward();
      for (const Tensor& each : net->parameters()) {
        if (each.grad().defined()) each.grad().mul_(0.5);
      }
      if (!is_same_change) net->parameters().back().grad().fill_(rank);
      const auto step = [&] { EXPECT_EQ(waits_of([&] { optimizer.step(); }), 1); };
      EXPECT_EQ(device_calls_of(step).size(), is_same_change ? 0U : 1U);
    }
    EXPECT_EQ(net->parameters().back().grad().item<double>(), 0.5);
  });
}

// Six weights, of which the forward pass uses the n-th on stream n modulo 3. Their gradient is
// the rank plus one.
struct Branches : nn::Module {
  static constexpr int count = 6;

  Branches() {
    for (int i = 0; i < count; ++i)
      weights.push_back(register_parameter(std::to_string(i), upload(torch::ones({16}))));
  }

  [[nodiscard]] std::vector<Tensor> losses() const {
    std::vector<Tensor> all;
    all.reserve(count);
    for (int i = 0; i < count; ++i) {
      all.push_back(on_stream(i % 3, [&] { return (weights[i] * (get_rank() + 1)).sum(); }));
    }
    return all;
  }

  [[nodiscard]] Tensor gradients() const {
    std::vector<Tensor> all;
    all.reserve(count);
    for (const Tensor& weight : weights) all.push_back(weight.grad());
    return torch::cat(all);
  }

  std::vector<Tensor> weights;
};

bool all_are(const Tensor& tensor, double value) {
  return tensor.cpu().eq(value).all().item<bool>();
}

TEST(DeviceGradients, FromSeveralStreamsAreReadyOnTheCallersAndTheNamedOne) {
  on_device(2, [](int /*rank*/) {
    for (const int named : {0, 2}) {
      Branches model;
      const Replica replica =
          auto_model(model, {.bucket_bytes = 192}, world(), {.stream = handle(named)});
      for (const int last : {0, 1, 2}) {
        std::vector<Tensor> seen;
        model.zero_grad();
        const auto run = [&] {
          torch::autograd::backward(model.losses());
          seen = {model.gradients(), on_stream(named, [&] { return model.gradients(); })};
        };
        EXPECT_EQ(waits_of(run, last), 0);
        for (const Tensor& each : seen) EXPECT_TRUE(all_are(each, 1.5)) << named << " " << last;
      }
    }
  });
}

TEST(DeviceGradients, FromSeveralStreamsReachAShardedOptimiser) {
  on_device(2, [](int /*rank*/) {
    for (const std::size_t bucket_bytes : {0, 1000}) {
      Branches model;
      auto optimizer = shard_optim<torch::optim::SGD>(model, torch::optim::SGDOptions(1),
                                                      {.bucket_bytes = bucket_bytes});
      for (const int last : {0, 1, 2}) {
        const auto run = [&] {
          optimizer.zero_grad();
          torch::autograd::backward(model.losses());
          torch::autograd::backward(model.losses());
          optimizer.step();
        };
        EXPECT_EQ(waits_of(run, last), 0);
        EXPECT_TRUE(all_are(torch::cat(model.weights), 1 - (3 * (last + 1)))) << last;
      }
    }
  });
}

TEST(DeviceGradients, FromSeveralStreamsAddToAnEarlierSumOnce) {
  on_device(2, [](int /*rank*/) {
    Branches model;
    const Replica replica = auto_model(model, {.combine = Combine::sum});
    torch::autograd::backward(model.losses());
    for (const int last : {2, 1, 0}) {
      EXPECT_EQ(waits_of([&] { torch::autograd::backward(model.losses()); }, last), 0);
      EXPECT_TRUE(all_are(model.gradients(), 3 * (4 - last))) << last;
    }
  });
}

TEST(DeviceGradients, OfAFailedPassAreReadyOnTheCallersStreamAndTrainingGoesOn) {
  on_device(2, [](int rank) {
    Branches model;
    Replica replica = auto_model(model, {.gradient_as_bucket_view = false});
    bool fails = rank == 1;
    // This weight's gradient is the last to come.
    model.weights[0].register_hook([&](const Tensor& /*gradient*/) {
      if (fails) throw std::runtime_error("out of memory");
    });
    Tensor seen;
    const auto fail = [&] {
      EXPECT_THAT(error_of<std::exception>([&] { torch::autograd::backward(model.losses()); }),
                  HasSubstr("out of memory"));
      seen = model.weights[1].grad().clone();
    };
    waits_of(fail, 1);
    EXPECT_TRUE(all_are(seen, rank + 1));

    fails = false;
    model.zero_grad();
    torch::autograd::backward(model.losses());
    EXPECT_TRUE(all_are(model.gradients(), 1.5));
  });
}

TEST(DeviceGradients, AreNotWrittenToBucketsThatAFailedPassHasLeftInFlight) {
  on_device(2, [](int /*rank*/) {
    Branches model;
    const Replica replica = auto_model(model, {.combine = Combine::sum});
    bool fails = true;
    model.weights[0].register_hook([&](const Tensor& /*gradient*/) {
      if (std::exchange(fails, false)) throw std::runtime_error("out of memory");
    });
    const auto fail_and_retry = [&] {
      EXPECT_THROW(torch::autograd::backward(model.losses()), std::exception);
      model.zero_grad();
      torch::autograd::backward(model.losses());
    };
    // The first gradient comes on stream 2, so only that stream is behind the failed exchange.
    waits_of(fail_and_retry, 2);
    EXPECT_TRUE(all_are(model.gradients(), 3));
  });
}

}  // namespace
}  // namespace cohort::test
