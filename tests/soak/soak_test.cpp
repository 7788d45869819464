// Long use leaves memory, descriptors, mappings and threads where they were.
#include <malloc.h>

#include <cstdlib>

#include "support/command.hpp"
#include "support/ranks.hpp"
#include "support/resources.hpp"

namespace {

[[maybe_unused]] thread_local long allocations = 0;

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool sanitized = true;
#else
constexpr bool sanitized = false;
#endif

}  // namespace

// A sanitizer has its own allocator, and finds leaks itself.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
[[gnu::visibility("default")]] void* operator new(std::size_t bytes) {
  ++allocations;
  void* memory = std::malloc(bytes);
  if (memory == nullptr) throw std::bad_alloc();
  return memory;
}
[[gnu::visibility("default")]] void operator delete(void* memory) noexcept { std::free(memory); }
[[gnu::visibility("default")]] void operator delete(void* memory, std::size_t /*bytes*/) noexcept {
  std::free(memory);
}
#endif

namespace cohort::test {
namespace {

long kibibytes(const std::string& field) {
  const std::string status = read_file("/proc/self/status");
  return std::stol(status.substr(status.find(field + ':') + field.size() + 1));
}

struct Usage {
  long descriptors = open_descriptors();
  long threads = entries_in("/proc/self/task");
  long segments = occurrences(read_file("/proc/self/maps"), "/memfd:cohort");
  long heap = static_cast<long>(::mallinfo2().uordblks);
  long resident = kibibytes("VmRSS") * 1024;
};

void expect_flat(const Usage& before) {
  // A thread stays listed for a moment after it has been joined.
  comes_true([&] { return Usage().threads <= before.threads; }, std::chrono::seconds(1));
  const Usage after;
  EXPECT_EQ(after.descriptors, before.descriptors);
  EXPECT_LE(after.threads, before.threads);
  EXPECT_EQ(after.segments, before.segments);
  if (sanitized) return;
  EXPECT_LT(after.heap - before.heap, 64 << 10);
  EXPECT_LT(after.resident - before.resident, 2 << 20);
}

// Five operations, whose results it checks.
void round_of_calls(int rank, std::vector<long>& data, long round) {
  data[0] = rank + round;
  all_reduce(std::span(data).first(1));
  ASSERT_EQ(data[0], 1 + (2 * round));
  all_gather(std::span(data).subspan(rank, 1), std::span(data).first(2));
  broadcast_async(data, static_cast<int>(round % 2)).wait();
  barrier();
  rank == 0 ? send(data, 1) : recv(data, 0);
}

class Soak : public testing::TestWithParam<std::string> {};

// SOAK_FULL runs a million operations and 1,000 scopes on every backend, and not only on shm.
bool at_full_size(const std::string& backend) {
  return std::getenv("SOAK_FULL") != nullptr || (backend == "shm" && !sanitized);
}

TEST_P(Soak, ManyOperationsLeaveUsageFlat) {
  const long rounds = at_full_size(GetParam()) ? 200'000 : 400;
  on_ranks(GetParam(), 2, [&](int rank) {
    std::vector<long> data(16);
    for (long round = 0; round < rounds / 10; ++round) round_of_calls(rank, data, round);
    const Usage before;
    for (long round = 0; round < rounds; ++round) round_of_calls(rank, data, round);
    expect_flat(before);
  });
}

TEST_P(Soak, ManyScopesLeaveUsageFlat) {
  const int scopes = at_full_size(GetParam()) ? 1000 : 20;
  on_ranks(GetParam(), 2, [&](int rank) {
    finalize();
    const auto open_scopes = [&](int count) {
      for (int i = 0; i < count; ++i) {
        const Parallel scope(GetParam());
        Allocation<int> data = allocate<int>(1);
        data[0] = rank + i;
        world().split(0)->all_reduce_async(data).wait();
        ASSERT_EQ(data[0], 1 + (2 * i));
      }
    };
    open_scopes(10);
    const Usage before;
    open_scopes(scopes);
    expect_flat(before);
  });
}

INSTANTIATE_TEST_SUITE_P(, Soak, testing::ValuesIn(backends()), backend_name);

#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)

TEST(SteadyState, CallsOnShmAllocateNothing) {
  on_ranks("shm", 3, [](int rank) {
    std::vector<float> in(300'000);
    std::vector<float> out(in.size());
    Allocation<float> shared = allocate<float>(in.size());
    const std::vector<std::size_t> counts{100'000, 100'000, 100'000};
    const std::vector<Buffer> list{std::span(in).first(10), out};
    const int next = (rank + 1) % 3;
    const int previous = (rank + 2) % 3;
    CallBatch batch;
    batch.send(in, next).recv(out, previous);
    const auto calls = [&] {
      send_recv(in, next, out, previous);
      send_recv_async(in, next, out, previous).wait();
      batch.run();
      all_reduce(in, Op::avg);
      all_reduce(shared);
      all_reduce_list(list);
      all_reduce_async(out).wait();
      reduce_scatter(in, std::span(out).first(100'000));
      reduce_scatter(in, std::span(out).first(100'000), {Op::sum, 0.5});
      all_gather_v(std::span(in).first(100'000), out, counts);
      all_to_all_v(in, out, counts, counts);
      broadcast(in, 1);
      barrier();
    };
    const long at_start = allocations;
    calls();
    EXPECT_GT(allocations, at_start) << "the first calls allocate, so the counter must see them";
    // An async call may have run on the worker, leaving this thread's buffers for the next round.
    calls();
    const long warm = allocations;
    for (int i = 0; i < 20; ++i) calls();
    EXPECT_EQ(allocations, warm);
  });
}

TEST(SteadyState, ShmNeedsLittleMemoryBeyondTheUsersBuffers) {
  on_ranks("shm", 4, [](int rank) {
    std::vector<float> in(16 << 20, 1.0F);
    std::vector<float> out(in.size(), 1.0F);
    const long before = kibibytes("VmRSS");
    all_reduce(in, {Op::avg, 0.5});
    all_to_all(in, out);
    reduce_scatter(in, std::span(out).first(in.size() / 4), {Op::sum, 0.5});
    all_gather(std::span(in).first(in.size() / 4), out);
    EXPECT_EQ(out.back(), 0.5F);
    for (int distance = 1; distance < 4; ++distance)
      send_recv(in, (rank + distance) % 4, out, (rank + 4 - distance) % 4);
    EXPECT_LT(kibibytes("VmHWM") - before, 16 << 10);
  });
}

#endif

}  // namespace
}  // namespace cohort::test
