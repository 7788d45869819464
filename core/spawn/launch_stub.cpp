// Holds a worker's place under mpirun: it hands the worker the environment that mpirun gave it, and
// stays until the spawning process lets go. external_launcher.hpp tells the whole story.
#include <poll.h>

#include "cohort/codec.hpp"
#include "net/socket.hpp"
#include "util/environment.hpp"
#include "util/log.hpp"

int main(int argc, char** argv) {
  using namespace cohort::detail;
  const Environment environment = current_environment();
  std::optional<std::string> rank;
  for (const char* variable : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"}) {
    if (!rank) rank = lookup(environment, variable);
  }
  if (argc != 2 || !rank) {
    print_line("this program is started by cohort, through an MPI launcher");
    return 2;
  }
  const std::string name = argv[1];
  const Deadline deadline = deadline_in(forever);
  std::string reason;
  const Fd parent = try_connect(Endpoint::private_socket(name), deadline, reason);
  const Fd worker = try_connect(Endpoint::private_socket(name + '-' + *rank), deadline, reason);
  if (!parent) return 1;
  // If the worker has died already, that is the spawning process's news to tell.
  if (worker) send_all(worker.get(), make_frame(encode(environment)), deadline);
  wait_for(parent.get(), POLLIN, deadline);
  return 0;
}
