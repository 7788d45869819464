#include "cohort/torch.hpp"

#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/sgd.h>
#include <unistd.h>

#include <filesystem>

#include "os/text.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"

// An application may have a codec of its own for tensors.
template <>
struct cohort::Codec<at::Tensor> : cohort::detail::TensorCodec {};

namespace cohort::test {
namespace {

using testing::HasSubstr;
using torch::Tensor;
namespace nn = torch::nn;

constexpr std::int64_t global_batch = 16;

struct Features {
  int passes = 1;
  bool branches = false;
  bool batch_norm = false;
  bool through_optimizer = false;
};

// "rare" sees only the samples that are marked, and "never" none.
struct Net : nn::Module {
  Net(const Features& chosen, bool distributed) : features(chosen) {
    conv->weight.set_data(conv->weight.contiguous(at::MemoryFormat::ChannelsLast));
    if (features.batch_norm && distributed) sync_norm = register_module("norm", SyncBatchNorm(3));
    if (features.batch_norm && !distributed) norm = register_module("norm", nn::BatchNorm2d(3));
  }

  Tensor loss(const Tensor& x, const Tensor& y, const Tensor& marked) {
    Tensor h = conv(x);
    if (norm) h = norm(h);
    if (sync_norm) h = sync_norm(h);
    h = h.tanh().flatten(1);
    Tensor out = head(h);
    if (marked.any().item<bool>()) out = out + rare(h) * marked.unsqueeze(1);
    return (out - y).square().sum();
  }

  Features features;
  nn::Conv2d conv = register_module("conv", nn::Conv2d(2, 3, 3));
  nn::Linear rare = register_module("rare", nn::Linear(12, 2));
  nn::Linear never = register_module("never", nn::Linear(12, 2));
  nn::Linear head = register_module("head", nn::Linear(12, 2));
  nn::BatchNorm2d norm = nullptr;
  SyncBatchNorm sync_norm = nullptr;
};

torch::optim::SGD sgd(const nn::Module& model) {
  return torch::optim::SGD(model.parameters(),
                           torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(0.01));
}

// The loss of this rank's share of a batch that depends on `seed` alone.
Tensor loss_of_share(Net& net, int seed, int rank, int size) {
  torch::manual_seed(seed);
  const auto share = [&](const Tensor& all) { return all.slice(0, rank, global_batch, size); };
  const Tensor x = torch::randn({global_batch, 2, 4, 4}) + 1;
  const Tensor y = torch::randn({global_batch, 2});
  // With branches, one sample is marked, and in every third batch none.
  const Tensor marked =
      !net.features.branches
          ? torch::ones({global_batch})
          : torch::arange(global_batch).eq(seed % 3 == 0 ? -1 : seed % 5).to(at::kFloat);
  return net.loss(share(x), share(y), share(marked)) * size / (global_batch * net.features.passes);
}

double distance(const std::vector<Tensor>& a, const std::vector<Tensor>& b) {
  double worst = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    const auto gap = (a[i] - b.at(i)).abs().max().item<double>();
    if (!(gap <= worst)) worst = gap;
    if (std::isnan(worst)) break;
  }
  return worst;
}

void matches_one_process(int rank, const Features& features) {
  torch::manual_seed(100);
  Net reference(features, false);
  const Tensor start = reference.head->weight.detach().clone();
  torch::manual_seed(100 + rank);
  const auto model = std::make_shared<Net>(features, true);
  torch::optim::SGD reference_optimizer = sgd(reference);
  torch::optim::SGD plain = sgd(*model);

  std::optional<Replica> replica;
  ReducerOptions options{.bucket_bytes = 128};
  if (features.through_optimizer) {
    options.passes_per_step = features.passes;
  } else {
    replica = auto_model(model, std::exchange(options, {}));
  }
  DistributedOptimizer optimizer = auto_optim(plain, options);

  for (int step = 0; step < 20; ++step) {
    reference_optimizer.zero_grad(step % 4 != 3);
    optimizer.zero_grad(step % 4 != 3);
    for (int pass = 0; pass < features.passes; ++pass) {
      const int seed = (step * features.passes) + pass;
      loss_of_share(reference, seed, 0, 1).backward();
      const Tensor loss = loss_of_share(*model, seed, rank, get_world_size());
      if (replica && pass + 1 < features.passes) {
        const Replica::NoSync local = replica->no_sync();
        loss.backward();
      } else {
        loss.backward();
      }
    }
    reference_optimizer.step();
    optimizer.step();
  }
  EXPECT_LE(distance(model->parameters(), reference.parameters()), 1e-5);
  EXPECT_LE(distance(model->buffers(), reference.buffers()), 1e-5);
  EXPECT_GT(distance({model->head->weight}, {start}), 0.05);
  EXPECT_FALSE(model->never->weight.grad().defined());
  if (replica) replica->check();
}

void on_torch_ranks(const std::string& backend, int count, const std::function<void(int)>& body) {
  on_ranks(backend, count, [&](int rank) {
    at::set_num_threads(1);
    body(rank);
  });
}

class TorchOn : public testing::TestWithParam<std::string> {};

TEST_P(TorchOn, GivesTheWeightsOfOneProcess) {
  for (const int size : {2, 3}) {
    on_torch_ranks(GetParam(), size, [](int rank) {
      int index = 0;
      for (const Features& features :
           {Features{},
            {.passes = 3},
            {.branches = true},
            {.batch_norm = true},
            {.passes = 2, .branches = true, .batch_norm = true},
            {.passes = 2, .branches = true, .through_optimizer = true}}) {
        SCOPED_TRACE(index++);
        matches_one_process(rank, features);
      }
    });
  }
}

INSTANTIATE_TEST_SUITE_P(Each, TorchOn, testing::ValuesIn(backends()), backend_name);

void optimizer_state_follows_rank_0(int rank) {
  const Tensor weight = torch::zeros({2}).requires_grad_();
  torch::optim::SGD plain({weight}, torch::optim::SGDOptions(rank + 1).momentum(0.5));
  if (rank != 2) {
    (weight * (rank + 4)).sum().backward();
    plain.step();
  }
  DistributedOptimizer optimizer = auto_optim(plain, {.passes_per_step = 5});
  optimizer.zero_grad();
  (weight * rank).sum().backward();
  optimizer.step();
  // From -4, by a velocity of half of 4 plus the mean gradient of 1.
  EXPECT_EQ(weight[1].item<float>(), -7);
}

void joins_and_lets_go(int rank) {
  nn::Linear model(nn::LinearOptions(1, 1).bias(false));
  nn::init::zeros_(model->weight);
  const Tensor calls = model->register_buffer("calls", torch::tensor(rank));
  torch::optim::SGD optimizer(model->parameters(), 1);
  Tensor kept;
  {
    Replica replica = auto_model(model, {.compression = Compression::bfloat16});
    EXPECT_THAT(error_of([&] { const auto second = auto_model(model); }), HasSubstr("once"));
    EXPECT_THAT(
        error_of([&] { const auto second = auto_optim(optimizer, {.combine = Combine::sum}); }),
        HasSubstr("pass the options"));
    for (int batch = 0; batch < 12 - rank; ++batch) {
      optimizer.zero_grad();
      calls.add_(rank + 1);
      model(torch::full({1}, 3.0F)).backward();
      kept = model->weight.grad();
      optimizer.step();
    }
    replica.join([&] { optimizer.step(); });
    EXPECT_EQ(model->weight.item<float>(), -33);
    EXPECT_EQ(calls.item<int>(), 12);
    replica.check();
    model->weight.detach().add_(rank / 2);
    EXPECT_THAT(error_of([&] { replica.check(); }), HasSubstr("parameter weight on rank 2"));
  }
  EXPECT_TRUE(kept.isfinite().item<bool>());
  model(torch::full({1}, rank, at::kFloat)).backward();
  EXPECT_EQ(model->weight.grad().item<float>(), rank);
}

// Each rank's gradient of the bias is its rank, so the average on three ranks is 1.
float bias_gradient(nn::LinearImpl& model, int rank) {
  model.zero_grad();
  (model.bias * rank).sum().backward();
  return model.bias.grad().item<float>();
}

void follows_the_module_or_refuses(int rank) {
  nn::Linear model(1, 1);
  model->weight.requires_grad_(false);
  const Replica replica = auto_model(*model);
  std::stringstream checkpoint;
  torch::save(model, checkpoint);
  torch::load(model, checkpoint);
  EXPECT_EQ(bias_gradient(*model, rank), 1);

  model->weight.requires_grad_(true);
  EXPECT_THAT(error_of([&] { model->weight.sum().backward(); }), HasSubstr("no longer frozen"));
  model->to(at::kDouble);
  EXPECT_THAT(error_of([&] { bias_gradient(*model, rank); }), HasSubstr("bias has changed"));

  const nn::Linear other(nn::LinearOptions(rank == 1 ? 2 : 3, rank == 1 ? 3 : 2).bias(false));
  EXPECT_THAT(error_of<MismatchError>([&] { const auto second = auto_model(other); }),
              HasSubstr("weight [3, 2]"));
}

void optimizer_drives_the_replica(int rank) {
  nn::Linear model(1, 1);
  nn::init::zeros_(model->bias);
  torch::optim::SGD plain(model->parameters(), 1);
  std::optional replica = auto_model(model, {.passes_per_step = 4});
  DistributedOptimizer optimizer = auto_optim(plain);
  if (rank == 0) {
    optimizer.synchronize();
  } else {
    EXPECT_EQ(bias_gradient(*model, rank), rank);
  }
  optimizer.step();
  EXPECT_EQ(model->bias.item<float>(), -1);
  optimizer.join();
  replica.reset();
  EXPECT_THAT(error_of([&] { optimizer.step(); }), HasSubstr("keep the Replica alive"));

  const DistributedOptimizer second = auto_optim(plain);
  EXPECT_THAT(error_of([&] { optimizer = auto_optim(plain); }), HasSubstr("destroy its result"));
  const nn::Linear extra(1, 1);
  const Replica other = auto_model(extra);
  plain.add_param_group(torch::optim::OptimizerParamGroup(extra->parameters()));
  EXPECT_THAT(error_of([&] { optimizer.synchronize(); }), HasSubstr("one auto_model"));
}

TEST(Torch, OptimizerStateFollowsRank0) {
  on_torch_ranks("shm", 3, optimizer_state_follows_rank_0);
}
TEST(Torch, ReplicaJoinsAndLetsGo) { on_torch_ranks("shm", 3, joins_and_lets_go); }
TEST(Torch, ReplicaSurvivesALoadAndRefusesOtherChanges) {
  on_torch_ranks("shm", 3, follows_the_module_or_refuses);
}
TEST(Torch, OptimizerSynchronisesAndJoinsThroughAReplica) {
  on_torch_ranks("shm", 3, optimizer_drives_the_replica);
}

// conda-forge's libtorch uses LLVM's OpenMP, which makes such a file in each process that uses it.
TEST(Torch, ASpawnedWorkerLeavesNoFileOfOpenMp) {
  const auto name_file = [](int /*local_rank*/) {
    torch::ones({256, 256}).sum();
    return "/dev/shm/__KMP_REGISTERED_LIB_" + std::to_string(::getpid()) + '_' +
           std::to_string(::getuid());
  };
  for (const std::string& file : Parallel("shm", {.nproc_per_node = 2}).run(name_file)) {
    EXPECT_FALSE(std::filesystem::exists(file)) << file;
  }
}

TEST(TorchExample, DiffersFromItsTwinByFiveLines) {
  const auto folder = source_dir() / "examples/torch_cnn";
  const std::string diff =
      run_command({"diff", folder / "single.cpp", folder / "distributed.cpp"}).output;
  EXPECT_THAT(occurrences(diff, "\n> "), testing::AllOf(testing::Ge(1), testing::Le(5)));
  EXPECT_LE(occurrences(diff, "\n< "), 1);
}

TEST(TorchExample, LearnsOnTwoRanks) {
  const std::string data = "/usr/share/datasets/fashion-mnist";
  SKIP_UNLESS(std::filesystem::exists(data), "dataset-fashion-mnist");
  SKIP_UNLESS(std::filesystem::exists(program("torch_cnn")), "the examples");
  const Ended run =
      run_command({program("cohort"), "run", "-n", "2", "--", program("torch_cnn"), data, "1"},
                  {{"OMP_NUM_THREADS", "1"}}, std::chrono::seconds(150));
  ASSERT_EQ(run.status, 0) << run.output;
  ASSERT_EQ(occurrences(run.output, "accuracy="), 1) << run.output;
  EXPECT_GT(std::stod(run.output.substr(run.output.find("accuracy=") + 9)), 0.8);
}

}  // namespace
}  // namespace cohort::test
