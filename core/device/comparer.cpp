#include "device/comparer.hpp"

#include <vector>

#include "os/threads.hpp"

namespace cohort::detail {
namespace {

// Waking the thread for each collective would cost more than enqueueing it.
constexpr std::chrono::milliseconds gathering_time(10);

constexpr std::size_t most_calls_at_once = 4096;

}  // namespace

Comparer::Comparer(Compare compare, Fail fail, bool gathers)
    : compare_(std::move(compare)),
      fail_(std::move(fail)),
      gathers_(gathers),
      thread_(start_thread("cohort-compare", [this] { work(); })) {}

Comparer::~Comparer() {
  std::unique_lock lock(mutex_);
  is_closed_ = true;
  lock.unlock();
  wake_.notify_one();
  thread_.join();
}

void Comparer::add(std::uint64_t number, const Request& request, const Position& position) {
  std::unique_lock lock(mutex_);
  if (spare_.empty()) spare_.emplace_back();
  EnqueuedCall& call = spare_.front();
  call.number = number;
  call.request.assign(request);
  call.position = position;
  waiting_.splice(waiting_.end(), spare_, spare_.begin());
  added_.store(number, std::memory_order_release);
  if (gathers_) return;
  awaited_ = number;
  lock.unlock();
  wake_.notify_one();
}

bool Comparer::hurry(std::uint64_t number) {
  if (has_compared(number)) return true;
  std::unique_lock lock(mutex_);
  if (number <= awaited_) return false;
  awaited_ = number;
  lock.unlock();
  wake_.notify_one();
  return false;
}

void Comparer::work() {
  // Only this thread touches these two, so the enqueueing thread is held up only by the splices.
  std::list<EnqueuedCall> taken;
  std::list<EnqueuedCall> done;
  std::vector<const EnqueuedCall*> oldest;
  const auto has_work = [&] { return is_closed_ || awaited_ > compared_; };
  while (true) {
    std::unique_lock lock(mutex_);
    spare_.splice(spare_.begin(), done);
    if (!gathers_) {
      wake_.wait(lock, has_work);
    } else if (taken.size() < most_calls_at_once) {
      wake_.wait_for(lock, gathering_time, has_work);
    }
    if (is_closed_) return;
    taken.splice(taken.end(), waiting_);
    lock.unlock();
    if (taken.empty()) continue;

    oldest.clear();
    for (auto call = taken.begin(); call != taken.end() && oldest.size() < most_calls_at_once;
         ++call)
      oldest.push_back(&*call);
    try {
      const std::size_t equal = compare_(oldest);
      compared_ = oldest[equal - 1]->number;
      done.splice(done.end(), taken, taken.begin(),
                  std::next(taken.begin(), static_cast<long>(equal)));
    } catch (const std::exception&) {
      return fail_(taken.front());
    }
  }
}

}  // namespace cohort::detail
