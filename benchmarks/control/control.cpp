// How the control plane's server grows with the job:
//
//     bench_control [CLIENTS...]
//
// The server has a process to itself. Its clients connect over loopback TCP, eight to a node, and
// do what ranks do: join, put an address in the store, read a neighbour's, report once, and leave.
#include <fmt/format.h>
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <ctime>
#include <fstream>

#include "cohort/error.hpp"
#include "control/handshake.hpp"
#include "control/messages.hpp"
#include "control/server.hpp"
#include "os/frames.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "settings/settings.hpp"

namespace {

using namespace cohort::detail;

constexpr int repeats = 15;
constexpr const char* token = "benchmark";

struct Cost {
  double wall_ms = 0;
  double cpu_ms = 0;
  double memory_kib = 0;
};

Deadline soon() { return deadline_in(std::chrono::seconds(60)); }

double cpu_ms() { return 1e3 * static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

// Resident heap and stack. The kernel's socket buffers are not in it.
double memory_kib() {
  std::ifstream file("/proc/self/smaps_rollup");
  double kib = 0;
  for (std::string word; file >> word;) {
    if (word == "Anonymous:") file >> kib;
  }
  return kib;
}

void send(const Fd& fd, const Message& message) {
  if (!send_frame(fd.get(), encode_message(message), soon())) {
    throw cohort::Error("the server has gone");
  }
}

template <class T>
T receive(const Fd& fd) {
  const auto frame = receive_frame(fd.get(), frame_limit, soon());
  return std::get<T>(decode_message(frame.value()).value());
}

// Answers each byte on `link` with what it has used so far.
[[noreturn]] void serve(Fd listener, int clients, const Fd& link) {
  const Server server(std::move(listener), {.world_size = clients, .token = token},
                      [](const Failure& failure) { fmt::print(stderr, "{}\n", failure.message); });
  for (char request = 0; ::read(link.get(), &request, 1) == 1;) {
    const double cpu = cpu_ms();
    const Cost used{0, cpu, memory_kib()};
    send_all(link.get(), {reinterpret_cast<const char*>(&used), sizeof used}, soon());
  }
  ::_exit(0);
}

// Returns the connections, still open.
std::vector<Fd> run_job(const Endpoint& server, int clients) {
  const auto key = [&](int rank) { return fmt::format("{}/address/{}", world_id, rank % clients); };
  const std::string address(128, 'a');
  std::vector<Fd> ranks(clients);
  for (int rank = 0; rank < clients; ++rank) {
    std::string reason;
    ranks[rank] = try_connect(server, soon(), reason);
    if (!ranks[rank]) throw cohort::Error("cannot connect: " + reason);
    const auto await_input = [&] { return wait_for(ranks[rank].get(), POLLIN, soon()) != 0; };
    if (call_with_token(ranks[rank].get(), token, {}, await_input).state() !=
        Handshake::State::proven)
      throw cohort::Error("the server has refused the token");
    send(ranks[rank], Hello{.rank = rank,
                            .world_size = clients,
                            .hostname = fmt::format("node{}", rank / 8),
                            .cpus = {0, 1, 2, 3, 4, 5, 6, 7}});
  }
  for (int rank = 0; rank < clients; ++rank) {
    receive<Admitted>(ranks[rank]);
    receive<Welcome>(ranks[rank]);
    send(ranks[rank], Set{key(rank), address});
    send(ranks[rank], Get{1, key(rank + 1)});
  }
  const History history{std::string(world_id),
                        {8, PastCall{1, "all_reduce", "1000 float32 (sum)", "train.cpp:40"}}};
  for (const Fd& rank : ranks) {
    if (receive<Reply>(rank).value != address) throw cohort::Error("the store lost a value");
    send(rank, Status{.changed = {history}});
    send(rank, Close{.request = 2, .group = std::string(world_id), .size = clients});
  }
  for (const Fd& rank : ranks) receive<Reply>(rank);
  return ranks;
}

Cost measure(int clients) {
  Fd listener = listen_on({"127.0.0.1", 0});
  const Endpoint endpoint = local_endpoint(listener.get());
  auto [ours, theirs] = socket_pair();
  const pid_t child = ::fork();
  if (child < 0) throw_errno("fork");
  if (child == 0) {
    ours.reset();
    serve(std::move(listener), clients, theirs);
  }
  listener.reset();
  const auto ask = [link = ours.get()] {
    Cost used;
    if (!send_all(link, "?", soon()) || !receive_all(link, &used, sizeof used, soon())) {
      throw cohort::Error("the server has gone");
    }
    return used;
  };
  const Cost before = ask();
  const auto start = Clock::now();
  const std::vector<Fd> ranks = run_job(endpoint, clients);
  const cohort::Seconds wall = Clock::now() - start;
  const Cost after = ask();
  ours.reset();
  ::waitpid(child, nullptr, 0);
  return {1e3 * wall.count(), after.cpu_ms - before.cpu_ms, after.memory_kib - before.memory_kib};
}

double median(std::vector<Cost> costs, double Cost::* field) {
  std::sort(costs.begin(), costs.end(),
            [&](const Cost& a, const Cost& b) { return a.*field < b.*field; });
  return costs[costs.size() / 2].*field;
}

}  // namespace

int main(int argc, char** argv) try {
  std::vector<std::string> sizes(argv + 1, argv + argc);
  if (sizes.empty()) sizes = {"100", "250", "500", "750", "1000"};
  fmt::print(
      "| Clients | Wall, ms | Server CPU, ms | per client, us | Server memory, KiB "
      "| per client, KiB |\n| --: | --: | --: | --: | --: | --: |\n");
  for (const std::string& size : sizes) {
    const int clients = parse_bounded("the number of clients", size, 1, rank_limit);
    reserve_descriptors(clients);
    std::vector<Cost> costs(repeats);
    for (Cost& cost : costs) cost = measure(clients);
    const double cpu = median(costs, &Cost::cpu_ms);
    const double memory = median(costs, &Cost::memory_kib);
    fmt::print("| {} | {:.1f} | {:.1f} | {:.0f} | {:.0f} | {:.1f} |\n", clients,
               median(costs, &Cost::wall_ms), cpu, 1e3 * cpu / clients, memory, memory / clients);
  }
} catch (const std::exception& error) {
  fmt::print(stderr, "{}\n", error.what());
  return 1;
}
