// versus_mpi OPERATION[,OPERATION...] call|read any|near|far neutral|mpi BYTES...
//
// Times float32 operations of cohort's shm backend and of the MPI that this program is built with.
// Start it with that MPI's launcher. It prints a JSON object for each operation and size.
//
// The two libraries take turns, call by call, on the same ordinary vectors. Before each call the
// input is rewritten and the ranks pass a barrier: a neutral one, or the MPI's. A time is the
// slowest rank's, and the median over the calls. With `read` it includes one pass over the result.
// With `near` or `far`, it first waits a while for the cores to be so. BYTES is the larger buffer.
#include <mpi.h>

#include <algorithm>
#include <array>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <sstream>
#include <vector>

#include "meeting.hpp"
#include "operations.hpp"

namespace {

using bench::Buffers;
using bench::now;
using bench::Operation;

struct Method {
  bool reads;
  std::string cores;
  bool uses_barrier_of_mpi;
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

void measure(const Operation& operation, std::size_t bytes, const Method& method,
             bench::Meeting& meeting) {
  constexpr int warm_up = 3;
  const int most_calls = operation.pauses ? 31 : 801;
  const int calls = std::clamp(static_cast<int>(40'000'000 / bytes), 15, most_calls) | 1;
  Buffers buffers = operation.make_buffers(cohort::get_rank(), cohort::get_world_size(), bytes);
  std::array<std::vector<double>, 2> times;
  if (method.cores != "any") meeting.await_distance(method.cores == "near");
  const double distance_before = meeting.distance();
  for (int call = 0; call < 2 * (warm_up + calls); ++call) {
    const int offset = call % 7;
    std::ranges::fill(buffers.in, static_cast<float>(buffers.rank + offset));
    buffers.paused = {};
    if (method.uses_barrier_of_mpi) {
      MPI_Barrier(MPI_COMM_WORLD);
    } else {
      meeting.line_up();
    }
    const double start = now();
    (call % 2 == 0 ? operation.on_mpi : operation.on_cohort)(buffers);
    if (method.reads) verify(operation, buffers, offset);
    const double seconds = now() - start - buffers.paused.count();
    if (!method.reads) verify(operation, buffers, offset);
    if (call >= 2 * warm_up) times.at(call % 2).push_back(seconds);
  }
  const double distance_after = meeting.distance();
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
  bench::Meeting meeting(cohort::get_rank(), cohort::get_world_size());
  const Method method{arguments[1] == std::string("read"), arguments[2],
                      arguments[3] == std::string("mpi")};
  std::istringstream names(arguments[0]);
  for (std::string name; std::getline(names, name, ',');) {
    for (const char* bytes : arguments.subspan(4))
      measure(bench::operation_named(name), std::stoul(bytes), method, meeting);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 6) return 2;
  MPI_Init(&argc, &argv);
  measure_all({argv + 1, argv + argc});
  MPI_Finalize();
}
