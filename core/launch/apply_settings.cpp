// Lets a scope's settings, init_method among them, override what the launcher's variables say.
#include <fmt/format.h>

#include "cohort/error.hpp"
#include "launch/launch.hpp"
#include "os/address.hpp"
#include "os/text.hpp"

namespace cohort::detail {
namespace {

struct InitMethod {
  std::optional<std::string> host;
  std::optional<int> port;
  std::optional<std::string> file;
  std::optional<int> rank;
  std::optional<int> world_size;
};

[[noreturn]] void refuse_url(const std::string& url, std::string_view why) {
  throw Error(fmt::format("init_method is {}, but {}", quote(url), why));
}

// "?rank=R&world_size=N" is PyTorch's way to give a rank to a process that no launcher started.
void read_query(const std::string& url, std::string_view query, InitMethod& method) {
  for (const std::string& pair : split(query, '&')) {
    const std::string value = pair.substr(pair.find('=') + 1);
    if (pair.starts_with("rank=")) {
      method.rank = parse_bounded("init_method's rank", value, 0, rank_limit - 1);
    } else if (pair.starts_with("world_size=")) {
      method.world_size = parse_bounded("init_method's world_size", value, 1, rank_limit);
    } else {
      refuse_url(url, "only rank and world_size may follow the question mark");
    }
  }
  if (!method.rank || !method.world_size || *method.rank >= *method.world_size) {
    refuse_url(url, "it must give both rank and world_size, the first below the second");
  }
}

InitMethod parse_init_method(const std::string& url) {
  InitMethod method;
  const auto question = url.find('?');
  if (question != std::string::npos) read_query(url, url.substr(question + 1), method);
  std::string base = url.substr(0, question);
  base.replace(0, base.find(':'), lowercase(base.substr(0, base.find(':'))));
  if (base.starts_with("file://")) {
    method.file = base.substr(std::string_view("file://").size());
    if (!method.file->starts_with('/') || method.file->ends_with('/')) {
      refuse_url(url, "it must name a file by its absolute path, as in file:///shared/job");
    }
  } else if (base.starts_with("tcp://")) {
    const HostAndPort master = parse_address("init_method", base);
    if (master.port.value_or(0) == 0) {
      refuse_url(url, "it must be tcp://HOST:PORT, with an IPv6 address in brackets");
    }
    method.host = master.host;
    method.port = master.port;
  } else if (base != "env://") {
    refuse_url(url, "it must be env://, tcp://HOST:PORT or file:///PATH");
  }
  return method;
}

// Makes a rank of a process that no launcher has made one rank of several.
Launch with_rank(const Launch& alone, int rank, int world_size, const char* reason) {
  Launch launch;
  launch.launcher = "env";
  launch.reason = reason;
  launch.rank = rank;
  launch.world_size = world_size;
  launch.is_in_cluster = alone.is_in_cluster;
  if (alone.launcher == "none" || alone.launcher == "env" || alone.join_error) {
    launch.bad_master_addr = alone.bad_master_addr;
    launch.bad_master_port = alone.bad_master_port;
    launch.master_addr = alone.master_addr;
    launch.master_port = alone.master_port;
    launch.port_is_chosen = alone.port_is_chosen;
  }
  return launch;
}

}  // namespace

Launch launch_with_given_rank(int rank, int world_size) {
  if (world_size < 1 || world_size > rank_limit || rank < 0 || rank >= world_size) {
    throw Error(
        fmt::format("there is no rank {} of {}: a job has 1 to {} ranks, which are numbered from 0",
                    rank, world_size, rank_limit));
  }
  Launch found;
  try {
    found = current_launch();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): none of the variables is needed.
  }
  Launch launch = with_rank({}, rank, world_size, "the application gives the rank");
  launch.is_rank_given = true;
  const bool fits =
      found.knows_size ? found.world_size == world_size && !found.join_error : found.rank == rank;
  if (!fits || found.launcher == "none") return launch;
  launch.launcher = found.launcher;
  launch.reason = found.reason;
  launch.local_rank = found.local_rank;
  launch.node_rank = found.node_rank;
  launch.one_node = found.one_node;
  launch.starts_mpi = found.starts_mpi;
  return launch;
}

void check_master(const Launch& launch) {
  if (launch.bad_master_addr && !launch.one_node) throw Error(*launch.bad_master_addr);
  if (launch.bad_master_port) throw Error(*launch.bad_master_port);
}

Launch apply_settings(Launch launch, const Settings& settings) {
  const std::string url = settings.init_method.value_or("env://");
  const InitMethod method = parse_init_method(url);
  // The user's settings also override a service that starts one process on each node.
  const bool lacks_rank = launch.world_size == 1 || launch.join_error || launch.is_per_node;
  if (method.rank && lacks_rank) {
    launch = with_rank(launch, *method.rank, *method.world_size, "init_method gives the rank");
  } else if (method.rank &&
             (method.rank != launch.rank || method.world_size != launch.world_size)) {
    refuse_url(url,
               fmt::format("the launcher made this rank {} of {}", launch.rank, launch.world_size));
  } else if (settings.nnodes == 1 && launch.is_per_node && launch.world_size > 1) {
    launch = with_rank(launch, 0, 1, "nnodes is 1");
  } else if (settings.nnodes.value_or(1) > 1 && lacks_rank &&
             (settings.node_rank || launch.world_size == 1)) {
    if (!settings.node_rank) {
      throw Error(fmt::format("nnodes is {}, so node_rank must be set too", *settings.nnodes));
    }
    launch =
        with_rank(launch, *settings.node_rank, *settings.nnodes, "nnodes and node_rank are set");
    launch.local_rank = 0;
    launch.local_size = 1;
    launch.node_rank = settings.node_rank;
    launch.nnodes = settings.nnodes;
  }

  if (method.host && (settings.master_addr.value_or(*method.host) != method.host ||
                      settings.master_port.value_or(*method.port) != method.port)) {
    refuse_url(url, "master_addr or master_port says otherwise; give one or the other");
  }
  if (const auto& host = method.host ? method.host : settings.master_addr) {
    launch.master_addr = host;
    launch.bad_master_addr.reset();
  }
  if (const auto port = method.port ? method.port : settings.master_port) {
    // A program may well name the very port on which it has told torchrun to serve.
    launch.agent_holds_port = launch.agent_holds_port && port == launch.master_port;
    launch.port_is_chosen = !launch.agent_holds_port;
    launch.master_port = port;
    launch.bad_master_port.reset();
  }
  launch.rendezvous_file = method.file;
  // With only RANK and WORLD_SIZE and no file, the master's address is the only way to rank 0.
  if (launch.launcher == "env" && launch.world_size > 1 && !method.file) check_master(launch);
  return launch;
}

}  // namespace cohort::detail
