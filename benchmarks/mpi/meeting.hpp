// Shared memory in which the ranks of versus_mpi meet, without using either library that it times.
#pragma once

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <utility>

namespace bench {

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

/// All methods are collective.
class Meeting {
 public:
  /// Cores count as near if a cache line passes between them in less. best_mpi.py has it too.
  static constexpr double near_seconds = 130e-9;

  Meeting(int rank, int ranks) : rank_(rank), ranks_(ranks) {
    void* memory = nullptr;
    auto bytes = static_cast<MPI_Aint>(rank == 0 ? (ranks + 2) * sizeof(Counter) : 0);
    int unit = 1;
    MPI_Win_allocate_shared(bytes, unit, MPI_INFO_NULL, MPI_COMM_WORLD, &memory, &window_);
    MPI_Win_shared_query(window_, 0, &bytes, &unit, &memory);
    auto space = static_cast<std::size_t>(bytes);
    counters_ = static_cast<Counter*>(std::align(alignof(Counter), sizeof(Counter), memory, space));
    for (int i = 0; rank == 0 && i <= ranks; ++i) counters_[i].value = 0;
    MPI_Barrier(MPI_COMM_WORLD);
  }
  Meeting(const Meeting&) = delete;
  Meeting& operator=(const Meeting&) = delete;
  ~Meeting() { MPI_Win_free(&window_); }

  /// A barrier that favours no rank. It has two rounds, so that it does not matter who came last.
  void line_up() {
    for (int round = 0; round < 2; ++round) {
      counters_[rank_].value.store(++arrivals_, std::memory_order_release);
      for (int other = 0; other < ranks_; ++other) await(counters_[other], arrivals_);
    }
  }

  /// The seconds that a cache line takes from rank 0's core to rank 1's. That tells cores with a
  /// common cache from others, also in a virtual machine that hides its topology.
  double distance() {
    const long passes = is_oversubscribed_ ? 2 : 400;
    line_up();
    const double start = now();
    for (long pass = passed_ + rank_; rank_ < 2 && pass < passed_ + passes; pass += 2) {
      await(counters_[ranks_], pass);
      counters_[ranks_].value.store(pass + 1, std::memory_order_release);
    }
    passed_ += passes;
    double each = (now() - start) / static_cast<double>(passes);
    MPI_Bcast(&each, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return each;
  }

  /// Waits a second at most for the cores to be near, or far. A hypervisor places a core anew when
  /// it has been idle, so this sleeps between tries.
  void await_distance(bool near) {
    for (int tries = 0; tries < 200 && (distance() < near_seconds) != near; ++tries)
      std::this_thread::sleep_for(std::chrono::milliseconds(2 + (tries * (rank_ + 1) % 5)));
  }

 private:
  struct alignas(128) Counter {
    std::atomic<long> value;
  };

  void await(const Counter& counter, long least) const {
    for (int spins = 0; counter.value.load(std::memory_order_acquire) < least; ++spins) {
      if (is_oversubscribed_ || spins > 20'000) std::this_thread::yield();
    }
  }

  int rank_;
  int ranks_;
  bool is_oversubscribed_ = std::cmp_greater(ranks_, std::thread::hardware_concurrency());
  MPI_Win window_{};
  Counter* counters_ = nullptr;  // One for each rank, and one that is passed back and forth.
  long arrivals_ = 0;
  long passed_ = 0;
};

}  // namespace bench
