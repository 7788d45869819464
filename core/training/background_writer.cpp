#include "training/background_writer.hpp"

#include <unistd.h>

#include <chrono>
#include <memory>
#include <mutex>

#include "os/threads.hpp"

namespace cohort::detail {
namespace {

struct LatestWriter {
  std::mutex mutex;
  std::shared_future<void> done;
  pid_t process = 0;  // A forked child has no thread that would end the wait.
};

LatestWriter& latest_writer() {
  static auto* const instance = new LatestWriter;
  return *instance;
}

// With a timer, the search for deadlocks sees that this thread will wake.
void await_writer(const std::shared_future<void>& done) {
  while (done.wait_for(std::chrono::seconds(1)) != std::future_status::ready) {
  }
}

}  // namespace

BackgroundWriter::BackgroundWriter(std::function<void()> write) {
  const auto task = std::make_shared<std::packaged_task<void()>>(std::move(write));
  done_ = task->get_future();
  thread_ = start_thread("cohort-save", [task] { (*task)(); });
  const std::lock_guard lock(latest_writer().mutex);
  latest_writer().done = done_;
  latest_writer().process = ::getpid();
}

BackgroundWriter::~BackgroundWriter() {
  await_writer(done_);
  thread_.join();
}

bool BackgroundWriter::is_done() const {
  return done_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

void BackgroundWriter::await_latest() {
  std::unique_lock lock(latest_writer().mutex);
  if (latest_writer().process != ::getpid()) return;
  const std::shared_future<void> done = latest_writer().done;
  lock.unlock();
  await_writer(done);
}

}  // namespace cohort::detail
