#include "support/command.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <random>
#include <sstream>
#include <thread>

#include "cohort/error.hpp"
#include "os/socket.hpp"
#include "os/system.hpp"
#include "os/text.hpp"

namespace cohort::test {
namespace {

using detail::Clock;
using detail::deadline_in;
using namespace std::chrono_literals;

}  // namespace

std::string program(const std::string& name) { return build_dir() / "bin" / name; }
std::string quoted_program(const std::string& name) {
  std::string word = "'";
  for (const char c : program(name)) word += c == '\'' ? R"('\'')" : std::string(1, c);
  return word + "'";
}

std::filesystem::path build_dir() { return BUILD_DIR; }
std::filesystem::path source_dir() { return SOURCE_DIR; }
std::string test_plugins() { return build_dir() / "test-plugins"; }
std::filesystem::path standin_folder() { return build_dir() / "standin"; }

int number_in_variable(const char* name, int otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoi(text) : otherwise;
}

bool is_installed(const std::string& name) {
  for (const auto& folder : detail::split(detail::current_environment()["PATH"], ':')) {
    if (::access((folder + "/" + name).c_str(), X_OK) == 0) return true;
  }
  return false;
}

int free_port() {
  // A port stays unbound until its job starts, so a test that runs beside this one could draw it
  // too. A claim is a local socket named after the port, which the kernel gives to one holder.
  static std::vector<detail::Fd> claims;
  std::random_device random;
  for (int attempts = 100;; --attempts) {
    const int port = std::uniform_int_distribution(10000, 29000)(random);
    try {
      detail::Fd claim = detail::listen_on(
          detail::Endpoint::private_socket("cohort-test-port-" + std::to_string(port)));
      detail::listen_on({"127.0.0.1", port});
      claims.push_back(std::move(claim));
      return port;
    } catch (const Error&) {
      if (attempts == 0) throw;
    }
  }
}

Environment rank_variables(int rank, int world_size, int port, Environment more) {
  more.insert({{"RANK", std::to_string(rank)},
               {"WORLD_SIZE", std::to_string(world_size)},
               {"MASTER_ADDR", "127.0.0.1"},
               {"MASTER_PORT", std::to_string(port)}});
  return more;
}

TempDir::TempDir()
    : path_(std::filesystem::temp_directory_path() /
            ("cohort-test-" + detail::random_token().substr(0, 12))) {
  std::filesystem::create_directory(path_);
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

void TempDir::put(const std::string& file, const std::string& line) const {
  std::filesystem::create_directories((path_ / file).parent_path());
  std::ofstream(path_ / file) << line << '\n';
}

Process::Process(const std::vector<std::string>& command, const Environment& environment)
    : mark_("TEST_MARK_" + detail::random_token()), output_(::memfd_create("output", MFD_CLOEXEC)) {
  ::fcntl(output_.get(), F_SETFL, O_APPEND);
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (const std::string& word : command) arguments.push_back(const_cast<char*>(word.c_str()));
  arguments.push_back(nullptr);
  pid_ = ::fork();
  if (pid_ < 0) detail::throw_errno("fork");
  if (pid_ != 0) return;
  ::setsid();
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A shell starts background jobs with these ignored.
  for (const int signal : {SIGINT, SIGQUIT, SIGPIPE}) std::signal(signal, SIG_DFL);
  ::dup2(::open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  ::dup2(output_.get(), STDOUT_FILENO);
  ::dup2(output_.get(), STDERR_FILENO);
  ::setenv(mark_.c_str(), "1", 1);
  for (const auto& [name, value] : environment) ::setenv(name.c_str(), value.c_str(), 1);
  ::execvp(arguments[0], arguments.data());
  std::perror(arguments[0]);
  ::_exit(127);
}

Process::~Process() {
  if (pid_ > 0) wait(0s);
}

std::string Process::output() const {
  return read_file("/proc/self/fd/" + std::to_string(output_.get()));
}

bool Process::wait_for_output(const std::string& text, int times, Seconds limit) {
  const auto deadline = deadline_in(limit);
  bool over = false;
  while (occurrences(output(), text) < times) {
    if (over) return false;
    over = has_ended(deadline_in(2ms)) || Clock::now() > deadline;
  }
  return true;
}

Ended Process::wait(Seconds limit) {
  Ended ended;
  ended.timed_out = !has_ended(deadline_in(limit));
  if (ended.timed_out) ::kill(pid_, SIGKILL);
  int status = 0;
  ::waitpid(std::exchange(pid_, -1), &status, 0);
  ended.status = WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);

  const auto grace = deadline_in(3s);
  std::vector<pid_t> left;
  while (!(left = descendants()).empty() && Clock::now() < grace) {
    std::this_thread::sleep_for(10ms);
  }
  for (const pid_t survivor : left) ::kill(survivor, SIGKILL);
  ended.survivors = static_cast<int>(left.size());
  ended.output = output();
  return ended;
}

std::vector<pid_t> Process::descendants() const {
  std::vector<pid_t> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc")) {
    const auto pid = detail::parse_integer(entry.path().filename().native());
    if (pid && read_file(entry.path() / "environ").find(mark_) != std::string::npos) {
      found.push_back(static_cast<pid_t>(*pid));
    }
  }
  return found;
}

bool Process::has_ended(detail::Deadline deadline) const {
  for (;; std::this_thread::sleep_for(1ms)) {
    siginfo_t info{};
    ::waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT);
    if (info.si_pid != 0) return true;
    if (Clock::now() >= deadline) return false;
  }
}

Ended run_command(const std::vector<std::string>& command, const Environment& environment,
                  Seconds limit) {
  Ended ended = Process(command, environment).wait(limit);
  EXPECT_FALSE(ended.timed_out) << detail::join(command, " ") << '\n' << ended.output;
  EXPECT_EQ(ended.survivors, 0) << detail::join(command, " ") << '\n' << ended.output;
  return ended;
}

bool comes_true(const std::function<bool()>& condition, Seconds limit) {
  for (const auto deadline = deadline_in(limit); !condition(); std::this_thread::sleep_for(2ms)) {
    if (Clock::now() > deadline) return false;
  }
  return true;
}

int occurrences(const std::string& text, const std::string& part) {
  int count = 0;
  for (auto at = text.find(part); at != std::string::npos; at = text.find(part, at + part.size())) {
    ++count;
  }
  return count;
}

std::string read_file(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path, std::ios::binary).rdbuf();
  return text.str();
}

}  // namespace cohort::test
