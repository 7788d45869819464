#include "cohort/torch/autograd.hpp"

#include "cohort/torch/batch_norm.hpp"
#include "support/capture.hpp"
#include "tensor_checks.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using torch::Tensor;
using Tensors = std::vector<Tensor>;
using Shape = std::vector<std::int64_t>;
namespace nn = torch::nn;

Tensors gradients_of(const Tensor& loss, const Tensors& inputs) {
  return torch::autograd::grad({loss}, inputs, {}, true, true);
}

// A collective on three ranks, and its definition in one process.
struct Case {
  std::string name;
  std::array<Shape, 3> shapes;
  std::function<Tensor(const Tensor& mine, const Communicator& comm)> collective;
  std::function<Tensor(const Tensors& all, int rank)> definition;
};

std::vector<Case> cases() {
  const auto same = [](const Shape& shape) { return std::array{shape, shape, shape}; };
  const std::array uneven{Shape{4, 2}, Shape{0, 2}, Shape{2, 2}};
  const auto sum = [](const Tensors& all) { return all[0] + all[1] + all[2]; };
  const auto gather = [](auto& x, auto& comm) { return autograd::all_gather(x, comm); };
  const auto exchange = [](auto& x, auto& comm) { return autograd::all_to_all(x, comm); };
  const auto exchanged = [](const Tensors& all, int rank) {
    Tensors blocks;
    for (const Tensor& x : all) blocks.push_back(x.tensor_split(3)[rank]);
    return torch::cat(blocks);
  };
  std::vector<Case> all{
      {"broadcast", same({2, 3}), [](auto& x, auto& c) { return autograd::broadcast(x, 1, c); },
       [](const Tensors& x, int) { return x[1] + 0 * (x[0] + x[2]); }},
      {"uneven gather", uneven, gather, [](const Tensors& x, int) { return torch::cat(x); }},
      {"scalar gather", same({}), gather, [](const Tensors& x, int) { return torch::stack(x); }},
      {"empty gather", same({0, 2}), gather, [](const Tensors& x, int) { return torch::cat(x); }},
      {"even exchange", same({6, 2}), exchange, exchanged},
      {"uneven exchange", uneven, exchange, exchanged},
      {"all rows to the next rank", uneven,
       [](const Tensor& x, const Communicator& comm) {
         Shape rows(3);
         rows[(comm.get_rank() + 1) % 3] = x.size(0);
         return autograd::all_to_all(x, rows, comm);
       },
       [](const Tensors& x, int rank) { return x[(rank + 2) % 3]; }}};
  for (const auto& entry : {std::pair(Reduction(), 1.0), {{Op::avg, 0.5, 3}, 0.5}}) {
    const Reduction op = entry.first;
    const double factor = entry.second;
    for (const Shape& shape : {Shape{}, Shape{4, 2}}) {
      all.push_back({"all_reduce", same(shape),
                     [=](auto& x, auto& c) { return autograd::all_reduce(x, op, c); },
                     [=](const Tensors& x, int) { return sum(x) * factor; }});
      all.push_back({"reduce_scatter", same(shape),
                     [=](auto& x, auto& c) { return autograd::reduce_scatter(x, op, c); },
                     [=](const Tensors& x, int rank) {
                       return torch::atleast_1d(sum(x) * factor).tensor_split(3)[rank];
                     }});
    }
  }
  return all;
}

// It differs by rank and by element. Rank 2's is linear, so its gradient needs no gradient.
Tensor loss_of(const Tensor& result, int rank) {
  const Tensor weights = torch::arange(result.numel(), at::kDouble).view(result.sizes()) + 1;
  const Tensor terms = (rank == 2 ? result : (result * (0.2 + rank * 0.1)).sin()) * weights / 4;
  return torch::real(terms.sum());
}

Tensor penalty_of(const Tensor& gradient) { return torch::real(gradient.conj() * gradient).sum(); }

void matches_one_process(const Case& tried, at::ScalarType type, const Communicator& comm) {
  SCOPED_TRACE(c10::str(tried.name, ' ', type, ' ', at::IntArrayRef(tried.shapes[0])));
  const int rank = comm.get_rank();
  torch::manual_seed(1);
  Tensors all;
  for (const Shape& shape : tried.shapes) all.push_back(torch::randn(shape, type).requires_grad_());
  const Tensor mine = all[rank].detach().clone().requires_grad_();

  const Tensor result = tried.collective(mine, comm);
  EXPECT_TRUE(is_near(result, tried.definition(all, rank), 1e-12));
  Tensor loss = loss_of(result, rank);
  Tensor whole = torch::zeros({}, at::kDouble);
  for (int r = 0; r < 3; ++r) whole = whole + loss_of(tried.definition(all, r), r);
  // Each order's loss is the squared norm of the gradient before it.
  for (int order = 1; order <= 3; ++order) {
    const Tensor gradient = gradients_of(loss, {mine})[0];
    for (const Tensor& x : all) whole = whole + 0 * penalty_of(x);
    const Tensors expected = gradients_of(whole, all);
    EXPECT_TRUE(is_near(gradient, expected[rank], 1e-9)) << "order " << order;
    loss = penalty_of(gradient);
    whole = penalty_of(expected[0]) + penalty_of(expected[1]) + penalty_of(expected[2]);
  }
}

class AutogradOn : public testing::TestWithParam<std::string> {};

TEST_P(AutogradOn, EqualsOneProcessToTheThirdOrder) {
  const auto body = [](int /*rank*/) {
    const std::string text = stderr_of([] {
      for (const Case& tried : cases()) {
        for (const auto type : {at::kDouble, at::kComplexDouble})
          matches_one_process(tried, type, world());
      }
    });
    EXPECT_THAT(text, testing::Not(HasSubstr("cohort: warning")));
  };
  with_torch(3, body, GetParam());
}

INSTANTIATE_TEST_SUITE_P(Each, AutogradOn, testing::ValuesIn(transports()), backend_name);

TEST(Autograd, WorksOnAGroup) {
  with_torch(4, [](int /*rank*/) {
    const std::optional<Communicator> group = new_group({3, 0, 2});
    if (!group) return;
    for (const Case& tried : cases()) matches_one_process(tried, at::kDouble, *group);
  });
}

TEST(Autograd, AgreesWithFiniteDifferences) {
  with_torch(3, [](int rank) {
    torch::manual_seed(rank);
    for (const Case& tried : cases()) {
      const Tensor x = torch::randn(tried.shapes[rank], at::kDouble).requires_grad_();
      const Tensor direction = torch::randn_like(x);
      const auto objective = [&](const Tensor& at) {
        const Tensor loss = loss_of(tried.collective(at, world()), rank);
        return loss + penalty_of(gradients_of(loss, {at})[0]);
      };
      const auto total = [](const Tensor& part) { return all_reduce_value(part.item<double>()); };
      const double slope = total((gradients_of(objective(x), {x})[0] * direction).sum());
      const double above = total(objective(x + 1e-6 * direction));
      const double below = total(objective(x - 1e-6 * direction));
      EXPECT_NEAR(slope, (above - below) / 2e-6, 1e-6) << tried.name;
    }
  });
}

TEST(Autograd, RanksThatNeedNoGradientTakePart) {
  with_torch(3, [](int rank) {
    const Tensor x = torch::ones({2}).requires_grad_(rank == 1);
    // The result is changed in place, as by an activation.
    autograd::broadcast(x, 1).mul_(rank + 1).sum().backward();
    if (rank == 1) {
      EXPECT_TRUE(is_near(x.grad(), torch::full({2}, 6.0F)));
    }

    const Tensor share = torch::ones({rank}).requires_grad_(rank != 0);
    autograd::all_gather(share).sum().backward();
    if (rank != 0) {
      EXPECT_TRUE(is_near(share.grad(), torch::full({rank}, 3.0F)));
    }
    EXPECT_FALSE(autograd::all_gather(torch::ones({1})).requires_grad());
    EXPECT_EQ(autograd::all_reduce(torch::tensor(rank), Op::max).item<int>(), 2);
  });
}

TEST(Autograd, RefusesOnEveryRankWhatItCannotDifferentiate) {
  with_torch(2, [](int rank) {
    const Tensor x = torch::ones({2}).requires_grad_(rank == 0);
    EXPECT_THAT(error_of([&] { return autograd::all_reduce(x, Op::max); }), HasSubstr("Op::sum"));
    EXPECT_THAT(error_of([&] { return autograd::reduce_scatter(x, Op::product); }),
                HasSubstr("Op::sum"));
    const at::AutoGradMode mode(rank == 0);
    EXPECT_THAT(error_of([&] { return autograd::all_gather(x); }),
                HasSubstr("rank 1 has grad mode off"));
  });
}

TEST(Autograd, AResultThatOneRankLeavesUnusedIsAnError) {
  with_torch(2, [](int rank) {
    const Tensor x = torch::ones({2}).requires_grad_();
    // The two backward passes would move tensors of one shape, but belong to different calls.
    const std::array results{autograd::all_reduce(x), autograd::all_reduce(x * 2)};
    EXPECT_THAT(error_of<MismatchError>([&] { results[rank].sum().backward(); }),
                AllOf(HasSubstr("the backward pass of autograd::all_reduce"),
                      HasSubstr("autograd_test.cpp")));
  });
}

// SyncBatchNorm.

struct Trial {
  Shape shape{7, 3};
  std::array<std::int64_t, 2> cuts{4, 4};  // Rank 1's batch is empty.
  nn::BatchNormOptions options{3};
  at::MemoryFormat format = at::MemoryFormat::Contiguous;
};

// The sum of a loss and a gradient penalty, whose gradients are left in `x` and the parameters.
template <class Norm>
Tensor penalised_step(Norm& norm, const Tensor& x, const Tensor& target) {
  const Tensor out = norm(x);
  const Tensor loss = (out.tanh() * target).sum();
  (loss + gradients_of(loss, {x})[0].square().sum()).backward();
  return out;
}

template <class Reference>
void equals_batch_norm(const Trial& trial, int rank) {
  SCOPED_TRACE(c10::str(at::IntArrayRef(trial.shape)));
  const auto share = [&](const Tensor& all) { return all.tensor_split(trial.cuts)[rank]; };
  torch::manual_seed(3);
  Reference reference(trial.options);
  reference->to(at::kDouble);
  for (const Tensor& parameter : reference->parameters()) parameter.detach().normal_();
  // It gets its state from the reference's checkpoint, and is then cloned.
  SyncBatchNorm original(trial.options);
  original->to(at::kDouble);
  std::stringstream checkpoint;
  torch::save(reference, checkpoint);
  torch::load(original, checkpoint);
  SyncBatchNorm norm(std::dynamic_pointer_cast<SyncBatchNormImpl>(original->clone()));

  for (int step = 0; step < 3; ++step) {
    const Tensor all = (torch::randn(trial.shape, at::kDouble) * 2 + step).requires_grad_();
    const Tensor target = torch::randn_like(all);
    const Tensor x = share(all).detach().clone(trial.format).requires_grad_();
    const Tensor out = penalised_step(norm, x, share(target));
    EXPECT_TRUE(is_near(out, share(penalised_step(reference, all, target)), 1e-12));
    EXPECT_TRUE(out.numel() == 0 || out.is_contiguous(trial.format));
    EXPECT_TRUE(is_near(x.grad(), share(all.grad()), 1e-10));
  }
  for (const auto& item : reference->named_parameters()) {
    const Tensor gradient = norm->named_parameters()[item.key()].grad();
    all_reduce(gradient);
    EXPECT_TRUE(is_near(gradient, item->grad(), 1e-10)) << item.key();
  }
  for (const auto& item : reference->named_buffers()) {
    EXPECT_TRUE(
        is_near(norm->named_buffers()[item.key()].to(at::kDouble), item->to(at::kDouble), 1e-12));
  }
  norm->eval();
  reference->eval();
  const Tensor x = torch::randn(trial.shape, at::kDouble);
  if (rank == 0) {
    EXPECT_TRUE(is_near(norm(x), reference(x), 1e-12));
  }
}

TEST(SyncBatchNorm, EqualsBatchNormUnderAGradientPenalty) {
  with_torch(3, [](int rank) {
    const nn::BatchNormOptions usual(3);
    for (const Trial& trial :
         {Trial{},
          {.shape = {7, 3, 2}, .cuts = {1, 3}},
          {.shape = {2, 3}, .cuts = {0, 1}, .options = nn::BatchNormOptions(usual).eps(0.1)},
          {.options = nn::BatchNormOptions(usual).affine(false)},
          {.options = nn::BatchNormOptions(usual).track_running_stats(false)},
          {.options = nn::BatchNormOptions(usual).momentum(std::nullopt)}}) {
      equals_batch_norm<nn::BatchNorm1d>(trial, rank);
    }
    equals_batch_norm<nn::BatchNorm2d>(
        {.shape = {7, 3, 2, 4}, .format = at::MemoryFormat::ChannelsLast}, rank);
    equals_batch_norm<nn::BatchNorm3d>(
        {.shape = {7, 3, 2, 2, 2}, .cuts = {2, 5}, .format = at::MemoryFormat::ChannelsLast3d},
        rank);
  });
}

TEST(SyncBatchNorm, LosesNoDigitsToALargeMean) {
  with_torch(3, [](int rank) {
    const auto share = [&](const Tensor& all) { return all.tensor_split({40, 40})[rank]; };
    for (const auto& [type, mean, tolerance] :
         {std::tuple(at::kDouble, 1e7, 1e-13), std::tuple(at::kFloat, 1e5, 1e-5),
          std::tuple(at::kBFloat16, 30.0, 2e-2)}) {
      torch::manual_seed(4);
      const Tensor all = (torch::randn({64, 2}, at::kDouble) + mean).to(type);
      // The subtraction is exact, so the reference does not see the mean at all.
      const Tensor centred = (all.to(at::kDouble) - mean).requires_grad_();
      const Tensor x = share(all).clone().requires_grad_();
      nn::BatchNorm1d reference(2);
      reference->to(at::kDouble);
      SyncBatchNorm norm(2);
      if (type == at::kDouble) norm->to(type);
      const Tensor expected = reference(centred);
      const Tensor out = norm(x);
      expected.sin().sum().backward();
      out.sin().sum().backward();
      EXPECT_TRUE(is_near(out, share(expected).to(type), tolerance));
      EXPECT_TRUE(is_near(x.grad(), share(centred.grad()).to(type), tolerance));
      EXPECT_TRUE(is_near(norm->running_var.to(at::kDouble), reference->running_var, tolerance));
    }
  });
}

TEST(SyncBatchNorm, AnEmptyGlobalBatchChangesNothing) {
  with_torch(2, [](int /*rank*/) {
    SyncBatchNorm norm(nn::BatchNormOptions(2).eps(0));
    const Tensor x = torch::zeros({0, 2, 3}).requires_grad_();
    EXPECT_TRUE(is_near(penalised_step(norm, x, x.detach()), x));
    EXPECT_TRUE(is_near(x.grad(), x));
    EXPECT_TRUE(is_near(norm->weight.grad(), torch::zeros({2})));
    EXPECT_TRUE(is_near(norm->bias.grad(), torch::zeros({2})));
    EXPECT_TRUE(is_near(norm->running_mean, torch::zeros({2})));
    EXPECT_TRUE(is_near(norm->running_var, torch::ones({2})));
    EXPECT_EQ(norm->num_batches_tracked.item<int>(), 0);
  });
}

TEST(SyncBatchNorm, AnEmptyBatchNeedNotHaveAHistory) {
  with_torch(3, [](int rank) {
    const std::optional<Communicator> group = new_group({2, 1});
    if (!group) return;
    const Tensor all = torch::tensor({{1.0F}, {2.0F}, {4.0F}}).requires_grad_();
    nn::BatchNorm1d(1)(all).exp().sum().backward();
    const Tensor x = rank == 1 ? all.detach().requires_grad_() : torch::zeros({0, 1});
    SyncBatchNorm(1, group)(x).exp().sum().backward();
    if (rank == 1) {
      EXPECT_TRUE(is_near(x.grad(), all.grad(), 1e-5));
    }
  });
}

TEST(SyncBatchNorm, RefusesWhatBatchNormDoes) {
  with_torch(3, [](int rank) {
    SyncBatchNorm norm(1);
    EXPECT_THAT(error_of([&] { norm(torch::ones({rank / 2, 1})); }),
                HasSubstr("more than one value"));
    EXPECT_THAT(error_of([&] { norm(torch::ones({4, 2})); }), HasSubstr("1 channels"));
    EXPECT_THAT(error_of([&] { norm(torch::ones({4, 1}, at::kLong)); }), HasSubstr("Long"));
  });
}

}  // namespace
}  // namespace cohort::test
