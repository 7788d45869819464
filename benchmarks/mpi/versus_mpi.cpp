// versus_mpi OPERATION[,OPERATION...] call|read any|near|far BYTES...
//
// Times float32 operations of cohort's shm backend and of the MPI that this program is built with.
// Start it with that MPI's launcher. It prints a JSON object for each operation and size.
//
// The two libraries take turns, call by call, on the same ordinary vectors. Before each call the
// input is rewritten and the ranks pass MPI's barrier. A time is the slowest rank's, and the median
// over the calls. With `read` it includes one pass over the result. BYTES is the larger buffer.
// With `near` or `far`, it first waits a while for the cores to be so.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <sstream>
#include <thread>
#include <vector>

#include "operations.hpp"

namespace {

using bench::Buffers;
using bench::Operation;

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// Measures how long a cache line takes from rank 0's core to rank 1's. That tells cores with a
// common cache from others, also in a virtual machine that hides its topology.
class Distance {
 public:
  explicit Distance(int rank) : rank_(rank) {
    void* memory = nullptr;
    MPI_Aint bytes = rank == 0 ? 4096 : 0;
    int unit = 1;
    MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window_);
    MPI_Win_shared_query(window_, 0, &bytes, &unit, &memory);
    turn_ = static_cast<std::atomic<long>*>(memory) + 64;
    if (rank == 0) *turn_ = 0;
  }
  Distance(const Distance&) = delete;
  Distance& operator=(const Distance&) = delete;
  ~Distance() { MPI_Win_free(&window_); }

  // Collective. A hypervisor places a core anew when it has been idle, so this sleeps between
  // tries.
  void await(bool near) {
    for (int tries = 0; tries < 200 && is_near() != near; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(2 + (tries * (rank_ + 1) % 5)));
  }

  // Collective.
  bool is_near() { return seconds() < 130e-9; }  // compare.py has the same limit.

  // Collective.
  double seconds() {
    constexpr long passes = 400;
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = now();
    for (long pass = passed_ + rank_; rank_ < 2 && pass < passed_ + passes; pass += 2) {
      for (int spins = 0; turn_->load(std::memory_order_acquire) != pass; ++spins) {
        if (spins > 20'000) std::this_thread::yield();
      }
      turn_->store(pass + 1, std::memory_order_release);
    }
    passed_ += passes;
    double each = (now() - start) / passes;
    MPI_Bcast(&each, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return each;
  }

 private:
  int rank_;
  MPI_Win window_{};
  std::atomic<long>* turn_ = nullptr;
  long passed_ = 0;
};

// Reads all of the result, and ends the job unless it is right.
void verify(const Operation& operation, const Buffers& buffers, int offset) {
  const std::span<const float> result = operation.result(buffers);
  const std::size_t block = result.size() / (operation.result_has_blocks ? buffers.ranks : 1);
  std::uint32_t wrong = 0;
  for (std::size_t first = 0; first < result.size(); first += block) {
    const int expected = operation.expected(buffers, static_cast<int>(first / block), offset);
    const auto bits = std::bit_cast<std::uint32_t>(static_cast<float>(expected));
    for (const float x : result.subspan(first, block))
      wrong |= std::bit_cast<std::uint32_t>(x) ^ bits;
  }
  if (wrong == 0) return;
  std::fprintf(stderr, "%s gave a wrong result on rank %d\n", operation.name, buffers.rank);
  MPI_Abort(MPI_COMM_WORLD, 1);
}

double median_of_slowest(std::vector<double>& times) {
  MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX,
                MPI_COMM_WORLD);
  std::ranges::sort(times);
  return times[times.size() / 2];
}

void measure(const Operation& operation, std::size_t bytes, bool reads, const std::string& cores,
             Distance& distance) {
  constexpr int warm_up = 3;
  const int most_calls = operation.pauses ? 31 : 801;
  const int calls = std::clamp(static_cast<int>(40'000'000 / bytes), 15, most_calls) | 1;
  Buffers buffers = operation.make_buffers(cohort::get_rank(), cohort::get_world_size(), bytes);
  std::array<std::vector<double>, 2> times;
  if (cores != "any") distance.await(cores == "near");
  const double distance_before = distance.seconds();
  for (int call = 0; call < 2 * (warm_up + calls); ++call) {
    const int offset = call % 7;
    std::ranges::fill(buffers.in, static_cast<float>(buffers.rank + offset));
    buffers.paused = {};
    MPI_Barrier(MPI_COMM_WORLD);
    const double start = now();
    (call % 2 == 0 ? operation.on_mpi : operation.on_cohort)(buffers);
    if (reads) verify(operation, buffers, offset);
    const double seconds = now() - start - buffers.paused.count();
    if (!reads) verify(operation, buffers, offset);
    if (call >= 2 * warm_up) times.at(call % 2).push_back(seconds);
  }
  const double distance_after = distance.seconds();
  const double mpi = median_of_slowest(times[0]);
  const double cohort = median_of_slowest(times[1]);
  if (buffers.rank != 0) return;
  std::printf(
      R"({"operation": "%s", "bytes": %zu, "mpi": %.4g, "cohort": %.4g, "distances": [%.3g, %.3g]})"
      "\n",
      operation.name, bytes, mpi, cohort, distance_before, distance_after);
}

void measure_all(std::span<char*> arguments) {
  const cohort::Parallel parallel("shm");
  Distance distance(cohort::get_rank());
  const bool reads = arguments[1] == std::string("read");
  std::istringstream names(arguments[0]);
  for (std::string name; std::getline(names, name, ',');) {
    for (const char* bytes : arguments.subspan(3))
      measure(bench::operation_named(name), std::stoul(bytes), reads, arguments[2], distance);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 5) return 2;
  MPI_Init(&argc, &argv);
  measure_all({argv + 1, argv + argc});
  MPI_Finalize();
}
