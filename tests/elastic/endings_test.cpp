// What ends an elastic job, and what it refuses.
#include <thread>

#include "elastic/spawned.hpp"
#include "support/command.hpp"

namespace cohort::test {
namespace {

using namespace std::chrono_literals;

class Endings : public SpawnedElastic {
 protected:
  std::string failure(int ranks) {
    return error_of<SpawnError>([&] { run(ranks); });
  }
};

TEST_P(Endings, BelowMinRanksTheSurvivorsCanSaveTheLastCommit) {
  const TempDir folder;
  settings = {{"min_ranks", "3"}, {"grace", "100ms"}};
  kill_at(Point::compute, 6, {0});
  const std::string message = error_of<SpawnError>([&] {
    run_function(3, [&] {
      ExactTraining::State state = training.initial_state();
      Elastic elastic;
      training.track(elastic, state);
      try {
        elastic.run([&] { training.loop(elastic, state); });
      } catch (const TooFewRanksError&) {
        save_on_master(folder.path() / "state", std::to_string(state.digest()));
        // A rank that takes longer than the others is not ended meanwhile.
        if (get_rank() == 1) std::this_thread::sleep_for(1s);
        if (get_rank() == 1) folder.put("step", std::to_string(elastic.step()));
        throw;
      }
      return 0;
    });
  });
  EXPECT_THAT(message, HasSubstr("only 2 ranks left, but min_ranks is 3; rank 0 died"));
  const int step = std::stoi(read_file(folder.path() / "step"));
  EXPECT_THAT(step, testing::AnyOf(5, 6));
  EXPECT_EQ(read_file(folder.path() / "state"), std::to_string(training.expected(step).digest()));
}

TEST_P(Endings, ReplacementsRunOut) {
  settings = {{"min_ranks", "2"}, {"replace_ranks", "2"}};
  training.hook = [&](Point point, std::uint64_t /*step*/) {
    if (point == Point::compute && get_rank() == 1 && ++shared->counts[0] > 0) std::raise(SIGKILL);
  };
  EXPECT_THAT(failure(2), HasSubstr("min_ranks is 2"));
  EXPECT_EQ(shared->counts[0], 3);
}

TEST_P(Endings, AJobThatLosesEveryRankDoesNotStartAfresh) {
  settings["replace_ranks"] = "5";
  kill_at(Point::compute, 5, {0, 1, 2});
  EXPECT_THAT(failure(3), HasSubstr("no rank is left on this node: rank"));
}

TEST_P(Endings, AnExceptionIsABugAndNoLoss) {
  settings["replace_ranks"] = "5";
  for (const Point where : {Point::compute, Point::apply}) {
    training.hook = [&](Point point, std::uint64_t step) {
      if (point == where && step == 4 && get_rank() == 1) throw std::runtime_error("a bug");
    };
    EXPECT_THAT(failure(3), HasSubstr("rank 1 threw an exception: a bug"));
  }
}

TEST_P(Endings, SoIsOneThatComesWithADeath) {
  training.hook = [&](Point point, std::uint64_t step) {
    if (point != Point::entry || step != 0 || generation() != 0) return;
    if (get_rank() == 0 && comes_true([&] { return shared->counts[0] != 0; })) std::raise(SIGKILL);
    if (get_rank() != 1) return;
    ++shared->counts[0];
    comes_true([] { return job_report().starts_with("the job has failed"); });
    throw std::runtime_error("a bug");
  };
  EXPECT_THAT(failure(3), HasSubstr("rank 1 threw an exception: a bug"));
}

TEST_P(Endings, SoIsAMismatch) {
  training.hook = [](Point point, std::uint64_t step) {
    if (point == Point::compute && step == 4 && get_rank() == 1) barrier();
  };
  EXPECT_THAT(failure(3), HasSubstr("differs between ranks"));
}

TEST_P(Endings, SoIsARankWhoseLoopEndsEarly) {
  EXPECT_THAT(error_of<SpawnError>([&] {
                run_function(2, [&] {
                  if (get_rank() == 1) training.steps = 3;
                  return training.run();
                });
              }),
              HasSubstr("rank 1 left its function early"));
}

TEST_P(Endings, SoAreRanksThatCommitUnequallyOften) {
  EXPECT_THAT(error_of<SpawnError>([&] {
                run_function(2, [] {
                  Elastic elastic;
                  elastic.run([&] {
                    for (int step = 0; step < 3 + get_rank(); ++step) elastic.commit([] {});
                  });
                  return 0;
                });
              }),
              HasSubstr("ended at step 3 on rank 0, but at step 4 on rank 1"));
}

TEST_P(Endings, ADroppedRankDoesNotOverwriteANewerFileAndIsToldWhy) {
  const TempDir folder;
  const std::filesystem::path file = folder.path() / "checkpoint";
  settings = {{"timeout", "1"}, {"grace", "60"}};
  const auto save = [&] {
    const bool is_first = generation() == 0;
    save_on_master(file, [&](std::ostream& out) {
      out << (is_first ? "old" : "new");
      if (is_first) require(comes_true([&] { return std::filesystem::exists(file); }));
    });
  };
  run_function(3, [&] {
    try {
      Elastic().run(save);
    } catch (const PeerError&) {
      folder.put("later", error_of<PeerError>([] { barrier(); }));
      throw;
    }
    return comes_true([&] { return std::filesystem::exists(folder.path() / "later"); });
  });
  EXPECT_EQ(read_file(file), "new");
  EXPECT_THAT(read_file(folder.path() / "later"), HasSubstr("rank 0 has been dropped"));
}

TEST_P(Endings, ATimeoutThatLosesNoRankIsTriedOnceMore) {
  const std::string message = error_of<SpawnError>([&] {
    run_function(2, [&] {
      Elastic().run([&] {
        if (get_rank() == 0) ++shared->counts[0];
        int value = 0;
        recv({&value, 1}, 1 - get_rank(), {.timeout = 200ms});
      });
      return 0;
    });
  });
  EXPECT_THAT(message, HasSubstr("timed out after 0.2 s"));
  EXPECT_EQ(shared->counts[0], 2);
}

TEST_P(Endings, ALossIsSurvivedOnlyInsideRun) {
  EXPECT_THAT(error_of<SpawnError>([&] {
                run_function(3, [&] {
                  if (get_rank() == 2) std::raise(SIGKILL);
                  barrier();
                  return training.run();
                });
              }),
              HasSubstr("survives that only inside Elastic::run"));
}

TEST_P(Endings, ACrashAfterRunIsNoSuccess) {
  EXPECT_THAT(error_of<SpawnError>([&] {
                run_function(2, [&] {
                  const bool is_victim = get_rank() == 0;
                  const std::uint64_t digest = training.run();
                  if (is_victim) std::abort();
                  return digest;
                });
              }),
              HasSubstr("rank 0 was killed by SIGABRT"));
}

TEST_P(Endings, ALossInACallThatCommitsMakeLosesTheState) {
  EXPECT_THAT(error_of<SpawnError>([&] {
                run_function(2, [&] {
                  Elastic elastic;
                  elastic.run([&] {
                    elastic.commit([&] {
                      if (get_rank() == 1) ++shared->counts[0];
                      if (get_rank() == 0 && comes_true([&] { return shared->counts[0] != 0; }))
                        std::raise(SIGKILL);
                      barrier();
                    });
                  });
                  return 0;
                });
              }),
              HasSubstr("the job's state is lost"));
}

TEST_P(Endings, RanksMustTrackTheSame) {
  EXPECT_THAT(error_of<SpawnError>([&] {
                run_function(2, [&] {
                  training.weight_count += get_rank();
                  return training.run();
                });
              }),
              HasSubstr("rank 0 has \"weights\": 1000 float32, but rank 1 has \"weights\": 1001"));
}

TEST_P(Endings, WithoutMinRanksTheSameCodeRunsAndALossEndsIt) {
  const auto train = [&](int /*local_rank*/) { return training.run(); };
  expect_results(1, {training.run()});
  expect_results(2, spawn("shm", train, {.nproc_per_node = 2}));
  kill_at(Point::compute, 5, {1});
  EXPECT_THAT(error_of<SpawnError>([&] { spawn("shm", train, {.nproc_per_node = 2}); }),
              HasSubstr("rank 1 was killed by SIGKILL"));
}

TEST_P(Endings, RunStartsFromRankZerosState) {
  const auto results = run_function(3, [] {
    std::vector<int> numbers(2, get_rank() + 5);
    Elastic elastic(40 + get_rank());
    elastic.track("numbers", numbers);
    elastic.run([] {});
    return std::pair(numbers[1], elastic.step());
  });
  EXPECT_EQ(results, std::vector(3, std::pair<int, std::uint64_t>(5, 40)));
}

INSTANTIATE_TEST_SUITE_P(Elastic, Endings, testing::Values("shm"), backend_name);

std::string refusal_of(const std::string& backend, std::map<std::string, std::string> settings) {
  return error_of([&] {
    const Parallel parallel(backend, {.nproc_per_node = 2, .settings = std::move(settings)});
  });
}

TEST(ElasticRefusals, MpiSaysWhyItCannotRegroup) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  for (const char* backend : {"mpi", "horovod"}) {
    EXPECT_THAT(refusal_of(backend, {{"min_ranks", "1"}}), HasSubstr("MPI fixes its ranks"));
    EXPECT_THAT(error_of([&] { initialize(backend, {.settings = {{"min_ranks", "1"}}}); }),
                HasSubstr("min_ranks makes a job elastic, but"));
  }
}

TEST(ElasticRefusals, SettingsThatCannotHold) {
  EXPECT_THAT(refusal_of("shm", {{"min_ranks", "3"}}), HasSubstr("starts with only 2 ranks"));
  EXPECT_THAT(refusal_of("shm", {{"min_ranks", "0"}}), HasSubstr("min_ranks"));
  EXPECT_THAT(refusal_of("shm", {{"replace_ranks", "1"}}), HasSubstr("set min_ranks too"));
}

TEST(ElasticRefusals, MisuseOfTheClass) {
  Elastic elastic;
  int value = 0;
  elastic.track_value("value", value);
  EXPECT_THAT(error_of([&] { elastic.track_value("value", value); }), HasSubstr("tracked already"));
  EXPECT_THAT(error_of([&] { elastic.track("null", {static_cast<float*>(nullptr), 3}); }),
              HasSubstr("\"null\" cannot be tracked"));
  EXPECT_THAT(error_of([&] { elastic.commit([] {}); }), HasSubstr("outside Elastic::run"));
  elastic.run([&] {
    EXPECT_THAT(error_of([&] { elastic.track_value("late", value); }), HasSubstr("before run"));
    EXPECT_THAT(error_of([&] { Elastic().run([] {}); }), HasSubstr("inside another"));
    elastic.commit([&] {
      EXPECT_THAT(error_of([&] { elastic.commit([] {}); }), HasSubstr("inside another"));
    });
  });
  EXPECT_EQ(elastic.step(), 1U);
}

TEST(ElasticPlugins, AThirdPartyBackendRegroupsWithNoCodeOfItsOwn) {
  ExactTraining training;
  training.hook = [](ExactTraining::Point point, std::uint64_t step) {
    if (point == ExactTraining::Point::compute && step == 5 && generation() == 0 && get_rank() == 0)
      std::raise(SIGKILL);
  };
  const auto results = spawn(
      "template", [&](int /*local_rank*/) { return training.run(); },
      {.nproc_per_node = 3, .settings = {{"min_ranks", "2"}, {"plugin_path", test_plugins()}}});
  EXPECT_EQ(results, std::vector(2, training.expected(training.steps).digest()));
}

}  // namespace
}  // namespace cohort::test
