// Replays what real launchers gave: data/environments.json holds the variables of one process under
// Slurm 22.05, Open MPI 4.1, MPICH 4.3 and torchrun 2.13, and data/hostlists.json holds host lists
// as `scontrol show hostnames` expanded them. data/composed.json holds the variables of other
// launchers, put together from the sources that each entry names.
#include <nlohmann/json.hpp>

#include "launch/hostlist.hpp"
#include "launch/launch.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

using nlohmann::json;

json load(const std::string& name) {
  return json::parse(read_file(source_dir() / "tests/launch/data" / name));
}

json info(const Environment& environment) {
  const Ended ended = run_command({program("cohort"), "info", "--json"}, environment);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_EQ(occurrences(ended.output, "\n"), 1);
  return json::parse(ended.output);
}

Environment recorded(const std::string& name) {
  for (const json& sample : load("environments.json")) {
    if (sample["name"] == name) return sample["env"];
  }
  throw std::runtime_error("no such sample: " + name);
}

TEST(HostList, ExpandsAsSlurmDoes) {
  const json samples = load("hostlists.json");
  ASSERT_EQ(samples.size(), 27U);
  for (const json& sample : samples) {
    const std::string list = sample["expr"];
    const auto expand = [&] { return detail::expand_hostlist("LIST", list); };
    if (sample["hosts"].is_null()) {
      EXPECT_THAT(error_of(expand), HasSubstr("LIST is \"" + list + '"'));
    } else {
      EXPECT_EQ(expand(), sample["hosts"].get<Words>()) << list;
    }
  }
}

TEST(Info, ReadsEveryRecordedEnvironment) {
  const json samples = load("environments.json");
  ASSERT_EQ(samples.size(), 15U);
  for (const json& sample : samples) {
    const json facts = info(sample["env"]);
    for (const auto& [name, value] : sample["expect"].items()) {
      EXPECT_EQ(facts.at(name), value) << name << " in " << sample["name"];
    }
  }
}

TEST(Info, PlacesOrRefusesEveryComposedEnvironment) {
  const json samples = load("composed.json");
  ASSERT_EQ(samples.size(), 19U);
  for (const json& sample : samples) {
    SCOPED_TRACE(sample["name"].get<std::string>());
    const Environment environment = sample["env"];
    if (sample["expect"].contains("refused")) {
      const Words words = sample["expect"]["refused"];
      for (const std::string& word : words)
        EXPECT_THAT(info(environment)["warnings"].dump(), HasSubstr(word));
      for (const char* line : {"launch_probe auto", "launch_probe shm nproc_per_node=2"}) {
        expect_refusal(run_command(shell(line), environment), words);
      }
      continue;
    }
    Words command{program("cohort"), "info", "--json"};
    if (sample.contains("run")) {
      Words run = sample["run"];
      run.insert(run.begin(), {program("cohort"), "run", "--no-prefix"});
      command.insert(command.begin(), run.begin(), run.end());
    }
    const std::string lines = run_command(command, environment).output;
    const json facts = json::parse(lines.substr(0, lines.find('\n')));
    for (const auto& [name, value] : sample["expect"].items())
      EXPECT_EQ(facts.at(name), value) << name;
  }
}

TEST(Detect, FindsCohortsWorkersInsideEveryComposedEnvironment) {
  for (const json& sample : load("composed.json")) {
    const Environment outer = sample["env"];
    Environment inner = detail::worker_environment({3, 2, 1, "head", 1234, "job"}, 2, outer);
    inner.insert(outer.begin(), outer.end());
    const auto launch = detail::detect_launch(inner);
    EXPECT_EQ(std::tuple(launch.launcher, launch.rank, launch.local_rank, launch.join_error),
              std::tuple("cohort", 5, 2, std::nullopt))
        << sample["name"];
  }
}

// A container or a wrapper script may drop any of them.
TEST(Detect, NoMissingVariableMakesALaterRankRunAloneInSilence) {
  for (const json& sample : load("composed.json")) {
    if (sample["expect"].value("rank", 0) == 0) continue;
    for (const auto& dropped : sample["env"].items()) {
      Environment environment = sample["env"];
      environment.erase(dropped.key());
      try {
        const auto launch = detail::detect_launch(environment);
        EXPECT_TRUE(launch.world_size > 1 || launch.join_error || !launch.warnings.empty())
            << sample["name"] << " without " << dropped.key();
      } catch (const Error& error) {
        EXPECT_THAT(error.what(), HasSubstr(dropped.key()));
      }
    }
  }
}

TEST(Info, GivesTheMasterOnlyWhereTheLauncherImpliesOne) {
  const json mpich = info(recorded("mpich"));
  EXPECT_TRUE(mpich.at("master_addr").is_null() && mpich.at("master_port").is_null()) << mpich;
  const json torchrun = info(recorded("srun_torchrun"));
  EXPECT_EQ(torchrun["master_addr"], "localhost");
  EXPECT_EQ(torchrun["master_port"], 32791);
  EXPECT_EQ(torchrun["interface"], "lo");
  EXPECT_EQ(torchrun["address"], "127.0.0.1");
}

TEST(Info, ShowsEachBackendsState) {
  const json facts = info({});
  EXPECT_EQ(facts["launcher"], "none");
  Words ready;
  for (const json& backend : facts["backends"]) {
    EXPECT_EQ(backend["available"], backend["problem"].is_null()) << backend;
    if (backend["available"]) ready.push_back(backend["name"]);
    const std::string name = backend["name"];
    if (name == "serial") continue;
    EXPECT_THAT(backend["path"].get<std::string>(), HasSubstr("libcohort_" + name + ".so"));
  }
  EXPECT_THAT(ready, testing::IsSupersetOf(backends()));
  EXPECT_THAT(run_command({program("cohort"), "info"}).output,
              ContainsRegex("launcher +none\n.*\n  shm +ready;"));
}

TEST(Info, KeepsOddTextAsTextAndShowsWhatWouldStopTheJob) {
  const json odd = info({{"MASTER_ADDR", "a\"b\\\n\xff"}});
  EXPECT_EQ(odd["master_addr"], "a\"b\\\n\xEF\xBF\xBD");
  const json lost = info({{"RANK", "1"}, {"WORLD_SIZE", "2"}, {"COHORT_INTERFACE", "nowhere0"}});
  EXPECT_THAT(lost["warnings"].get<Words>(),
              ElementsAre(HasSubstr("set MASTER_ADDR"), HasSubstr("nowhere0")));
  expect_refusal(run_command({program("cohort"), "info"}, {{"RANK", "x"}, {"WORLD_SIZE", "2"}}),
                 {"RANK is \"x\""});
}

TEST(Detect, TakesTheMasterFromTheStepAndNotTheAllocation) {
  EXPECT_EQ(detail::detect_launch(recorded("srun_step_excludes_first_node")).master_addr, "n2");
}

TEST(Detect, NeverMixesTheFieldsOfTwoLaunchers) {
  const auto mpirun = detail::detect_launch(recorded("sbatch_openmpi"));
  EXPECT_FALSE(mpirun.master_addr || mpirun.master_port || mpirun.node_rank || mpirun.nnodes);
  EXPECT_FALSE(mpirun.one_node);
}

TEST(Detect, KnowsWhichLaunchersCanStartMpi) {
  for (const json& sample : load("environments.json")) {
    const std::string name = sample["name"];
    EXPECT_EQ(detail::detect_launch(sample["env"]).starts_mpi,
              name == "srun_pmix" || name == "mpich" || name.ends_with("openmpi"))
        << name;
  }
}

TEST(Detect, FindsCohortsWorkersInsideEveryOtherLauncher) {
  for (const json& sample : load("environments.json")) {
    const Environment outer = sample["env"];
    Environment inner = detail::worker_environment({3, 2, 1, "head", 1234, "job"}, 2, outer);
    inner.insert(outer.begin(), outer.end());
    const auto launch = detail::detect_launch(inner);
    EXPECT_EQ(std::tuple(launch.launcher, launch.rank, launch.world_size, launch.local_rank,
                         launch.node_rank, launch.master_addr, launch.master_port),
              std::tuple("cohort", 5, 6, 2, 1, "head", 1234))
        << sample["name"];
    EXPECT_FALSE(launch.starts_mpi || launch.agent_holds_port) << sample["name"];
  }
}

TEST(Detect, FindsEveryOtherLauncherInsideCohortsWorkers) {
  for (const json& sample : load("environments.json")) {
    if (sample["expect"]["launcher"] == "none") continue;
    Environment inner = sample["env"];
    inner.merge(detail::worker_environment({1, 1, 0, "127.0.0.1", 1234, "job"}, 0, {}));
    const auto launch = detail::detect_launch(inner);
    EXPECT_EQ(launch.launcher, sample["expect"]["launcher"].get<std::string>()) << sample["name"];
    EXPECT_EQ(launch.rank, sample["expect"]["rank"].get<int>()) << sample["name"];
    // That master is the outer job's.
    EXPECT_NE(launch.master_port, 1234) << sample["name"];
  }
}

}  // namespace
}  // namespace cohort::test
