// How the opencl backend finds its platform and devices, and what it refuses.
#include <csignal>
#include <cstdio>

#include "opencl/on_pocl.hpp"
#include "support/command.hpp"

namespace cohort::test {
namespace {

class OpenclPlatform : public testing::Test {
 protected:
  ~OpenclPlatform() override {
    register_drivers(true, false);
    ::unsetenv("POCL_DEVICES");
  }

  static void sum_on_device(int rank) {
    const Buffer data = svm_of(4, rank + 1);
    all_reduce_async(data).wait();
    EXPECT_TRUE(all_equal(peek<int>(data), 3));
  }

  static Options on_platform(const std::string& name) {
    return {.settings = {{"opencl_platform", name}}};
  }
};

TEST_F(OpenclPlatform, IsNotLoadedByListingAndNotChosenByAuto) {
  EXPECT_THAT(available_backends(), testing::Contains("opencl"));
  EXPECT_NE(spawn("auto", [](int) { return backend(); }, {.nproc_per_node = 2}).front(), "opencl");
  on_ranks("opencl", 2, sum_on_device);
  EXPECT_THAT(read_file("/proc/self/maps"),
              AllOf(HasSubstr("libcohort_opencl"), Not(HasSubstr("libpocl"))));
}

TEST_F(OpenclPlatform, CannotBeCombinedWithShm) {
  EXPECT_THAT(error_of([] { initialize("shm+opencl"); }), HasSubstr("cannot be composed"));
}

TEST_F(OpenclPlatform, ForbidsAForkOnceItHasStarted) {
  const auto spawn_afterwards = [] {
    initialize("opencl");
    finalize();
    std::fputs(error_of([] { spawn("shm", [](int) {}, {.nproc_per_node = 2}); }).c_str(), stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(spawn_afterwards(), testing::ExitedWithCode(0), "cannot fork.*opencl.*Worker");
}

TEST_F(OpenclPlatform, LeavesTheApplicationItsSignals) {
  static volatile std::sig_atomic_t received = 0;
  const auto signal_after_start = [] {
    for (const int signal : {SIGUSR1, SIGQUIT})
      std::signal(signal, [](int) { received = received + 1; });
    initialize("opencl");
    for (const int signal : {SIGUSR1, SIGQUIT}) std::raise(signal);
    std::_Exit(received);
  };
  EXPECT_EXIT(signal_after_start(), testing::ExitedWithCode(2), "");
}

TEST_F(OpenclPlatform, ThatIsMissingIsNamedWithAdvice) {
  register_drivers(false, false);
  EXPECT_THAT(available_backends(), Not(testing::Contains("opencl")));
  EXPECT_THAT(error_of([] { initialize("opencl"); }),
              AllOf(HasSubstr("no OpenCL driver is registered"), HasSubstr("pocl-opencl-icd")));
  ::setenv("OCL_ICD_VENDORS", "libno_such_driver.so", 1);
  EXPECT_THAT(failure_of("opencl", 2, sum_on_device), HasSubstr("there is no OpenCL platform"));
}

TEST_F(OpenclPlatform, WithoutSharedVirtualMemoryIsRefused) {
  register_drivers(false, true);
  EXPECT_THAT(failure_of("opencl", 2, sum_on_device),
              HasSubstr("\"Elderly\" has no device with SVM"));
}

TEST_F(OpenclPlatform, IsTheFirstUsableOneUnlessTheSettingNamesOne) {
  register_drivers(true, true);
  on_ranks("opencl", 2, sum_on_device);
  on_ranks("opencl", 2, sum_on_device, on_platform("portable COMPUTING"));
  EXPECT_THAT(failure_of("opencl", 2, sum_on_device, on_platform("Elder")),
              AllOf(HasSubstr("opencl_platform"), HasSubstr("\"Elderly\" has no device with SVM"),
                    HasSubstr("\"Portable Computing Language\" has another name")));
}

TEST_F(OpenclPlatform, CannotChangeWithinAProcess) {
  const auto change = [] {
    initialize("opencl");
    finalize();
    std::fputs(error_of([] { initialize("opencl", on_platform("Other")); }).c_str(), stderr);
    std::_Exit(0);
  };
  EXPECT_EXIT(change(), testing::ExitedWithCode(0), "already uses \"Portable");
}

TEST_F(OpenclPlatform, GivesEachRankADeviceByItsLocalRankOrByTheSetting) {
  // The first word is the name of PoCL's CPU driver before its release 4, and the second after.
  ::setenv("POCL_DEVICES", "pthread pthread cpu cpu", 1);
  on_ranks("opencl", 2, [](int rank) {
    EXPECT_STREQ(backend_accelerator()->name, "opencl");
    EXPECT_EQ(static_cast<int>(device().kind), backend_accelerator()->memory);
    EXPECT_EQ(device().index, rank);
    EXPECT_EQ(new_group({1, 0})->device(), device());
    sum_on_device(rank);
  });
  on_ranks("opencl", 2, [](int rank) { EXPECT_EQ(device().index, 1 - rank); },
           {.settings = {{"device_ids", "1,0"}}});
  EXPECT_THAT(failure_of("opencl", 1, [](int) {}, {.settings = {{"device_ids", "7"}}}),
              HasSubstr("asks for device 7"));
}

TEST_F(OpenclPlatform, RefusesForeignQueuesAndMemoryAndTheScopeStaysUsable) {
  ::setenv("POCL_DEVICES", "pthread pthread cpu cpu", 1);
  on_ranks("opencl", 2, [](int rank) {
    const Buffer data = svm_of(4, 1);
    const auto expect_refused = [&](const CommandQueue& queue, const std::string& text) {
      const CallOptions options{.stream = queue.get()};
      EXPECT_THAT(error_of([&] { all_reduce(data, Op::sum, options); }), HasSubstr(text));
      EXPECT_THAT(error_of([&] { all_reduce_async(data, Op::sum, options).wait(); }),
                  HasSubstr(text));
    };
    cl_device_id id = CommandQueue().device_id();
    cl_context foreign = clCreateContext(nullptr, 1, &id, nullptr, nullptr, nullptr);
    expect_refused(CommandQueue::own(0, foreign), "belongs to another OpenCL context");
    clReleaseContext(foreign);
    expect_refused(CommandQueue::own(CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE), "is out of order");

    const cohort_accelerator& table = *backend_accelerator();
    const auto refusal_of = [&](int ordinal, cohort_resource resource) {
      void* memory = nullptr;
      cohort_text error{};
      EXPECT_EQ(table.create(table.context, ordinal, resource, 64, &memory, &error), 0);
      const Buffer inside(static_cast<int*>(memory) + 8, 4, device());
      std::string refusal = error_of([&] { all_reduce(inside); });
      table.destroy(table.context, ordinal, resource, memory);
      return refusal;
    };
    EXPECT_THAT(refusal_of(rank, COHORT_RESOURCE_PINNED_MEMORY), HasSubstr("is host memory"));
    EXPECT_THAT(refusal_of(1 - rank, COHORT_RESOURCE_DEVICE_MEMORY),
                HasSubstr("is on OpenCL device " + std::to_string(1 - rank)));
    EXPECT_THAT(error_of([&] { all_reduce(Buffer(data.data(), 4, data.type(), Device::cuda(0))); }),
                HasSubstr("opencl"));
    EXPECT_THAT(error_of([&] { return allocate_device<std::byte>(rank == 1 ? 1ULL << 42U : 8); }),
                HasSubstr("rank 1"));
    sum_on_device(rank);
  });
}

}  // namespace
}  // namespace cohort::test
