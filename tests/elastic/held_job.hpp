// Runs elastic_job slowly until a test has done with it, and reads what its ranks print.
#pragma once

#include <fmt/format.h>

#include <filesystem>
#include <list>
#include <regex>

#include "support/ranks.hpp"
#include "support/running_job.hpp"

namespace cohort::test {

/// What a rank prints when it enters the body of `Elastic::run`.
struct Entry {
  pid_t pid;
  int rank;
  int size;
  std::string backend;
  int generation;
};

inline std::vector<Entry> entries_in(const std::string& output) {
  static const std::regex line(
      R"(process (\d+) is rank (\d+) of (\d+) on (\S+) in generation (\d+) )");
  std::vector<Entry> entries;
  for (std::sregex_iterator at(output.begin(), output.end(), line), end; at != end; ++at) {
    const auto number = [&](int group) { return std::stoi((*at)[group]); };
    entries.push_back({number(1), number(2), number(3), (*at)[4], number(5)});
  }
  return entries;
}

class HeldJob : public testing::Test {
 protected:
  HeldJob() { folder_.put("hold", ""); }

  /// Starts `before`, followed by the job's command.
  Process& start(Words before, const std::string& backend, const Environment& environment = {},
                 const Words& arguments = {}) {
    before.insert(before.end(), {program("elastic_job"), backend, "steps=1500",
                                 "hold=" + (folder_.path() / "hold").native()});
    before.insert(before.end(), arguments.begin(), arguments.end());
    return processes_.emplace_back(before, environment);
  }

  [[nodiscard]] std::string output() const {
    std::string all;
    for (const Process& process : processes_) all += process.output();
    return all;
  }

  /// Waits for the next generation in which so many ranks work, and returns their entries by rank.
  std::vector<Entry> await_generation(int size) {
    std::vector<Entry> ranks;
    const auto has_come = [&] {
      std::map<int, std::vector<Entry>> by_generation;
      for (const Entry& entry : entries_in(output())) {
        if (entry.size == size && entry.generation > generation_)
          by_generation[entry.generation].push_back(entry);
      }
      for (const auto& [number, entries] : by_generation) {
        if (std::ssize(entries) == size) ranks = entries;
      }
      return !ranks.empty();
    };
    if (!comes_true(has_come, std::chrono::seconds(60)))
      throw std::runtime_error(fmt::format("no generation of {} ranks in:\n{}", size, output()));
    generation_ = ranks.front().generation;
    std::ranges::sort(ranks, {}, &Entry::rank);
    return ranks;
  }

  /// Lets the job finish.
  void release() const { std::filesystem::remove(folder_.path() / "hold"); }

  /// Expects the process to end with this status, and returns its output.
  static std::string finish(Process& process, int status = 0) {
    const Ended ended = process.wait();
    EXPECT_EQ(ended.status, status) << ended.output;
    EXPECT_FALSE(ended.timed_out);
    EXPECT_EQ(ended.survivors, 0);
    EXPECT_THAT(ended.output, Not(HasSubstr("WRONG")));
    return ended.output;
  }

  /// The same for one that must succeed, in a job that ends with so many ranks.
  static void expect_success(Process& process, int ranks) {
    EXPECT_THAT(finish(process),
                HasSubstr(fmt::format("run has returned {} right results", ranks)));
  }

  const int port = free_port();

 private:
  TempDir folder_;
  std::list<Process> processes_;
  int generation_ = -1;
};

}  // namespace cohort::test
