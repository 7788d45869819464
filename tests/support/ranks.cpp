#include "support/ranks.hpp"

#include <gtest/gtest-spi.h>

#include <algorithm>
#include <cstdlib>

#include "os/text.hpp"

namespace cohort::test {
namespace {

Options for_ranks(int count, Options options) {
  options.nproc_per_node = count;
  if (!options.timeout) options.timeout = std::chrono::seconds(60);
  return options;
}

}  // namespace

bool forbids_skips() { return std::getenv("COHORT_TEST_NO_SKIPS") != nullptr; }

std::vector<std::string> backends() { return detail::split(BACKENDS, ' '); }

std::vector<std::string> transports() {
  std::vector<std::string> all = backends();
  std::erase(all, "horovod");
  return all;
}

std::vector<std::string> backends_and_template() {
  std::vector<std::string> all = backends();
  all.emplace_back("template");
  return all;
}

bool has_backend(const std::string& name) {
  const auto all = backends();
  return std::find(all.begin(), all.end(), name) != all.end();
}

void on_ranks(const std::string& backend, int count, const std::function<void(int)>& body,
              Options options) {
  const auto run = [&](int rank) {
    testing::TestPartResultArray parts;
    {
      using Reporter = testing::ScopedFakeTestPartResultReporter;
      const Reporter reporter(Reporter::INTERCEPT_ALL_THREADS, &parts);
      body(rank);
    }
    std::string failures;
    for (int i = 0; i < std::min(parts.size(), 10); ++i) {
      if (parts.GetTestPartResult(i).failed()) {
        failures += testing::PrintToString(parts.GetTestPartResult(i));
      }
    }
    // As an exception, a failure also ends the ranks that are waiting for this one.
    if (!failures.empty()) throw std::runtime_error(failures);
  };
  try {
    spawn(backend, run, for_ranks(count, std::move(options)));
  } catch (const SpawnError& error) {
    ADD_FAILURE() << backend << " with " << count << " ranks: " << error.what();
  }
}

std::string failure_of(const std::string& backend, int count, const std::function<void(int)>& body,
                       Options options) {
  return error_of<SpawnError>([&] { spawn(backend, body, for_ranks(count, std::move(options))); });
}

std::string backend_name(const testing::TestParamInfo<std::string>& info) {
  std::string name = info.param;
  std::replace(name.begin(), name.end(), '+', '_');
  return name;
}

}  // namespace cohort::test
