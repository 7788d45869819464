// Runs the work on streams, as late and in as awkward an order as CUDA's rules allow.
#include <algorithm>

#include "cuda_standin/machine.hpp"

namespace standin {
namespace {

using namespace std::chrono_literals;

bool is_done(const Mark& mark) { return !mark.stream || mark.stream->finished >= mark.position; }

bool is_ready(const Task& task) {
  return std::all_of(task.after.begin(), task.after.end(), is_done);
}

// Asks for the work before a position. False if it has been asked for already.
bool want(Stream& stream, std::uint64_t position) {
  if (stream.wanted >= position) return false;
  stream.wanted = position;
  if (gpu().resting) gpu().wake.notify_one();
  return true;
}

bool want(const Mark& mark) { return mark.stream && want(*mark.stream, mark.position); }

bool want_inputs(const Task& task) {
  bool asked = false;
  for (const Mark& mark : task.after) asked |= want(mark);
  return asked;
}

void finish_first_task(Stream& stream) {
  const Task& task = stream.tasks.front();
  if (task.is_copy) --gpu().copies_pending;
  if (task.claim) {
    task.claim->done = true;
    task.claim->behind = nullptr;
    gpu().holders[stream.device] = nullptr;
    --stream.claims;
  }
  stream.tasks.pop_front();
  ++stream.finished;
}

bool advance(Stream& stream) {
  bool moved = false;
  while (stream.finished < stream.wanted) {
    const Task& task = stream.tasks.front();
    moved |= want_inputs(task);
    if (!is_ready(task) || (task.claim && task.claim != gpu().holders[stream.device])) break;
    if (!task.step()) break;
    finish_first_task(stream);
    moved = true;
  }
  return moved;
}

bool could_start_nccl_kernel(const Stream& stream) {
  return stream.claims != 0 && stream.tasks.front().claim && is_ready(stream.tasks.front());
}

// An NCCL kernel competes for the GPU even if nothing waits for it. So this asks for the work
// before each one that no other NCCL kernel holds up.
bool bring_rivals_forward(int device) {
  bool asked = false;
  for (const auto& stream : gpu().busy) {
    if (stream->device != device || stream->claims == 0) continue;
    const auto task = std::find_if(stream->tasks.begin(), stream->tasks.end(),
                                   [](const Task& each) { return each.claim != nullptr; });
    if (task->claim->behind && !task->claim->behind->done) continue;
    asked |= want(*stream, stream->finished + (task - stream->tasks.begin()));
    asked |= want_inputs(*task);
  }
  return asked;
}

// If every rank starts with its receive, none sends. Other kernels get opposite orders on
// neighbouring ranks.
Stream& choose_among(std::vector<Stream*> rivals) {
  const auto claim = [](const Stream* stream) { return stream->tasks.front().claim.get(); };
  const auto receives = [&](const Stream* each) { return claim(each)->precedence.only_receives; };
  if (std::any_of(rivals.begin(), rivals.end(), receives)) {
    std::erase_if(rivals, std::not_fn(receives));
  }
  const auto [oldest, newest] = std::minmax_element(
      rivals.begin(), rivals.end(),
      [&](const Stream* a, const Stream* b) { return claim(a)->number < claim(b)->number; });
  return claim(*newest)->precedence.rank % 2 == 0 ? **oldest : **newest;
}

// Gives a free GPU to one of the NCCL kernels that could start. False if nothing has changed.
bool hand_out(int device) {
  if (bring_rivals_forward(device)) return true;
  std::vector<Stream*> rivals;
  for (const auto& stream : gpu().busy) {
    if (stream->device != device || !could_start_nccl_kernel(*stream)) continue;
    rivals.push_back(stream.get());
  }
  // The kernels of one set of connections are always ordered, so a rival needs a second set.
  const bool may_get_rival = rivals.size() == 1 && gpu().counters.connection_sets > 1;
  if (may_get_rival && Clock::now() < rivals[0]->tasks.front().enqueued + gpu().wait_for_rival) {
    return false;
  }
  Stream& chosen = choose_among(std::move(rivals));
  gpu().holders[device] = chosen.tasks.front().claim;
  want(chosen, chosen.finished + 1);
  return true;
}

bool start_nccl_kernel() {
  return std::any_of(gpu().busy.begin(), gpu().busy.end(), [](const auto& stream) {
    return stream->finished < stream->wanted && could_start_nccl_kernel(*stream) &&
           !gpu().holders[stream->device] && hand_out(stream->device);
  });
}

// The newest stream goes first, so that the order of the calls hides no missing wait.
void run_wanted_work() {
  auto& busy = gpu().busy;
  for (bool moved = true; std::exchange(moved, false);) {
    for (auto stream = busy.rbegin(); stream != busy.rend(); ++stream) moved |= advance(**stream);
    moved = moved || start_nccl_kernel();
  }
  std::erase_if(busy, [](const auto& stream) { return stream->tasks.empty(); });
}

// Sleeps while no work is wanted, and none is about to become due.
void rest(std::unique_lock<std::recursive_mutex>& guard) {
  for (;;) {
    Clock::time_point due = Clock::now() + 1h;
    for (const auto& stream : gpu().busy) {
      if (stream->finished < stream->wanted) return;
      due = std::min(due, stream->tasks.front().enqueued + gpu().delay);
    }
    if (due < Clock::now() + 10ms) return;
    gpu().resting = true;
    gpu().wake.wait_until(guard, due);
    gpu().resting = false;
  }
}

void keep_newer(std::shared_ptr<Claim>& claim, const std::shared_ptr<Claim>& other) {
  if (other && !other->done && (!claim || claim->done || claim->number < other->number)) {
    claim = other;
  }
}

}  // namespace

void run_in_background() {
  for (;; std::this_thread::sleep_for(300us)) {
    auto guard = lock();
    rest(guard);
    for (const auto& stream : gpu().busy) {
      if (Clock::now() - stream->tasks.front().enqueued > gpu().delay) want(end_of(stream));
    }
    run_wanted_work();
  }
}

Mark end_of(const std::shared_ptr<Stream>& stream) {
  return {stream, stream->finished + stream->tasks.size(), stream->behind};
}

Mark enqueue(const std::shared_ptr<Stream>& stream, const Mark& after, Kernel kernel) {
  Task task{std::move(kernel.step), {}, Clock::now(), kernel.is_copy};
  if (!is_done(after)) task.after.push_back(after);
  if (kernel.sequence && !is_done(*kernel.sequence)) task.after.push_back(*kernel.sequence);
  for (const auto& other : gpu().busy) {
    const bool both_block = stream->blocking && other->blocking && stream->device == other->device;
    if (both_block && stream->legacy != other->legacy) task.after.push_back(end_of(other));
  }
  for (const Mark& mark : task.after) keep_newer(stream->behind, mark.behind);
  if (kernel.precedence && gpu().strict) {
    task.claim = std::make_shared<Claim>(Claim{*kernel.precedence, ++gpu().claims, stream->behind});
    stream->behind = task.claim;
    ++stream->claims;
  }
  if (kernel.is_copy) {
    Counters& counters = gpu().counters;
    ++counters.copies;
    counters.copies_in_flight = std::max(counters.copies_in_flight, ++gpu().copies_pending);
  }
  if (gpu().busy.empty()) gpu().wake.notify_one();
  if (stream->tasks.empty()) gpu().busy.push_back(stream);
  stream->tasks.push_back(std::move(task));
  if (kernel.sequence) *kernel.sequence = end_of(stream);
  return end_of(stream);
}

bool has_passed(const Mark& mark) {
  const auto guard = lock();
  if (!is_done(mark) && !want(mark)) run_wanted_work();
  return is_done(mark);
}

void wait_for(const Mark& mark) {
  for (int tries = 0; !has_passed(mark); ++tries) {
    if (tries < 200) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(tries < 1000 ? 100us : 1000us);
    }
  }
}

void wait_for_all_work() {
  std::vector<Mark> ends;
  {
    const auto guard = lock();
    ++gpu().counters.device_syncs;
    for (const auto& stream : gpu().busy) ends.push_back(end_of(stream));
    for (const Mark& end : ends) want(end);
  }
  for (const Mark& end : ends) wait_for(end);
}

}  // namespace standin
