// Scopes on a store of the application's, and abort_job.
#include <fstream>
#include <future>
#include <thread>

#include "support/forked_ranks.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

// It has room for one entry.
class StoreInFile final : public KeyValueStore {
 public:
  void set(const std::string& /*key*/, const std::string& value) override {
    std::ofstream(folder_.path() / "new") << value;
    std::filesystem::rename(folder_.path() / "new", folder_.path() / "value");
  }
  std::optional<std::string> get(const std::string& /*key*/) override {
    std::ifstream file(folder_.path() / "value");
    if (!file) return std::nullopt;
    return std::string(std::istreambuf_iterator<char>(file), {});
  }

 private:
  TempDir folder_;
};

void expect_all_succeed(int count, const std::function<void(int)>& body) {
  const auto on_loopback = [&](int process) {
    ::setenv("COHORT_INTERFACE", "lo", 1);
    body(process);
  };
  EXPECT_THAT(run_forked(count, on_loopback, 0), Each(0));
}

TEST(ScopeOnStore, TakesTheGivenRanksAgainAndAgainWhateverTheVariablesSay) {
  StoreInFile store;
  store.set("", "cohort-address-1 stale 0 end\n");
  expect_all_succeed(3, [&](int process) {
    ::setenv("RANK", process == 0 ? "nonsense" : "0", 1);
    ::setenv("WORLD_SIZE", "7", 1);
    for (int round = 0; round < 3; ++round) {
      const int rank = (process + round) % 3;
      if (round == 0 && rank == 0) std::this_thread::sleep_for(100ms);
      const Parallel parallel(round == 1 && has_backend("gloo") ? "gloo" : "auto", store, rank, 3);
      EXPECT_EQ(get_rank(), rank);
      EXPECT_EQ(get_nproc_per_node(), 3);
      EXPECT_EQ(all_gather_value(process)[rank], process);
    }
  });
}

TEST(ScopeOnStore, RefusesWhatCannotWork) {
  StoreInFile store;
  const auto error_for = [&](int rank, int size, const Options& options = {}) {
    return error_of([&] { const Parallel parallel("shm", store, rank, size, options); });
  };
  EXPECT_THAT(error_for(2, 2), HasSubstr("no rank 2 of 2"));
  EXPECT_THAT(error_for(0, 0), HasSubstr("no rank 0 of 0"));
  EXPECT_THAT(error_for(0, 2, {.settings = {{"min_ranks", "1"}}}), HasSubstr("cannot change"));
  EXPECT_THAT(error_for(1, 2, {.settings = {{"startup_timeout", "0.2"}}}),
              HasSubstr("rank 0 was not found through the application's store"));
}

TEST(AbortJob, EndsAStartUpThatWaitsForRankZeroOrForTheOthers) {
  for (const int rank : {0, 1}) {
    StoreInFile store;
    expect_all_succeed(1, [&](int /*process*/) {
      auto joining = std::async(std::launch::async, [&] {
        return error_of([&] { const Parallel parallel("shm", store, rank, 2); });
      });
      while (joining.wait_for(20ms) != std::future_status::ready) abort_job("enough");
      EXPECT_THAT(joining.get(), HasSubstr("start-up was aborted: enough"));
    });
  }
}

TEST(AbortJob, FromAnotherThreadEndsTheCallsOfAllRanks) {
  abort_job("there is no job, so nothing happens");
  on_ranks("shm", 2, [](int rank) {
    std::jthread aborting;
    if (rank == 1) aborting = std::jthread([] { abort_job("enough"); });
    std::array value{0};
    EXPECT_THAT(error_of<PeerError>([&] { recv(value, 1 - rank); }),
                HasSubstr("rank 1 aborted the job: enough"));
  });
}

}  // namespace
}  // namespace cohort::test
