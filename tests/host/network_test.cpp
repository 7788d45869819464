// Collectives between nodes, which are network namespaces: their bytes on the links, their results
// where they go in several chunks, and their memory.
#include <dlfcn.h>
#include <fmt/format.h>

#include <numeric>
#include <sstream>

#include "check/trial.hpp"
#include "cohort/host.hpp"
#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {
namespace {

// Registers Gloo's plugin under two more names, with fewer capabilities.
void register_lesser_backends() {
  void* library = ::dlopen((build_dir() / "lib/libcohort_gloo.so").c_str(), RTLD_NOW);
  ASSERT_NE(library, nullptr);
  static const cohort_plugin gloo =
      *reinterpret_cast<decltype(&cohort_plugin_entry)>(::dlsym(library, "cohort_plugin_entry"))();
  cohort_text error;

  cohort_plugin table = gloo;
  table.name = "only_exchange";
  table.capabilities = [](void* /*instance*/, cohort_capabilities* capabilities) {
    capabilities->flags = COHORT_CLOSES_TOGETHER;
    capabilities->operations |= 1U << COHORT_EXCHANGE;
  };
  ASSERT_EQ(cohort_register_plugin(&table, &error), COHORT_PLUGIN_OK);

  table.name = "short_calls";
  table.capabilities = [](void* instance, cohort_capabilities* capabilities) {
    gloo.capabilities(instance, capabilities);
    capabilities->max_bytes = 300'000;
  };
  table.submit = [](void* instance, const cohort_call* call, void** request, cohort_text* text) {
    EXPECT_LE(std::max(Call(*call).input().size_bytes(), Call(*call).output().size_bytes()),
              300'000);
    return gloo.submit(instance, call, request, text);
  };
  ASSERT_EQ(cohort_register_plugin(&table, &error), COHORT_PLUGIN_OK);
}

// Runs `body` on one rank for each of `nodes`. A rank is this program, running only this test.
void on_nodes(const std::string& backend, const std::string& nodes, void (*body)()) {
  if (std::getenv("IS_RANK_OF_TEST") != nullptr) {
    register_lesser_backends();
    const Parallel parallel(backend);
    return body();
  }
  SKIP_UNLESS(can_make_namespaces(), "root and iproute2, to make network namespaces");
  SKIP_UNLESS(has_backend("gloo"), "Gloo");
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const Ended ended =
      run_command({source_dir() / "tests/host/on-nodes", nodes, program("host_test"),
                   fmt::format("--gtest_filter={}.{}", test.test_suite_name(), test.name())},
                  {{"IS_RANK_OF_TEST", "1"}, {"COHORT_TIMEOUT", "30"}});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "[  PASSED  ] 1 test"), occurrences(nodes, " ") + 1);
}

// Counts what all nodes send during a call, and compares it with the least possible.
class LinkMeter {
 public:
  template <class Action>
  void expect_near(std::size_t least, const std::string& name, const Action& call) const {
    // TCP repeats packets when a busy machine is late to answer, so a call gets several tries.
    double ratio = 2;
    for (int tries = 0; tries < 4 && ratio > 1.25; ++tries)
      ratio = (bytes_during(call) - overhead_) / static_cast<double>(least);
    EXPECT_THAT(ratio, AllOf(testing::Gt(0.9), testing::Le(1.25))) << name;
  }

 private:
  template <class Action>
  static double bytes_during(const Action& call) {
    const auto sent = [] {
      barrier();
      return std::stod(read_file("/sys/class/net/wire/statistics/tx_bytes"));
    };
    const double before = sent();
    barrier();
    call();
    const double after = sent();
    return all_reduce_value(get_local_rank() == 0 ? after - before : 0);
  }

  double overhead_ = std::min(bytes_during([] {}), bytes_during([] {}));  // Of the counting itself.
};

// A call's larger buffer has about `bytes`. Uneven blocks grow as 1, 2, 3.
void expect_least_bytes(std::size_t bytes, bool is_uneven, int root) {
  const LinkMeter meter;
  const std::size_t ranks = get_world_size();
  const std::size_t rank = get_rank();
  const std::vector<int> nodes = all_gather_value(get_node_rank());
  std::vector<std::size_t> counts(ranks);
  for (std::size_t r = 0; r < ranks; ++r)
    counts[r] = is_uneven ? bytes * (r + 1) / (ranks * (ranks + 1)) : bytes / 2 / ranks;
  std::vector<float16> whole(std::reduce(counts.begin(), counts.end()));
  std::vector<float16> own(counts[rank]);
  std::vector<float16> from_all(own.size() * ranks);
  const std::vector<std::size_t> from_each(ranks, own.size());

  const std::size_t once_per_node = (get_nnodes() - 1) * whole.size() * sizeof(float16);
  std::size_t off_root_node = 0;
  std::size_t between_nodes = 0;
  for (std::size_t r = 0; r < ranks; ++r) {
    const std::size_t block = counts[r] * sizeof(float16);
    if (nodes[r] != nodes[root]) off_root_node += block;
    between_nodes += block * (ranks - std::ranges::count(nodes, nodes[r]));
  }

  for (const DataType type : {DataType::float16, DataType::bfloat16}) {
    const Buffer in(whole.data(), whole.size(), type);
    const Buffer out(own.data(), own.size(), type);
    for (const Reduction& op : {Reduction(Op::sum), Reduction(Op::avg), {Op::avg, 0.5, 4}}) {
      const auto of = fmt::format(" of {} ({}, {})", name_of(type), name_of(op.op), op.prescale);
      if (is_uneven) {
        meter.expect_near(once_per_node, "reduce_scatter_v" + of,
                          [&] { reduce_scatter_v(in, out, counts, op); });
        meter.expect_near(once_per_node, "reduce" + of, [&] { reduce(in, op, root); });
      } else {
        meter.expect_near(once_per_node, "reduce_scatter" + of,
                          [&] { reduce_scatter(in, out, op); });
        meter.expect_near(2 * once_per_node, "all_reduce" + of, [&] { all_reduce(in, op); });
      }
    }
  }
  meter.expect_near(once_per_node, "broadcast", [&] { broadcast(whole, root); });
  if (is_uneven) {
    meter.expect_near(once_per_node, "all_gather_v", [&] { all_gather_v(own, whole, counts); });
    meter.expect_near(off_root_node, "gather_v", [&] { gather_v(own, whole, counts, root); });
    meter.expect_near(off_root_node, "scatter_v", [&] { scatter_v(whole, own, counts, root); });
    meter.expect_near(between_nodes, "all_to_all_v",
                      [&] { all_to_all_v(whole, from_all, counts, from_each); });
  } else {
    meter.expect_near(once_per_node, "all_gather", [&] { all_gather(own, whole); });
    meter.expect_near(off_root_node, "gather", [&] { gather(own, whole, root); });
    meter.expect_near(off_root_node, "scatter", [&] { scatter(whole, own, root); });
    meter.expect_near(between_nodes, "all_to_all", [&] { all_to_all(whole, from_all); });
  }
}

// The size is one that Gloo's eager round could carry, which would move several times the least.
void expect_least_bytes_of_all_calls() {
  expect_least_bytes(250'000, false, 0);
  expect_least_bytes(250'000, true, get_world_size() - 1);
}

TEST(LinkBytes, AreNearTheLeastOnGlooWithTwoNodes) {
  on_nodes("gloo", "0 1", expect_least_bytes_of_all_calls);
}

TEST(LinkBytes, AreNearTheLeastOnGlooWithFourNodes) {
  on_nodes("gloo", "0 1 2 3", expect_least_bytes_of_all_calls);
}

TEST(LinkBytes, AreNearTheLeastOnABackendThatCanOnlyExchange) {
  on_nodes("only_exchange", "0 1 2", expect_least_bytes_of_all_calls);
}

TEST(LinkBytes, AreNearTheLeastOnShmAndGlooWithUnequalNodes) {
  on_nodes("shm+gloo", "0 1 0 2 1 2 0", [] {
    expect_least_bytes(600'000, false, 1);
    expect_least_bytes(600'000, true, 6);
  });
}

// The inputs include 60000 on every rank, whose float16 sum would overflow.
void expect_right_reductions_in_chunks() {
  using check::Form;
  check::Memory memory;
  const int ranks = get_world_size();
  int turn = 0;
  for (const Operation operation : {Operation::all_reduce, Operation::reduce,
                                    Operation::reduce_scatter, Operation::reduce_scatter_v}) {
    const bool splits = name_of(operation).starts_with("reduce_scatter");
    const std::size_t count = splits ? 2'200'003 / ranks : 1'100'003;
    for (check::Case call :
         {check::Case{operation, DataType::float16, count, Op::avg},
          check::Case{operation, DataType::float16, 20'001, Op::avg},
          check::Case{operation, DataType::bfloat16, count, {Op::max, -0.5, 2}}}) {
      if (call.reduction.op == Op::avg) call.values = check::Values::special;
      call.seed = ++turn;
      call.root = operation == Operation::reduce ? turn % ranks : 0;
      call.form = turn % 4 == 0 ? Form::in_place : Form::in_place_on_odd_ranks;
      EXPECT_EQ(check::Trial(world(), memory, call).finish(), "");
    }
  }
}

TEST(LargeReductions, AreRightOnGloo) {
  on_nodes("gloo", "0 0 1", expect_right_reductions_in_chunks);
}

TEST(LargeReductions, AreRightOnABackendThatCanOnlyExchange) {
  on_nodes("only_exchange", "0 0 1", expect_right_reductions_in_chunks);
}

TEST(LargeReductions, AreRightOnEqualNodes) {
  on_nodes("shm+gloo", "0 1 1 0", expect_right_reductions_in_chunks);
}

TEST(LargeReductions, AreRightOnUnequalNodesWithABackendOfShortCalls) {
  on_nodes("shm+short_calls", "0 1 0 1 0", expect_right_reductions_in_chunks);
}

// Rank 1's call is small enough to travel with its signature, so its messages are the longer ones.
TEST(LargeReductions, WriteNothingIfOneRankOfANodeDiffers) {
  on_nodes("shm+gloo", "0 0 1 1", [] {
    const std::vector<float16> in(get_rank() == 1 ? 400 : 400'000, float16(1.0F));
    std::vector<float16> out(in.size() / 4, float16(7.0F));
    EXPECT_THAT(error_of<MismatchError>([&] { reduce_scatter(in, out, {Op::avg, 0.5}); }),
                HasSubstr("rank 1 passed 100 float16"));
    EXPECT_TRUE(std::ranges::all_of(out, [](float16 x) { return static_cast<float>(x) == 7; }));
  });
}

long peak_kibibytes() {
  std::istringstream status(read_file("/proc/self/status"));
  std::string word;
  while (status >> word && word != "VmHWM:") continue;
  long kibibytes = 0;
  status >> kibibytes;
  return kibibytes;
}

TEST(LargeReductions, NeedLittleMemoryBeyondTheUsersBuffers) {
  on_nodes("shm+gloo", "0 1 0 1", [] {
    std::vector<float16> data(9 << 20);
    const std::span block = std::span(data).subspan(get_rank() * data.size() / 4, data.size() / 4);
    const long before = peak_kibibytes();
    reduce_scatter(data, block, {Op::sum, 0.5});
    reduce(data, {Op::avg, 0.5});
    all_gather(block, data);
    EXPECT_LT(peak_kibibytes() - before, 16 << 10);
  });
}

}  // namespace
}  // namespace cohort::test
