// status_job BACKEND SCENARIO: a job that fails outside Parallel::run, and whose main returns 0.
#include <pthread.h>
#include <sys/socket.h>

#include <cstdlib>
#include <thread>

#include "cohort/cohort.hpp"
#include "support/outcome.hpp"

namespace {

using namespace std::chrono_literals;
using cohort::test::say;

// It is destroyed after cohort's exit handler has run.
const struct Farewell {
  ~Farewell() { say("destructors ran"); }
} farewell;

std::array<float, 2> data{};
bool lags = false;

// Rank 1 passes one element less.
cohort::Buffer uneven() { return {data.data(), cohort::get_rank() == 1 ? 1U : 2U}; }

void fail(const std::string& scenario) {
  if (scenario == "unreceived") {
    if (cohort::get_rank() == 0) cohort::send(data, 1);
  } else if (scenario == "never_waited" || scenario == "exit") {
    static const cohort::Work work = cohort::all_reduce_async(uneven());
    while (!work.done()) std::this_thread::sleep_for(1ms);
    if (scenario == "exit") std::exit(0);
  } else if (scenario == "named") {
    cohort::Coordinator coordinator;
    const cohort::Work dropped = coordinator.all_reduce("weight", uneven());
  } else if (scenario == "caught") {
    try {
      cohort::Work first = cohort::all_reduce_async(uneven());
      const cohort::Work dropped = cohort::world().barrier_async();
      first.wait();
    } catch (const cohort::MismatchError& error) {
      cohort::test::say_caught("worker", error);
    }
  } else if (scenario == "exit_in_call") {
    static const cohort::Work work = cohort::recv_async(data, 1 - cohort::get_rank());
    cohort::barrier();
    std::this_thread::sleep_for(200ms);
    std::exit(0);
  } else if (scenario != "only_throw") {
    const cohort::Work dropped = cohort::all_reduce_async(uneven());
  }
  if (scenario == "quick_exit_inside") std::quick_exit(0);
  if (scenario == "exit_256") std::exit(256);
  if (scenario.ends_with("throw")) throw std::logic_error("the application's own");
}

}  // namespace

// These take the place of libc's, so that a rank can lag behind at each message of its start-up.
extern "C" [[gnu::visibility("default")]] ssize_t send(int fd, const void* buf, size_t n,
                                                       int flags) {
  const ssize_t sent = ::sendto(fd, buf, n, flags, nullptr, 0);
  if (lags) std::this_thread::sleep_for(50ms);
  return sent;
}

// Gloo's messages come late. The news of a failure, which cohort's own thread reads, does not.
extern "C" [[gnu::visibility("default")]] ssize_t recv(int fd, void* buf, size_t n, int flags) {
  std::array<char, 16> thread{};
  ::pthread_getname_np(::pthread_self(), thread.data(), thread.size());
  if (lags && std::string_view(thread.data()) != "cohort-watch") std::this_thread::sleep_for(10ms);
  return ::recvfrom(fd, buf, n, flags, nullptr, nullptr);
}

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string scenario = argv[2];
  lags = scenario == "only_throw" && std::string(std::getenv("RANK")) == "1";
  if (scenario == "no_finalize") {
    cohort::initialize(argv[1]);
    fail(scenario);
    return 0;
  }
  try {
    const cohort::Parallel parallel(argv[1]);
    fail(scenario);
  } catch (const std::logic_error& error) {
    say(error.what());
  }
  if (scenario == "second_scope") {
    const cohort::Parallel again(argv[1]);
    cohort::barrier();
  }
  if (scenario == "quick_exit") std::quick_exit(0);
  return scenario == "own_status" ? 7 : 0;
}
