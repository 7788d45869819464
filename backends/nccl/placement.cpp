// Compares the GPUs of a node's ranks through the store. NCCL's own errors about them name no rank.
#include "backends/nccl/placement.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/gpu_count.hpp"
#include "backends/cuda/runtime.hpp"
#include "backends/nccl/library.hpp"

namespace cohort::nccl {
namespace {

// One rank's GPUs, by their PCI addresses.
struct RankGpus {
  int rank = 0;
  std::string node;  // NCCL takes ranks that differ in NCCL_HOSTID to be on different nodes.
  std::string own;
  bool is_confined = false;
  std::vector<std::string> visible;
};

std::string pci_address(int device) {
  std::array<char, 32> bus{};
  cuda::check(cudaDeviceGetPCIBusId(bus.data(), bus.size(), device), "cudaDeviceGetPCIBusId");
  return bus.data();
}

// Whether the visible GPUs may be all that this process can reach. NCCL still reaches a GPU that
// only CUDA_VISIBLE_DEVICES hides, but not one that a control group hides, from NVML too.
bool is_confined_to(int visible) {
  const int installed = cuda::installed_gpus();
  return installed <= visible || installed == cuda::unknown_count;
}

std::vector<RankGpus> exchange_on_node(const Host& host, int device) {
  const int node = host.node_of(host.rank());
  const char* host_id = std::getenv("NCCL_HOSTID");
  std::string lines = (host_id != nullptr ? host_id : std::to_string(node)) + '\n';
  const int count = cuda::count_devices();
  lines += pci_address(device) + (is_confined_to(count) ? "\nconfined" : "\nfree");
  for (int i = 0; i < count; ++i) lines += '\n' + pci_address(i);
  host.store_set("gpu/" + std::to_string(host.rank()), lines);

  std::vector<RankGpus> ranks;
  for (int rank = 0; rank < host.world_size(); ++rank) {
    if (host.node_of(rank) != node) continue;
    std::istringstream theirs(host.store_get("gpu/" + std::to_string(rank)));
    RankGpus& gpus = ranks.emplace_back();
    gpus.rank = rank;
    std::string reach;
    for (std::string* line : {&gpus.node, &gpus.own, &reach}) std::getline(theirs, *line);
    gpus.is_confined = reach == "confined";
    for (std::string line; std::getline(theirs, line);) gpus.visible.push_back(line);
  }
  return ranks;
}

void refuse_shared_gpu(const std::vector<RankGpus>& ranks) {
  const char* variable = std::getenv("NCCL_MULTI_RANK_GPU_ENABLE");
  const bool is_asked_for = variable != nullptr && std::strtoll(variable, nullptr, 0) != 0;
  if (is_asked_for && loaded_version() >= NCCL_VERSION(2, 30, 0)) return;
  std::map<std::pair<std::string, std::string>, int> users;
  for (const RankGpus& gpus : ranks) {
    const auto [user, is_first] = users.emplace(std::pair(gpus.node, gpus.own), gpus.rank);
    if (is_first) continue;
    std::string text =
        "rank " + std::to_string(user->second) + " and rank " + std::to_string(gpus.rank) +
        " are on the same GPU (" + gpus.own + " on node " + gpus.node +
        "), which NCCL does not allow; start one rank for each GPU, or use shm or gloo";
    if (is_asked_for) {
      text += "; NCCL_MULTI_RANK_GPU_ENABLE needs NCCL 2.30, but this process has loaded " +
              name_of_version(loaded_version());
    }
    throw std::runtime_error(text);
  }
}

void warn_of_hidden_gpu(const Host& host, const std::vector<RankGpus>& ranks) {
  for (const RankGpus& one : ranks) {
    if (!one.is_confined) continue;
    for (const RankGpus& other : ranks) {
      if (one.node != other.node || std::ranges::count(one.visible, other.own) != 0) continue;
      return host.log(
          COHORT_LOG_WARNING,
          "rank " + std::to_string(one.rank) + " cannot see the GPU of rank " +
              std::to_string(other.rank) +
              " on its node, so NCCL may miss NVLink or fail with \"invalid device ordinal\"; let "
              "each rank see all of the job's GPUs on its node, as with srun --gpus-per-node in "
              "place of --gpus-per-task");
    }
  }
}

}  // namespace

void check_placement(const Host& host, int device) {
  const std::vector<RankGpus> ranks = exchange_on_node(host, device);
  refuse_shared_gpu(ranks);
  if (ranks.front().rank == host.rank()) warn_of_hidden_gpu(host, ranks);
}

}  // namespace cohort::nccl
