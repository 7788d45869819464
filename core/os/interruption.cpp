#include "os/interruption.hpp"

#include <mutex>
#include <optional>

#include "cohort/error.hpp"

namespace cohort::detail {
namespace {

struct Startup {
  std::mutex mutex;
  std::function<void(const std::string&)> wake;  // Empty unless a start-up is under way.
  std::optional<std::string> interruption;
};

// Never destroyed, since a thread may interrupt while the process exits.
Startup& startup() {
  static auto* const instance = new Startup;
  return *instance;
}

}  // namespace

InterruptibleStartup::InterruptibleStartup(std::function<void(const std::string&)> wake) {
  const std::lock_guard lock(startup().mutex);
  startup().wake = std::move(wake);
}

InterruptibleStartup::~InterruptibleStartup() {
  const std::lock_guard lock(startup().mutex);
  startup().wake = nullptr;
  startup().interruption.reset();
}

bool InterruptibleStartup::interrupt(const std::string& reason) {
  const std::lock_guard lock(startup().mutex);
  if (!startup().wake) return false;
  startup().wake(startup().interruption.emplace("start-up was aborted: " + reason));
  return true;
}

void InterruptibleStartup::check() {
  const std::lock_guard lock(startup().mutex);
  if (const auto& reason = startup().interruption) throw Error(*reason);
}

}  // namespace cohort::detail
