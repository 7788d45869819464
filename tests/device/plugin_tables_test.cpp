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

// Without nccl's probe it has no priority, so "auto" does not take it in a later test.
void register_as(const char* name, cohort_plugin table) {
  table.name = name;
  if (table.probe == nccl_table().probe) table.probe = nullptr;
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

// A backend without batches whose transfers move nothing. Each is a kernel that only notes its
// size.
class NotesTransfers : public DistModel {
 public:
  explicit NotesTransfers(const Host& host) : host_(host) {}
  void capabilities(cohort_capabilities& capabilities) const override {
    capabilities.flags = COHORT_TAKES_DEVICE_MEMORY | COHORT_STREAM_ORDERED;
    capabilities.device = host_.device_rank();
  }
  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }
  void all_reduce(const Call& /*call*/) override {}
  void all_gather(const Call& /*call*/) override {}
  void barrier(const Call& /*call*/) override {}
  void finalize() override {}

  void send(const Call& call) override { note(call, call.input().count()); }
  void recv(const Call& call) override { note(call, call.output().count()); }

  void* request_for(const Call& call) override {
    cudaEvent_t event = nullptr;
    EXPECT_EQ(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), cudaSuccess);
    EXPECT_EQ(cudaEventRecord(event, static_cast<cudaStream_t>(call.stream())), cudaSuccess);
    return event;
  }
  bool request_test(void* request) override {
    return cudaEventQuery(static_cast<cudaEvent_t>(request)) == cudaSuccess;
  }
  void request_order(void* request, void* stream) override {
    cudaStreamWaitEvent(static_cast<cudaStream_t>(stream), static_cast<cudaEvent_t>(request), 0);
  }
  void request_free(void* request) noexcept override {
    cudaEventDestroy(static_cast<cudaEvent_t>(request));
  }

  /// The sizes in bytes, in the order in which the device has run the transfers.
  static inline std::vector<std::size_t> sizes;

 private:
  static void note(const Call& call, std::size_t bytes) {
    standin::launch(static_cast<cudaStream_t>(call.stream()), [bytes] {
      sizes.push_back(bytes);
      return true;
    });
  }

  Host host_;
};

TEST(PluginTables, TheBackendsDeviceIsCurrentOnceTheScopeHasOpened) {
  register_as("notes", make_plugin<NotesTransfers>(""));
  on_ranks("notes", 2, [](int rank) { EXPECT_EQ(OnDevice<int>(1).device(), Device::cuda(rank)); });
}

TEST(PluginTables, WithoutBatchesTransfersWithOneRankKeepTheirOrderAcrossStreams) {
  register_as("unordered", make_plugin<NotesTransfers>(""));
  for (const bool second_ends_on_host : {false, true}) {
    on_ranks("unordered", 2, [=](int rank) {
      const OnDevice<char> data(2);
      std::vector<char> on_host(2);
      const auto transfer = [&](Buffer buffer, cudaStream_t stream) {
        rank == 0 ? send(buffer, 1, {.stream = stream}) : recv(buffer, 0, {.stream = stream});
      };
      // The first transfer is held for long enough that the second would overtake it.
      cudaStream_t held = new_stream();
      const auto until = std::chrono::steady_clock::now() + std::chrono::milliseconds(200);
      standin::launch(held, [until] { return std::chrono::steady_clock::now() > until; });
      transfer(data.slice(0, 1), held);
      transfer(second_ends_on_host && rank == 1 ? Buffer(on_host) : Buffer(data), new_stream());
      ASSERT_EQ(cudaDeviceSynchronize(), cudaSuccess);
      EXPECT_THAT(NotesTransfers::sizes, testing::ElementsAre(1, 2));
    });
  }
}

TEST(PluginTables, ABackendThatIsStreamOrderedOnOnlySomeRanksIsRefused) {
  cohort_plugin table = make_plugin<NotesTransfers>("");
  table.capabilities = [](void* instance, cohort_capabilities* capabilities) {
    const auto& model = *static_cast<DistModel*>(instance);
    if (model.get_rank() == 1) model.capabilities(*capabilities);
  };
  register_as("uneven", table);
  EXPECT_THAT(failure_of("uneven", 2, [](int) {}),
              HasSubstr("is stream-ordered on rank 1, but not on all ranks"));
}

cohort_accelerator offered_table;

cohort_accelerator cuda_table() {
  void* module = ::dlopen((build_dir() / "lib/libcohort-cuda.so").c_str(), RTLD_NOW);
  return *reinterpret_cast<const cohort_accelerator* (*)()>(
      ::dlsym(module, "cohort_cuda_accelerator"))();
}

int offer_accelerator(cohort_facts* facts, cohort_text* /*error*/) {
  facts->accelerator = &offered_table;
  return COHORT_PLUGIN_OK;
}

TEST(PluginTables, AStreamOrderedBackendWithoutRequestsIsRefused) {
  offered_table = cuda_table();
  offered_table.memory = COHORT_MEMORY_FIRST_OWN;
  cohort_plugin table = make_plugin<NotesTransfers>("");
  table.probe = offer_accelerator;
  table.request_order = nullptr;
  register_as("forgetful", table);
  EXPECT_THAT(failure_of("forgetful", 1, [](int) {}),
              HasSubstr("is stream-ordered, but gives no requests"));
}

std::string problem_with(const cohort_accelerator& accelerator) {
  offered_table = accelerator;
  cohort_plugin table = nccl_table();
  table.probe = offer_accelerator;
  register_as("faulty", table);
  return error_of([] { initialize("faulty"); });
}

TEST(PluginTables, AnAcceleratorWithAGapIsRefusedByName) {
  const cohort_accelerator whole = cuda_table();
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
