#include "run/plan.hpp"

#include <fmt/format.h>

#include "backends/cuda/gpu_count.hpp"
#include "cohort/error.hpp"
#include "launch/interfaces.hpp"
#include "launch/launchers.hpp"
#include "os/address.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "run/node_rendezvous.hpp"

namespace cohort::cli {
namespace {

using namespace detail;

constexpr int most_per_node = 1024;
constexpr int default_c10d_port = 29400;

// --rdzv-conf: KEY=VALUE,KEY=VALUE
Environment rendezvous_options(const Flags& flags) {
  Environment options;
  const auto given = flags.get("rdzv-conf");
  for (const std::string& pair : split(flags.text("rdzv-conf"), ',')) {
    const auto equals = pair.find('=');
    if (equals == pair.npos) throw Error(given.value().phrase() + ", but must be KEY=VALUE pairs");
    options[cleaned(pair.substr(0, equals))] = pair.substr(equals + 1);
  }
  if (lookup(options, "store_type").value_or("tcp") != "tcp") {
    throw Error(given.value().phrase() +
                ", but nodes meet over TCP only; to meet through a file, give each its --node-rank "
                "and set COHORT_INIT_METHOD=file:///PATH");
  }
  return options;
}

int count_devices(const Flags::Value& value) {
  const std::string kind = lowercase(value.text);
  if (kind != "auto" && kind != "cpu" && kind != "gpu") {
    throw Error(fmt::format("{}, but must be a whole number from 1 to {}, auto, cpu or gpu",
                            value.phrase(), most_per_node));
  }
  const int gpus =
      kind != "cpu" && cuda::installed_gpus() != cuda::unknown_count ? cuda::visible_gpus() : 0;
  if (gpus > 0) return gpus;
  if (kind != "gpu") return std::min(static_cast<int>(allowed_cpus().size()), most_per_node);
  throw Error(value.phrase() + ", but no NVIDIA GPU is visible; give a number, or cpu");
}

// horovodrun's -H, which can be honoured if it names only this node.
void check_hosts(const Flags::Value& hosts, int nproc) {
  std::int64_t slots = 0;
  for (const std::string& entry : split(hosts.text, ',')) {
    const auto [host, count] = parse_address(hosts.source, entry);
    if (!is_loopback(host) && host != host_name()) {
      throw Error(hosts.phrase() +
                  ", but `cohort run` starts processes on this node only; run it on each node with "
                  "--nnodes, --node-rank and --master-addr, or use mpirun");
    }
    slots += count.value_or(nproc);
  }
  if (slots < nproc)
    throw Error(fmt::format("{}, too few slots for {} processes", hosts.phrase(), nproc));
}

class Planner {
 public:
  Planner(const Flags& flags, const Settings& settings, const Environment& environment)
      : flags_(flags), settings_(settings), environment_(environment) {}

  NodePlan make(int former_size) {
    look_around();
    plan_.nnodes = count_nodes();
    plan_.nproc_per_node = count_processes();
    if (plan_.nnodes > rank_limit / plan_.nproc_per_node) {
      throw Error(
          fmt::format("{} nodes of {} processes are more than the {} ranks that a job may have",
                      plan_.nnodes, plan_.nproc_per_node, rank_limit));
    }
    if (const auto hosts = flags_.get("hosts")) check_hosts(*hosts, plan_.nproc_per_node);
    if (!is_standalone_) read_addresses();
    if (plan_.nnodes == 1) {
      place_alone();
    } else if (least_nodes_) {
      return join_node_rendezvous(describe_elastic_rendezvous(former_size), plan_, settings_);
    } else if (is_dynamic_ && endpoint_ && !is_placed_by_operator()) {
      return join_node_rendezvous(describe_rendezvous(), plan_, settings_);
    } else {
      place_among_nodes();
    }
    return plan_;
  }

 private:
  void look_around() {
    const auto nodes = detect_nodes(environment_);
    try {
      outer_ = detect_launch(environment_);
    } catch (const Error&) {
      // Variables that place no process need not stop the job, since the workers get new ones.
      outer_ = nodes && nodes->world_size > 1 ? *nodes : Launch{};
      outer_.single_node_warning = text_of(std::current_exception()) +
                                   ". This job stays on one node; add --nnodes, or --standalone";
    }
    // Vertex AI sets plain variables beside its own, and those count nodes too.
    const bool agree = nodes && outer_.launcher == "env" && outer_.world_size == nodes->world_size;
    is_under_service_ = agree || (nodes && outer_.launcher == nodes->launcher);
    if (agree && !outer_.master_addr) outer_.master_addr = nodes->master_addr;
  }

  int count_nodes() {
    const auto given = flags_.get("nnodes");
    const auto standalone = flags_.get("standalone");
    is_standalone_ = flags_.is_on("standalone");
    if (is_standalone_ && (!given || (standalone.value().is_typed && !given->is_typed))) return 1;
    if (!given) return count_nodes_around();
    const NodeRange range = parse_node_range(given->source, given->text);
    if (is_standalone_ && range.least == 1) return 1;
    if (is_standalone_) {
      throw Error(fmt::format("{}, but {} means one node; leave out one of them", given->phrase(),
                              standalone.value().source));
    }
    if (range.least != range.most) least_nodes_ = range.least;
    return range.most;
  }

  int count_nodes_around() {
    if (is_under_service_ && !outer_.knows_size) throw Error(outer_.join_error.value());
    if (is_under_service_) return outer_.world_size;
    if (outer_.world_size > 1 || !outer_.knows_size) {
      const std::string count = outer_.knows_size ? std::to_string(outer_.world_size) : "N";
      settings_.log.warning(fmt::format(
          "this is process {0} of {1} under the launcher {2} ({3}), and each will run a job of its "
          "own; add --nnodes {1} to make them one job, or --standalone if they are to be separate",
          outer_.rank, count, quote(outer_.launcher), outer_.reason));
    } else if (outer_.single_node_warning) {
      settings_.log.warning(*outer_.single_node_warning);
    }
    return 1;
  }

  [[nodiscard]] int count_processes() const {
    const auto given = flags_.get("nproc-per-node");
    if (const auto total = flags_.number("num-proc", 1, rank_limit)) {
      if (least_nodes_) throw Error("an elastic job has no fixed -np; give --nproc-per-node");
      if (given && given->is_typed) throw Error("give -np or --nproc-per-node, not both");
      if (*total % plan_.nnodes != 0 || *total / plan_.nnodes > most_per_node) {
        throw Error(fmt::format("-np is {}, but must be {} node(s) times a number from 1 to {}",
                                *total, plan_.nnodes, most_per_node));
      }
      return *total / plan_.nnodes;
    }
    if (!given) return 1;
    const bool is_word = given->text.find_first_not_of("+-0123456789") != std::string::npos;
    return is_word ? count_devices(*given)
                   : parse_bounded(given->source, given->text, 1, most_per_node);
  }

  void read_addresses() {
    const std::string backend = lowercase(flags_.text("rdzv-backend", "static"));
    is_dynamic_ = backend != "static";
    if (is_dynamic_ && backend != "c10d" && !is_placed_by_operator()) {
      throw Error(flags_.get("rdzv-backend").value().phrase() +
                  ", but must be static or c10d; use c10d, which needs no server, with "
                  "--rdzv-endpoint naming one of the job's nodes");
    }
    plan_.job_id = flags_.text("rdzv-id");
    if (const auto given = flags_.get("master-addr")) {
      std::tie(address_, port_) = read_address(*given);
    }
    if (const auto port = flags_.number("master-port", plan_.nnodes == 1 ? 0 : 1, 65535)) {
      if (port_.value_or(*port) != port)
        throw Error("master_addr and master_port give different ports");
      port_ = port;
    }
    const auto given = flags_.get("rdzv-endpoint");
    if (!given) return;
    const auto [host, port] = read_address(*given);
    endpoint_ = Endpoint{host, port.value_or(default_c10d_port)};
    if (is_dynamic_) return;
    address_ = host;
    if (port) port_ = port;
  }

  [[nodiscard]] std::pair<std::string, std::optional<int>> read_address(
      const Flags::Value& value) const {
    const auto [host, port] = parse_address(value.source, value.text);
    if (port == 0 && plan_.nnodes > 1) {
      throw Error(value.phrase() + ", but the other nodes cannot guess a port; name one");
    }
    return {host, port};
  }

  void place_alone() {
    // An operator's PET_NODE_RANK says nothing about a job that was told to stay on one node.
    const auto given = flags_.get("node-rank");
    if (given && !given->source.starts_with("PET_") && !is_dynamic_ && !is_standalone_) {
      static_cast<void>(read_node_rank());
    }
    plan_.master_addr = address_.value_or("127.0.0.1");
    // cohort's own ranks meet on a private socket. The port is for a PyTorch script, and is free
    // again by the time that starts.
    const Fd trial = listen_on({"127.0.0.1", is_dynamic_ ? 0 : port_.value_or(0)});
    plan_.master_port = local_endpoint(trial.get()).port;
    if (plan_.job_id.empty()) plan_.job_id = random_token();
  }

  [[nodiscard]] std::optional<int> read_node_rank() const {
    const auto node_rank = flags_.number("node-rank", 0, rank_limit - 1);
    if (node_rank >= plan_.nnodes) {
      throw Error(fmt::format("{} is {}, but must be below nnodes, which is {}",
                              flags_.get("node-rank").value().source, node_rank.value(),
                              plan_.nnodes));
    }
    return node_rank;
  }

  // torchrun ignores --node-rank unless its backend is static, so scripts have it wrong. The one in
  // an operator's variables can be trusted, and makes a rendezvous needless.
  [[nodiscard]] bool is_placed_by_operator() const {
    const auto node_rank = flags_.get("node-rank");
    return node_rank && !node_rank->is_typed && flags_.get("master-addr");
  }

  [[nodiscard]] NodeRendezvous describe_rendezvous() const {
    const auto address = flags_.get("local-addr");
    return {.endpoint = endpoint_.value(),
            .is_server = parse_switch(lookup(rendezvous_options(flags_), "is_host").value_or("")),
            .wanted_node_rank = flags_.number("node-rank", 0, rank_limit - 1),
            .own_address = address ? parse_address(address->source, address->text).host : "",
            .master_port = port_.value_or(0),
            .least_nodes = least_nodes_};
  }

  // The nodes of an elastic job always meet, if need be at the master's address.
  [[nodiscard]] NodeRendezvous describe_elastic_rendezvous(int former_size) {
    if (!is_dynamic_ || !endpoint_) {
      Launch master = outer_;
      if (!master.master_addr) read_master(Variables(environment_), master);
      if (!address_ && !master.master_addr) {
        throw Error(flags_.get("nnodes").value().phrase() +
                    ", so the nodes need a place to meet; give --rdzv-endpoint or --master-addr");
      }
      endpoint_ = {address_.value_or(master.master_addr.value_or("")),
                   port_.value_or(master.master_port.value_or(default_master_port))};
    }
    // The job's ranks go on listening at the endpoint, so a script's own master needs another port.
    if (port_ == endpoint_->port) port_.reset();
    NodeRendezvous rendezvous = describe_rendezvous();
    rendezvous.former_size = former_size;
    if (const auto time = lookup(rendezvous_options(flags_), "last_call_timeout"))
      rendezvous.last_call =
          *time == "0" ? Seconds(0) : parse_time("--rdzv-conf's last_call_timeout", *time);
    return rendezvous;
  }

  // A launcher that started one `cohort run` on each node knows what the flags leave out.
  void place_among_nodes() {
    auto node_rank = read_node_rank();
    Launch master;
    read_master(Variables(environment_), master);
    const bool is_complete = node_rank && (address_ || master.master_addr);
    if (!is_complete &&
        (outer_.knows_size ? outer_.world_size == plan_.nnodes : outer_.starts_mpi)) {
      if (!node_rank) node_rank = outer_.is_per_node ? outer_.node_rank : outer_.rank;
      if (plan_.job_id.empty()) plan_.job_id = outer_.job_id;
      master = outer_;
      if (!master.master_addr && is_under_service_ && node_rank == 0) {
        master.master_addr = address_toward(host_name()) ? host_name() : "0.0.0.0";
      }
    }
    if (!address_ && master.bad_master_addr) throw Error(*master.bad_master_addr);
    if (!port_ && master.bad_master_port) throw Error(*master.bad_master_port);
    if (!address_) address_ = master.master_addr;
    if (!node_rank || node_rank >= plan_.nnodes || (!address_ && !settings_.init_method)) {
      throw Error(fmt::format(
          "--nnodes is {}, so {} must be given too, or --rdzv-backend c10d with --rdzv-endpoint",
          plan_.nnodes, node_rank && !address_ ? "--master-addr" : "--node-rank"));
    }
    plan_.node_rank = *node_rank;
    plan_.master_addr = address_.value_or("");
    plan_.master_port = port_.value_or(master.master_port.value_or(default_master_port));
  }

  const Flags& flags_;
  const Settings& settings_;
  const Environment& environment_;
  Launch outer_;
  bool is_under_service_ = false;  ///< `outer_` counts the nodes of a cloud's job.
  bool is_standalone_ = false;
  bool is_dynamic_ = false;
  std::optional<int> least_nodes_;  ///< Only for an elastic job.
  std::optional<std::string> address_;
  std::optional<int> port_;
  std::optional<Endpoint> endpoint_;
  NodePlan plan_;
};

}  // namespace

Settings read_settings(const Flags& flags, const Environment& environment) {
  Environment variables = flags.variables();
  const Environment options = rendezvous_options(flags);
  for (const char* key : {"join_timeout", "timeout"}) {
    if (const auto time = lookup(options, key)) variables.emplace("COHORT_STARTUP_TIMEOUT", *time);
  }
  variables.insert(environment.begin(), environment.end());
  for (const char* name : Flags::place_settings) variables.erase(variable_of(name));
  return resolve_settings({}, variables);
}

NodePlan make_plan(const Flags& flags, const Settings& settings, const Environment& environment,
                   int former_size) {
  return Planner(flags, settings, environment).make(former_size);
}

}  // namespace cohort::cli
