// fault_job BACKEND SCENARIO VICTIM: a job in which one rank misbehaves after two good calls.
// With COHORT_NPROC_PER_NODE it spawns, and otherwise it joins.
#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "cohort/cohort.hpp"
#include "support/outcome.hpp"

namespace {

using namespace std::chrono_literals;
using cohort::Op;
using cohort::test::say;

std::string backend;
std::string scenario;
int victim = 0;

std::string me() { return "worker " + std::to_string(cohort::get_rank()); }

// Too large for any backend's fast path for small calls.
constexpr std::size_t count = 100'000;

void differ(std::vector<float>& data, bool is_victim) {
  const std::span all(data);
  if (scenario == "count") return cohort::all_reduce(all.first(is_victim ? 999 : count));
  if (scenario == "empty") return cohort::all_reduce(all.first(is_victim ? 0 : 1));
  if (scenario == "operator") return cohort::all_reduce(data, is_victim ? Op::max : Op::sum);
  if (scenario == "scale") return cohort::all_reduce(data, {Op::sum, is_victim ? 0.5 : 0.25});
  if (scenario == "root") return cohort::broadcast(data, is_victim ? 1 : 0);
  if (scenario == "collective") return is_victim ? cohort::barrier() : cohort::all_reduce(data);
  if (scenario == "value") {
    return is_victim ? void(cohort::broadcast_value(std::vector{1}))
                     : void(cohort::broadcast_value(std::vector{1.0F}));
  }
  if (scenario == "members") return void(cohort::new_group({0, is_victim ? 2 : 1}));
  cohort::all_reduce(
      {data.data(), count, is_victim ? cohort::DataType::int32 : cohort::DataType::float32});
}

void expect_mismatches(std::vector<float>& data) {
  const std::vector<float> before = data;
  try {
    differ(data, cohort::get_rank() == victim);
  } catch (const cohort::MismatchError&) {
    say(me() + (data == before ? " kept its buffer" : " lost its buffer"));
    throw;
  }
}

// False if the rank should return.
bool misbehave() {
  if (scenario == "kill_forked") {
    // A child that outlives this rank, as a data loader might.
    if (::fork() == 0) std::this_thread::sleep_for(1h);
    std::raise(SIGKILL);
  }
  if (scenario == "kill" || scenario == "kill_recv") std::raise(SIGKILL);
  if (scenario == "stop" || scenario == "stop_at_end") std::raise(SIGSTOP);
  if (scenario == "throw" || scenario == "recover")
    throw std::runtime_error("the loss is 100% {nan}");
  if (scenario == "terminate") std::thread([] { throw std::runtime_error("in a thread"); }).join();
  if (scenario == "exit") std::exit(3);
  if (scenario == "slow" || scenario == "linger") std::this_thread::sleep_for(2s);
  if (scenario == "hang" || scenario == "hang_at_end") std::this_thread::sleep_for(1h);
  return scenario != "return" && scenario != "return_recv" && scenario != "return_value";
}

void reduce_until_stopped(std::vector<float>& data) {
  cohort::StopRequest stop;
  cohort::barrier();
  say(me() + " is ready as process " + std::to_string(::getpid()) + '.');
  int step = 0;
  for (; !stop.agreed(); ++step) cohort::all_reduce(data, Op::avg);
  say(me() + " stopped at step " + std::to_string(step));
}

void go_on_without_rank_0(bool is_victim) {
  const auto group = cohort::new_group({1, 2});
  if (!group) return;
  while (cohort::job_report() != "rank 0 has left its scope") std::this_thread::sleep_for(50ms);
  if (is_victim) std::raise(SIGKILL);
  group->barrier();
}

// The victim's call can finish only after one that its exception skips, unless it is caught.
void throw_past_pending_work(std::vector<float>& data, bool is_victim) {
  float small = 0;
  if (scenario == "pending_caught") {
    // The others are busy, though a call of theirs is waiting in the background.
    const cohort::Work listening =
        is_victim ? cohort::Work() : cohort::recv_async({&small, 1}, victim);
    if (!is_victim) std::this_thread::sleep_for(1200ms);
    try {
      const cohort::Work work = cohort::all_reduce_async(data);
      if (is_victim) throw std::runtime_error("harmless");
    } catch (const std::runtime_error&) {
      say(me() + " went on");
      for (int rank = 0; rank < cohort::get_world_size(); ++rank) {
        if (rank != victim) cohort::send({&small, 1}, rank);
      }
    }
  } else if (scenario == "pending_named") {
    cohort::Coordinator coordinator;
    if (!is_victim) return coordinator.all_reduce("b", {&small, 1}).wait();
    const cohort::Work work = coordinator.all_reduce("a", data);
    throw std::runtime_error("before b");
  } else if (is_victim) {
    const cohort::Work work = cohort::recv_async({&small, 1}, 0);
    throw std::runtime_error("before the barrier");
  }
  cohort::barrier();
}

void work() {
  std::vector<float> data(count, static_cast<float>(cohort::get_rank()));
  const bool is_victim = cohort::get_rank() == victim;
  if (scenario == "ignore_term") std::signal(SIGTERM, SIG_IGN);
  cohort::barrier();
  cohort::broadcast(std::span(data).first(2));

  if (scenario == "preempt") return reduce_until_stopped(data);
  if (scenario == "ignore_term") {
    if (is_victim) throw std::runtime_error("first");
    std::this_thread::sleep_for(1h);
  }
  if (scenario == "forever" || scenario == "hang") say(me() + " is ready");
  if (scenario == "forever") {
    while (true) cohort::all_reduce(data, Op::avg);
  }
  if (scenario == "kill_midway") {
    data.resize(16 << 20);
    cohort::all_reduce(data, Op::avg);
    if (is_victim)
      std::thread([] { std::this_thread::sleep_for(20ms), std::raise(SIGKILL); }).detach();
    while (true) cohort::all_reduce(data, Op::avg);
  }
  if (scenario == "batches") {
    for (int batch = 0; batch < (is_victim ? 10 : 11); ++batch) cohort::all_reduce(data);
    return;
  }
  if (scenario.starts_with("pending_")) return throw_past_pending_work(data, is_victim);
  if (scenario == "unwaited")
    return void(cohort::all_reduce_async(std::span(data).first(is_victim ? 1 : 2)));
  if (scenario == "splits") {
    std::vector<cohort::Communicator> groups;
    while (groups.size() < 10) groups.push_back(*cohort::world().split(0));
    for (const cohort::Communicator& group : groups) group.barrier_async().wait();
  }
  if (scenario == "after_rank_0") return go_on_without_rank_0(is_victim);
  if (scenario == "crossed") {
    const auto first = cohort::new_group({0, 1});
    const auto second = cohort::new_group({1, 0});
    if (first) (is_victim ? first : second)->barrier();
  }
  for (const char* kind :
       {"count", "empty", "type", "operator", "scale", "root", "collective", "members", "value"}) {
    if (scenario == kind) return expect_mismatches(data);
  }
  if (is_victim && !misbehave()) return;
  if (scenario == "linger" || scenario.ends_with("_at_end")) return;
  if (scenario.ends_with("_recv")) return cohort::recv(data, victim);
  cohort::all_reduce(data);
}

void work_and_tell(int /*local_rank*/) {
  const std::string who = me();
  try {
    work();
    say(who + " finished");
  } catch (const cohort::Error& error) {
    cohort::test::say_caught(who, error);
    throw;
  }
}

void run_job() {
  cohort::Parallel parallel(backend);
  if (scenario == "return_value") {
    parallel.run([](int local_rank) { return work_and_tell(local_rank), 1; });
  } else if (scenario == "unwind") {
    if (cohort::get_rank() == victim) throw std::runtime_error("outside run");
    work_and_tell(0);
  } else {
    parallel.run(work_and_tell);
  }
}

// The victim stays after its scope, until the test makes a file.
void outstay_the_scope() {
  cohort::initialize(backend);
  const bool is_victim = cohort::get_rank() == victim;
  cohort::finalize();
  if (is_victim) cohort::test::await_release();
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) return 2;
  backend = argv[1];
  scenario = argv[2];
  victim = std::stoi(argv[3]);
  try {
    scenario == "outstay" ? outstay_the_scope() : run_job();
    return 0;
  } catch (const cohort::Error& error) {
    cohort::test::say_caught("main", error);
  } catch (const std::exception& error) {
    say(std::string("main caught its own: ") + error.what());
  }
  if (scenario != "recover") return 1;
  const cohort::Parallel again(backend);
  say(me() + " recovered with the sum " +
      std::to_string(cohort::all_reduce_value(cohort::get_rank() + 1)));
  return 0;
}
