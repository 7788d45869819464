// mpi_threads_job BACKEND LEVEL[,LEVEL...] [FAULT], under mpiexec: an application that starts MPI
// itself. The ranks take the levels in turn: single, funneled, serialized or multiple.
//
// Without a fault it uses all that involves cohort's threads. Each rank then prints "rank N kept
// the rules", or else what went wrong. The faults are the functions of the same names.
#include <algorithm>
#include <cstdio>
#include <future>
#include <map>
#include <sstream>
#include <thread>

#include "call_monitor.hpp"
#include "cohort/cohort.hpp"
#include "cohort/mpi.hpp"

namespace {

using namespace cohort;
using namespace std::chrono_literals;

// Too much for any MPI to send before it is being received.
constexpr std::size_t large = 300'000;

int rank = 0;
int size = 0;
int level = MPI_THREAD_SINGLE;

void require(bool condition, const std::string& what) {
  if (!condition) throw std::runtime_error(what + " is wrong");
}

template <class T = int>
std::vector<T> own_data() {
  return std::vector<T>(large, static_cast<T>(rank + 1));
}

template <class Range>
void require_all(const Range& data, int value, const std::string& what) {
  require(std::ranges::all_of(data, [&](auto element) { return element == value; }), what);
}

template <class Range>
void require_sum(const Range& data, const std::string& what) {
  require_all(data, size * (size + 1) / 2, what);
}

// Long enough for any thread of cohort's to begin what is pending.
void use_mpi_directly() {
  const monitor::InMpi inside("the application's own call");
  MPI_Barrier(MPI_COMM_WORLD);
  std::this_thread::sleep_for(20ms);
}

void async_calls() {
  auto waited = own_data();
  Work work = all_reduce_async(waited);
  use_mpi_directly();
  work.wait();
  require_sum(waited, "an async all_reduce");

  auto polled = own_data();
  work = all_reduce_async(polled);
  while (!work.done()) continue;
  require_sum(polled, "a polled all_reduce");
}

void sends_beside_receives() {
  const int next = (rank + 1) % size;
  const int previous = (rank + size - 1) % size;
  const auto sent = own_data();
  std::vector<int> received(large);
  send_recv(sent, next, received, previous);
  require_all(received, previous + 1, "send_recv");

  Work sending = send_async(sent, previous);
  Work receiving = recv_async(received, next);
  use_mpi_directly();
  sending.wait();
  receiving.wait();
  require_all(received, next + 1, "recv_async");

  sending = world().send_tagged_async(sent, next, 3);
  require(world().recv_tagged(received, any_source, 3) == previous, "the sender");
  require_all(received, previous + 1, "recv_tagged");
}

void groups_in_crossed_order() {
  const Communicator group = world().split(0, rank).value();
  for (int step = 0; step < 5; ++step) {
    std::array data{own_data(), own_data()};
    std::array works{all_reduce_async(data[0]), group.all_reduce_async(data[1])};
    works[rank % 2].wait();
    works[1 - (rank % 2)].wait();
    for (const auto& sum : data) require_sum(sum, "an all_reduce beside another group's");
  }
}

void named_calls() {
  Coordinator coordinator;
  std::array data{own_data(), own_data()};
  std::array<Work, 2> works;
  for (const int i : {rank % 2, 1 - (rank % 2)})
    works[i] = coordinator.all_reduce(std::to_string(i), data[i]);
  use_mpi_directly();
  // Rank 0 waits in a plain call for ranks that first need its named ones.
  if (rank == 0) barrier();
  while (!works[0].done()) continue;
  works[1].wait();
  if (rank != 0) barrier();
  coordinator.join();
  for (const auto& sum : data) require_sum(sum, "a named all_reduce");
}

void gradients() {
  GradientSync sync({{"first", large}, {"second", large}}, {.combine = Combine::sum});
  for (const std::size_t index : {1, 0}) {
    std::ranges::fill(sync.gradient(index), static_cast<float>(rank + 1));
    sync.ready(index);
  }
  use_mpi_directly();
  sync.finish();
  for (const std::size_t index : {0, 1}) require_sum(sync.gradient(index), "a gradient");
}

void other_threads() {
  std::optional<Communicator> group = world().split(0, rank);
  auto data = own_data();
  std::async(std::launch::async, [&] { return group->all_reduce_async(data); }).get().wait();
  require_sum(data, "an all_reduce that another thread began");

  auto blocking = std::async(std::launch::async, [&] { return group->all_reduce_value(1); });
  if (level >= MPI_THREAD_SERIALIZED) {
    require(all_reduce_value(2) == 2 * size && blocking.get() == size, "a call on each thread");
  } else {
    try {
      blocking.get();
      require(false, "accepting a blocking call on another thread");
    } catch (const Error& error) {
      require(std::string(error.what()).find("MPI_THREAD_MULTIPLE") != std::string::npos,
              error.what());
    }
    require(all_reduce_value(2) == 2 * size && group->all_reduce_value(1) == size,
            "a call after a refusal");
  }
  std::thread([&] { group.reset(); }).join();
}

void use_everything() {
  async_calls();
  sends_beside_receives();
  groups_in_crossed_order();
  named_calls();
  gradients();
  if (level != MPI_THREAD_SINGLE) other_threads();
}

void wait_elsewhere() {
  auto data = own_data();
  std::async(std::launch::async, [&] { all_reduce_async(data).wait(); }).get();
}

// The watchdog's thread aborts the backend, and the receive has to be cancelled.
void never_send() {
  int value = 0;
  Work work = recv_async(std::span(&value, 1), (rank + 1) % size, {.timeout = 200ms});
  while (!work.done()) continue;
  work.wait();
}

void compute_past_the_timeout() {
  auto data = own_data();
  Work work = all_reduce_async(data, Op::sum, {.timeout = 1s});
  std::this_thread::sleep_for(1300ms);
  work.wait();
  require_sum(data, "a late all_reduce");
}

int level_for(const std::string& names) {
  const std::map<std::string, int> levels{{"single", MPI_THREAD_SINGLE},
                                          {"funneled", MPI_THREAD_FUNNELED},
                                          {"serialized", MPI_THREAD_SERIALIZED},
                                          {"multiple", MPI_THREAD_MULTIPLE}};
  std::vector<int> listed;
  std::istringstream text(names);
  for (std::string name; std::getline(text, name, ',');) listed.push_back(levels.at(name));
  const char* announced = std::getenv("PMIX_RANK");
  if (announced == nullptr) announced = std::getenv("PMI_RANK");
  return listed.at(std::stoul(announced != nullptr ? announced : "0") % listed.size());
}

void run(const std::string& backend, const std::string& fault) {
  const std::map<std::string, void (*)()> bodies{
      {"", use_everything},
      {"open_elsewhere", use_everything},
      {"wait_elsewhere", wait_elsewhere},
      {"never_send", never_send},
      {"compute_past_the_timeout", compute_past_the_timeout}};
  const Options options = with_mpi_communicator(MPI_COMM_WORLD, {.timeout = 20s});
  std::async(fault == "open_elsewhere" ? std::launch::async : std::launch::deferred, [&] {
    const Parallel parallel(backend, options);
    bodies.at(fault)();
  }).get();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 3) return 2;
  MPI_Init_thread(&argc, &argv, level_for(argv[2]), &level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  monitor::start(level);
  try {
    run(argv[1], argc > 3 ? argv[3] : "");
    require(monitor::call_count() > 20, "the number of calls that the monitor saw");
    std::printf("rank %d finished\n", rank);
  } catch (const std::exception& error) {
    std::printf("rank %d caught: %s\n", rank, error.what());
  }
  const std::string breach = monitor::first_breach();
  std::printf("rank %d %s\n", rank, breach.empty() ? "kept the rules" : breach.c_str());
  std::fflush(stdout);
  MPI_Finalize();
}
