// Lays a scope's own settings over what the launcher said.
#include <fmt/format.h>

#include "cohort/error.hpp"
#include "launch/launch.hpp"
#include "util/text.hpp"

namespace cohort::detail {
namespace {

struct InitMethod {
  std::optional<std::string> host;
  std::optional<int> port;
  std::optional<std::string> file;
  std::optional<int> rank;
  std::optional<int> world_size;
};

[[noreturn]] void refuse(const std::string& url, std::string_view why) {
  throw Error(fmt::format("init_method is {}, but {}", quote(url), why));
}

std::string without_brackets(const std::string& host) {
  const bool bracketed = host.size() > 2 && host.front() == '[' && host.back() == ']';
  return bracketed ? host.substr(1, host.size() - 2) : host;
}

// PyTorch's way to give the place of a process that no launcher started.
void read_query(const std::string& url, std::string_view query, InitMethod& method) {
  for (const std::string& pair : split(query, '&')) {
    const std::string value = pair.substr(pair.find('=') + 1);
    if (pair.starts_with("rank=")) {
      method.rank = parse_bounded("init_method's rank", value, 0, rank_limit - 1);
    } else if (pair.starts_with("world_size=")) {
      method.world_size = parse_bounded("init_method's world_size", value, 1, rank_limit);
    } else {
      refuse(url, "only rank and world_size may follow the question mark");
    }
  }
  if (!method.rank || !method.world_size || *method.rank >= *method.world_size) {
    refuse(url, "it must give both rank and world_size, the first below the second");
  }
}

InitMethod parse_init_method(const std::string& url) {
  InitMethod method;
  const auto question = url.find('?');
  if (question != std::string::npos) read_query(url, url.substr(question + 1), method);
  const std::string base = url.substr(0, question);
  if (base.starts_with("file://")) {
    method.file = base.substr(std::string_view("file://").size());
    if (!method.file->starts_with('/') || method.file->ends_with('/')) {
      refuse(url, "it must name a file by its absolute path, as in file:///shared/job");
    }
  } else if (base.starts_with("tcp://")) {
    const std::string place = base.substr(std::string_view("tcp://").size());
    const auto colon = place.rfind(':');
    const std::string host = place.substr(0, colon);
    method.host = without_brackets(host);
    const bool bare_ipv6 = *method.host == host && host.find_first_of(":[]") != std::string::npos;
    if (colon == std::string::npos || host.empty() || bare_ipv6) {
      refuse(url, "it must be tcp://HOST:PORT, with an IPv6 address in brackets");
    }
    method.port = parse_bounded("init_method's port", place.substr(colon + 1), 1, 65535);
  } else if (base != "env://") {
    refuse(url, "it must be env://, tcp://HOST:PORT or file:///PATH");
  }
  return method;
}

// Makes a process that is alone, as far as any launcher knows, one rank of several.
Launch placed(const Launch& alone, int rank, int world_size, const char* reason) {
  Launch launch;
  launch.launcher = "env";
  launch.reason = reason;
  launch.rank = rank;
  launch.world_size = world_size;
  if (alone.launcher == "none" || alone.launcher == "env") {
    launch.master_addr = alone.master_addr;
    launch.master_port = alone.master_port;
    launch.port_is_chosen = alone.port_is_chosen;
  }
  return launch;
}

}  // namespace

Launch apply_settings(Launch launch, const Settings& settings) {
  const std::string url = settings.init_method.value_or("env://");
  const InitMethod method = parse_init_method(url);
  if (method.rank && launch.world_size == 1) {
    launch = placed(launch, *method.rank, *method.world_size, "init_method gives the rank");
  } else if (method.rank &&
             (method.rank != launch.rank || method.world_size != launch.world_size)) {
    refuse(url,
           fmt::format("the launcher made this rank {} of {}", launch.rank, launch.world_size));
  } else if (settings.nnodes.value_or(1) > 1 && launch.world_size == 1) {
    if (!settings.node_rank) {
      throw Error(fmt::format("nnodes is {}, so node_rank must be set too", *settings.nnodes));
    }
    launch = placed(launch, *settings.node_rank, *settings.nnodes, "nnodes and node_rank are set");
    launch.local_rank = 0;
    launch.local_size = 1;
    launch.node_rank = settings.node_rank;
    launch.nnodes = settings.nnodes;
  }

  if (method.host &&
      (without_brackets(settings.master_addr.value_or(*method.host)) != method.host ||
       settings.master_port.value_or(*method.port) != method.port)) {
    refuse(url, "master_addr or master_port says otherwise; give one or the other");
  }
  if (const auto& host = method.host ? method.host : settings.master_addr) {
    launch.master_addr = host;
  }
  if (launch.master_addr) launch.master_addr = without_brackets(*launch.master_addr);
  if (const auto port = method.port ? method.port : settings.master_port) {
    // A program may well name the very port on which it has told torchrun to serve.
    launch.agent_holds_port = launch.agent_holds_port && port == launch.master_port;
    launch.port_is_chosen = !launch.agent_holds_port;
    launch.master_port = port;
  }
  launch.meeting_file = method.file;
  return launch;
}

}  // namespace cohort::detail
