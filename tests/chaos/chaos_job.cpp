// chaos_job BACKEND FAULT VICTIM MOMENT: a short job of mixed calls whose results are all verified.
// "kill" and "stop" strike MOMENT microseconds after the victim's process starts, wherever it is by
// then, and "absent" at that start. The other faults strike before step MOMENT. With HELPERS set,
// each rank forks children as a data loader does.
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <thread>
#include <utility>

#include "cohort/cohort.hpp"
#include "support/outcome.hpp"

namespace {

using namespace std::chrono_literals;
using cohort::test::microseconds_now;
using cohort::test::say;

constexpr int steps = 24;

std::string fault;
int victim = 0;
long moment = 0;

void arm() {
  if (fault == "absent") ::_exit(0);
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

// One child fails and is reaped, and the other would outlive the job.
void fork_helpers() {
  const pid_t thrower = ::fork();
  if (thrower == 0) {
    try {
      cohort::barrier();
    } catch (const cohort::Error&) {
      ::_exit(1);
    }
    say("WRONG: a child made a call");
    ::_exit(0);
  }
  ::waitpid(thrower, nullptr, 0);
  if (::fork() != 0) return;
  ::setsid();
  std::this_thread::sleep_for(1h);
  ::_exit(0);
}

// The victim waits in one group, and the others in another.
void cross_groups(bool is_victim) {
  const cohort::Communicator first = *cohort::world().split(0);
  const cohort::Communicator second = *cohort::world().split(0);
  std::jthread rescuer;
  if (is_victim && fault == "rescue") {
    rescuer = std::jthread([&] { std::this_thread::sleep_for(3500ms), first.barrier(); });
  }
  if (!is_victim) first.barrier();
  second.barrier();
}

void exhaust_descriptors(bool is_victim) {
  const rlimit few{48, 48};
  if (is_victim && ::setrlimit(RLIMIT_NOFILE, &few) != 0) std::abort();
  while (is_victim && ::dup(STDOUT_FILENO) >= 0) {
  }
  cohort::world().split(0)->barrier();
}

// False if the rank should return.
bool strike(bool is_victim) {
  if (fault == "cross" || fault == "rescue") cross_groups(is_victim);
  if (fault == "limit") exhaust_descriptors(is_victim);
  if (fault == "stop_all") std::raise(SIGSTOP);
  if (fault == "full") std::puts("a result");
  if (fault == "cut") say("is ready");
  if (fault == "unseen") {
    static std::array<long, 2> data{};
    const cohort::Work dropped = cohort::all_reduce_async({data.data(), is_victim ? 1U : 2U});
    return false;
  }
  if (!is_victim) return true;
  if (fault == "throw" || fault == "exit" || fault == "leave" || fault == "mismatch") {
    say("fault at " + std::to_string(microseconds_now()));
  }
  if (fault == "throw") throw std::runtime_error("chaos");
  if (fault == "exit") std::exit(3);
  return fault != "leave";
}

void work(int /*local_rank*/) {
  const bool is_victim = cohort::get_rank() == victim;
  const std::string who = "worker" + std::to_string(cohort::get_rank());
  if (std::getenv("HELPERS") != nullptr) fork_helpers();
  try {
    for (int step = 0; step < steps || fault == "cut"; ++step) {
      if (step == moment && !strike(is_victim)) return;
      take_step(step, is_victim && step == moment && fault == "mismatch" ? 1 : 0);
    }
  } catch (const cohort::Error& error) {
    cohort::test::say_caught(who, error);
    throw;
  }
  if (is_victim && fault == "outstay") std::this_thread::sleep_for(1h);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 5) return 2;
  fault = argv[2];
  victim = std::stoi(argv[3]);
  moment = std::stol(argv[4]);
  arm_the_victim();
  try {
    cohort::Parallel parallel(argv[1]);
    fault == "unseen" ? work(0) : parallel.run(work);
    return 0;
  } catch (const cohort::Error& error) {
    cohort::test::say_caught("main", error);
  } catch (const std::runtime_error&) {
    say("main caught its own");
  }
  return 1;
}
