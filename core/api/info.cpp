// The functions that describe the library, its backends and the running job.
#include "cohort/info.hpp"

#include <fmt/format.h>

#include <cstdio>

#include "cohort/world.hpp"
#include "group/access.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "scope/scope.hpp"

namespace cohort {

std::string version() { return detail::library_version(); }

std::string hostname() { return detail::host_name(); }

std::vector<BackendInfo> describe_backends() {
  using namespace detail;
  const Settings settings = resolve_settings({}, current_environment());
  std::vector<BackendInfo> found;
  for (const std::string& name : backend_names(settings)) {
    BackendInfo& info = found.emplace_back();
    info.name = name;
    try {
      Backend backend = find_backend(name, settings);
      info.path = backend.path;
      info.problem = probe(backend);
      info.version = backend.facts.version.text;
    } catch (const Error&) {
      info.problem = text_of(std::current_exception());
    }
  }
  return found;
}

std::vector<std::string> available_backends() {
  std::vector<std::string> names;
  for (const BackendInfo& info : describe_backends()) {
    if (info.problem.empty()) names.push_back(info.name);
  }
  return names;
}

void show_config() {
  const Communicator comm = world();
  const detail::Job& job = detail::Access::group(comm).job();
  const Device where = comm.device();
  std::string text = fmt::format(
      "cohort {}: rank {} of {}, local rank {} of {}, node {} of {}\n"
      "  backend: {} ({})\n  launcher: {}\n  host: {} ({})\n  device: {}\n",
      version(), comm.get_rank(), comm.get_world_size(), comm.get_local_rank(),
      comm.get_nproc_per_node(), comm.get_node_rank(), comm.get_nnodes(), job.backend.name,
      job.backend.facts.version.text, job.placement.launcher, hostname(), job.placement.address,
      where.kind == Device::Kind::cpu
          ? "cpu"
          : fmt::format("{}:{}", detail::DeviceRuntime::name_of_kind(job.accelerator()),
                        where.index));
  for (const auto& [name, value] : job.settings.given) {
    text += fmt::format("  {}: {}\n", name, name == "token" ? "(hidden)" : value);
  }
  std::fputs(text.c_str(), stdout);
  std::fflush(stdout);
}

std::string job_report() {
  using namespace detail;
  const std::shared_ptr<Scope> open = current_scope();
  if (open == nullptr) return "no scope is open in this process";
  Client& client = open->world().job().control;
  const std::uint64_t request = client.new_request();
  client.send(Inquiry{Inquiry::Reason::report, request});
  if (auto report = client.await_reply(request, deadline_in(std::chrono::seconds(2))))
    return *report;
  client.forget(request);
  if (client.failure().is_set()) return "the job has failed: " + client.failure().get().message;
  return name_ranks({client.server_rank()}) + (client.has_server_left()
                                                   ? " has left its scope"
                                                   : " is not responding (stopped or cut off)");
}

}  // namespace cohort
