// cohort run on the command lines of torchrun and horovodrun.
#include <fmt/format.h>

#include <fstream>
#include <map>
#include <set>

#include "os/text.hpp"
#include "support/launching.hpp"

namespace cohort::test {
namespace {

namespace fs = std::filesystem;

// What one launcher did with a command line. The random part of a path is left out.
struct Observed {
  std::multiset<std::string> lines;
  std::map<std::string, std::string> files;
};

Observed observe(const std::string& launcher, const std::string& line) {
  const TempDir folder;
  std::ofstream(folder.path() / "worker.py") << R"py(
import os, sys
names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE ROLE_NAME ROLE_RANK"
names += " TORCHELASTIC_MAX_RESTARTS OMP_NUM_THREADS CUDA_VISIBLE_DEVICES " + os.getenv("ALSO", "")
facts = [os.getenv(name) for name in names.split()]
os.write(1, f"said out {facts} {sys.argv[1:]}\n".encode())
os.write(2, f"said err {facts[0]}\n".encode())
)py";
  const Ended ended =
      run_command(shell(fmt::format("cd '{}'; run() {{ {} \"$@\"; }}; {}", folder.path().string(),
                                    launcher, line)),
                  {{"PET_LOCAL_ADDR", "127.0.0.1"}, {"PORT", std::to_string(free_port())}});
  EXPECT_EQ(ended.status, 0) << ended.output;
  Observed observed;
  for (const std::string& text : detail::split(ended.output, '\n')) {
    if (const auto at = text.find("said "); at != text.npos) observed.lines.insert(text.substr(at));
  }
  for (const auto& entry : fs::recursive_directory_iterator(folder.path())) {
    const std::string path = entry.path();
    const auto at = path.find("attempt_");
    if (at != path.npos && entry.path().stem().native().starts_with("std"))
      observed.files[path.substr(at)] = read_file(path);
  }
  return observed;
}

class AsTorchrun : public testing::TestWithParam<std::string> {};

TEST_P(AsTorchrun, WorkersSeeAndShowTheSame) {
  SKIP_UNLESS(has_torchrun(), "COHORT_TEST_TORCH_PREFIX");
  const Observed theirs = observe("torchrun", GetParam());
  const Observed ours = observe("cohort run", GetParam());
  EXPECT_FALSE(theirs.lines.empty());
  EXPECT_EQ(ours.lines, theirs.lines);
  EXPECT_EQ(ours.files, theirs.files);
}

std::string line_name(const testing::TestParamInfo<std::string>& info) {
  return Words{"standalone", "redirects", "variables", "two_nodes"}.at(info.index);
}

INSTANTIATE_TEST_SUITE_P(
    , AsTorchrun,
    testing::Values(
        "run --standalone --nnode=1:1 --nproc-per-node=auto --tee 3 --log-dir logs worker.py -n 1 "
        "--tee",
        "ALSO=TORCHELASTIC_RUN_ID run --nproc_per_node 3 --rdzv_backend=c10d "
        "--rdzv_endpoint=127.0.0.1:0 "
        "--rdzv_id job -r 0:1,1:3 -t 1:2 --log_dir=logs --role trainer --max_restarts 2 -m worker",
        "PET_STANDALONE=1 PET_NPROC_PER_NODE=cpu PET_REDIRECTS=2 PET_LOG_DIR=logs "
        "PET_LOCAL_RANKS_FILTER=0 "
        "PET_VIRTUAL_LOCAL_RANK=1 run --monitor-interval 0.01 --start-method spawn worker.py",
        "flags=\"--nnodes 2 --nproc_per 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:$PORT "
        "worker.py\"; "
        "both 'run $flags' 'run $flags'"),
    line_name);

TEST(Flags, EachOfTorchrunsIsTakenOrRefusedWithAdvice) {
  SKIP_UNLESS(has_torchrun(), "COHORT_TEST_TORCH_PREFIX");
  const std::string help = run_command(shell("torchrun --help")).output;
  const std::string usage = help.substr(0, help.find("training_script"));
  int count = 0;
  for (const std::string& word : detail::split(usage, '[')) {
    if (!word.starts_with('-')) continue;
    const std::string flag = word.substr(0, word.find_first_of(" ]"));
    EXPECT_THAT(run_command({program("cohort"), "run", flag}).output,
                Not(HasSubstr("there is no option")))
        << flag;
    ++count;
  }
  EXPECT_GT(count, 25);
}

TEST(Flags, ThatCannotBeHonouredSayWhatToDoInstead) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"-np 4 -H a.invalid:2,b.invalid:2", "run it on each node"},
      {"-np 4 -H localhost:2", "too few slots"},
      {"-hostfile hosts", "run it on each node"},
      {"--max-np=2", "--nnodes=MIN:MAX"},
      {"--mpi", "mpirun"},
      {"--numa_binding node", "--bind numa in place of node"},
      {"--bind-to core", "--bind cores"},
      {"--bind socket", "but must be none, cores"},
      {"--nnodes=1:4", "--rdzv-endpoint"},
      {"--nnodes=2:1", "upper bound"},
      {"--standalone --nnodes 2", "one node"},
      {"--rdzv-backend etcd", "use c10d"},
      {"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:0", "name one"},
      {"--nproc-per-node xpu", "auto, cpu or gpu"},
      {"--tee 4", "3 for both"},
      {"--redirects 0:1,2", "0:3,1:2"},
      {"--signals-to-handle SIGALRM", "SIGUSR1"},
      {"-m --no-python", "--no-python"},
      {"--start-timeout soon", "--start-timeout sets"},
      {"--master 1", "--master-addr or --master-port"},
      {"--standalon3", "did you mean \"--standalone\""},
      {"--rdzv-id --standalone", "needs a value"},
  };
  for (const auto& [flags, phrase] : cases) {
    expect_refusal(run_command(run_script(flags, "echo started sum=0")), {phrase});
  }
  expect_refusal(run_command(run_script("--master-addr a", "true"), {{"PET_NNODES", "2"}}),
                 {"--node-rank"});
  expect_refusal(run_command(run_script("-n gpu", "true"), {{"CUDA_VISIBLE_DEVICES", ""}}),
                 {"no NVIDIA GPU"});
}

TEST(Flags, GpusAreCountedOnTheStandIn) {
  SKIP_UNLESS(fs::exists(standin_folder() / "libnvidia-ml.so.1"), "CUDA and NCCL");
  const Environment machine{{"LD_LIBRARY_PATH", standin_folder()},
                            {"CUDA_VISIBLE_DEVICES", "0,1,3"}};
  for (const char* flags : {"-n gpu", "-n auto"}) {
    EXPECT_THAT(lines_of(run_script(flags, "echo here"), machine), testing::SizeIs(3));
  }
}

TEST(Flags, OfHorovodrunBecomeSettings) {
  EXPECT_THAT(
      lines_of(run_script("-np 2 -H localhost:2 --gloo --start-timeout 9 "
                          "--network-interface lo --network-interface ib0 --fusion-threshold-mb 2",
                          "echo $COHORT_BACKEND $COHORT_STARTUP_TIMEOUT $COHORT_INTERFACE "
                          "$HOROVOD_FUSION_THRESHOLD")),
      UnorderedElementsAre("[rank 0] gloo 9 lo,ib0 2097152", "[rank 1] gloo 9 lo,ib0 2097152"));
}

TEST(Flags, RedirectedOutputGoesToATemporaryFolderThatIsNamed) {
  const TempDir folder;
  const Words lines =
      lines_of(run_script("-r 1 --log-line-prefix-template ${role_name}/${local_rank}:",
                          "echo out; echo err >&2"),
               {{"TMPDIR", folder.path()}});
  const fs::path base = fs::directory_iterator(folder.path())->path();
  EXPECT_THAT(lines, ElementsAre(HasSubstr(base), "default/0: err"));
  EXPECT_EQ(read_file(fs::directory_iterator(base)->path() / "attempt_0/0/stdout.log"), "out\n");
}

TEST(Flags, SeparateJobsInsideALargerOneGetAWarningUnlessTheyAreAskedFor) {
  const Environment pod{{"RANK", "1"}, {"WORLD_SIZE", "2"}};
  EXPECT_THAT(lines_of(run_script("-n 2", "true"), pod), ElementsAre(HasSubstr("--nnodes 2")));
  const Environment cloud{{"PET_NNODES", "2"}, {"PET_NODE_RANK", "1"}};
  for (const Environment& outer : {pod, cloud}) {
    for (const char* flags : {"--standalone", "--nnodes 1"}) {
      EXPECT_THAT(lines_of(run_script(flags, "echo $WORLD_SIZE"), outer),
                  ElementsAre("[rank 0] 1"));
    }
  }
}

TEST(Flags, NoStrayVariableHidesTheOtherNodes) {
  for (const char* stray : {"PET_NPROC_PER_NODE", "WORLD_SIZE", "RANK"}) {
    const Environment cloud{
        {"SM_HOSTS", R"(["a","b","c"])"}, {"SM_CURRENT_HOST", "b"}, {stray, "2"}};
    EXPECT_THAT(lines_of(run_script("-n 1", "echo $WORLD_SIZE"), cloud), ElementsAre("[rank 1] 3"))
        << stray;
  }
  for (const char* stray : {"NODE_RANK", "WORLD_SIZE"}) {
    EXPECT_THAT(lines_of(run_script("-n 2", "true"), {{stray, "2"}}),
                ElementsAre(HasSubstr(stray)));
  }
  EXPECT_THAT(run_command(shell("NODE_RANK=1 launch_probe shm nproc_per_node=2")).output,
              HasSubstr("NODE_RANK is"));
}

std::string endpoint_flags(int port) {
  return fmt::format("--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{} ", port);
}

TEST(NodeMeeting, NodesKeepTheirIndicesAndJobsStayApart) {
  const Ended ended = run_command(shell(fmt::format(R"(
      node() {{ cohort run --nnodes 2 {} --rdzv-id $1 --node-rank $2 -n $3 sh -c "echo $1 $2 \$RANK/\$WORLD_SIZE"; }}
      both "both 'node a 1 1' 'node b 0 1'" "both 'node b 1 1' 'node a 0 2'")",
                                                    endpoint_flags(free_port()))));
  EXPECT_THAT(detail::split(ended.output, '\n'),
              UnorderedElementsAre("[rank 0] a 0 0/3", "[rank 1] a 0 1/3", "[rank 2] a 1 2/3",
                                   "[rank 0] b 0 0/2", "[rank 1] b 1 1/2"));
}

TEST(NodeMeeting, AMissingOrDisagreeingNodeIsNamed) {
  const std::string flags = endpoint_flags(free_port());
  expect_refusal(run_command(run_script(flags + "--nnodes 2 --rdzv-conf join_timeout=0.2", "true")),
                 {"waiting for 2 nodes", "only 1 came (" + hostname()});
  expect_refusal(
      run_command(run_script(flags + "--nnodes 2 --rdzv-conf timeout=0.2,is_host=0", "true")),
      {"refused", "one of the job's nodes"});
  const Ended ended = run_command(shell(fmt::format(
      "both 'cohort run {0} --nnodes 2 true' 'cohort run {0} --nnodes 3 true'", flags)));
  EXPECT_NE(ended.status, 0);
  EXPECT_EQ(occurrences(ended.output, "--nnodes is "), 2) << ended.output;
}

}  // namespace
}  // namespace cohort::test
