#include "call_monitor.hpp"

#include <mpi.h>

#include <atomic>
#include <cstddef>
#include <thread>
#include <tuple>

namespace monitor {
namespace {

std::atomic<int> judged_level = MPI_THREAD_MULTIPLE;
std::thread::id main_thread;
std::atomic<long> calls = 0;
std::atomic<int> threads_inside = 0;
thread_local int depth = 0;
std::atomic<const char*> off_main = nullptr;
std::atomic<const char*> overlapping = nullptr;

}  // namespace

void start(int level) {
  main_thread = std::this_thread::get_id();
  judged_level = level;
}

InMpi::InMpi(const char* name) {
  if (depth++ != 0) return;
  ++calls;
  if (threads_inside++ != 0 && judged_level < MPI_THREAD_MULTIPLE) overlapping = name;
  if (judged_level < MPI_THREAD_SERIALIZED && std::this_thread::get_id() != main_thread)
    off_main = name;
}

InMpi::~InMpi() {
  if (--depth == 0) --threads_inside;
}

long call_count() { return calls; }

std::string first_breach() {
  if (const char* name = off_main) return std::string(name) + " was called off the main thread";
  if (const char* name = overlapping) return std::string(name) + " overlapped another call";
  return "";
}

template <std::size_t index, class... Parameters>
std::tuple_element_t<index, std::tuple<Parameters...>> parameter_of(int (*)(Parameters...));

}  // namespace monitor

// Each replacement takes its parameters' types from the PMPI_ function that it calls.
#define PARAMETER(name, index) decltype(monitor::parameter_of<index>(PMPI_##name)) a##index
#define ARGUMENT(name, index) a##index
#define LIST_1(each, name) each(name, 0)
#define LIST_2(each, name) LIST_1(each, name), each(name, 1)
#define LIST_3(each, name) LIST_2(each, name), each(name, 2)
#define LIST_4(each, name) LIST_3(each, name), each(name, 3)
#define LIST_5(each, name) LIST_4(each, name), each(name, 4)
#define LIST_6(each, name) LIST_5(each, name), each(name, 5)
#define LIST_7(each, name) LIST_6(each, name), each(name, 6)
#define LIST_8(each, name) LIST_7(each, name), each(name, 7)
#define LIST_9(each, name) LIST_8(each, name), each(name, 8)
#define LIST_10(each, name) LIST_9(each, name), each(name, 9)
#define WATCH(name, count)                                                                  \
  extern "C" [[gnu::visibility("default")]] int MPI_##name(LIST_##count(PARAMETER, name)) { \
    const monitor::InMpi inside("MPI_" #name);                                              \
    return PMPI_##name(LIST_##count(ARGUMENT, name));                                       \
  }
#define WATCH_BOTH(blocking, count, nonblocking, one_more) \
  WATCH(blocking, count) WATCH(nonblocking, one_more)

WATCH(Cancel, 1)
WATCH(Comm_create_group, 4)
WATCH(Comm_dup, 2)
WATCH(Comm_free, 1)
WATCH(Irecv, 7)
WATCH(Isend, 7)
WATCH(Op_create, 3)
WATCH(Request_free, 1)
WATCH(Test, 3)
WATCH_BOTH(Allgather, 7, Iallgather, 8)
WATCH_BOTH(Allgatherv, 8, Iallgatherv, 9)
WATCH_BOTH(Allreduce, 6, Iallreduce, 7)
WATCH_BOTH(Alltoall, 7, Ialltoall, 8)
WATCH_BOTH(Alltoallv, 9, Ialltoallv, 10)
WATCH_BOTH(Barrier, 1, Ibarrier, 2)
WATCH_BOTH(Bcast, 5, Ibcast, 6)
WATCH_BOTH(Gather, 8, Igather, 9)
WATCH_BOTH(Gatherv, 9, Igatherv, 10)
WATCH_BOTH(Reduce, 7, Ireduce, 8)
WATCH_BOTH(Reduce_scatter, 6, Ireduce_scatter, 7)
WATCH_BOTH(Scatter, 8, Iscatter, 9)
WATCH_BOTH(Scatterv, 9, Iscatterv, 10)
