// The two helpers of a spawn under mpirun; external_launcher.hpp tells the whole story. Both stay
// until the spawning process lets go of the socket NAME.
//
//   cohort_launch_stub NAME              holds a worker's place under the launcher
//   cohort_launch_stub NAME COMMAND...   runs the launcher
#include <poll.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "cohort/codec.hpp"
#include "net/socket.hpp"
#include "spawn/process.hpp"
#include "util/log.hpp"
#include "util/system.hpp"

namespace {

using namespace cohort::detail;
using namespace std::chrono_literals;

Fd connect_to(const std::string& name) {
  std::string reason;
  return try_connect(Endpoint::private_socket(name), deadline_in(forever), reason);
}

int hold_place(const std::string& name, const Fd& parent) {
  const Environment environment = current_environment();
  std::optional<std::string> rank;
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"}) {
    if (!rank) rank = lookup(environment, variable);
  }
  if (!rank) throw std::runtime_error("the MPI launcher did not say which rank this is");
  // If the worker has died already, that is the spawning process's news to tell.
  if (const Fd worker = connect_to(name + '-' + *rank)) {
    send_all(worker.get(), make_frame(encode(environment)), deadline_in(forever));
  }
  wait_for(parent.get(), POLLIN, deadline_in(forever));
  return 0;
}

bool ends_within(pid_t pid, cohort::Seconds patience) {
  const Deadline deadline = deadline_in(patience);
  while (::waitpid(pid, nullptr, WNOHANG) == 0) {
    if (Clock::now() >= deadline) return false;
    std::this_thread::sleep_for(1ms);
  }
  return true;
}

// Open MPI leaves its shared memory files behind if a rank or mpirun is killed at the wrong moment.
// Directs them to a new folder inside their usual one, and returns it; empty if it cannot be made.
std::string make_segment_folder(Environment& environment) {
  const char* variable = "OMPI_MCA_btl_vader_backing_directory";
  std::string folder = lookup(environment, variable).value_or("/dev/shm") + "/cohort-mpi-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) return "";
  environment[variable] = folder;
  return folder;
}

// Open MPI's mpirun sometimes deadlocks on its way out, after a rank has died inside MPI_Init. So
// it gets a folder of its own for its files, and only so long to end.
int run_launcher(const std::vector<std::string>& command, const Fd& parent) {
  std::error_code unusable;
  const std::filesystem::path base = std::filesystem::temp_directory_path(unusable);
  std::string folder = (unusable ? "/tmp" : base) / "cohort-XXXXXX";
  if (::mkdtemp(folder.data()) == nullptr) throw_errno("cannot make the folder " + folder);
  Environment environment = current_environment();
  environment["TMPDIR"] = folder;
  const std::string segments = make_segment_folder(environment);
  const ProcessImage image(command, environment);
  const pid_t pid = ::fork();
  if (pid == 0) image.exec();

  bool ended = pid < 0;
  while (!ended && !wait_for(parent.get(), POLLIN, deadline_in(50ms))) ended = ends_within(pid, 0s);
  for (const int signal : {SIGTERM, SIGKILL}) {
    ended = ended || ends_within(pid, 1200ms);
    if (!ended) ::kill(pid, signal);
  }
  if (!ended) ::waitpid(pid, nullptr, 0);
  std::filesystem::remove_all(folder);
  if (!segments.empty()) std::filesystem::remove_all(segments);
  return pid < 0 ? 1 : 0;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 2) throw std::runtime_error("this program is started by cohort, to spawn under MPI");
  const Fd parent = connect_to(argv[1]);
  if (!parent) return 1;
  return argc == 2 ? hold_place(argv[1], parent) : run_launcher({argv + 2, argv + argc}, parent);
} catch (const std::exception& error) {
  print_line(error.what());
  return 2;
}
