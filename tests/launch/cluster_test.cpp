// Jobs on several nodes, which are network namespaces with their own addresses and host names.
#include <fmt/format.h>

#include "support/launching.hpp"

namespace cohort::test {
namespace {

class Nodes : public testing::Test {
 protected:
  void SetUp() override { start(false); }

  void start(bool with_slurm) {
    const std::string missing = Cluster::missing(with_slurm);
    SKIP_UNLESS(missing.empty(), missing);
    cluster_.emplace(with_slurm);
  }

  Ended run(const std::string& line) { return cluster_->run(line); }

  /// Ranks 0 and 1 on n1, rank 2 on n2 and ranks 3 to 5 on n3, with nothing but plain variables.
  Ended run_unequal(const std::string& command) {
    return run(fmt::format(R"(
        rank=0 pids=
        for node in n1 n1 n2 n3 n3 n3; do
          RANK=$rank WORLD_SIZE=6 on $node env {} &
          pids+=" $!" rank=$((rank + 1))
        done
        status=0; for pid in $pids; do wait $pid || status=$?; done; exit $status)",
                           command));
  }

  const std::vector<int> unequal{0, 0, 1, 2, 2, 2};

 private:
  std::optional<Cluster> cluster_;
};

class Slurm : public Nodes {
 protected:
  void SetUp() override { start(true); }

  /// sbatch --wait asks only every few seconds.
  Ended batch(const std::string& flags, const std::string& script) {
    return run(fmt::format(R"(
        rm -f ended; mkfifo ended
        sbatch --quiet --output=batch.out {} --wrap '{}; echo $? >ended'
        status=$(cat ended); cat batch.out; exit $status)",
                           flags, script));
  }
};

// Expects that each rank's data went over the address of its node on one network.
void expect_network(const Ended& ended, const std::vector<int>& nodes, const std::string& network) {
  for (std::size_t rank = 0; rank < nodes.size(); ++rank) {
    EXPECT_THAT(ended.output, HasSubstr(fmt::format("socket of rank {} talks from {}{};", rank,
                                                    network, nodes[rank] + 1)));
  }
}

TEST_F(Nodes, AdvertiseTheAddressThatReachesTheMasterThoughTheirOwnNameIsLoopback) {
  const Ended ended = run_unequal("MASTER_ADDR=n1 launch_probe gloo,auto sockets=1");
  expect_job(ended, "gloo,shm+gloo", unequal);
  expect_network(ended, unequal, "10.77.0.");
}

TEST_F(Nodes, UseTheChosenInterfaceOrIpv6) {
  for (const auto& [variables, network] : std::vector<std::pair<std::string, std::string>>{
           {"MASTER_ADDR=n1 COHORT_INTERFACE=eth1", "10.78.0."},
           {"MASTER_ADDR=n1 GLOO_SOCKET_IFNAME=eth1", "10.78.0."},
           {"MASTER_ADDR=n1 NCCL_SOCKET_IFNAME=^docker,eth0", "10.78.0."},
           {"MASTER_ADDR=10.78.0.1", "10.78.0."},
           {"MASTER_ADDR=fd77::1", "fd77::"},
           {"'COHORT_INIT_METHOD=tcp://[fd77::1]:4000'", "fd77::"}}) {
    const Ended ended = run_unequal(variables + " launch_probe gloo sockets=1");
    expect_job(ended, "gloo", unequal);
    expect_network(ended, unequal, network);
  }
  EXPECT_THAT(run("RANK=1 WORLD_SIZE=2 MASTER_ADDR=n1 on n2 cohort info --json").output,
              HasSubstr(R"("interface":"eth0","address":"10.77.0.2")"));
}

TEST_F(Nodes, MeetThroughAFile) {
  expect_job(run_unequal("launch_probe gloo,gloo init_method=file://$TMPDIR/meeting"), "gloo",
             unequal, 2);
}

TEST_F(Nodes, RefuseShm) {
  const Ended ended = run_unequal("MASTER_ADDR=n1 launch_probe shm");
  expect_refusal(ended, {"works within one node, but this job has 6 ranks on 3 nodes"});
  EXPECT_EQ(occurrences(ended.output, "probe failed"), 6) << ended.output;
}

TEST_F(Nodes, WaitForTheMastersNameToResolve) {
  expect_job(run(R"(
      export WORLD_SIZE=2 MASTER_ADDR=job-master-0 MASTER_PORT=23456
      { sleep 3; echo 10.77.0.1 job-master-0 >>/run/cluster/n2.hosts; } &
      both 'RANK=0 on n1 launch_probe gloo' 'RANK=1 on n2 launch_probe gloo')"),
             "gloo", {0, 1});
}

TEST_F(Nodes, SpawnWithNnodesAndNodeRank) {
  const auto on_both = [&](const std::string& settings) {
    return run(
        fmt::format("both 'on n2 launch_probe {0} node_rank=0' "
                    "'on n3 launch_probe {0} node_rank=1'",
                    "gloo,gloo nnodes=2 " + settings));
  };
  for (const char* meeting : {"master_addr=n2", "master_addr=n2 master_port=4000",
                              "init_method=tcp://n2:4001", "init_method=file://$TMPDIR/meeting"}) {
    expect_job(on_both(std::string("nproc_per_node=2 ") + meeting), "gloo", {0, 0, 1, 1}, 2);
  }
  expect_job(on_both("master_addr=n2"), "gloo", {0, 1}, 2);
}

TEST_F(Nodes, CohortRunRestartsOnAllOfThem) {
  const Ended ended = run(R"(
      flags='-n 2 --nnodes 2 --master-addr n1 --max-restarts 1'
      job='launch_probe gloo fail_once=failed'
      both "on n1 cohort run $flags --node-rank 0 -- $job" \
           "on n2 cohort run $flags --node-rank 1 -- $job")");
  expect_job(ended, "gloo", {0, 0, 1, 1});
  EXPECT_EQ(occurrences(ended.output, "restart 1 of 1"), 2) << ended.output;
}

TEST_F(Nodes, CohortRunNumbersThemAtAnEndpointWhateverTheirCounts) {
  const Ended ended = run(R"(
      job='cohort run --nnodes 3:3 --node_rank 0 --rdzv_backend c10d --rdzv_endpoint n2 --rdzv_id 7 --max-restarts 1'
      probe='launch_probe gloo fail_once=failed'
      on n3 $job -n 3 $probe & third=$!
      both "on n1 $job -n 1 $probe" "sleep 0.3; on n2 $job -n 2 $probe"; wait $third)");
  expect_job(ended, "gloo", unequal);
}

TEST_F(Nodes, CohortRunSpansACloudsJob) {
  const auto on_both = [&](const std::string& first, const std::string& second) {
    return run(fmt::format("both '{} on n2 {run}' '{} on n1 {run}'", first, second,
                           fmt::arg("run", "cohort run -n 2 -- launch_probe gloo")));
  };
  const std::string sagemaker = R"(SM_HOSTS=[\"n2\",\"n1\"] SM_CURRENT_HOST=)";
  expect_job(on_both(sagemaker + "n2", sagemaker + "n1"), "gloo", {0, 0, 1, 1});
  const std::string batch =
      "AWS_BATCH_JOB_NUM_NODES=2 AWS_BATCH_JOB_MAIN_NODE_INDEX=1 AWS_BATCH_JOB_NODE_INDEX=";
  expect_job(
      on_both(batch + "1", batch + "0 AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS=10.77.0.2"),
      "gloo", {0, 0, 1, 1});
}

TEST_F(Nodes, ReachAMasterThatKnowsItselfAsLocalhost) {
  expect_job(run(R"(
      export WORLD_SIZE=2 KUBERNETES_SERVICE_HOST=api.invalid
      both 'RANK=0 MASTER_ADDR=localhost on n1 launch_probe gloo' \
           'RANK=1 MASTER_ADDR=n1 on n2 launch_probe gloo')"),
             "gloo", {0, 1});
  expect_job(run(R"(
      both 'on n1 cohort run -n 2 --nnodes 2 --node-rank 0 --master-addr localhost launch_probe gloo' \
           'on n2 cohort run -n 2 --nnodes 2 --node-rank 1 --master-addr n1 launch_probe gloo')"),
             "gloo", {0, 0, 1, 1});
}

TEST_F(Nodes, MpirunCarriesTheAddressOrSaysWhatToSet) {
  SKIP_UNLESS(has_backend("mpi") && is_installed("mpirun.openmpi"), "Open MPI");
  const std::string mpirun = "mpirun.openmpi -H n2:2,n3:1 -n 3 ";
  expect_job(run(mpirun + "launch_probe gloo,mpi,horovod"), "gloo,mpi,horovod", {0, 0, 1});
  // A copy of the library, with no MPI plugin beside it.
  const std::string without_mpi = fmt::format(
      "mkdir -p bare; cp '{0}'/libcohort.so* '{0}'/libcohort_gloo.so bare; {1} "
      "-x LD_LIBRARY_PATH=$PWD/bare ",
      (build_dir() / "lib").string(), mpirun);
  expect_job(run(without_mpi + "-x MASTER_ADDR=n2 launch_probe auto"), "gloo", {0, 0, 1});
  expect_refusal(run(without_mpi + "launch_probe gloo"), {"mpirun -x MASTER_ADDR="});
}

TEST_F(Nodes, MpiexecCarriesTheAddressOrSaysWhatToSet) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  const std::string mpiexec =
      "UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 mpiexec.mpich -hosts n2,n3 -n 3 ";
  expect_job(run(fmt::format("COHORT_PLUGIN_PATH='{}' {} launch_probe gloo,mpi",
                             (build_dir() / "lib/mpich").string(), mpiexec)),
             "gloo,mpi", {0, 1, 0});
  expect_job(run("MASTER_ADDR=n2 " + mpiexec + "launch_probe gloo"), "gloo", {0, 1, 0});
  expect_refusal(run(mpiexec + "launch_probe gloo"), {"mpiexec -genv MASTER_ADDR"});
}

TEST_F(Nodes, MpichsExitHasADeadline) {
  SKIP_UNLESS(has_mpich(), "MPICH and Gloo");
  const Ended ended = run(fmt::format(
      "COHORT_PLUGIN_PATH='{}' COHORT_TIMEOUT=3 COHORT_STARTUP_TIMEOUT=60 RELEASE_FILE=/never "
      "UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 mpiexec.mpich -hosts n2,n3 -n 3 "
      "fault_job mpi outstay 1",
      (build_dir() / "lib/mpich").string()));
  EXPECT_NE(ended.status, 0);
  EXPECT_THAT(ended.output, HasSubstr("timed out after 3 s, waiting for all ranks to end"));
}

TEST_F(Nodes, MeetThroughAStandInForHorovodrunsStore) {
  SKIP_UNLESS(is_installed("python3"), "Python");
  const std::string launcher =
      fmt::format("python3 '{}'", (source_dir() / "tests/launch/horovodrun_standin.py").string());
  expect_job(run(launcher + " 10.77.0.9 n1,n1,n2 launch_probe gloo,auto"), "gloo,shm+gloo",
             {0, 0, 1});
}

// Each scope and each attempt finds the address that the one before left in the agent's store.
TEST_F(Nodes, TorchrunStaticRestartsWithUnequalCounts) {
  SKIP_UNLESS(has_torchrun(), "COHORT_TEST_TORCH_PREFIX");
  const Ended ended = run(R"(
      flags='--no-python --nnodes 2 --master-addr n1 --max-restarts 1'
      job='launch_probe gloo,auto,gloo,auto fail_once=failed'
      both "on n1 torchrun $flags --node-rank 0 --nproc-per-node 1 $job" \
           "on n2 torchrun $flags --node-rank 1 --nproc-per-node 2 $job")");
  expect_job(ended, "gloo,shm+gloo", {0, 1, 1}, 2);
  EXPECT_THAT(ended.output, HasSubstr("the first attempt fails"));
}

TEST_F(Nodes, TrainFashionMnistWithUnequalCounts) {
  SKIP_UNLESS(std::filesystem::exists(program("fashion_mnist")) &&
                  std::filesystem::exists("/usr/share/datasets/fashion-mnist"),
              "the fashion_mnist example and its data");
  const Ended ended = run(R"(
      export WORLD_SIZE=3 MASTER_ADDR=n1 train='fashion_mnist --backend auto --epochs 1'
      both 'RANK=0 on n1 $train' "both 'RANK=1 on n2 $train' 'RANK=2 on n2 $train'")");
  EXPECT_EQ(ended.status, 0);
  EXPECT_THAT(ended.output, ContainsRegex("accuracy=0\\.8[0-9]+ samples=10000"));
}

TEST_F(Slurm, SrunWithEvenUnevenAndCyclicLayouts) {
  expect_job(run("srun -n3 -N1 launch_probe auto,gloo"), "shm,gloo", {0, 0, 0});
  expect_job(run("srun -N3 --ntasks-per-node=2 launch_probe gloo,auto"), "gloo,shm+gloo",
             {0, 0, 1, 1, 2, 2});
  expect_job(run("srun -N2 -n5 launch_probe gloo"), "gloo", {0, 0, 0, 0, 1});
  expect_job(run("srun -N3 -n6 --ntasks-per-node=2 -m cyclic launch_probe gloo"), "gloo",
             {0, 1, 2, 0, 1, 2});
  const std::string arbitrary = "srun -n3 -w n3,n1,n3 -m arbitrary launch_probe gloo";
  expect_refusal(run(arbitrary), {"set MASTER_ADDR"});
  expect_job(run("MASTER_ADDR=n3 " + arbitrary), "gloo", {0, 1, 0});

  const Ended chosen =
      run("MASTER_ADDR=10.78.0.1 MASTER_PORT=4000 srun -w n1,n2 -n2 launch_probe gloo sockets=1");
  expect_job(chosen, "gloo", {0, 1});
  expect_network(chosen, {0, 1}, "10.78.0.");
}

TEST_F(Slurm, HeterogeneousStepsFollowTheirComponents) {
  const std::string components = "-w n3 -n1 launch_probe gloo : -w n1 -n3 launch_probe gloo";
  expect_job(run("srun " + components), "gloo", {0, 1, 1, 1});
  expect_job(run("salloc -w n3 -n1 : -w n1 -n3 srun launch_probe gloo : launch_probe gloo"), "gloo",
             {0, 1, 1, 1});
  expect_refusal(run("salloc -w n1,n3 --ntasks-per-node=3 srun " + components),
                 {"set MASTER_ADDR"});
  expect_job(run("MASTER_ADDR=n3 salloc -w n1,n3 --ntasks-per-node=3 srun " + components), "gloo",
             {0, 1, 1, 1});
}

TEST_F(Slurm, StepsAndScriptsInsideAnAllocation) {
  expect_job(run("salloc -N3 srun -N2 -n2 -w n2,n3 launch_probe gloo"), "gloo", {0, 1});

  // The first step stays until the second, on the same nodes, has come and gone.
  const Ended two = run(R"(salloc -N2 --ntasks-per-node=2 bash -ec '
      srun --overlap -N2 -n4 launch_probe gloo hold=go >first.out &
      until grep -qs holding first.out; do sleep 0.02; done
      srun --overlap -N2 -n2 --ntasks-per-node=1 launch_probe gloo
      touch go; wait $!; cat first.out')");
  expect_job(two, "gloo", {0, 0, 1, 1});
  expect_job(two, "gloo", {0, 1});

  for (const Ended& alone :
       {run("salloc -n4 launch_probe gloo"), batch("-n4", "launch_probe gloo")}) {
    expect_job(alone, "gloo", {0});
    EXPECT_THAT(alone.output, HasSubstr("put srun before"));
  }
  const Ended spawned = batch("-n3", "launch_probe shm nproc_per_node=3");
  expect_job(spawned, "shm", {0, 0, 0});
  EXPECT_THAT(spawned.output, Not(HasSubstr("put srun before")));

  expect_job(run("srun -N2 -n2 cohort run -n 2 --nnodes 2 -- launch_probe gloo"), "gloo",
             {0, 0, 1, 1});
  expect_job(run("srun -N2 -n2 cohort run -n 2 -- launch_probe shm"), "shm", {0, 0}, 2);
  expect_job(run(R"(srun -w n1,n2 -n2 sh -c \
      'launch_probe gloo nproc_per_node=2 nnodes=2 node_rank=$SLURM_NODEID master_addr=n1')"),
             "gloo", {0, 0, 1, 1});
}

TEST_F(Slurm, NcclsStandInRunsUnderEachLauncher) {
  SKIP_UNLESS(std::filesystem::exists(standin_folder() / "libnccl.so.2"), "CUDA and NCCL");
  SKIP_UNLESS(has_torchrun() && is_installed("mpirun.openmpi") && is_installed("mpiexec.mpich"),
              "Open MPI, MPICH and COHORT_TEST_TORCH_PREFIX");
  const std::string probe =
      fmt::format(" env LD_LIBRARY_PATH='{}' launch_probe nccl,auto", standin_folder().string());
  const std::string horovodrun =
      fmt::format("python3 '{}' 10.77.0.9 n1,n1",
                  (source_dir() / "tests/launch/horovodrun_standin.py").string());
  for (const std::string& launcher :
       Words{"cohort run -n 2 --", "srun -N1 -n2", "mpirun.openmpi -n 2", "mpiexec.mpich -n 2",
             "torchrun --no-python --nproc-per-node 2", horovodrun}) {
    SCOPED_TRACE(launcher);
    expect_job(run(launcher + probe), "nccl", {0, 0}, 2);
  }
}

TEST_F(Slurm, MpiNeedsPmixOrMpirun) {
  SKIP_UNLESS(has_backend("mpi") && is_installed("mpirun.openmpi"), "Open MPI");
  expect_job(run("srun --mpi=pmix -N2 -n4 --ntasks-per-node=2 launch_probe mpi,horovod,gloo"),
             "mpi,horovod,gloo", {0, 0, 1, 1});
  expect_refusal(run("srun --mpi=none -N2 -n2 launch_probe mpi"), {"--mpi=pmix"});
  // Only Open MPI knows whether it was built for PMI-2, so here the refusal is its own.
  expect_refusal(run("srun --mpi=pmi2 -N2 -n2 launch_probe mpi"), {"PMIx"});
  expect_job(batch("-N2 --ntasks-per-node=2", "mpirun.openmpi launch_probe gloo,mpi"), "gloo,mpi",
             {0, 0, 1, 1});
}

TEST_F(Slurm, TorchrunWithC10dRestartsInsideSrun) {
  SKIP_UNLESS(has_torchrun(), "COHORT_TEST_TORCH_PREFIX");
  const Ended ended = run(R"(
      srun -w n1,n2 -n2 torchrun --no-python --nnodes 2 --nproc-per-node 2 --max-restarts 1 \
          --rdzv-backend c10d --rdzv-endpoint n1:29400 --rdzv-id job \
          launch_probe gloo,auto fail_once=failed)");
  expect_job(ended, "gloo,shm+gloo", {0, 0, 1, 1});
  EXPECT_THAT(ended.output, HasSubstr("the first attempt fails"));
}

}  // namespace
}  // namespace cohort::test
