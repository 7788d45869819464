// deadlock_job BACKEND SCENARIO: a job whose ranks wait for each other, for good or only for a
// while. With COHORT_NPROC_PER_NODE it spawns, and otherwise it joins.
#include <semaphore.h>

#include <csignal>
#include <future>
#include <map>
#include <thread>

#include "cohort/cohort.hpp"
#include "support/outcome.hpp"

namespace {

using namespace std::chrono_literals;
using cohort::Communicator;
using cohort::get_rank;
using cohort::test::say;

// Longer than a deadlock takes to be found.
constexpr auto long_pause = 4500ms;

Communicator named_group(const std::string& name) {
  Communicator group = *cohort::world().split(0);
  group.set_name(name);
  return group;
}

// Rank 1 calls two groups in the opposite order.
void cross(const Communicator& data, const Communicator& model) {
  (get_rank() == 1 ? model : data).barrier();
  (get_rank() == 1 ? data : model).barrier();
}

void crossed_groups() {
  const Communicator data = named_group("data");
  cross(data, named_group("model"));
}

void ring_of_receives() {
  float value = 0;
  const int size = cohort::get_world_size();
  cohort::recv({&value, 1}, (get_rank() + 1) % size);
}

void work_pending_at_the_end() {
  static float value = 0;
  static const cohort::Work work =
      cohort::recv_async({&value, 1}, (get_rank() + 1) % cohort::get_world_size());
}

// Rank 2 has left, and the others wait for each other.
void after_a_rank_has_left() {
  float value = 0;
  if (get_rank() < 2) cohort::recv({&value, 1}, 1 - get_rank());
}

void skipped_backward() {
  // The libtorch adapter makes calls of its own in the group that the allocator is given.
  std::optional<Communicator> inner;
  std::array<float, 48> memory{};
  std::size_t used = 0;
  const auto allocator = [&](const Communicator& group, std::size_t count, cohort::DataType) {
    inner = group;
    return cohort::Buffer(&memory.at(std::exchange(used, used + count)), count);
  };
  cohort::GradientSync sync({{"first", 16}, {"second", 16}, {"third", 16}},
                            {.bucket_bytes = 64, .allocator = allocator});
  for (int step = 0;; ++step) {
    if (get_rank() != 1 || step != 41) {
      for (const int index : {2, 1, 0}) sync.ready(index);
      sync.finish();
      inner->barrier();
    }
    cohort::barrier();
  }
}

void different_tensors() {
  cohort::Coordinator coordinator;
  float value = 0;
  coordinator.all_reduce(get_rank() == 1 ? "bias" : "weight", {&value, 1}).wait();
}

void join_against_a_barrier() {
  cohort::Coordinator coordinator;
  get_rank() == 1 ? cohort::barrier() : void(coordinator.join());
}

// One thread sleeps on a condition, as an idle pool's do, and the main one waits for the third.
void with_idle_threads() {
  const cohort::StopRequest whose_handler_wakes_nobody;
  std::promise<void> done;
  const std::jthread idle([finished = done.get_future()] { finished.wait(); });
  const std::unique_ptr<std::promise<void>, void (*)(std::promise<void>*)> release(
      &done, [](std::promise<void>* promise) { promise->set_value(); });
  std::async(std::launch::async, crossed_groups).get();
}

// Rank 1's second thread makes the missing call in the end.
void rescued_by_a_thread() {
  const Communicator data = named_group("data");
  const Communicator model = named_group("model");
  if (get_rank() != 1) return cross(data, model);
  const std::jthread late([&] {
    std::this_thread::sleep_for(long_pause);
    data.barrier();
  });
  model.barrier();
}

// The same, but the thread waits on a condition that a sleeping third one signals.
void rescued_through_a_condition() {
  const Communicator data = named_group("data");
  const Communicator model = named_group("model");
  if (get_rank() != 1) return cross(data, model);
  auto timer = std::async(std::launch::async, [] { std::this_thread::sleep_for(long_pause); });
  const std::jthread late([&] {
    timer.get();
    data.barrier();
  });
  model.barrier();
}

// The same, but a signal's handler wakes the thread, as when a checkpoint is asked for.
void rescued_by_a_signal() {
  const Communicator data = named_group("data");
  const Communicator model = named_group("model");
  if (get_rank() != 1) return cross(data, model);
  static sem_t asked;
  ::sem_init(&asked, 0, 0);
  std::signal(SIGALRM, [](int /*signal*/) { ::sem_post(&asked); });
  ::alarm(5);
  const std::jthread late([&] {
    while (::sem_wait(&asked) != 0) {
    }
    data.barrier();
  });
  model.barrier();
}

// It ends without having made the call.
void abandoned_by_a_thread() {
  std::jthread late;
  if (get_rank() == 1) late = std::jthread([] { std::this_thread::sleep_for(long_pause); });
  crossed_groups();
}

// Rank 1 has a call pending that matches none, but is busy rather than blocked.
void busy_with_a_pending_call() {
  const Communicator data = named_group("data");
  const Communicator model = named_group("model");
  if (get_rank() != 1) return cross(data, model);
  const cohort::Work work = model.barrier_async();
  std::this_thread::sleep_for(long_pause);
  data.barrier();
}

const std::map<std::string, void (*)()> scenarios{
    {"groups", crossed_groups},           {"ring", ring_of_receives},
    {"pending", work_pending_at_the_end}, {"left", after_a_rank_has_left},
    {"backward", skipped_backward},       {"tensors", different_tensors},
    {"join", join_against_a_barrier},     {"idle", with_idle_threads},
    {"rescued", rescued_by_a_thread},     {"condition", rescued_through_a_condition},
    {"signal", rescued_by_a_signal},      {"abandoned", abandoned_by_a_thread},
    {"busy", busy_with_a_pending_call},
};

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    cohort::spawn(argv[1], [&](int /*local_rank*/) {
      scenarios.at(argv[2])();
      say("finished");
    });
    return 0;
  } catch (const cohort::Error& error) {
    cohort::test::say_caught("main", error);
    return 1;
  }
}
