// supervised_job BACKEND SCENARIO [VICTIM]: what a supervisor has to cope with. With
// COHORT_NPROC_PER_NODE it spawns, by re-executing itself if REEXECUTE is set. Otherwise it joins.
#include <sys/stat.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <thread>

#include "cohort/cohort.hpp"
#include "support/outcome.hpp"

namespace {

using namespace std::chrono_literals;
using cohort::test::await_release;
using cohort::test::is_released;
using cohort::test::say;

std::string backend;
std::string scenario;
int victim = 0;

void announce(const std::string& what) {
  say(what + " is process " + std::to_string(::getpid()) + '.');
}

[[noreturn]] void idle() {
  while (true) ::pause();
}

// A child, and a daemon: an orphaned grandchild with its own session and none of the descriptors.
void fork_helpers() {
  std::array<int, 2> ready{};
  if (::pipe(ready.data()) != 0) std::abort();
  if (::fork() == 0) {
    if (::fork() == 0) {
      ::setsid();
      if (::fork() != 0) ::_exit(0);
      announce("a helper");
      for (int fd = 0; fd < 256; ++fd) ::close(fd);
      idle();
    }
    ::wait(nullptr);
    std::signal(SIGTERM, SIG_IGN);
    announce("a helper");
    ::close(ready[1]);
    idle();
  }
  ::close(ready[1]);
  char none = 0;
  if (::read(ready[0], &none, 1) != 0) std::abort();
}

void let_child_throw() {
  const pid_t child = ::fork();
  if (child == 0) throw std::runtime_error("a bad sample");
  ::waitpid(child, nullptr, 0);
}

void check_standard_descriptors() {
  const auto group = cohort::new_group({0, 1});
  for (int fd = 0; fd < 3; ++fd) {
    struct stat status{};
    std::error_code closed;
    const std::string target =
        std::filesystem::read_symlink("/proc/self/fd/" + std::to_string(fd), closed);
    if (::fstat(fd, &status) != 0 || S_ISSOCK(status.st_mode) || target.starts_with("anon_inode") ||
        target.starts_with("/memfd:cohort")) {
      throw std::runtime_error("descriptor " + std::to_string(fd) + " is " + target);
    }
  }
  for (std::FILE* stream : {stdout, stderr}) {
    std::fputs("a line that is no message of cohort's\n", stream);
    std::fflush(stream);
  }
  if (group && group->all_reduce_value(1) != 2) throw std::runtime_error("a wrong sum");
}

void make_groups() {
  std::vector<cohort::Communicator> groups;
  groups.reserve(victim);
  for (int i = 0; i < victim; ++i) groups.push_back(cohort::world().split(0, 0).value());
  for (const auto& group : groups) group.barrier();
}

void print_in_some_way() {
  if (scenario == "print_forced") return cohort::force_print("the result");
  if (scenario == "print_unsynced") std::ios::sync_with_stdio(false);
  if (scenario == "print_silenced") std::cout.setstate(std::ios::badbit);
  (scenario == "print_error" ? std::cerr : std::cout) << "the result\n";
}

// The filter sees the end of its input only when this process exits.
void write_to_slow_filter() {
  // NOLINTNEXTLINE(bugprone-command-processor): the command is a constant, and popen is the point.
  std::FILE* filter = ::popen("read -r line; cat; sleep 0.1; echo \"filtered $line\"", "w");
  if (filter == nullptr) std::abort();
  std::fputs("words\n", filter);
  std::fflush(filter);
}

// One name stays pending on all ranks but the victim, while they go on negotiating others.
void submit_late(bool is_victim) {
  cohort::Coordinator coordinator;
  float late = 1;
  cohort::Work pending;
  if (!is_victim) pending = coordinator.all_reduce("late", {&late, 1});
  announce("a rank");
  for (float released = 0; released == 0; std::this_thread::sleep_for(10ms)) {
    released = is_released() ? 1 : 0;
    coordinator.all_reduce("released", {&released, 1}).wait();
  }
  if (is_victim) pending = coordinator.all_reduce("late", {&late, 1});
  pending.wait();
}

void work(int /*local_rank*/) {
  const bool is_victim = cohort::get_rank() == victim;
  if (scenario.starts_with("print")) return print_in_some_way();
  if (scenario == "filter") write_to_slow_filter();
  if (scenario == "descriptors") check_standard_descriptors();
  if (scenario == "late_name") submit_late(is_victim);
  if (scenario == "groups") make_groups();
  if (scenario == "child_throws") let_child_throw();
  if (scenario.starts_with("helpers")) fork_helpers();
  if (scenario == "read" && is_victim) {
    std::string line;
    announce("the reader");
    std::getline(std::cin, line);
    say("read <" + line + '>');
  }
  if (scenario == "unseen") {
    static std::array<float, 2> data{};
    return void(cohort::all_reduce_async(std::span(data).first(is_victim ? 1 : 2)));
  }
  cohort::barrier();
  if (scenario == "stop") std::raise(SIGSTOP);
  if (scenario == "helpers" || scenario == "late_end") announce("a rank");
  while (scenario == "flood_kill" && !is_victim) say(std::string(1000, 'x'));
  if (is_victim) await_release();
  if (scenario == "late_end") return;
  if (is_victim && (scenario.ends_with("_kill") || scenario == "child_throws")) std::raise(SIGKILL);
  cohort::barrier();
}

const cohort::Worker worker("work", work);

void run_job() {
  const char* const rank = std::getenv("RANK");
  if (scenario == "late_start" && rank != nullptr) {
    announce("a rank");
    if (std::stoi(rank) == victim) await_release();
  }
  cohort::Parallel parallel(backend);
  if (scenario == "unseen" && cohort::is_initialized()) return work(0);
  std::getenv("REEXECUTE") != nullptr ? parallel.run(worker) : parallel.run(work);
}

// The application's other children are none of the job's business.
void run_job_beside_own_child() {
  const pid_t child = ::fork();
  if (child == 0) idle();
  run_job();
  if (::waitpid(child, nullptr, WNOHANG) == 0) say("the application's child is alive");
  ::kill(child, SIGKILL);
  ::waitpid(child, nullptr, 0);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 3) return 2;
  backend = argv[1];
  scenario = argv[2];
  victim = argc > 3 ? std::stoi(argv[3]) : 0;
  cohort::run_if_worker();
  if (scenario == "own_timeout") {
    const cohort::Parallel parallel(backend, {.timeout = 200ms});
    std::raise(SIGSTOP);
  } else if (scenario == "two_scopes") {
    run_job();
    run_job();
  } else if (scenario == "helpers_beside_child") {
    run_job_beside_own_child();
  } else {
    run_job();
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << std::string("main caught ") + error.what() + '\n';
  return 1;
}
