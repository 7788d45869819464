// chaos_job BACKEND FAULT VICTIM MOMENT: a short job of mixed calls whose results are all verified.
// "kill" and "stop" strike MOMENT microseconds after the victim's process starts, wherever it is by
// then. The other faults strike before step MOMENT.
#include <pthread.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <utility>

#include "cohort/cohort.hpp"
#include "faults/outcome.hpp"

namespace {

using cohort::test::microseconds_now;
using cohort::test::say;

constexpr int steps = 24;

std::string fault;
int victim = 0;
long moment = 0;

void arm() {
  if (fault != "kill" && fault != "stop") return;
  say("fault at " + std::to_string(microseconds_now() + moment));
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = fault == "kill" ? SIGKILL : SIGSTOP;
  timer_t timer{};
  const itimerspec when{{}, {moment / 1'000'000, (moment % 1'000'000 * 1000) + 1}};
  if (::timer_create(CLOCK_MONOTONIC, &event, &timer) != 0) std::abort();
  ::timer_settime(timer, 0, &when, nullptr);
}

// A spawned worker's life begins with the fork, long before its function is called.
void arm_the_victim() {
  for (const char* variable : {"RANK", "OMPI_COMM_WORLD_RANK"}) {
    const char* rank = std::getenv(variable);
    if (rank != nullptr) return std::stoi(rank) == victim ? arm() : void();
  }
  static int forks = 0;
  ::pthread_atfork(
      nullptr, [] { ++forks; },
      [] {
        if (std::exchange(forks, -1000) == victim) arm();
      });
}

void verify(const std::vector<long>& data, long expected, int step) {
  if (std::all_of(data.begin(), data.end(), [&](long x) { return x == expected; })) return;
  say("WRONG value at step " + std::to_string(step));
}

void take_step(int step, std::size_t extra) {
  const long rank = cohort::get_rank();
  const long size = cohort::get_world_size();
  const std::size_t count = std::array{1, 300, 70'000}[step % 3];
  std::vector<long> data(count + extra, rank + step);
  const long sum = (size * (size - 1) / 2) + (size * step);
  if (step % 4 == 0) {
    cohort::all_reduce(data);
    verify(data, sum, step);
  } else if (step % 4 == 1) {
    cohort::broadcast_async(data, static_cast<int>(step % size)).wait();
    verify(data, (step % size) + step, step);
  } else if (step % 4 == 2) {
    std::vector<long> received(count);
    const long before = (rank + size - 1) % size;
    cohort::send_recv(data, static_cast<int>((rank + 1) % size), received,
                      static_cast<int>(before));
    verify(received, before + step, step);
  } else {
    (step % 8 == 3 ? *cohort::world().split(0, static_cast<int>(-rank)) : cohort::world())
        .all_reduce(data);
    verify(data, sum, step);
  }
}

void work(int /*local_rank*/) {
  for (int step = 0; step < steps; ++step) {
    const bool strikes =
        cohort::get_rank() == victim && step == moment && fault != "kill" && fault != "stop";
    if (strikes) say("fault at " + std::to_string(microseconds_now()));
    if (strikes && fault == "throw") throw std::runtime_error("chaos");
    if (strikes && fault == "exit") std::exit(3);
    if (strikes && fault == "leave") return;
    try {
      take_step(step, strikes && fault == "mismatch" ? 1 : 0);
    } catch (const cohort::Error& error) {
      cohort::test::say_caught("worker", error);
      throw;
    }
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  fault = argv[2];
  victim = std::stoi(argv[3]);
  moment = std::stol(argv[4]);
  arm_the_victim();
  try {
    cohort::spawn(argv[1], work);
    return 0;
  } catch (const cohort::Error& error) {
    cohort::test::say_caught("main", error);
  } catch (const std::runtime_error&) {
    say("main caught its own");
  }
  return 1;
}
