#include "backends/shm/copying.hpp"

#include <algorithm>
#include <atomic>
#include <fstream>
#include <utility>

namespace cohort::shm {
namespace {

// Waits until this core's stores are complete. ThreadSanitizer does not support fences.
void await_stores() {
#ifndef __SANITIZE_THREAD__
  std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
}

// Copies `part` bytes with each method.
WriteChoice::Times run_trial(const WriteChoice::Methods& methods, std::byte* to,
                             const std::byte* from, std::size_t part) {
  WriteChoice::Times times{};
  // Otherwise the first method would pay for fetching the others' input.
  prefetch_to_read(from, part * times.size());
  await_stores();
  const Stopwatch stopwatch;
  float start = 0;
  for (std::size_t i = 0; i < times.size(); ++i) {
    copy_with(methods.at(i), to + (i * part), from + (i * part), part);
    await_stores();
    const float end = stopwatch.seconds();
    times.at(i) = end - std::exchange(start, end);
  }
  return times;
}

// The C library adds up the caches of all chiplets, so this asks the kernel.
std::size_t last_level_cache_bytes() {
  std::size_t kibibytes = 32 << 10;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index3/size") >> kibibytes;
  return kibibytes << 10U;
}

}  // namespace

// A time that an interrupt has lengthened counts as no more than half as long again as the average.
void add_to_average(float& average, float time) noexcept {
  const bool is_far_lower = average == 0 || time < average / 2;
  average = is_far_lower ? time : average + ((std::min(time, 1.5F * average) - average) / 4);
}

// A method takes over when it wins two trials in a row, since an interrupt can spoil one. Trials
// become rarer while they agree.
void WriteChoice::add_trial(const Times& times) noexcept {
  constexpr int longest_interval = 64;
  constexpr float margin = 1.1F;
  // Non-temporal stores leave the reader to fetch from memory, so they have to win clearly.
  constexpr float cost_to_reader = 1.3F;
  const auto cost = [&](std::size_t i) {
    return times.at(i) * (methods_.at(i) == CopyMethod::non_temporal ? cost_to_reader : 1) *
           (i == best_ ? 1 : margin);
  };
  std::size_t winner = 0;
  for (std::size_t i = 1; i < methods_.size(); ++i) {
    if (cost(i) < cost(winner)) winner = i;
  }
  interval_ = winner == best_ ? std::min(2 * interval_, longest_interval) : 2;
  copies_until_trial_ = interval_;
  if (std::exchange(last_winner_, winner) == winner) best_ = winner;
}

ReadChoice::Turn ReadChoice::next() noexcept {
  constexpr unsigned period = 7;  // No message's number of pieces is likely to be a multiple.
  if (++copies_ % period != 0) return {best(), false};
  return {copies_ % 2 == 0 ? CopyMethod::prefetching : CopyMethod::ordinary, true};
}

void ReadChoice::add_time(CopyMethod method, float seconds_per_byte) noexcept {
  add_to_average(method == CopyMethod::ordinary ? ordinary_ : prefetching_, seconds_per_byte);
}

void SharedWriter::copy_tuned(std::byte* to, const std::byte* from, std::size_t bytes) noexcept {
  constexpr std::size_t least_large_bytes = 12 << 10;
  WriteChoice& choice = bytes < least_large_bytes ? for_small_ : for_large_;
  std::size_t done = 0;
  if (choice.is_trial_due()) {
    const std::size_t parts = choice.methods().size();
    const std::size_t part =
        std::min<std::size_t>(bytes / parts, 16 << 10) / line_bytes * line_bytes;
    choice.add_trial(run_trial(choice.methods(), to, from, part));
    done = part * parts;
  }
  copy_with(choice.best(), to + done, from + done, bytes - done);
}

// Up to eight cores are taken to share the cache.
ResultWriter::ResultWriter(int ranks) {
  static const std::size_t cache_bytes = last_level_cache_bytes();
  least_uncached_bytes_ = std::max<std::size_t>(cache_bytes / std::min(ranks, 8), 2 << 20);
}

void ResultWriter::copy_tuned(std::byte* to, const std::byte* from, std::size_t bytes,
                              std::size_t result_bytes) noexcept {
  if (exceeds_cache(result_bytes)) return copy_with(CopyMethod::non_temporal, to, from, bytes);
  const auto [method, is_timed] = choice_.next();
  if (!is_timed) return copy_with(method, to, from, bytes);
  const Stopwatch stopwatch;
  copy_with(method, to, from, bytes);
  choice_.add_time(method, stopwatch.seconds() / static_cast<float>(bytes));
}

}  // namespace cohort::shm
