// How core treats the plugin tables of devices: those of release 1.0, and faulty ones.
#include <dlfcn.h>

#include "support/command.hpp"
#include "support/on_device.hpp"

namespace cohort::test {
namespace {

cohort_plugin nccl_table() {
  void* library = ::dlopen((build_dir() / "lib/libcohort_nccl.so").c_str(), RTLD_NOW);
  return *reinterpret_cast<decltype(&cohort_plugin_entry)>(
      ::dlsym(library, "cohort_plugin_entry"))();
}

void register_as(const char* name, cohort_plugin table) {
  table.name = name;
  cohort_text error{};
  ASSERT_EQ(cohort_register_plugin(&table, &error), COHORT_PLUGIN_OK) << error.text;
}

TEST(PluginTables, WithoutBatchesEachCallIsSubmittedAlone) {
  cohort_plugin table = nccl_table();
  table.size = offsetof(cohort_plugin, submit_batch);
  register_as("unbatched", table);
  on_ranks("unbatched", 2, [](int rank) {
    const OnDevice<int> a(10, rank + 1);
    const OnDevice<int> b(10, rank + 2);
    all_reduce_list({a, b});
    CallBatch().all_reduce(a).all_reduce(b).run();
    EXPECT_EQ(standin::counters().nccl_groups, 4);
    EXPECT_TRUE(all_are(a.read_by_kernel(nullptr), 6));
    (rank == 0 ? send_async(b, 1) : recv_async(a, 0)).wait();
    EXPECT_TRUE(all_are(a.peek(), rank == 0 ? 6 : 10));
    EXPECT_EQ(allocate_device<int>(4).device(), device());
    EXPECT_EQ(standin::counters().nccl_allocations, 0);
  });
}

TEST(PluginTables, WithoutSendAndRecvTransfersPassThroughTheHost) {
  cohort_plugin table = nccl_table();
  table.capabilities = [](void* instance, cohort_capabilities* capabilities) {
    nccl_table().capabilities(instance, capabilities);
    capabilities->operations &= ~(1U << COHORT_SEND | 1U << COHORT_RECV);
  };
  register_as("collectives", table);
  on_ranks("collectives", 2, [](int rank) {
    EXPECT_EQ(world().support(Operation::send), Support::derived);
    const OnDevice<int> received(10);
    send_recv(OnDevice<int>(10, rank), 1 - rank, received, 1 - rank);
    EXPECT_TRUE(all_are(received.read_by_kernel(nullptr), 1 - rank));
    EXPECT_EQ(standin::counters().nccl_calls, 0);
  });
}

cohort_accelerator offered_table;

std::string problem_with(const cohort_accelerator& accelerator) {
  offered_table = accelerator;
  cohort_plugin table = nccl_table();
  table.probe = [](cohort_facts* facts, cohort_text* /*error*/) -> int {
    facts->accelerator = &offered_table;
    return COHORT_PLUGIN_OK;
  };
  register_as("faulty", table);
  return error_of([] { initialize("faulty"); });
}

TEST(PluginTables, AnAcceleratorWithAGapIsRefusedByName) {
  void* module = ::dlopen((build_dir() / "lib/libcohort-cuda.so").c_str(), RTLD_NOW);
  const cohort_accelerator whole = *reinterpret_cast<const cohort_accelerator* (*)()>(
      ::dlsym(module, "cohort_cuda_accelerator"))();
  cohort_accelerator table = whole;
  table.size = offsetof(cohort_accelerator, test);
  EXPECT_THAT(problem_with(table), HasSubstr("its accelerator lacks the mandatory entry \"test\""));
  table = whole;
  table.memory = COHORT_MEMORY_HOST;
  EXPECT_THAT(problem_with(table), HasSubstr("kind of memory is 0, but must be from 2 to 255"));
}

class WithAccelerator final : public DistModel {
 public:
  explicit WithAccelerator(const Host& /*host*/) {}
  static BackendFacts probe() { return {.accelerator = &offered_table}; }
  [[nodiscard]] int get_rank() const override { return 0; }
  [[nodiscard]] int get_local_rank() const override { return 0; }
  [[nodiscard]] int get_world_size() const override { return 1; }
  void all_reduce(const Call& /*call*/) override {}
  void all_gather(const Call& /*call*/) override {}
  void barrier(const Call& /*call*/) override {}
  void finalize() override {}
};

TEST(PluginTables, AnAcceleratorIsNotWrittenBeyondTheFactsOfRelease1) {
  cohort_facts facts{};
  facts.size = offsetof(cohort_facts, accelerator);
  cohort_text error{};
  EXPECT_EQ(make_plugin<WithAccelerator>("new").probe(&facts, &error), COHORT_PLUGIN_FAILED);
  EXPECT_THAT(error.text, HasSubstr("needs a newer libcohort"));
  EXPECT_EQ(facts.accelerator, nullptr);
}

}  // namespace
}  // namespace cohort::test
