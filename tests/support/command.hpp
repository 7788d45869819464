// Runs other programs from a test, with a deadline and with nothing left behind.
#pragma once

#include <sys/types.h>

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "os/deadline.hpp"
#include "os/environment.hpp"
#include "os/fd.hpp"

namespace cohort::test {

using detail::Environment;
using Words = std::vector<std::string>;

/// The path of a program in this build's bin folder.
std::string program(const std::string& name);
/// The same path, as one word of a shell script.
std::string quoted_program(const std::string& name);
std::filesystem::path build_dir();
std::filesystem::path source_dir();
/// Where the templates and the other plugins that only tests use are built.
std::string test_plugins();
/// Where the stand-in for CUDA and NCCL is built, on which a job with the backend `nccl` runs.
std::filesystem::path standin_folder();

/// The value of one of this process's variables, such as a number of runs.
int number_in_variable(const char* name, int otherwise);

/// Whether a program is on PATH.
bool is_installed(const std::string& name);

/// A free loopback port, from below the launchers' default ports and the range that the kernel
/// hands out. No other call, in any test, returns it again until this process ends.
int free_port();

/// The plain variables that make a process one rank of a job on loopback, added to `more`. Where
/// both have a variable, the value in `more` stays.
Environment rank_variables(int rank, int world_size, int port, Environment more = {});

/// A folder that goes away with all that it holds.
class TempDir {
 public:
  TempDir();
  TempDir(const TempDir&) = delete;
  TempDir& operator=(const TempDir&) = delete;
  ~TempDir();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }

  /// Writes a line to a file below this folder, and makes the folders on the way.
  void put(const std::string& file, const std::string& line) const;

 private:
  std::filesystem::path path_;
};

struct Ended {
  int status = 0;          ///< As a shell gives it: 128 plus the signal for a killed process.
  std::string output;      ///< Standard output and standard error together.
  bool timed_out = false;  ///< It was killed at its deadline.
  int survivors = 0;       ///< Descendants that outlived it by 3 s, and were then killed.
};

/// A running program, in a session of its own. Its descendants carry a mark in their environment,
/// by which they are found and ended.
class Process {
 public:
  /// `environment` is set on top of this process's.
  explicit Process(const std::vector<std::string>& command, const Environment& environment = {});
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process();

  [[nodiscard]] pid_t pid() const { return pid_; }
  [[nodiscard]] std::vector<pid_t> descendants() const;
  [[nodiscard]] std::string output() const;

  /// Waits until the output holds `text` so many times. False if the program ends or time is up.
  bool wait_for_output(const std::string& text, int times = 1,
                       Seconds limit = std::chrono::seconds(60));

  Ended wait(Seconds limit = std::chrono::seconds(60));

 private:
  [[nodiscard]] bool has_ended(detail::Deadline deadline) const;

  std::string mark_;
  detail::Fd output_;
  pid_t pid_ = -1;
};

/// Runs a program to its end. A missed deadline or a survivor fails the test.
Ended run_command(const std::vector<std::string>& command, const Environment& environment = {},
                  Seconds limit = std::chrono::seconds(60));

/// Polls until `condition` holds. False if time is up first.
bool comes_true(const std::function<bool()>& condition, Seconds limit = std::chrono::seconds(30));

/// How often `part` occurs in `text`.
int occurrences(const std::string& text, const std::string& part);

std::string read_file(const std::filesystem::path& path);

}  // namespace cohort::test
