// Takes NCCL's collectives and transfers, gathers them in groups, and launches those.
#include <algorithm>

#include "cuda_standin/nccl/arithmetic.hpp"
#include "cuda_standin/nccl/comm.hpp"

namespace standin {
namespace {

// What one group holds for one communicator. It becomes one kernel.
struct Plan {
  std::shared_ptr<Comm> comm;
  std::uint64_t capture = 0;
  std::vector<std::shared_ptr<Stream>> streams{};
  std::vector<Operation> operations{};
  std::vector<NewLink> new_links{};
};

struct Group {
  std::vector<Plan> plans;
  ncclResult_t error = ncclSuccess;
  bool has_launched = false;  // Whether it had a collective on one rank.
};

// These have no destructors, because NCCL may be called while the process exits.
thread_local int group_depth = 0;
thread_local Group* open_group = nullptr;

ncclResult_t validate(Operation& call, Comm& comm, cudaStream_t stream) {
  if (const ncclResult_t state = ensure_ready(comm)) return state;
  if (comm.finalized) violation("a communicator was used after ncclCommFinalize");
  if (call.type < ncclInt8 || call.type > ncclBfloat16) {
    return refuse(ncclInvalidArgument, "bad type");
  }
  if (call.peer < 0 || call.peer >= comm.size) return refuse(ncclInvalidArgument, "bad rank");
  if (call.op > ncclAvg) {
    const auto found = comm.scaled_sums.find(call.op);
    if (found == comm.scaled_sums.end() || found->second.first != call.type) {
      return refuse(ncclInvalidArgument, "bad operator");
    }
    call.scale = found->second.second;
  }
  if (stream == cudaStreamPerThread && !comm.config.blocking) {
    violation("a non-blocking call is launched by another thread, so cudaStreamPerThread is wrong");
  }
  check_buffers(call, comm);
  return ncclSuccess;
}

ncclResult_t add_to_group(Group& group, const Operation& call, Comm& comm,
                          const std::shared_ptr<Stream>& stream) {
  if (device_of(*stream) != comm.device) violation("the stream is on another GPU");
  if (call.is_collective() && call.count == 0) return ncclSuccess;
  // With one rank, NCCL launches a collective at once, even inside a group.
  if (call.is_collective() && comm.size == 1) {
    group.has_launched = true;
    return from_cuda(submit(stream, one_rank_kernel(comm, call)));
  }
  auto plan = std::find_if(group.plans.begin(), group.plans.end(),
                           [&](const Plan& each) { return each.comm.get() == &comm; });
  if (plan == group.plans.end()) {
    if (!group.plans.empty() && group.plans[0].comm->config.blocking != comm.config.blocking) {
      violation("a group mixes blocking and non-blocking communicators");
    }
    plan = group.plans.insert(plan, {comm.shared_from_this(), capture_of(*stream)});
    comm.grouped_by = std::this_thread::get_id();
  }
  if (plan->capture != capture_of(*stream)) {
    return refuse(ncclInvalidUsage, "the streams of a group are not all in the same capture");
  }
  if (std::find(plan->streams.begin(), plan->streams.end(), stream) == plan->streams.end()) {
    plan->streams.push_back(stream);
  }
  plan->operations.push_back(call);
  return ncclSuccess;
}

bool matches_itself(const Plan& plan) {
  int unmatched = 0;
  for (const Operation& call : plan.operations) {
    if (call.is_collective() || call.peer != plan.comm->rank) continue;
    unmatched += call.kind == Operation::send ? 1 : -1;
  }
  return unmatched == 0;
}

// The kernel runs on the first stream. It waits for the others, and they then wait for it.
ncclResult_t launch_plan(Plan& plan) {
  if (plan.comm->connections->aborted) return ncclSuccess;
  if (!matches_itself(plan)) {
    return refuse(ncclInvalidUsage, "a send to itself needs its receive in the group");
  }
  const auto& first = plan.streams[0];
  for (const auto& stream : plan.streams) {
    if (capture_of(*stream) != plan.capture) {
      violation("a capture began or ended while an NCCL call was in progress on its stream");
    }
    if (stream == first) continue;
    if (const ncclResult_t error = from_cuda(order_after(first, stream))) return error;
  }
  Kernel kernel = group_kernel(*plan.comm, std::move(plan.operations), plan.capture != 0);
  if (const ncclResult_t error = from_cuda(submit(first, std::move(kernel)))) return error;
  for (const auto& stream : plan.streams) {
    if (stream == first) continue;
    if (const ncclResult_t error = from_cuda(order_after(stream, first))) return error;
  }
  return ncclSuccess;
}

ncclResult_t connect_and_launch(std::vector<Plan>& plans) {
  for (const Plan& plan : plans) {
    if (const ncclResult_t state = connect(*plan.comm, plan.new_links)) return state;
  }
  for (Plan& plan : plans) {
    if (const ncclResult_t error = launch_plan(plan)) return error;
  }
  ++mutable_counters().nccl_groups;
  return ncclSuccess;
}

// An error in a call stays with a non-blocking communicator.
ncclResult_t fail(Comm& comm, ncclResult_t error) {
  if (!comm.config.blocking && comm.state == ncclSuccess) comm.state = error;
  return error;
}

ncclResult_t end_group(Group& group, Guard& guard) {
  for (const Plan& plan : group.plans) {
    plan.comm->grouped_by = {};
    fail(*plan.comm, group.error);
  }
  if (group.error != ncclSuccess) return group.error;
  check_thread_is_clear();
  if (group.plans.empty()) {
    if (group.has_launched) ++mutable_counters().nccl_groups;
    return ncclSuccess;
  }
  std::vector<Comm*> comms;
  bool connects_transfers = false;
  for (Plan& plan : group.plans) {
    comms.push_back(plan.comm.get());
    for (const Operation& call : plan.operations) ask_for_links(*plan.comm, call, plan.new_links);
    for (const NewLink& each : plan.new_links)
      connects_transfers |= each.link != Fabric::collectives;
  }
  Job job{[plans = std::move(group.plans)]() mutable { return connect_and_launch(plans); }, true};
  // Before 2.23, only a group that must connect for a transfer goes on in the background.
  if (comms[0]->version < NCCL_VERSION(2, 23, 0) && !connects_transfers) {
    wait_until(guard, [&] { return (job.result = job.step()) != ncclInProgress; });
    return fail(*comms[0], job.result);
  }
  return begin(comms, guard, std::move(job));
}

ncclResult_t take(const char* name, Operation call, ncclComm_t handle, cudaStream_t stream) {
  ncclGroupStart();
  auto guard = lock();
  Comm& comm = comm_of(handle);
  ++mutable_counters().nccl_calls;
  auto result = static_cast<ncclResult_t>(injected(name));
  if (result == ncclSuccess) result = validate(call, comm, stream);
  if (result == ncclSuccess) {
    result = add_to_group(*open_group, call, comm, stream_of(stream));
  }
  if (result != ncclSuccess) open_group->error = fail(comm, result);
  guard.unlock();
  const ncclResult_t ended = ncclGroupEnd();
  return result != ncclSuccess ? result : ended;
}

}  // namespace
}  // namespace standin

using namespace standin;

ncclResult_t ncclGroupStart() {
  if (group_depth++ == 0) open_group = new Group;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  auto guard = lock();
  if (group_depth == 0) return refuse(ncclInvalidUsage, "not in a group");
  if (--group_depth != 0) return ncclSuccess;
  const std::unique_ptr<Group> group(std::exchange(open_group, nullptr));
  return end_group(*group, guard);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  const auto guard = lock();
  Comm& self = comm_of(comm);
  if (const ncclResult_t state = ensure_ready(self)) return state;
  if (residence != ncclScalarHostImmediate) violation("the stand-in takes a scalar on the host");
  int id = ncclNumOps;
  while (self.scaled_sums.contains(id)) ++id;
  const auto read = [&]<class T>(T) { return static_cast<double>(*static_cast<T*>(scalar)); };
  self.scaled_sums[id] = {datatype, with_type(datatype, read)};
  *op = static_cast<ncclRedOp_t>(id);
  return ncclSuccess;
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  const auto guard = lock();
  return comm_of(comm).scaled_sums.erase(op) == 1 ? ncclSuccess : ncclInvalidArgument;
}

ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream) {
  return take(__func__, {Operation::all_reduce, sendbuff, recvbuff, count, datatype, op, 0}, comm,
              stream);
}

ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return take(__func__, {Operation::reduce, sendbuff, recvbuff, count, datatype, op, root}, comm,
              stream);
}

ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) {
  return take(__func__, {Operation::reduce_scatter, sendbuff, recvbuff, recvcount, datatype, op, 0},
              comm, stream);
}

ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream) {
  return take(__func__,
              {Operation::all_gather, sendbuff, recvbuff, sendcount, datatype, ncclSum, 0}, comm,
              stream);
}

ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm,
                           cudaStream_t stream) {
  return take(__func__, {Operation::broadcast, sendbuff, recvbuff, count, datatype, ncclSum, root},
              comm, stream);
}

ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return take(__func__, {Operation::send, sendbuff, nullptr, count, datatype, ncclSum, peer}, comm,
              stream);
}

ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return take(__func__, {Operation::recv, nullptr, recvbuff, count, datatype, ncclSum, peer}, comm,
              stream);
}
