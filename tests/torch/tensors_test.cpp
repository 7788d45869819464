#include "cohort/torch/tensors.hpp"

#include "cohort/torch/autograd.hpp"
#include "cohort/torch/codec.hpp"
#include "support/capture.hpp"
#include "support/command.hpp"
#include "tensor_checks.hpp"

namespace cohort::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using torch::Tensor;

void collectives_take_tensors(int rank) {
  // Rank 1 holds the same logical tensor in another memory order.
  const Tensor base = torch::arange(6).view({2, 3}).to(at::kFloat);
  const Tensor sum = rank == 1 ? (base * 2).t().contiguous().t() : base * (rank + 1);
  all_reduce(sum);
  EXPECT_TRUE(sum.equal(base * 6));

  const Tensor weight = torch::full({3}, rank, at::kBFloat16).requires_grad_();
  const Tensor stale = (weight * weight).sum();
  broadcast(weight, 2);
  EXPECT_TRUE(weight.eq(2).all().item<bool>());
  EXPECT_THROW(stale.backward(), c10::Error);

  EXPECT_TRUE(
      all_gather(torch::full({rank, 2}, rank)).equal(torch::tensor({{1, 1}, {2, 2}, {2, 2}})));
  EXPECT_TRUE(all_gather(torch::tensor(rank)).equal(torch::arange(3)));
  EXPECT_TRUE(reduce_scatter(torch::arange(4) + rank)
                  .equal(rank == 0 ? torch::tensor({3, 6}) : torch::tensor({6 + (3 * rank)})));
  EXPECT_TRUE(all_to_all(torch::arange(3) + (10 * rank)).equal(torch::arange(3) * 10 + rank));

  EXPECT_THAT(error_of([&] { return all_gather(torch::zeros({1, rank == 2 ? 5 : 4})); }),
              HasSubstr("rank 2 passed [1, 5]"));
  EXPECT_THAT(error_of([] { return all_to_all(torch::zeros({4})); }), HasSubstr("do not divide"));
  EXPECT_THAT(error_of([] { all_reduce(Tensor()); }), HasSubstr("undefined"));
  EXPECT_THAT(error_of([&] { all_reduce(base.to_sparse()); }), HasSubstr("dense"));
}

TEST(Tensors, CollectivesTakeThem) { with_torch(3, collectives_take_tensors); }

// Six complex numbers that differ by rank, with small whole parts.
Tensor complex_of(int rank) {
  const Tensor real = torch::arange(6, at::kFloat).view({3, 2}) + rank;
  return torch::complex(real, real * 2 + 1);
}

TEST(Tensors, ComplexOnesWorkEverywhere) {
  with_torch(3, [](int rank) {
    const Tensor sum = complex_of(0) + complex_of(1) + complex_of(2);
    // Rank 1 holds its values as a lazy conjugate.
    const auto mine = [&] {
      return rank == 1 ? complex_of(1).conj().resolve_conj().conj() : complex_of(rank);
    };
    Tensor z = mine();
    all_reduce(z);
    EXPECT_TRUE(is_near(z, sum));
    all_reduce(z = mine(), Op::avg);
    EXPECT_TRUE(is_near(z, complex_of(1), 1e-6));
    broadcast(z = mine(), 1);
    EXPECT_TRUE(is_near(z, complex_of(1)));
    broadcast_tensors({z = mine()}, 2);
    EXPECT_TRUE(is_near(z, complex_of(2)));
    EXPECT_TRUE(is_near(all_gather(mine().slice(0, 0, rank)),
                        torch::cat({complex_of(1).slice(0, 0, 1), complex_of(2).slice(0, 0, 2)})));
    EXPECT_TRUE(is_near(reduce_scatter(mine()), sum.slice(0, rank, rank + 1)));
    EXPECT_TRUE(is_near(all_to_all(mine()), torch::stack({complex_of(0)[rank], complex_of(1)[rank],
                                                          complex_of(2)[rank]})));
    all_reduce(as_buffer(z = complex_of(rank)));
    EXPECT_TRUE(is_near(z, sum));

    for (const Op op : {Op::max, Op::min, Op::product}) {
      EXPECT_THAT(error_of([&] { all_reduce(z, op); }), HasSubstr("complex tensors"));
      EXPECT_THAT(error_of([&] { return reduce_scatter(z, op); }), HasSubstr("complex tensors"));
    }
  });
}

TEST(Tensors, ALazySignIsKeptOrRefused) {
  with_torch(2, [](int rank) {
    const Tensor z = complex_of(rank).flatten().slice(0, 0, 1);
    const Tensor negated = torch::imag(z.conj());
    EXPECT_THAT(error_of([&] { return as_buffer(negated); }), HasSubstr("lazily negated"));
    EXPECT_THAT(error_of([&] { return as_buffer(z.conj()); }), HasSubstr("conjugated"));
    EXPECT_TRUE(is_near(all_gather(negated), torch::tensor({-1.0F, -3.0F})));
    all_reduce(negated, Op::max);
    EXPECT_EQ(negated.item<float>(), -1);
    EXPECT_EQ(torch::imag(z).item<float>(), 1);
    EXPECT_TRUE(is_near(all_gather(at::_efficientzerotensor({2})), torch::zeros({4})));
  });
}

TEST(Tensors, OverlappingOnesTakeAResultThatFits) {
  with_torch(2, [](int rank) {
    const Tensor row = torch::tensor({1.0F, 2.0F, NAN}) * (rank + 1);
    all_reduce(row.expand({4, 3}));
    EXPECT_TRUE(is_near(row.slice(0, 0, 2), torch::tensor({3.0F, 6.0F})));

    const Tensor line = torch::arange(5) * (rank + 1);
    all_reduce(line.unfold(0, 3, 1));
    EXPECT_TRUE(is_near(line, torch::arange(5) * 3));

    const Tensor one = torch::tensor(rank);
    broadcast_tensors({one.expand({2, 2})}, 1);
    EXPECT_EQ(one.item<int>(), 1);

    if (rank == 0) return broadcast_tensors({one, torch::arange(3)});
    EXPECT_THAT(error_of([&] { broadcast_tensors({one, torch::tensor(0).expand({3})}); }),
                HasSubstr("tensor 1 cannot hold the result"));
  });
}

TEST(Tensors, EightBitFloatsMoveButDoNotAdd) {
  with_torch(2, [](int rank) {
    const Tensor small = torch::full({2}, rank + 1.0F).to(at::kFloat8_e4m3fn);
    EXPECT_TRUE(is_near(all_gather(small).to(at::kFloat), torch::tensor({1.F, 1.F, 2.F, 2.F})));
    EXPECT_THAT(error_of([&] { all_reduce(small); }), HasSubstr("no arithmetic"));
  });
}

TEST(Tensors, AllToAllTakesUnevenRows) {
  with_torch(3, [](int rank) {
    // Rank r sends r * d rows to rank d, which hold 10 * r + d.
    const auto block = [](int from, int to) { return torch::full({from * to, 2}, 10 * from + to); };
    const Tensor sent = torch::cat({block(rank, 0), block(rank, 1), block(rank, 2)});
    EXPECT_TRUE(is_near(all_to_all(sent, {0, rank, 2 * rank}),
                        torch::cat({block(0, rank), block(1, rank), block(2, rank)})));
    EXPECT_THAT(error_of([&] { return all_to_all(sent, {-1, 1, 3 * rank}); }),
                HasSubstr("no way to split"));
  });
}

TEST(Tensors, ComplexAndRealOfEqualSizeDoNotMeet) {
  const std::vector<std::function<void(const Tensor&)>> calls{
      [](const Tensor& x) { all_reduce(x); }, [](const Tensor& x) { broadcast(x); },
      [](const Tensor& x) { broadcast_tensors({x}); },
      [](const Tensor& x) { static_cast<void>(reduce_scatter(x)); },
      [](const Tensor& x) { static_cast<void>(all_to_all(x)); }};
  for (const auto& call : calls) {
    with_torch(2, [&](int rank) {
      const Tensor x = rank == 0 ? torch::zeros({4}) : torch::zeros({2}, at::kComplexFloat);
      EXPECT_THAT(error_of<MismatchError>([&] { call(x); }), HasSubstr("ComplexFloat"));
    });
  }
}

TEST(Tensors, DifferentiableCallsCompareShapes) {
  with_torch(2, [](int rank) {
    const Tensor x = rank == 0 ? torch::zeros({2, 4}) : torch::zeros({4, 2});
    EXPECT_THAT(error_of<MismatchError>([&] { return autograd::all_reduce(x); }),
                AllOf(HasSubstr("[2, 4]"), HasSubstr("[4, 2]")));
  });
}

TEST(Tensors, AMatrixMatchesAVectorAndAPlainBuffer) {
  with_torch(3, [](int rank) {
    const Tensor x = rank == 0 ? torch::ones({2, 2}) : torch::ones({4});
    rank == 2 ? all_reduce(as_buffer(x)) : all_reduce(x);
    EXPECT_EQ(x.sum().item<float>(), 12);
    EXPECT_THAT(error_of([&] { broadcast_tensors({x, x.to_sparse()}); }),
                HasSubstr("tensor 1 must be dense"));
  });
}

TEST(Tensors, ALostGradientGetsOneWarning) {
  with_torch(2, [](int /*rank*/) {
    const Tensor weight = torch::ones({2}).requires_grad_();
    const auto harmless = [&] {
      broadcast(weight);
      broadcast_tensors({weight});
      all_reduce((weight * 2).detach());
      const at::NoGradGuard no_grad;
      all_reduce(weight);
    };
    EXPECT_EQ(stderr_of(harmless), "");
    const std::string text = stderr_of([&] {
      EXPECT_FALSE(all_gather(weight * 2).requires_grad());
      all_reduce(weight * 2);
    });
    EXPECT_EQ(occurrences(text, "warning"), 1) << text;
    EXPECT_THAT(text, AllOf(HasSubstr("cohort::autograd::all_gather"), HasSubstr("tensors_test")));
  });
}

// One tensor of each form that the codec knows.
std::vector<Tensor> assorted_tensors() {
  const Tensor grid = torch::arange(16, at::kFloat).view({4, 4}).remainder(3);
  const Tensor uncoalesced =
      torch::sparse_coo_tensor(torch::tensor({{2, 0, 2}}), torch::ones({3, 2}), {3, 2});
  return {torch::tensor(2.5),
          torch::zeros({0, 3}, at::kShort),
          grid.gt(0),
          grid.to(at::kBFloat16).t(),
          grid.view({1, 4, 2, 2}).contiguous(at::MemoryFormat::ChannelsLast),
          grid[1].expand({2, 4}),
          grid.slice(1, 1, 4, 2),
          complex_of(1).conj(),
          torch::imag(complex_of(1).conj()),
          grid.clone().requires_grad_() * 2,
          grid.to_sparse(),
          uncoalesced,
          grid.to_sparse_csr(),
          grid.to_sparse_csc(),
          grid.to_sparse_bsr({2, 2}),
          torch::quantize_per_tensor(grid, 0.5, 3, at::kQUInt8),
          torch::quantize_per_channel(grid, torch::arange(1, 5) / 4.0, torch::arange(4), 1,
                                      at::kQInt8)};
}

Tensor values_of(const Tensor& tensor) {
  return tensor.is_quantized() ? tensor.dequantize() : tensor.detach().to_dense();
}

TEST(TensorCodec, KeepsTypeShapeLayoutAndValues) {
  with_torch(2, [](int rank) {
    const std::vector<Tensor> sent = assorted_tensors();
    const auto got = broadcast_value(rank == 1 ? sent : std::vector<Tensor>(), 1);
    ASSERT_EQ(got.size(), sent.size());
    for (std::size_t i = 0; i < sent.size(); ++i) {
      SCOPED_TRACE(i);
      EXPECT_EQ(got[i].layout(), sent[i].layout());
      EXPECT_EQ(got[i].scalar_type(), sent[i].scalar_type());
      EXPECT_FALSE(got[i].requires_grad());
      EXPECT_TRUE(is_near(values_of(got[i]), values_of(sent[i])));
    }
    EXPECT_TRUE(got[4].is_contiguous(at::MemoryFormat::ChannelsLast));

    using Record = std::map<std::string, std::tuple<int, Tensor, Tensor>>;
    const auto all = all_gather_value(Record{{"x", {rank, torch::arange(rank + 2), Tensor()}}});
    EXPECT_TRUE(is_near(std::get<1>(all[1].at("x")), torch::arange(3)));
    EXPECT_FALSE(std::get<2>(all[0].at("x")).defined());
    EXPECT_THAT(error_of([] { return all_gather_value(torch::empty({1}, at::kMeta)); }),
                HasSubstr("meta"));
  });
}

TEST(TensorCodec, CarriesTheResultsOfASpawn) {
  Parallel parallel("shm", {.nproc_per_node = 2});
  const std::vector<Tensor> results =
      parallel.run([](int rank) { return torch::full({rank + 1}, rank + 5); });
  ASSERT_EQ(results.size(), 2U);
  EXPECT_TRUE(is_near(results[1], torch::tensor({6, 6})));
}

TEST(TensorCodec, RefusesCutBytesAndSurvivesChangedOnes) {
  with_torch(1, [](int /*rank*/) {
    int refused = 0;
    for (const Tensor& tensor : assorted_tensors()) {
      const std::string bytes = detail::encode(tensor);
      for (std::size_t at = 0; at < bytes.size(); ++at) {
        EXPECT_THROW(detail::decode<Tensor>(bytes.substr(0, at)), Error);
        std::string changed = bytes;
        changed[at] = static_cast<char>(changed[at] ^ (at % 2 == 0 ? 0x81 : 0x04));
        try {
          // A tensor that decodes is sound enough to be encoded again.
          EXPECT_EQ(detail::encode(detail::decode<Tensor>(changed)).size(), bytes.size());
        } catch (const Error&) {
          ++refused;
        }
      }
    }
    EXPECT_GT(refused, 1000);
  });
}

}  // namespace
}  // namespace cohort::test
