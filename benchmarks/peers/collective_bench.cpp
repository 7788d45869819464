// collective_bench CONTENDER OPERATION TYPE FOLDER BYTES...
//
// Times one library's collective, with all ranks on one machine, and prints a JSON object per size.
// Every contender gets the same treatment. Before each call the buffer is rewritten and the ranks
// line up at a barrier that belongs to none of them. A call lasts from the first rank's start to
// the last rank's return. Every result is verified. BYTES is the size of the larger buffer, and
// FOLDER is empty.
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <stdexcept>
#include <vector>

#include "contenders.hpp"

namespace {

using cohort::Operation;

constexpr double seconds_per_size = 0.12;
constexpr std::size_t least_calls = 7;
constexpr int most_ranks = 64;

int launcher_value(const char* open_mpi, const char* plain) {
  const char* text = std::getenv(std::getenv(open_mpi) != nullptr ? open_mpi : plain);
  if (text == nullptr) throw std::runtime_error("start this program with a launcher");
  return std::stoi(text);
}

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The ranks' meeting place, in a mapped file.
class Referee {
 public:
  explicit Referee(const std::string& folder) {
    const int fd = ::open((folder + "/referee").c_str(), O_RDWR | O_CREAT, 0600);
    if (fd < 0 || ::ftruncate(fd, sizeof(Lane) * most_ranks) != 0 || ranks > most_ranks) {
      throw std::runtime_error("cannot make the referee's file");
    }
    lanes_ = static_cast<Lane*>(
        ::mmap(nullptr, sizeof(Lane) * most_ranks, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
    ::close(fd);
  }

  void line_up() {
    lanes_[rank].arrivals = ++arrivals_;
    for (int other = 0; other < ranks; ++other) {
      for (int spins = 0; lanes_[other].arrivals < arrivals_; ++spins) {
        if (crowded_ || spins > 2000) ::sched_yield();
      }
    }
  }

  /// The same two times on every rank: the first start and the last end.
  template <class Call>
  std::pair<double, double> time(const Call& call) {
    line_up();
    const double start = now();
    call();
    lanes_[rank].end = now();
    lanes_[rank].start = start;
    line_up();
    std::pair span{start, start};
    for (const Lane& lane : std::span(lanes_, ranks))
      span = {std::min(span.first, lane.start), std::max(span.second, lane.end)};
    return span;
  }

  const int rank = launcher_value("OMPI_COMM_WORLD_RANK", "RANK");
  const int ranks = launcher_value("OMPI_COMM_WORLD_SIZE", "WORLD_SIZE");

 private:
  struct Lane {
    alignas(128) std::atomic<long> arrivals;
    alignas(128) double start;
    double end;
  };

  Lane* lanes_ = nullptr;
  long arrivals_ = 0;
  bool crowded_ = ranks > ::sysconf(_SC_NPROCESSORS_ONLN);
};

// Rank r contributes r + offset to every element.
template <class T>
void verify(Operation operation, std::span<const T> result, int ranks, int offset) {
  const bool in_blocks = operation == Operation::all_gather || operation == Operation::all_to_all;
  const int sum = (ranks * (ranks - 1) / 2) + (ranks * offset);
  const std::size_t block = in_blocks ? result.size() / ranks : result.size();
  for (std::size_t first = 0; first < result.size(); first += block) {
    const int source = static_cast<int>(first / block);
    const T expected(
        static_cast<float>(in_blocks || operation == Operation::broadcast ? source + offset : sum));
    using Bits = std::conditional_t<sizeof(T) == 2, std::uint16_t, std::uint32_t>;
    Bits wrong = 0;
    for (const T& x : result.subspan(first, block))
      wrong |= std::bit_cast<Bits>(x) ^ std::bit_cast<Bits>(expected);
    if (wrong != 0) throw std::runtime_error("a result is wrong");
  }
}

template <class T>
void measure(bench::Contender& contender, Referee& referee, Operation operation,
             std::size_t bytes) {
  const bool in_place = operation == Operation::all_reduce || operation == Operation::broadcast;
  const std::size_t block = std::max<std::size_t>(bytes / sizeof(T) / referee.ranks, 1);
  const std::size_t count = operation == Operation::barrier ? 0
                            : in_place                      ? bytes / sizeof(T)
                                                            : block * referee.ranks;
  const auto in_memory = contender.allocate(count * sizeof(T));
  const auto out_memory = in_place ? in_memory : contender.allocate(count * sizeof(T));
  const std::span in(static_cast<T*>(in_memory.get()),
                     operation == Operation::all_gather ? block : count);
  const std::span out(static_cast<T*>(out_memory.get()),
                      operation == Operation::reduce_scatter ? block : count);

  constexpr int warm_up = 3;
  std::vector<double> times;
  double began = 0;
  for (int call = 0;; ++call) {
    std::fill(in.begin(), in.end(), T(static_cast<float>(referee.rank + (call % 5))));
    const auto [start, end] = referee.time([&] { contender.run(operation, in, out); });
    verify<T>(operation, out, referee.ranks, call % 5);
    if (call == warm_up) began = start;
    if (call >= warm_up) times.push_back(end - start);
    if (times.size() >= least_calls && end - began > seconds_per_size) break;
  }
  std::sort(times.begin(), times.end());
  if (referee.rank == 0)
    std::printf("{\"case\": \"%zu\", \"median_seconds\": %.4g, \"calls\": %zu}\n", bytes,
                times[times.size() / 2], times.size() + warm_up);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 6) return 2;
  const std::string type = argv[3];
  auto operation = Operation::barrier;
  while (name_of(operation) != argv[2])
    operation = static_cast<Operation>(static_cast<int>(operation) + 1);
  Referee referee(argv[4]);
  const auto contender = bench::make_contender(argv[1], referee.rank, referee.ranks, argv[4]);
  const auto timer = type == "float16"    ? measure<cohort::float16>
                     : type == "bfloat16" ? measure<cohort::bfloat16>
                                          : measure<float>;
  for (const char* bytes : std::span(argv + 5, argc - 5))
    timer(*contender, referee, operation, std::stoul(bytes));
  referee.line_up();
}
