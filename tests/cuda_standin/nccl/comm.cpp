// The state of a communicator between calls: its errors, and the progress of a non-blocking call.
#include "cuda_standin/nccl/comm.hpp"

#include <algorithm>
#include <cstdio>

namespace standin {
namespace {

std::array<char, 256> last_warning{};

thread_local bool thread_was_linked = false;

// Whether each thread still holds a group's list of communicators. Another thread may clear that.
std::map<std::thread::id, std::shared_ptr<bool>>& thread_lists() {
  static auto* const all = new std::map<std::thread::id, std::shared_ptr<bool>>;
  return *all;
}

void link_to_thread(Comm& comm, const Job& job) {
  if (comm.version < NCCL_VERSION(2, 19, 0) || comm.version >= NCCL_VERSION(2, 27, 0)) return;
  auto& lists_comms = thread_lists()[std::this_thread::get_id()];
  if (!std::exchange(thread_was_linked, true)) lists_comms = std::make_shared<bool>();
  *lists_comms = job.lists_comms;
  comm.thread_lists_comms = lists_comms;
}

void poll_job(Comm& comm) {
  const std::shared_ptr<Job> job = comm.job;
  if (job->result == ncclInProgress && ++job->polls >= 2) job->result = job->step();
  comm.state = job->result;
  if (comm.state == ncclInProgress) return;
  comm.job = nullptr;
  if (comm.state != ncclSuccess || comm.version >= NCCL_VERSION(2, 26, 0)) clear_thread_of(comm);
}

}  // namespace

int nccl_version() { return number_from("STANDIN_NCCL", NCCL_VERSION_CODE); }

void require_version(const char* function, int since) {
  if (nccl_version() >= since) return;
  violation(std::string(function) + " does not exist in NCCL " + std::to_string(nccl_version()));
}

ncclResult_t refuse(ncclResult_t code, const std::string& reason) {
  std::snprintf(last_warning.data(), last_warning.size(), "%s", reason.c_str());
  return code;
}

ncclResult_t from_cuda(cudaError_t error) {
  if (error == cudaSuccess) return ncclSuccess;
  const auto guard = lock();
  return refuse(ncclUnhandledCudaError,
                std::string("Cuda failure '") + cudaGetErrorString(error) + "'");
}

std::map<ncclComm_t, std::shared_ptr<Comm>>& open_comms() {
  static auto* const all = new std::map<ncclComm_t, std::shared_ptr<Comm>>;
  return *all;
}

Comm& comm_of(ncclComm_t handle) {
  if (handle == nullptr) violation("a communicator was used whose handle is still null");
  const auto found = open_comms().find(handle);
  if (found == open_comms().end()) violation("a communicator was used after its end");
  Comm& comm = *found->second;
  if (comm.grouped_by != std::thread::id() && comm.grouped_by != std::this_thread::get_id()) {
    violation("two threads are inside one communicator");
  }
  return comm;
}

ncclResult_t ensure_ready(Comm& comm) {
  if (comm.state == ncclInProgress) {
    return refuse(ncclInvalidArgument, "the previous call is still in progress");
  }
  if (comm.state == ncclSuccess) clear_thread_of(comm);
  return comm.state;
}

void clear_thread_of(Comm& comm) {
  if (comm.thread_lists_comms) *std::exchange(comm.thread_lists_comms, nullptr) = false;
}

void check_thread_is_clear() {
  if (!thread_was_linked || !*thread_lists()[std::this_thread::get_id()]) return;
  violation("NCCL " + std::to_string(nccl_version()) +
            " crashes here, because this thread still holds an earlier non-blocking group");
}

ncclResult_t begin(const std::vector<Comm*>& comms, Guard& guard, Job job) {
  if (comms[0]->config.blocking) {
    wait_until(guard, [&] { return (job.result = job.step()) != ncclInProgress; });
    return job.result;
  }
  const auto shared = std::make_shared<Job>(std::move(job));
  for (Comm* comm : comms) {
    comm->job = shared;
    comm->state = ncclInProgress;
    link_to_thread(*comm, *shared);
  }
  return ncclInProgress;
}

void wait_until(Guard& guard, const std::function<bool()>& condition) {
  for (int tries = 0; !condition(); tries = std::min(tries + 1, 1000)) {
    guard.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(tries < 1000 ? 100 : 1000));
    guard.lock();
  }
}

}  // namespace standin

using namespace standin;

ncclResult_t ncclGetVersion(int* version) {
  *version = nccl_version();
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  constexpr std::array texts{"no error",
                             "unhandled cuda error",
                             "unhandled system error",
                             "internal error",
                             "invalid argument",
                             "invalid usage",
                             "remote process exited or there was a network error",
                             "in progress"};
  return texts.at(result);
}

const char* ncclGetLastError(ncclComm_t /*comm*/) { return last_warning.data(); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError) {
  const auto guard = lock();
  Comm& self = comm_of(comm);
  if (self.state == ncclInProgress) poll_job(self);
  if (self.state == ncclSuccess) self.state = static_cast<ncclResult_t>(injected("async"));
  *asyncError = self.state;
  return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  const auto guard = lock();
  const ncclResult_t state = ensure_ready(comm_of(comm));
  if (state == ncclSuccess) *count = comm_of(comm).size;
  return state;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  const auto guard = lock();
  const ncclResult_t state = ensure_ready(comm_of(comm));
  if (state == ncclSuccess) *rank = comm_of(comm).rank;
  return state;
}
