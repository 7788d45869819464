// Scenarios of plain calls: averages, transfers, batches, groups and allocated memory.
#include <cstdio>
#include <numeric>
#include <string>
#include <typeinfo>
#include <vector>

#include "scenarios.hpp"

namespace scenarios {
namespace {

using cohort::Buffer;
using cohort::Op;

constexpr double mebibyte = 1 << 20;

struct GpuMemory {
  std::size_t free = 0;
  std::size_t total = 0;
};

// Collective, so that no rank on the same GPU allocates meanwhile.
GpuMemory gpu_memory() {
  GpuMemory memory;
  cohort::barrier();
  check(cudaMemGetInfo(&memory.free, &memory.total), "cudaMemGetInfo");
  cohort::barrier();
  return memory;
}

// Makes a collective and a transfer, since NCCL connects the ranks for each on first use.
void use_group(Workbench& bench, const cohort::Communicator& group, Buffer data, Buffer received,
               int round) {
  const int size = group.get_world_size();
  const int source = (group.get_rank() + size - 1) % size;
  bench.write(data, input_of(bench.rank, round));
  group.send_recv(data, (group.get_rank() + 1) % size, received, source, bench.on_stream());
  group.all_reduce(data, Op::sum, bench.on_stream());
  bench.expect("a group's send_recv", received, input_of(group.to_world_rank(source), round));
  bench.expect("a group's all_reduce", data, sum_of(group.all_gather_value(bench.rank), round));
}

}  // namespace

// With one rank, NCCL before 2.29.7 leaves the last elements of some scaled sums unwritten.
void average_tail(Workbench& bench) {
  const Buffer in = bench.floats(1U << 17U);
  const Buffer out = bench.floats(in.count());
  int round = 0;
  for (const std::size_t count : {4097, 4096, 8193, 65567}) {
    for (const cohort::Reduction op : {cohort::Reduction(Op::avg), {Op::sum, 0.5}}) {
      bench.write(in.slice(0, count), input_of(bench.rank, ++round));
      cohort::all_reduce(in.slice(0, count), out.slice(0, count), op, bench.on_stream());
      const bool averages = op.op == Op::avg;
      bench.expect(averages ? "avg" : "a scaled sum", out.slice(0, count),
                   averages ? average_of_all(round) : sum_of_all(round, 0.5));
      bench.verify();
    }
  }
}

// The messages are far larger than NCCL's buffers, so no send ends before its receive has begun.
void transfers(Workbench& bench) {
  const Buffer out = bench.floats(bench.large);
  const Buffer from_previous = bench.floats(bench.large);
  const Buffer from_next = bench.floats(bench.large);
  const Buffer sum = bench.floats(1001);
  bench.write(out, input_of(bench.rank, 0));
  cohort::send_recv(out, bench.next, from_previous, bench.previous, bench.on_stream());
  bench.expect("send_recv", from_previous, input_of(bench.previous, 0));
  bench.verify();

  cohort::CallBatch batch;
  batch.recv(from_previous, bench.previous).recv(from_next, bench.next).all_reduce(sum);
  batch.send(out, bench.next).send(out, bench.previous);
  for (int round = 1; round <= 2; ++round) {
    bench.write(out, input_of(bench.rank, round));
    bench.write(sum, input_of(bench.rank, round));
    cohort::Work work;
    if (round == 1) {
      batch.run(bench.on_stream());
    } else {
      work = batch.run_async(bench.on_stream());
      work.order_stream(bench.stream());
    }
    bench.expect("a batch's first recv", from_previous, input_of(bench.previous, round));
    bench.expect("a batch's second recv", from_next, input_of(bench.next, round));
    bench.expect("a batch's all_reduce", sum, sum_of_all(round));
    bench.verify();
  }
}

void groups(Workbench& bench) {
  constexpr int copies = 3;
  const Buffer data = bench.floats(20001);
  const Buffer received = bench.floats(data.count());
  use_group(bench, cohort::world(), data, received, 0);
  bench.verify();

  const GpuMemory before = gpu_memory();
  std::vector<cohort::Communicator> kept;
  for (int round = 1; round <= copies; ++round) {
    kept.push_back(cohort::world().split(0, round == 2 ? -bench.rank : bench.rank).value());
    use_group(bench, kept.back(), data, received, round);
    bench.verify();
  }
  const double cost = static_cast<double>(before.free) - static_cast<double>(gpu_memory().free);
  if (bench.rank == 0) {
    std::printf("result: a group of %d ranks takes %.1f MiB of rank 0's GPU, for all ranks on it\n",
                bench.ranks, cost / copies / mebibyte);
  }

  std::vector<int> all_but_first(bench.ranks - 1);
  std::iota(all_but_first.begin(), all_but_first.end(), 1);
  kept.push_back(cohort::world().split(bench.rank % 2).value());
  if (const auto group = cohort::new_group(all_but_first)) kept.push_back(*group);
  // Calls on all of them, with no wait in between.
  int round = copies;
  for (const cohort::Communicator& group : kept) use_group(bench, group, data, received, ++round);
  bench.verify();
  kept.clear();
  use_group(bench, cohort::world(), data, received, 0);
  bench.verify();
}

void allocation(Workbench& bench) {
  const std::size_t too_many = gpu_memory().total;
  try {
    (void)cohort::allocate_device<float>(bench.next == 0 ? too_many : 1);
    require(false, "allocate_device granted more than the GPU has");
  } catch (const cohort::Error& error) {
    // The subclasses mean that the job has failed.
    if (typeid(error) != typeid(cohort::Error)) throw;
  }

  // The second round may get the memory that the first has written to and freed.
  for (int round = 0; round < 2; ++round) {
    const cohort::DeviceAllocation in = cohort::allocate_device<float>(bench.large);
    const cohort::DeviceAllocation out = cohort::allocate_device<float>(bench.large);
    bench.expect("new memory", out, [](std::size_t /*index*/) { return 0.0F; });
    bench.write(in, input_of(bench.rank, round));
    cohort::all_reduce(in, out, Op::sum, bench.on_stream());
    bench.expect("all_reduce", out, sum_of_all(round));
    cohort::send_recv(in, bench.next, out, bench.previous, bench.on_stream());
    bench.expect("send_recv", out, input_of(bench.previous, round));
    bench.verify();
  }
}

}  // namespace scenarios
