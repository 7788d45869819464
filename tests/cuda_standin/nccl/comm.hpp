// The communicators of the stand-in's libnccl, and what its source files share.
#pragma once

#pragma GCC visibility push(default)
#include <nccl.h>
#pragma GCC visibility pop

#include <list>
#include <map>
#include <thread>
#include <utility>

#include "cuda_standin/gpu.hpp"
#include "cuda_standin/nccl/fabric.hpp"

namespace standin {

using Guard = std::unique_lock<std::recursive_mutex>;

/// What NCCL's splitShare gives to a communicator's descendants: the connections, the order of the
/// kernels, and the abort flag.
struct Connections {
  std::shared_ptr<Fabric> fabric;
  int rank = 0;  // This process's place in `fabric`.
  std::shared_ptr<Mark> last_kernel = std::make_shared<Mark>();
  bool aborted = false;
  int users = 0;  // The open communicators.
};

/// What a call leaves to be done. NCCL has a thread for that; here it advances when it is polled.
struct Job {
  std::function<ncclResult_t()> step;
  bool lists_comms = false;  // Whether it launches collectives or transfers.
  int polls = 0;
  ncclResult_t result = ncclInProgress;
};

struct Config {
  bool blocking = true;
  bool split_share = false;
  std::map<std::string, std::string> fields;  // Those that the caller has set.
};

struct Comm : std::enable_shared_from_this<Comm> {
  int version = 0;  // Of NCCL.
  Config config;
  int rank = 0;
  int size = 0;
  int device = 0;
  std::shared_ptr<Fabric> meeting;  // Where its ranks find each other, by their ranks in it.
  std::shared_ptr<Connections> connections;
  std::vector<int> places;  // Where each rank is in the fabric of `connections`.

  ncclResult_t state = ncclSuccess;
  std::shared_ptr<Job> job;
  std::shared_ptr<bool> thread_lists_comms;  // See `check_thread_is_clear`.
  std::thread::id grouped_by;
  bool finalized = false;
  std::shared_ptr<int> graphs = std::make_shared<int>();  // Each captured kernel holds a copy.
  std::map<int, std::pair<ncclDataType_t, double>> scaled_sums;
  std::list<const void*> registrations;
};

/// A collective or a transfer, as it was called.
struct Operation {
  enum Kind : std::uint8_t {
    all_reduce,
    reduce,
    reduce_scatter,
    all_gather,
    broadcast,
    send,
    recv
  };

  Kind kind;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;  // Or the root.
  std::optional<double> scale{};

  [[nodiscard]] bool is_collective() const { return kind < send; }
};

// In comm.cpp. The functions in this header need the lock.

int nccl_version();
/// Ends the process if NCCL's version is older than the one that brought this function.
void require_version(const char* function, int since);
/// Keeps the reason for ncclGetLastError, and returns the code.
ncclResult_t refuse(ncclResult_t code, const std::string& reason);
ncclResult_t from_cuda(cudaError_t error);

std::map<ncclComm_t, std::shared_ptr<Comm>>& open_comms();
Comm& comm_of(ncclComm_t handle);
/// Says whether a communicator can take a call, as NCCL checks at the start of most.
ncclResult_t ensure_ready(Comm& comm);
/// Completes the job that a communicator is linked to, if the thread that began it still holds it.
void clear_thread_of(Comm& comm);
/// Up to 2.26, NCCL keeps a non-blocking group's list of communicators with the calling thread, and
/// crashes in that thread's next group unless the list has been cleared. This ends the process
/// then.
void check_thread_is_clear();
/// Runs a job to its end for blocking communicators, and leaves it to be polled for the others.
ncclResult_t begin(const std::vector<Comm*>& comms, Guard& guard, Job job);
/// Lets other threads in while it waits.
void wait_until(Guard& guard, const std::function<bool()>& condition);

// In config.cpp.

ncclResult_t read_config(const ncclConfig_t* given, int version, Config& config);

// In connect.cpp.

ncclResult_t create_fabric(Address& address);
/// Takes this rank's place in a fabric. `comm` has its rank, size and device.
ncclResult_t join_fabric(Comm& comm, const Address& address);
/// In progress until all ranks have joined.
ncclResult_t meet(const Comm& comm);

/// A connection to a peer that NCCL sets up at its first use.
struct NewLink {
  int peer;  // Its place in the fabric.
  Fabric::Link link;
};
/// Asks for the connections that an operation needs and that are not there yet.
void ask_for_links(const Comm& comm, const Operation& operation, std::vector<NewLink>& links);
/// In progress until the peers have asked for their ends.
ncclResult_t connect(const Comm& comm, const std::vector<NewLink>& links);

// In kernels.cpp.

void check_buffers(const Operation& operation, const Comm& comm);
Kernel group_kernel(Comm& comm, std::vector<Operation> operations, bool captured);
Kernel one_rank_kernel(const Comm& comm, const Operation& operation);

}  // namespace standin
