// A helper program for a spawn under mpirun, which mpi_launcher.hpp explains. In both of its forms
// it runs until the spawning process closes the socket NAME.
//
//   cohort_launch_stub NAME              is started by the launcher instead of a worker
//   cohort_launch_stub NAME COMMAND...   runs the launcher
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "os/printing.hpp"
#include "os/process.hpp"
#include "os/socket.hpp"
#include "os/system.hpp"
#include "os/text.hpp"
#include "spawn/stub_message.hpp"

namespace {

using namespace cohort::detail;
using namespace std::chrono_literals;

Fd connect_to(const std::string& name) {
  std::string reason;
  return try_connect(Endpoint::private_socket(name), deadline_in(forever), reason);
}

int stand_in_for_worker(const std::string& name, const Fd& parent) {
  const Environment environment = current_environment();
  std::optional<std::string> rank;
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"}) {
    if (!rank) rank = lookup(environment, variable);
  }
  if (!rank) throw std::runtime_error("the MPI launcher did not say which rank this is");
  // If the worker has died already, the spawning process will report that.
  if (const Fd worker = connect_to(name + '-' + *rank)) send_stub_message(worker, environment);
  wait_for(parent.get(), POLLIN, deadline_in(forever));
  return 0;
}

bool ends_within(pid_t pid, cohort::Seconds timeout) {
  const Deadline deadline = deadline_in(timeout);
  while (::waitpid(pid, nullptr, WNOHANG) == 0) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

// A new folder that only this user can read. It is removed with all that it holds.
struct PrivateFolder {
  explicit PrivateFolder(const std::filesystem::path& parent)
      : path(absolute(parent) / "cohort-XXXXXX") {
    if (::mkdtemp(path.data()) == nullptr) path.clear();
  }
  PrivateFolder(const PrivateFolder&) = delete;
  PrivateFolder& operator=(const PrivateFolder&) = delete;
  ~PrivateFolder() {
    std::error_code ignored;
    if (!path.empty()) std::filesystem::remove_all(path, ignored);
  }

  std::string path;  // Empty if the folder cannot be made, and errno then says why.
};

// Open MPI's mpirun sometimes deadlocks on its way out, after a rank has died inside MPI_Init, and
// it leaves its files behind if it is killed. So it gets a limited time to end, and folders of its
// own for its temporary files and its shared memory segments.
int run_launcher(const std::vector<std::string>& command, const Fd& parent) {
  // A scheduler signals every process of a job. This one stays until the launcher has ended.
  sigset_t all;
  sigset_t mask;
  sigfillset(&all);
  ::sigprocmask(SIG_BLOCK, &all, &mask);
  Environment environment = current_environment();
  std::error_code unusable;
  std::filesystem::path base = std::filesystem::temp_directory_path(unusable);
  if (unusable) base = "/tmp";
  const PrivateFolder temporary(base);
  if (temporary.path.empty()) throw_errno("cannot make a folder in " + base.string());
  environment["TMPDIR"] = temporary.path;
  // Without a usable /dev/shm, Open MPI puts the segments with its temporary files.
  const char* segment_variable = "OMPI_MCA_btl_vader_backing_directory";
  const PrivateFolder segments(lookup(environment, segment_variable).value_or("/dev/shm"));
  if (!segments.path.empty()) environment[segment_variable] = segments.path;
  const ProcessImage image(command, environment);
  const pid_t pid = ::fork();
  if (pid == 0) {
    ::sigprocmask(SIG_SETMASK, &mask, nullptr);
    ::_exit(image.exec());
  }

  bool ended = pid < 0;
  while (!ended && !wait_for(parent.get(), POLLIN, deadline_in(50ms))) ended = ends_within(pid, 0s);
  for (const int signal : {SIGTERM, SIGKILL}) {
    ended = ended || ends_within(pid, 1200ms);
    if (!ended) ::kill(pid, signal);
  }
  if (!ended) ::waitpid(pid, nullptr, 0);
  return pid < 0 ? 1 : 0;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("this program is started by cohort, to spawn under MPI");
  const Fd parent = connect_to(argv[1]);
  if (!parent) return 1;
  return argc == 2 ? stand_in_for_worker(argv[1], parent)
                   : run_launcher({argv + 2, argv + argc}, parent);
} catch (const std::exception&) {
  print_line(text_of(std::current_exception()));
  return 2;
}
