// The pure functions from variables and settings to a rank's place and address.
#include <set>

#include "launch/hostlist.hpp"
#include "launch/interfaces.hpp"
#include "launch/rendezvous.hpp"
#include "os/text.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

using namespace detail;

// "A=1 B=2"; a later value replaces an earlier one.
Environment variables(const std::string& text) {
  Environment environment;
  for (const std::string& pair : split(text, ' ')) {
    environment[pair.substr(0, pair.find('='))] = pair.substr(pair.find('=') + 1);
  }
  return environment;
}

Launch detect(const std::string& text, const Options& options = {}) {
  const Environment environment = variables(text);
  return apply_settings(detect_launch(environment), resolve_settings(options, environment));
}

std::string meeting(const std::string& text, const Options& options = {}) {
  const BroadcastText share = [](const std::string& shared) { return shared; };
  return make_rendezvous(detect(text, options), {}, {}, share, false)->describe();
}

const std::string step =
    "SLURM_JOB_ID=77 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_STEP_NODELIST=n[08-11] "
    "SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_PROCID=6 SLURM_LOCALID=0 ";
const std::string torchrun =
    "TORCHELASTIC_RUN_ID=none TORCHELASTIC_USE_AGENT_STORE=True RANK=2 WORLD_SIZE=4 "
    "LOCAL_RANK=0 LOCAL_WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=29500 ";
const std::string mpirun =
    "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
    "OMPI_COMM_WORLD_LOCAL_SIZE=2 ";

TEST(HostList, TakesASuffixAsNewerSlurmDoes) {
  EXPECT_THAT(expand_hostlist("LIST", "n[1-2]-ib,x"), ElementsAre("n1-ib", "n2-ib", "x"));
}

TEST(HostList, RefusesWhatIsTooLargeBeforeExpandingIt) {
  EXPECT_EQ(expand_hostlist("LIST", "n[1-65536]").size(), 65536U);
  for (const char* list : {"n[1-65537]", "n[0-9223372036854775807]", "a[1-999]b[1-999]c[1-999]"}) {
    EXPECT_THAT(error_of([&] { expand_hostlist("LIST", list); }), HasSubstr("more than 65536"));
  }
  EXPECT_THAT(error_of([] { expand_hostlist("LIST", std::string(256, 'n')); }), HasSubstr("255"));
  for (const char* list : {"", "2(x0)", "2(x", "2(x3", "-1", "1,,2", "1(x99999999999)"}) {
    EXPECT_THAT(error_of([&] { expand_counts("COUNTS", list); }), HasSubstr("COUNTS is")) << list;
  }
}

TEST(Detect, ABatchScriptIsOneRankWithAWarningAboutSrun) {
  const std::string script = "SLURM_JOB_ID=5 SLURM_NTASKS=4 SLURM_PROCID=0 ";
  for (const auto& text : {script, script + "SLURM_STEP_NUM_TASKS=1 SLURM_STEP_ID=4294967290",
                           std::string("SLURM_NTASKS=4 SLURM_PROCID=0")}) {
    const Launch launch = detect(text);
    EXPECT_EQ(launch.launcher, "none");
    EXPECT_EQ(launch.world_size, 1);
    EXPECT_THAT(launch.warnings, ElementsAre(HasSubstr("srun")));
  }
  EXPECT_THAT(detect(script + "SLURM_NTASKS=1").warnings, ElementsAre());
}

TEST(Detect, ReadsUnevenAndCyclicSlurmLayouts) {
  for (const auto& text : {step, step + "SLURM_NODEID=3"}) {
    const Launch last = detect(text);
    EXPECT_EQ(std::tuple(last.nnodes, last.node_rank, last.local_size), std::tuple(4, 3, 1));
    EXPECT_EQ(last.master_addr, "n08");
  }
  EXPECT_EQ(detect("SLURM_STEP_TASKS_PER_NODE=2(x3),1 SLURM_PROCID=6 SLURM_NTASKS=7").node_rank, 3);
  const Launch cyclic = detect(step + "SLURM_NODEID=2 SLURM_LOCALID=1 SLURM_DISTRIBUTION=cyclic");
  EXPECT_EQ(std::tuple(cyclic.node_rank, cyclic.local_rank, cyclic.local_size),
            std::tuple(2, 1, 2));
}

TEST(Detect, EachSlurmStepHasItsOwnPortAndToken) {
  std::set<int> ports;
  std::set<std::string> tokens;
  for (int id = 0; id < 1000; ++id) {
    const Launch launch = detect(step + "SLURM_STEP_ID=" + std::to_string(id));
    ports.insert(*launch.master_port);
    tokens.insert(admission_token(launch, {}));
  }
  EXPECT_EQ(ports.size(), 1000U);
  EXPECT_EQ(tokens.size(), 1000U);
  EXPECT_GT(*ports.begin(), 1024);
  EXPECT_LT(*ports.rbegin(), 32768);
}

TEST(Detect, SrunsPmi2IsNotMistakenForMpich) {
  EXPECT_EQ(detect(step + "PMI_RANK=6 PMI_SIZE=7").launcher, "slurm");
  EXPECT_EQ(detect(step + "PMI_RANK=0 PMI_SIZE=2 MPI_LOCALRANKID=0").launcher, "mpich");
}

TEST(Detect, PlainVariablesWinOnlyIfTheyDescribeALargerWorld) {
  const Launch copied = detect(step + "RANK=6 WORLD_SIZE=7");
  EXPECT_EQ(copied.launcher, "slurm");
  EXPECT_THAT(copied.warnings, ElementsAre());
  for (const auto& stale : {step + "RANK=0 WORLD_SIZE=7", mpirun + "RANK=0 WORLD_SIZE=1"}) {
    EXPECT_NE(detect(stale).rank, 0);
    EXPECT_THAT(detect(stale).warnings, ElementsAre(HasSubstr("RANK is \"0\"")));
  }
  const Launch inner = detect(step + "RANK=13 WORLD_SIZE=14");
  EXPECT_EQ(std::tuple(inner.launcher, inner.rank), std::tuple("env", 13));
  EXPECT_FALSE(inner.master_addr || inner.local_rank);
}

TEST(Detect, NamesBothSourcesWhenPlainVariablesOverruleALauncher) {
  const auto names_both =
      AllOf(HasSubstr("WORLD_SIZE is \"8\""), HasSubstr("OMPI_COMM_WORLD_RANK"));
  EXPECT_THAT(detect(mpirun + "RANK=5 WORLD_SIZE=8").warnings, ElementsAre(names_both));
  EXPECT_THAT(error_of([] { detect(mpirun + "RANK=0 WORLD_SIZE=8"); }), names_both);
  EXPECT_THAT(detect(mpirun + "RANK=7 WORLD_SIZE=8 LOCAL_RANK=1").warnings, ElementsAre());
}

TEST(Detect, ReadsLaunchersThatGiveAWholePlace) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"mvapich",
       "MVP_COMM_WORLD_RANK=3 MVP_COMM_WORLD_SIZE=4 MVP_COMM_WORLD_LOCAL_RANK=1 PMI_ID=3"},
      {"flux", "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PALS_RANKID=3"},
      {"mpich", "PMI_RANK=3 PMI_SIZE=4 PMI_LOCAL_RANK=1 PMI_LOCAL_SIZE=2 PALS_RANKID=3"},
      {"pals", "PALS_RANKID=3 PALS_LOCAL_RANKID=1 PMIX_RANK=3 WORLD_SIZE=4"},
      {"pals", "PALS_RANKID=3 PALS_LOCAL_RANKID=1 RANK=3 WORLD_SIZE=4"},
      {"openmpi", mpirun + "PRTE_LAUNCHED=1 PMIX_RANK=3 SM_HOSTS=[\"a\",\"b\"] SM_CURRENT_HOST=b"},
  };
  for (const auto& [name, text] : cases) {
    const Launch launch = detect(text);
    EXPECT_EQ(std::tuple(launch.launcher, launch.rank, launch.world_size, launch.local_rank,
                         launch.join_error),
              std::tuple(name, 3, 4, 1, std::nullopt))
        << text;
  }
  EXPECT_EQ(meeting("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1"), "on a private socket");
  EXPECT_FALSE(detect("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2").starts_mpi);
}

TEST(Detect, ARankWithoutASizeIsAnObstacle) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"PMIX_RANK=0", "PMIX_RANK"},
      {"PMI_RANK=2", "PMI_RANK"},
      {"PMI_PORT=head:1 PMI_ID=0 MPI_LOCALRANKID=0", "-pmi-port"},
      // prterun's daemons are the tasks of this step, and its ranks inherit their variables.
      {step + "PRTE_LAUNCHED=1 PMIX_RANK=9", "PMIX_RANK"},
  };
  for (const auto& [text, phrase] : cases) {
    EXPECT_THAT(detect(text, {.nnodes = 1}).join_error.value_or(""), HasSubstr(phrase)) << text;
  }
  EXPECT_EQ(detect(step + "ALPS_APP_PE=6 PALS_RANKID=6").launcher, "slurm");
  EXPECT_FALSE(detect("PMIX_RANK=0 WORLD_SIZE=1").join_error);
}

TEST(Detect, NumbersACloudsNodesFromTheMaster) {
  const std::string spec =
      R"(CLUSTER_SPEC={"cluster":{"workerpool1":["b:2222","c:2222"],"workerpool0":["a:2222"],)"
      R"("workerpool2":["d:2222"]},"task":)";
  for (const std::string& text :
       Words{spec + R"({"type":"workerpool1","index":1}})",
             R"(SM_HOSTS=["a","c","b"] SM_CURRENT_HOST=b)",
             "SKYPILOT_NUM_NODES=3 SKYPILOT_NODE_RANK=2 SKYPILOT_NODE_IPS=a\nb\nc\n",
             "AWS_BATCH_JOB_NUM_NODES=3 AWS_BATCH_JOB_NODE_INDEX=0 AWS_BATCH_JOB_MAIN_NODE_INDEX=1 "
             "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=a"}) {
    const Launch launch = detect(text);
    EXPECT_EQ(std::tuple(launch.node_rank, launch.nnodes, launch.master_addr),
              std::tuple(2, 3, "a"))
        << text;
    EXPECT_THAT(launch.join_error.value_or(""), HasSubstr("cohort run"));

    for (const Launch& own : {detect(text + " WORLD_SIZE=1"), detect(text + " RANK=0 WORLD_SIZE=1"),
                              detect(text, {.nnodes = 1})}) {
      EXPECT_EQ(std::tuple(own.world_size, own.join_error), std::tuple(1, std::nullopt)) << text;
    }
    for (const Launch& own :
         {detect(text + " RANK=1 WORLD_SIZE=2"), detect(text, {.nnodes = 2, .node_rank = 1}),
          detect(text, {.init_method = "env://?rank=1&world_size=2"})}) {
      EXPECT_EQ(std::tuple(own.rank, own.world_size, own.join_error),
                std::tuple(1, 2, std::nullopt))
          << text;
    }
  }
  EXPECT_THAT(detect(spec + R"({"type":"workerpool2","index":0}})").warnings,
              ElementsAre(HasSubstr("workerpool2")));
  EXPECT_THAT(detect("SM_HOSTS=[a,b]").join_error.value_or(""), HasSubstr("SM_HOSTS is \"[a,b]\""));
}

TEST(Detect, AJobOfOneIsAloneWithoutAWord) {
  for (const char* text :
       {R"(SM_HOSTS=["a"] SM_CURRENT_HOST=a)", "JOB_COMPLETION_INDEX=3", "CLUSTER_SPEC=small",
        "SKYPILOT_NUM_NODES=1 SKYPILOT_NODE_RANK=0", "PET_NNODES=1:1 PET_NPROC_PER_NODE=1",
        "LSB_JOBID=1 LOCAL_RANK=0", "PMIX_RANK=0 PMIX_NAMESPACE=singleton.a.1"}) {
    const Launch launch = detect(text);
    EXPECT_EQ(std::tuple(launch.launcher, launch.join_error, launch.warnings.size()),
              std::tuple("none", std::nullopt, 0U))
        << text;
  }
}

TEST(Detect, WarnsOfSignsThatPlaceNothing) {
  EXPECT_THAT(detect("LOCAL_RANK=1").warnings, ElementsAre(HasSubstr("LOCAL_RANK is \"1\"")));
  EXPECT_THAT(detect("PET_NPROC_PER_NODE=auto").warnings, ElementsAre(HasSubstr("cohort run")));
  for (const char* text : {"PBS_NUM_NODES=2", "PE_HOSTFILE=/hosts NHOSTS=2"}) {
    EXPECT_THAT(detect(text).warnings, ElementsAre(HasSubstr("2 nodes")));
  }
}

TEST(Detect, AJobOfOneHidesNoLargerOne) {
  const std::string shell = "SLURM_JOB_ID=1 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1 SLURM_PROCID=0 ";
  EXPECT_EQ(detect(shell + "PMI_RANK=3 PMI_SIZE=4").rank, 3);
  EXPECT_THAT(detect(shell + "ALPS_APP_PE=3").join_error.value_or(""), HasSubstr("ALPS_APP_PE"));
  EXPECT_EQ(detect(shell + "PMI_RANK=0 PMI_SIZE=1 PMIX_RANK=0").launcher, "slurm");
  for (const char* one : {"OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1",
                          "TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1"}) {
    EXPECT_THAT(detect(step + one).warnings,
                ElementsAre(HasSubstr("SLURM_STEP_NUM_TASKS is \"7\"")));
  }
}

TEST(Detect, PlacesAPodThatIsMeantForOneProcess) {
  const std::string pod = "PET_NNODES=2 PET_NODE_RANK=1 PET_MASTER_ADDR=head PET_MASTER_PORT=7 ";
  const Launch launch = detect(pod + "PET_NPROC_PER_NODE=1");
  EXPECT_EQ(std::tuple(launch.rank, launch.world_size, launch.local_rank, launch.join_error),
            std::tuple(1, 2, 0, std::nullopt));
  EXPECT_EQ(meeting(pod), "at head:7");
  for (const std::string& text : Words{pod + "PET_NPROC_PER_NODE=2", pod + "PET_NNODES=1:2",
                                       "PET_NNODES=2", "PET_NNODES=1 PET_NPROC_PER_NODE=2"}) {
    EXPECT_THAT(detect(text).join_error.value_or(""), HasSubstr("cohort run")) << text;
  }
}

TEST(Detect, WarnsOfPodsWhoseProcessesNothingStarted) {
  EXPECT_THAT(detect("RANK=1 WORLD_SIZE=8 PET_NPROC_PER_NODE=4").warnings,
              ElementsAre(HasSubstr("cohort run")));
}

TEST(Detect, NamesTheVariableThatIsWrong) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"RANK=4 WORLD_SIZE=4", "RANK is 4, but must be below WORLD_SIZE"},
      {"RANK=x WORLD_SIZE=4", "RANK is \"x\""},
      {"RANK=-1 WORLD_SIZE=4", "RANK is \"-1\""},
      {"RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""},
      {"RANK=0 WORLD_SIZE=65537", "from 1 to 65536"},
      {"RANK=x", "RANK is \"x\""},
      {"WORLD_SIZE=2", "RANK is not set"},
      {"RANK=0 WORLD_SIZE=2 MASTER_PORT=99999", "MASTER_PORT is \"99999\""},
      {"RANK=0 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2", "LOCAL_RANK is \"2\""},
      {step + "SLURM_STEP_NODELIST=n[2-1]", "SLURM_STEP_NODELIST"},
      {step + "SLURM_STEP_TASKS_PER_NODE=2", "makes 2 tasks"},
      {step + "SLURM_NODEID=4", "SLURM_NODEID"},
      {step + "SLURM_LOCALID=1", "SLURM_LOCALID"},
  };
  for (const auto& entry : cases) {
    EXPECT_THAT(error_of([&] { detect(entry.first); }), HasSubstr(entry.second));
  }
}

TEST(Settings, NnodesMakesEachLoneProcessARank) {
  const Launch launch = detect("MASTER_ADDR=head", {.nnodes = 3, .node_rank = 2});
  EXPECT_EQ(std::tuple(launch.rank, launch.world_size, launch.local_rank, launch.master_addr),
            std::tuple(2, 3, 0, "head"));
  EXPECT_THAT(error_of([] { detect("", {.nnodes = 3}); }), HasSubstr("node_rank"));
  EXPECT_THAT(error_of([] { meeting("", {.nnodes = 3, .node_rank = 0}); }),
              HasSubstr("master_addr"));
}

TEST(Settings, AMalformedInitMethodIsRefused) {
  for (const char* url : {"udp://a:1", "tcp://a", "tcp://:1", "tcp://::1:5", "tcp://[::1]",
                          "tcp://a:0", "tcp://a:x", "file://relative", "file:///folder/",
                          "env://?rank=1", "env://?rank=2&world_size=2", "env://?colour=red"}) {
    EXPECT_THAT(error_of([&] { detect("", {.init_method = url}); }), HasSubstr("init_method"))
        << url;
  }
  EXPECT_THAT(error_of([] { detect("", {.master_port = 2, .init_method = "tcp://a:1"}); }),
              HasSubstr("says otherwise"));
  EXPECT_THAT(error_of([] { detect(mpirun, {.init_method = "env://?rank=0&world_size=4"}); }),
              HasSubstr("rank 3 of 4"));
}

TEST(Meeting, FollowsTheUserFirstAndThenTheLauncher) {
  EXPECT_THAT(meeting(step), testing::StartsWith("at n08:"));
  EXPECT_EQ(meeting(step + "MASTER_ADDR=head MASTER_PORT=7"), "at head:7");
  EXPECT_EQ(meeting(step + "MASTER_ADDR=head", {.master_addr = "::2", .master_port = 8}),
            "at [::2]:8");
  EXPECT_EQ(meeting(torchrun), "through torchrun's store at head:29500");
  EXPECT_EQ(meeting(torchrun, {.init_method = "tcp://head:29500"}), meeting(torchrun));
  EXPECT_EQ(meeting(torchrun, {.master_port = 9}), "at head:9");
  EXPECT_EQ(meeting(torchrun + "TORCHELASTIC_USE_AGENT_STORE=False"), "at head:29500");
  EXPECT_EQ(meeting(mpirun), "through MPI");
  EXPECT_EQ(meeting(mpirun + "MASTER_ADDR=head"), "at head:29500");
  EXPECT_EQ(meeting(mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=4"), "on a private socket");
  EXPECT_EQ(meeting(mpirun + "OMPI_COMM_WORLD_LOCAL_SIZE=4 MASTER_ADDR=head MASTER_PORT=7"),
            "at 127.0.0.1:7");
  EXPECT_EQ(meeting("", {.init_method = "tcp://[::1]:5?rank=1&world_size=2"}), "at [::1]:5");
  EXPECT_THAT(error_of([] { meeting(step + "SLURM_DISTRIBUTION=arbitrary"); }),
              HasSubstr("set MASTER_ADDR"));
}

TEST(Meeting, TakesAnAddressAsItIsTyped) {
  const auto at = [](const std::string& address, const char* port = "") {
    const Environment environment{
        {"RANK", " 1"}, {"WORLD_SIZE", "2\r"}, {"MASTER_ADDR", address}, {"MASTER_PORT", port}};
    return make_rendezvous(apply_settings(detect_launch(environment), {}), {}, {}, {}, false)
        ->describe();
  };
  for (const char* address : {"head\r", " head ", "\"head\"", "'head'\r\n", "tcp://head",
                              "TCP://head/", "head:7", "tcp://head:7"}) {
    EXPECT_EQ(at(address, "7\r"), "at head:7") << address;
  }
  EXPECT_EQ(at("head:7"), "at head:7");
  EXPECT_EQ(at("[::2]:7", "tcp://10.0.0.5:8080"), "at [::2]:7");
  EXPECT_EQ(at("::2", "7"), "at [::2]:7");
  for (const char* address : {"a b", "a\nb", "n[1-2]", "a,b", "$HEAD", "http://head", "head:x",
                              "10.0.0.256", "29500", "a..b", ":7", "head:8"}) {
    EXPECT_THAT(error_of([&] { at(address, "7"); }), HasSubstr("MASTER_ADDR is")) << address;
  }
  EXPECT_THAT(error_of([&] { at("head", "tcp://10.0.0.5:8080"); }), HasSubstr("Kubernetes"));
  EXPECT_EQ(meeting("RANK=1 WORLD_SIZE=2 MASTER_ADDR=a,b MASTER_PORT=x", {.master_addr = "head:7"}),
            "at head:7");
  EXPECT_THAT(meeting(step + "MASTER_PORT=tcp://10.0.0.5:8080"), testing::StartsWith("at n08:"));
  EXPECT_THAT(error_of([] { meeting(step + "MASTER_PORT=x"); }), HasSubstr("MASTER_PORT is"));
}

TEST(Interface, IsChosenByTheSettingThenGloosVariableThenNccls) {
  const std::vector<Interface> interfaces{{"lo", "127.0.0.1"},  {"docker0", "172.17.0.1"},
                                          {"eth0", "10.0.0.1"}, {"ib0", "10.1.0.1"},
                                          {"ib01", "10.2.0.1"}, {"eth0", "fd00::1"}};
  const auto choose = [&](const std::string& text, const std::string& toward = "10.0.0.1") {
    const Environment environment = variables(text);
    const auto chosen =
        chosen_interface(resolve_settings({}, environment), environment, interfaces, toward);
    return chosen ? chosen->address : "none";
  };
  EXPECT_EQ(choose(""), "none");
  EXPECT_EQ(choose("COHORT_INTERFACE=ib0 GLOO_SOCKET_IFNAME=eth0"), "10.1.0.1");
  EXPECT_EQ(choose("COHORT_INTERFACE=10.2.0.1"), "10.2.0.1");
  EXPECT_EQ(choose("GLOO_SOCKET_IFNAME=absent,ib01,eth0 NCCL_SOCKET_IFNAME=eth"), "10.2.0.1");
  EXPECT_EQ(choose("GLOO_SOCKET_IFNAME=eth0", "fd01::5"), "fd00::1");
  EXPECT_EQ(choose("NCCL_SOCKET_IFNAME=ib"), "10.1.0.1");
  EXPECT_EQ(choose("NCCL_SOCKET_IFNAME==ib01"), "10.2.0.1");
  EXPECT_EQ(choose("NCCL_SOCKET_IFNAME=^ib"), "10.0.0.1");
  EXPECT_EQ(choose("NCCL_SOCKET_IFNAME=^docker,eth"), "10.1.0.1");
  EXPECT_THAT(error_of([&] { choose("GLOO_SOCKET_IFNAME=ib"); }),
              AllOf(HasSubstr("GLOO_SOCKET_IFNAME is \"ib\""), HasSubstr("eth0 (10.0.0.1)")));
}

}  // namespace
}  // namespace cohort::test
