// Reads the variables of the services that start one process on each node. Each `complete` function
// sets `world_size` to the number of nodes and `rank` to this node's number, with the master as
// node 0, or throws an `Error` that names a bad variable.
#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "cohort/error.hpp"
#include "launch/launchers.hpp"
#include "os/address.hpp"

namespace cohort::detail {
namespace {

using Hosts = std::vector<std::string>;

// Makes this node number `index` of `hosts`, which the variable `source` lists, master first.
void set_node(const Hosts& hosts, std::size_t index, const char* source, Launch& launch) {
  if (hosts.size() > rank_limit) {
    throw Error(fmt::format("{} lists more than {} nodes", source, rank_limit));
  }
  const HostAndPort master = parse_address(fmt::format("the first host in {}", source), hosts[0]);
  launch.world_size = static_cast<int>(hosts.size());
  launch.rank = static_cast<int>(index);
  launch.master_addr = master.host;
  if (master.port != 0) launch.master_port = master.port;
}

}  // namespace

// A pod that is meant to run one process becomes a rank. One that is meant for more cannot join.
void complete_kubeflow(const Variables& variables, Launch& launch) {
  const NodeRange range = parse_node_range("PET_NNODES", variables.text("PET_NNODES"));
  launch.world_size = range.most;
  const auto node = variables.number("PET_NODE_RANK", 0, range.most - 1);
  launch.rank = node.value_or(0);
  launch.node_rank = node;
  read_master(variables, launch, "PET_MASTER_ADDR", "PET_MASTER_PORT");

  constexpr const char* per_pod = "PET_NPROC_PER_NODE";
  const bool has_one_process = !variables.has(per_pod) || variables.integer(per_pod) == 1;
  if (has_one_process && range.least == range.most && (node || range.most == 1)) {
    launch.local_rank = 0;
    launch.local_size = 1;
    return;
  }
  launch.join_error = fmt::format(
      "{}, which is meant for a launcher, but none has started this pod's ranks; put "
      "`cohort run --` before the command. To run alone, set WORLD_SIZE=1",
      variables.phrase(has_one_process ? "PET_NNODES" : per_pod));
}

void complete_sagemaker(const Variables& variables, Launch& launch) {
  Hosts hosts;
  try {
    nlohmann::json::parse(variables.text("SM_HOSTS")).get_to(hosts);
  } catch (const nlohmann::json::exception&) {
    throw Error(variables.phrase("SM_HOSTS") + ", but must be a JSON list of hosts");
  }
  if (hosts.size() == 1) return;
  const auto own = std::ranges::find(hosts, variables.text("SM_CURRENT_HOST"));
  if (own == hosts.end()) {
    throw Error(variables.phrase("SM_CURRENT_HOST") + ", which is not in SM_HOSTS");
  }
  set_node(hosts, own - hosts.begin(), "SM_HOSTS", launch);
}

// AWS Batch does not tell the main node its own address, so `master_addr` stays unset there.
void complete_aws_batch(const Variables& variables, Launch& launch) {
  const int size = launch.world_size;
  const int main = variables.number("AWS_BATCH_JOB_MAIN_NODE_INDEX", 0, size - 1).value_or(0);
  launch.rank = (launch.rank - main + size) % size;
  read_master(variables, launch, "AWS_BATCH_JOB_MAIN_NODE_PRIVATE_IPV4_ADDRESS", "");
}

void complete_skypilot(const Variables& variables, Launch& launch) {
  const std::string addresses = variables.text("SKYPILOT_NODE_IPS");
  if (addresses.empty()) return;
  const std::string first = addresses.substr(0, addresses.find_first_of(" \r\n"));
  launch.master_addr = parse_address("the first line of SKYPILOT_NODE_IPS", first).host;
}

// Whether CLUSTER_SPEC is some other program's variable.
bool lacks_a_cluster(const Variables& variables) {
  return variables.text("CLUSTER_SPEC").find("\"cluster\"") == std::string::npos;
}

void complete_vertex(const Variables& variables, Launch& launch) {
  Hosts hosts;
  std::optional<std::size_t> own;
  std::string type;
  try {
    const auto spec = nlohmann::json::parse(variables.text("CLUSTER_SPEC"));
    spec.at("task").at("type").get_to(type);
    // The pools that train, under their present and earlier names. The others hold parameter
    // servers and evaluators.
    for (const char* name : {"workerpool0", "chief", "master", "workerpool1", "worker"}) {
      const Hosts pool = spec.at("cluster").value(name, Hosts{});
      const auto index = spec.at("task").value("index", std::size_t{0});
      if (type == name && index < pool.size()) own = hosts.size() + index;
      hosts.insert(hosts.end(), pool.begin(), pool.end());
    }
  } catch (const nlohmann::json::exception&) {
    throw Error(variables.phrase("CLUSTER_SPEC") + ", but must be JSON with a cluster and a task");
  }
  if (own) return set_node(hosts, *own, "CLUSTER_SPEC", launch);
  launch.single_node_warning = fmt::format(
      "CLUSTER_SPEC gives this node the task {}, which is none of those that train, so it runs "
      "apart from the others",
      quote(type));
}

}  // namespace cohort::detail
