// The stand-in proves something only if it is strict.
#include <nccl.h>

#include <csignal>

#include "support/on_device.hpp"

namespace cohort::test {
namespace {

ncclResult_t settle(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (state == ncclInProgress) ncclCommGetAsyncError(comm, &state);
  return state;
}

ncclComm_t lone_communicator() {
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  ncclComm_t comm = nullptr;
  EXPECT_EQ(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInProgress);
  EXPECT_EQ(settle(comm), ncclSuccess);
  return comm;
}

ncclResult_t sum(const void* in, void* out, std::size_t count, ncclComm_t comm) {
  return ncclAllReduce(in, out, count, ncclInt32, ncclSum, comm, nullptr);
}

TEST(Standin, FaultsWhenTheHostTouchesDeviceMemory) {
  const auto touch = [] {
    std::signal(SIGSEGV, SIG_DFL);  // A sanitizer's handler would report the fault and exit.
    *static_cast<volatile int*>(OnDevice<int>(1).data()) = 1;
  };
  EXPECT_EXIT(touch(), testing::KilledBySignal(SIGSEGV), "");
}

TEST(Standin, EndsAProcessThatBreaksARule) {
  std::array<int, 4> host{};
  EXPECT_DEATH(sum(host.data(), host.data(), 4, lone_communicator()), "not within memory");
  EXPECT_DEATH(sum(OnDevice<int>(3).data(), OnDevice<int>(4).data(), 4, lone_communicator()),
               "not within memory");
  EXPECT_DEATH(
      {
        const OnDevice<int> data(5);
        sum(data.data(), data.slice(1, 4).data(), 4, lone_communicator());
      },
      "overlap");
  EXPECT_DEATH(
      {
        ncclComm_t comm = lone_communicator();
        ncclCommAbort(comm);
        settle(comm);
      },
      "after its end");
  EXPECT_DEATH(
      cudaMemcpyAsync(OnDevice<int>(4).data(), host.data(), 16, cudaMemcpyDefault, nullptr),
      "pinned memory");
}

TEST(Standin, CatchesAMissingStreamWait) {
  on_ranks("nccl", 2, [](int) {
    run_only_what_is_awaited();
    cudaStream_t producer = new_stream();
    cudaStream_t consumer = new_stream();
    cudaEvent_t produced = nullptr;
    cudaEventCreateWithFlags(&produced, cudaEventDisableTiming);
    for (const bool waits : {true, false}) {
      const OnDevice<int> data(100, 0);
      data.fill_by_kernel(21, producer);
      cudaEventRecord(produced, producer);
      if (waits) cudaStreamWaitEvent(consumer, produced, 0);
      all_reduce(data, Op::sum, {.stream = consumer});
      EXPECT_TRUE(all_are(data.read_by_kernel(consumer), waits ? 42 : 0));
    }
  });
}

}  // namespace
}  // namespace cohort::test
