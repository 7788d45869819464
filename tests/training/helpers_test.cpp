// The small helpers of a training loop, such as `one_rank_first` and `broadcast_parameters`.
#include <sys/wait.h>
#include <unistd.h>

#include <cmath>
#include <fstream>
#include <iostream>
#include <thread>

#include "os/text.hpp"
#include "support/capture.hpp"
#include "support/command.hpp"
#include "support/ranks.hpp"
#include "support/resources.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;
namespace fs = std::filesystem;

void only_rank_0_asks(int rank) {
  const auto answer = one_rank_only([] {
    return get_world_size() + get_local_rank() + get_nproc_per_node() + get_nnodes() +
           get_node_rank() + device().index + (backend().empty() || hostname().empty() ? 100 : 0);
  });
  EXPECT_EQ(answer, rank == 0 ? std::optional(7) : std::nullopt);
  bool called = false;
  one_rank_only([&] { called = true; }, {.rank = 2, .per_node = true});
  EXPECT_EQ(called, rank == 2);
  EXPECT_THAT(error_of([] { one_rank_only([] {}, {.rank = 3}); }), HasSubstr("no rank 3"));
}

void means_are_exact(int rank) {
  WeightedMean mean;
  EXPECT_THAT(error_of([&] { return mean.compute(); }), HasSubstr("no rank has added"));
  EXPECT_THAT(error_of([&] { mean.add(1, -1); }), HasSubstr("negative"));
  mean.add(rank == 2 ? NAN : 1 + (4 * rank), rank == 2 ? 0 : 3 - (2 * rank));
  EXPECT_EQ(mean.compute(), 2);

  WeightedMean cancelling;
  cancelling.add(1e17 * (rank - 1));
  cancelling.add(1);
  EXPECT_EQ(cancelling.compute(), 0.5);
}

void replicas_are_made_and_checked(int rank) {
  std::vector<float> weights(100'003, rank + 0.5F);
  std::vector<std::vector<double>> moments(20, std::vector<double>(30'001, -rank));
  std::array<std::int8_t, 3> steps{1, 2, static_cast<std::int8_t>(rank)};
  std::vector<Buffer> state{steps, Buffer(), weights};
  state.insert(state.end(), moments.begin(), moments.end());
  broadcast_parameters(state, 1);
  EXPECT_EQ(weights, std::vector(weights.size(), 1.5F));
  EXPECT_THAT(moments, Each(std::vector<double>(30'001, -1)));
  EXPECT_THAT(steps, ElementsAre(1, 2, 1));

  check_replicas({steps, weights});
  if (rank == 0) weights.back() = std::nextafter(weights.back(), 2.0F);
  EXPECT_THAT(error_of([&] { check_replicas({steps, weights}); }),
              HasSubstr("buffer 1 on rank 0 differs from that on rank 1"));
  const std::vector<ConstBuffer> ragged(rank == 2 ? 2 : 1, steps);
  EXPECT_THAT(error_of([&] { check_replicas(ragged); }), HasSubstr("buffer 1 on rank 2"));
}

void saves_or_fails_everywhere(int rank, const fs::path& folder) {
  const fs::path path = folder / "model's \"best\".bin";
  const std::string bytes = std::string("a\0b", 3) + std::to_string(rank);
  save_on_master(path, bytes);
  EXPECT_EQ(read_file(path), std::string("a\0b0", 4));

  const auto half = [](std::ostream& out) {
    out << "half" << std::flush;
    throw std::runtime_error("the encoder broke");
  };
  EXPECT_THAT(error_of([&] { save_on_master(path, half); }),
              AllOf(HasSubstr("rank 0 could not save"), HasSubstr("the encoder broke")));
  EXPECT_THAT(error_of([&] { save_on_master(path / "x", "x"); }), HasSubstr("Not a directory"));
  EXPECT_THAT(error_of([&] { save_on_master(folder, "x"); }), HasSubstr("not a regular file"));
  EXPECT_EQ(read_file(path), std::string("a\0b0", 4));
  EXPECT_EQ(entries_in(folder), 1);
}

class HelpersOn : public testing::TestWithParam<std::string> {};

TEST_P(HelpersOn, DoTheirChores) {
  const TempDir folder;
  on_ranks(GetParam(), 3, [&](int rank) {
    only_rank_0_asks(rank);
    means_are_exact(rank);
    replicas_are_made_and_checked(rank);
    saves_or_fails_everywhere(rank, folder.path());
  });
}

// Only shm takes the full three seconds; the others just have to pass their timeout.
TEST_P(HelpersOn, OneRankFirstOutlastsTheTimeout) {
  const TempDir folder;
  const auto body = [&](int rank) {
    const auto fetch = [&] {
      if (rank == 1) {
        std::this_thread::sleep_for(GetParam() == "shm" ? 3s : 1300ms);
        std::ofstream(folder.path() / "data") << "downloaded";
      }
      return read_file(folder.path() / "data");
    };
    barrier({.timeout = 60s});
    EXPECT_EQ(one_rank_first(fetch, {.rank = 1}), "downloaded");
  };
  on_ranks(GetParam(), 2, body, {.timeout = 1s, .settings = {{"startup_timeout", "60"}}});
}

TEST_P(HelpersOn, OneRankFirstBlamesTheRankThatThrew) {
  const auto body = [](int rank) {
    one_rank_first(
        [&] {
          if (rank != 1) std::abort();
          throw std::runtime_error("no such URL");
        },
        {.rank = 1});
  };
  EXPECT_THAT(failure_of(GetParam(), 2, body),
              AllOf(HasSubstr("rank 1"), HasSubstr("no such URL")));
}

INSTANTIATE_TEST_SUITE_P(Each, HelpersOn, testing::ValuesIn(backends()), backend_name);

// The thrower stays in its scope until the others have failed, so its leaving is not what told
// them.
TEST(Helpers, OneRankFirstFailsTheWaitingRanksAtOnce) {
  const TempDir folder;
  on_ranks("shm", 2, [&](int rank) {
    const auto first = [] { one_rank_first([] { throw std::domain_error("no such URL"); }); };
    if (rank == 0) {
      EXPECT_EQ(error_of<std::domain_error>(first), "no such URL");
      for (int i = 0; entries_in(folder.path()) == 0 && i < 1500; ++i)
        std::this_thread::sleep_for(1ms);
      EXPECT_EQ(entries_in(folder.path()), 1);
    } else {
      EXPECT_THAT(error_of<PeerError>(first),
                  HasSubstr("rank 0 threw in one_rank_first: no such URL"));
      std::ofstream(folder.path() / "told") << rank;
    }
  });
}

TEST(Helpers, EachNodeHasItsFirstRank) {
  SKIP_UNLESS(has_backend("gloo"), "the gloo backend");
  const TempDir folder;
  const int port = free_port();
  const auto body = [&](int rank) {
    const fs::path own = folder.path() / std::to_string(get_node_rank());
    const auto fetch = [&] {
      if (!fs::exists(own)) std::ofstream(own) << rank;
      return read_file(own);
    };
    EXPECT_EQ(one_rank_first(fetch, {.rank = 1, .per_node = true}), rank < 2 ? "1" : "3");
    EXPECT_EQ(one_rank_only([] { return 0; }, {.per_node = true}).has_value(), rank % 2 == 0);
  };
  const auto run_node = [&](int node) {
    on_ranks("gloo", 2, body,
             {.nnodes = 2,
              .node_rank = node,
              .master_addr = "127.0.0.1",
              .master_port = port,
              .settings = {{"trace", folder.path() / "trace"}}});
  };
  const pid_t other = ::fork();
  ASSERT_GE(other, 0);
  run_node(other == 0 ? 1 : 0);
  if (other == 0) ::_exit(HasFailure() ? 1 : 0);
  int status = -1;
  ::waitpid(other, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_EQ(occurrences(read_file(folder.path() / "trace"), "process_name"), 4);
}

TEST(Helpers, OtherRanksAreSilentUnlessForced) {
  const auto body = [](int rank) {
    {
      const SilenceOtherRanks outer;
      {
        const SilenceOtherRanks inner;
      }
      std::cout << "stream " << rank << '\n';
      std::printf("printf %d\n", rank);
      force_print("forced %s " + std::to_string(rank));
    }
    force_print("after " + std::to_string(rank));
  };
  const std::string output = stdout_of([&] { on_ranks("shm", 2, body); });
  EXPECT_THAT(detail::split(output, '\n'),
              UnorderedElementsAre("stream 0", "printf 0", "forced %s 0", "forced %s 1", "after 0",
                                   "after 1"));
}

}  // namespace
}  // namespace cohort::test
