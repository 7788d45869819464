// The commands and programs that use GPUs: on the stand-in, and against the real libraries.
#include <cstdlib>
#include <filesystem>

#include "support/command.hpp"
#include "support/ranks.hpp"

namespace cohort::test {
namespace {

Ended on_standin(const std::vector<std::string>& command, Environment environment = {}) {
  environment["LD_LIBRARY_PATH"] = standin_folder();
  return run_command(command, environment, std::chrono::seconds(150));
}

Ended one_barrier(const std::string& backend, int ranks, const Environment& environment) {
  return on_standin({program("cohort"), "bench", backend, "-n", std::to_string(ranks),
                     "--operations", "barrier", "--iterations", "1", "--memory", "device"},
                    environment);
}

struct Conformance {
  std::string name;
  std::vector<std::string> arguments;
};

class Check : public testing::TestWithParam<Conformance> {};

TEST_P(Check, PassesOnTheStandin) {
  const std::string& backend = GetParam().arguments[0];
  SKIP_UNLESS(backend == "nccl" || has_backend(backend), backend);
  std::vector<std::string> command{program("cohort"), "check"};
  command.insert(command.end(), GetParam().arguments.begin(), GetParam().arguments.end());
  const Ended ended = on_standin(command);
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, Not(HasSubstr("unsupported")));
}

INSTANTIATE_TEST_SUITE_P(
    , Check,
    testing::Values(Conformance{"nccl_1_device", {"nccl", "-n", "1", "--device"}},
                    Conformance{"nccl_3_device", {"nccl", "-n", "3", "--device"}},
                    Conformance{"nccl_3_host", {"nccl", "-n", "3"}},
                    Conformance{"nccl_2_fallbacks", {"nccl", "-n", "2", "--device", "--fallbacks"}},
                    Conformance{"shm_3_device", {"shm", "-n", "3", "--device"}},
                    Conformance{"gloo_2_device", {"gloo", "-n", "2", "--device"}},
                    Conformance{"mpi_2_device", {"mpi", "-n", "2", "--device"}}),
    [](const auto& info) { return info.param.name; });

TEST(CudaAwareMpi, GetsThePointers) {
  SKIP_UNLESS(has_backend("mpi"), "MPI");
  const Ended ended = on_standin({program("cohort"), "check", "mpi", "-n", "3", "--device"},
                                 {{"LD_PRELOAD", "libcuda_aware_mpi.so"}});
  EXPECT_EQ(ended.status, 0) << ended.output;
  for (const std::string call : {"Allreduce", "Reduce", "Bcast", "Alltoallv", "Isend"}) {
    EXPECT_THAT(ended.output, HasSubstr("MPI_" + call + " got device memory"));
  }
}

TEST(Machine, EachThingThatIsMissingHasItsOwnError) {
  for (const std::string backend : {"nccl", "shm"}) {
    const auto expect_error = [&](const Environment& environment, const std::string& text) {
      const Ended ended = one_barrier(backend, 1, environment);
      EXPECT_EQ(ended.status, 1);
      EXPECT_THAT(ended.output, HasSubstr(text));
    };
    expect_error({{"STANDIN_GPUS", "0"}}, "no GPU is visible; see what nvidia-smi lists");
    expect_error({{"CUDA_VISIBLE_DEVICES", "-1"}},
                 "no GPU is visible; CUDA_VISIBLE_DEVICES is \"-1\"");
    expect_error({{"STANDIN_DRIVER", "10020"}}, "driver supports CUDA 10");
  }
  EXPECT_THAT(one_barrier("nccl", 1, {{"STANDIN_NCCL", "21701"}}).output,
              HasSubstr("NCCL 2.17.1, but 2.18 or later"));
}

TEST(Machine, TwoRanksOnOneGpuAreNamed) {
  const Ended ended = one_barrier("nccl", 3, {{"STANDIN_GPUS", "2"}});
  EXPECT_EQ(ended.status, 1);
  EXPECT_THAT(ended.output, HasSubstr("rank 0 and rank 2 are on the same GPU"));
  EXPECT_EQ(one_barrier("shm", 3, {{"STANDIN_GPUS", "2"}}).status, 0);
}

TEST(Machine, SeveralRanksOnOneGpuNeedTheNcclThatAllowsThem) {
  const auto on_one_gpu = [](const std::string& version) {
    return one_barrier(
        "nccl", 2,
        {{"STANDIN_GPUS", "1"}, {"STANDIN_NCCL", version}, {"NCCL_MULTI_RANK_GPU_ENABLE", "1"}});
  };
  EXPECT_THAT(on_one_gpu("22907").output,
              AllOf(HasSubstr("rank 0 and rank 1 are on the same GPU"),
                    HasSubstr("needs NCCL 2.30, but this process has loaded NCCL 2.29.7")));
  const Ended allowed = on_one_gpu("23003");
  EXPECT_EQ(allowed.status, 0) << allowed.output;
}

TEST(Machine, RanksThatCannotReachEachOthersGpusAreWarned) {
  const auto with_own_gpus = [](const std::string& is_confined) {
    return on_standin({program("cohort"), "run", "-n", "2", "--virtual-local-rank", "--",
                       program("cohort"), "bench", "nccl", "--memory", "device", "--operations",
                       "all_reduce", "-b", "1K", "-e", "1K", "--iterations", "1"},
                      {{"CUDA_VISIBLE_DEVICES", "GPU-0,GPU-1"},
                       {"STANDIN_CONFINED", is_confined},
                       {"STANDIN_NCCL", "22809"}});
  };
  const Ended confined = with_own_gpus("1");
  EXPECT_EQ(confined.status, 1);
  EXPECT_EQ(occurrences(confined.output, "rank 0 cannot see the GPU of rank 1"), 1);
  EXPECT_THAT(confined.output, AllOf(HasSubstr("--gpus-per-node"), HasSubstr("Cuda failure 101")));

  // NCCL still reaches a GPU that only CUDA_VISIBLE_DEVICES hides.
  const Ended hidden = with_own_gpus("0");
  EXPECT_EQ(hidden.status, 0) << hidden.output;
  EXPECT_THAT(hidden.output, Not(HasSubstr("cannot see")));
}

TEST(Machine, TheModuleAndItsRuntimeAreFoundAfterAChangeOfDirectory) {
  const Ended ended =
      run_command({"env", "-C", build_dir(), "bin/loading_job", "shm", "chdir", "/", "gpu"},
                  {{"LD_LIBRARY_PATH", "lib:standin"}});
  EXPECT_EQ(ended.output, "the sum is 3\n");
}

// This program has the stand-in loaded, and the plugin's own search path leads to the real library.
TEST(Machine, ALibncclThatIsAlreadyLoadedIsUsed) {
  ::setenv("STANDIN_NCCL", "21801", 1);
  for (const BackendInfo& info : describe_backends()) {
    EXPECT_NE(info.name, "cuda");
    if (info.name == "nccl") {
      EXPECT_EQ(info.version, "NCCL 2.18.1");
    }
  }
  EXPECT_THAT(available_backends(), testing::Contains("nccl"));
  ::unsetenv("STANDIN_NCCL");
}

TEST(Machine, BenchFindsNoWrongElementInDeviceBuffers) {
  const Ended ended = on_standin({program("cohort"), "bench", "nccl", "-n", "3", "--memory",
                                  "device", "-b", "1K", "-e", "1K", "--iterations", "2", "--warmup",
                                  "0", "--type", "bfloat16", "--op", "avg"});
  EXPECT_EQ(ended.status, 0) << ended.output;
  EXPECT_THAT(ended.output, AllOf(HasSubstr("# send_recv"), HasSubstr("wrong elements: 0")));
}

TEST(RealLibraries, ReportTheMissingDriver) {
  if (std::filesystem::exists("/dev/nvidiactl") || std::filesystem::exists("/dev/dxg")) {
    GTEST_SKIP() << "this machine has a driver; run scripts/test-gpu";
  }
  const auto expect_no_driver = [](const std::vector<std::string>& command) {
    const Ended ended = run_command(command);
    EXPECT_EQ(ended.status, 1);
    EXPECT_THAT(ended.output, HasSubstr("no NVIDIA driver is installed"));
  };
  expect_no_driver({program("cohort"), "check", "nccl", "-n", "2"});
  expect_no_driver({program("cohort"), "check", "shm", "-n", "2", "--device"});

  SKIP_UNLESS(std::filesystem::exists(program("cuda_overlap")), "nvcc and the examples");
  expect_no_driver({program("cuda_overlap"), "shm", "1"});
}

}  // namespace
}  // namespace cohort::test
