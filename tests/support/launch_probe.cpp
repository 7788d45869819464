// The program that the launch tests start:
//
//     launch_probe BACKEND[,BACKEND...] [SETTING=VALUE...]
//
// It opens one scope for each backend in turn, and prints one line for each on every rank. Beside
// cohort's settings it takes these:
//
//     fail_once=FILE   the last rank throws if FILE does not exist, and makes it
//     hold=FILE        each rank prints "holding", and waits until FILE exists
//     sockets=1        each rank also prints the addresses of its network sockets
#include <fcntl.h>
#include <fmt/format.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cstdio>
#include <set>
#include <thread>

#include "cohort/cohort.hpp"
#include "os/socket.hpp"
#include "os/text.hpp"

namespace {

using namespace cohort;

void say(const std::string& line) {
  std::fputs((line + '\n').c_str(), stdout);
  std::fflush(stdout);
}

void show_sockets() {
  std::set<std::string> lines;
  for (int fd = 3; fd < 256; ++fd) {
    const auto option = [fd](int name) {
      int value = 0;
      socklen_t size = sizeof value;
      ::getsockopt(fd, SOL_SOCKET, name, &value, &size);
      return value;
    };
    if (option(SO_DOMAIN) != AF_INET && option(SO_DOMAIN) != AF_INET6) continue;
    lines.insert(fmt::format("socket of rank {} {} {};", get_rank(),
                             option(SO_ACCEPTCONN) != 0 ? "listens on" : "talks from",
                             detail::local_endpoint(fd).host));
  }
  for (const std::string& line : lines) say(line);
}

void work(int local_rank, const std::map<std::string, std::string>& extras) {
  if (extras.contains("fail_once") && get_rank() == get_world_size() - 1 &&
      detail::Fd(::open(extras.at("fail_once").c_str(), O_CREAT | O_EXCL | O_WRONLY, 0600))) {
    throw std::runtime_error("the first attempt fails");
  }
  if (extras.contains("hold")) {
    say("holding");
    while (::access(extras.at("hold").c_str(), F_OK) != 0) {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
    }
  }
  // Long enough to take each backend's path for bulk data.
  std::vector<int> numbers(10'000, get_rank() + 1);
  all_reduce(numbers);
  if (extras.contains("sockets")) show_sockets();
  say(fmt::format("backend={} rank={}/{} local={}/{} node={}/{} sum={};", backend(), get_rank(),
                  get_world_size(), local_rank, get_nproc_per_node(), get_node_rank(), get_nnodes(),
                  numbers.back()));
}

}  // namespace

int main(int argc, char** argv) {
  if (argc < 2) return 2;
  Options options;
  std::map<std::string, std::string> extras;
  for (const std::string word : std::span(argv + 2, argv + argc)) {
    const std::string name = word.substr(0, word.find('='));
    const bool own = name == "fail_once" || name == "hold" || name == "sockets";
    (own ? extras : options.settings)[name] = word.substr(name.size() + 1);
  }
  options.settings.emplace("timeout", "40");
  try {
    for (const std::string& name : detail::split(argv[1], ',')) {
      Parallel(name, options).run(work, extras);
    }
  } catch (const std::exception& error) {
    say(fmt::format("probe failed: {}", error.what()));
    return 1;
  }
}
