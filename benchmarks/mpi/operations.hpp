// The operations that versus_mpi times, each as MPI's call and as cohort's. Reductions are sums,
// and the root is rank 0. Before a call, rank r has r + offset in every element of its input.
#pragma once

#include <mpi.h>

#include <array>
#include <chrono>
#include <cohort/cohort.hpp>
#include <stdexcept>
#include <thread>
#include <vector>

namespace bench {

struct Buffers {
  int rank;
  int ranks;
  std::vector<float> in;
  std::vector<float> out;                  ///< Empty for an operation that works in place.
  std::chrono::duration<double> paused{};  ///< The part of a call that is not timed.

  [[nodiscard]] int count() const { return static_cast<int>(in.size()); }
  [[nodiscard]] int next() const { return (rank + 1) % ranks; }
  [[nodiscard]] int previous() const { return (rank + ranks - 1) % ranks; }
  /// The other rank of a ping-pong. The last of an odd number has none, and copies its own.
  [[nodiscard]] int partner() const { return std::min(rank ^ 1, ranks - 1); }

  /// Stands for work on an accelerator: it leaves the core free for long enough to end the call.
  void pause() {
    const auto start = std::chrono::steady_clock::now();
    std::this_thread::sleep_for(std::chrono::nanoseconds(500'000 + (in.size() * ranks)));
    paused = std::chrono::steady_clock::now() - start;
  }
};

struct Operation {
  /// The size of a buffer: that of the call, one rank's share of it, or nothing.
  enum Extent { whole, block, none };

  const char* name;
  Extent input;
  Extent output;
  void (*on_mpi)(Buffers&);
  void (*on_cohort)(Buffers&);
  /// The value of every element in a block of the result.
  int (*expected)(const Buffers&, int block, int offset);
  bool result_has_blocks = false;
  bool pauses = false;

  [[nodiscard]] Buffers make_buffers(int rank, int ranks, std::size_t bytes) const {
    const std::size_t share = std::max<std::size_t>(bytes / sizeof(float) / ranks, 1);
    const bool is_split = result_has_blocks || output == block;
    const std::array<std::size_t, 3> counts{
        is_split ? share * ranks : std::max<std::size_t>(bytes / sizeof(float), 1), share, 0};
    return {rank, ranks, std::vector<float>(counts.at(input)),
            std::vector<float>(counts.at(output))};
  }
  [[nodiscard]] std::span<const float> result(const Buffers& buffers) const {
    return output == none ? buffers.in : buffers.out;
  }
};

inline int sum_of_all(const Buffers& b, int /*block*/, int offset) {
  return (b.ranks * (b.ranks - 1) / 2) + (b.ranks * offset);
}

inline int value_of_source(const Buffers& /*b*/, int block, int offset) { return block + offset; }

template <bool pauses>
void async_on_mpi(Buffers& b) {
  MPI_Request request{};
  MPI_Iallreduce(MPI_IN_PLACE, b.in.data(), b.count(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD,
                 &request);
  if (pauses) b.pause();
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}

template <bool pauses>
void async_on_cohort(Buffers& b) {
  cohort::Work work = cohort::all_reduce_async(b.in);
  if (pauses) b.pause();
  work.wait();
}

template <class Send, class Receive>
void ping_pong(Buffers& b, const Send& send, const Receive& receive) {
  if (b.partner() == b.rank) {
    b.out = b.in;
  } else if (b.rank < b.partner()) {
    send();
    receive();
  } else {
    receive();
    send();
  }
}

inline const Operation& operation_named(const std::string& name) {
  using enum Operation::Extent;
  static const std::vector<Operation> all{
      {"all_reduce", whole, none,
       [](Buffers& b) {
         MPI_Allreduce(MPI_IN_PLACE, b.in.data(), b.count(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
       },
       [](Buffers& b) { cohort::all_reduce(b.in); }, sum_of_all},
      {"all_reduce_apart", whole, whole,
       [](Buffers& b) {
         MPI_Allreduce(b.in.data(), b.out.data(), b.count(), MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
       },
       [](Buffers& b) { cohort::all_reduce(b.in, b.out); }, sum_of_all},
      {"reduce_scatter", whole, block,
       [](Buffers& b) {
         MPI_Reduce_scatter_block(b.in.data(), b.out.data(), b.count() / b.ranks, MPI_FLOAT,
                                  MPI_SUM, MPI_COMM_WORLD);
       },
       [](Buffers& b) { cohort::reduce_scatter(b.in, b.out); }, sum_of_all},
      {"all_gather", block, whole,
       [](Buffers& b) {
         MPI_Allgather(b.in.data(), b.count(), MPI_FLOAT, b.out.data(), b.count(), MPI_FLOAT,
                       MPI_COMM_WORLD);
       },
       [](Buffers& b) { cohort::all_gather(b.in, b.out); }, value_of_source, true},
      {"all_to_all", whole, whole,
       [](Buffers& b) {
         const int count = b.count() / b.ranks;
         MPI_Alltoall(b.in.data(), count, MPI_FLOAT, b.out.data(), count, MPI_FLOAT,
                      MPI_COMM_WORLD);
       },
       [](Buffers& b) { cohort::all_to_all(b.in, b.out); }, value_of_source, true},
      {"broadcast", whole, none,
       [](Buffers& b) { MPI_Bcast(b.in.data(), b.count(), MPI_FLOAT, 0, MPI_COMM_WORLD); },
       [](Buffers& b) { cohort::broadcast(b.in, 0); }, value_of_source},
      {"async_wait", whole, none, async_on_mpi<false>, async_on_cohort<false>, sum_of_all},
      {"async_alone", whole, none, async_on_mpi<true>, async_on_cohort<true>, sum_of_all, false,
       true},
      {"send_recv", whole, whole,
       [](Buffers& b) {
         MPI_Sendrecv(b.in.data(), b.count(), MPI_FLOAT, b.next(), 0, b.out.data(), b.count(),
                      MPI_FLOAT, b.previous(), 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
       },
       [](Buffers& b) { cohort::send_recv(b.in, b.next(), b.out, b.previous()); },
       [](const Buffers& b, int /*block*/, int offset) { return b.previous() + offset; }},
      {"ping_pong", whole, whole,
       [](Buffers& b) {
         ping_pong(
             b,
             [&] { MPI_Send(b.in.data(), b.count(), MPI_FLOAT, b.partner(), 0, MPI_COMM_WORLD); },
             [&] {
               MPI_Recv(b.out.data(), b.count(), MPI_FLOAT, b.partner(), 0, MPI_COMM_WORLD,
                        MPI_STATUS_IGNORE);
             });
       },
       [](Buffers& b) {
         ping_pong(
             b, [&] { cohort::send(b.in, b.partner()); },
             [&] { cohort::recv(b.out, b.partner()); });
       },
       [](const Buffers& b, int /*block*/, int offset) { return b.partner() + offset; }},
  };
  const auto found = std::ranges::find(all, name, &Operation::name);
  if (found == all.end()) throw std::invalid_argument("there is no operation " + name);
  return *found;
}

}  // namespace bench
