#include "backends/mpi/launcher.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <stdexcept>

#include "backends/mpi/runtime.hpp"

namespace cohort::mpi {
namespace {

namespace fs = std::filesystem;

enum class Family { open_mpi_4, open_mpi_5, mpich, intel };

// Within an ABI, the library that is loaded need not be the one that the plugin was built with.
Family find_family() {
#ifdef OPEN_MPI
  return OMPI_MAJOR_VERSION < 5 ? Family::open_mpi_4 : Family::open_mpi_5;
#else
  const std::string version = library_version();
  if (version.find("CRAY") != std::string::npos)
    throw std::runtime_error("Cray MPICH starts only through the system's mpiexec, aprun or srun");
  if (version.starts_with("Open MPI")) return Family::open_mpi_5;
  return version.starts_with("Intel") ? Family::intel : Family::mpich;
#endif
}

fs::path loaded_library() {
  Dl_info info{};
  std::error_code ignored;
  // Tools replace the MPI_ names, and leave the PMPI_ ones.
  if (::dladdr(reinterpret_cast<void*>(&PMPI_Init_thread), &info) == 0) return {};
  return fs::canonical(info.dli_fname, ignored);
}

bool is_the_configured_library([[maybe_unused]] const fs::path& library) {
#ifdef COHORT_MPI_LIBRARIES
  std::istringstream files(COHORT_MPI_LIBRARIES);
  std::error_code ignored;
  for (std::string file; std::getline(files, file, ':');) {
    if (fs::equivalent(file, library, ignored)) return true;
  }
  return false;
#else
  return true;
#endif
}

// The launcher that was configured, the one that is installed with the library, and those on PATH.
// The first two change places if the library is another than the configured one.
std::vector<fs::path> launcher_candidates() {
  const fs::path library = loaded_library();
  std::vector<fs::path> candidates;
  // The library lies in lib, or up to two folders below.
  fs::path prefix = library.parent_path();
  for (int depth = 0; depth < 3 && prefix.has_relative_path(); ++depth) {
    prefix = prefix.parent_path();
    candidates.push_back(prefix / "bin/mpiexec");
  }
  candidates.insert(is_the_configured_library(library) ? candidates.begin() : candidates.end(),
                    COHORT_MPIEXEC);
  const char* path = std::getenv("PATH");
  std::istringstream folders(path != nullptr ? path : "");
  for (std::string folder; std::getline(folders, folder, ':');) {
    if (!folder.empty()) candidates.push_back(fs::path(folder) / "mpiexec");
  }
  return candidates;
}

// Debian points mpiexec at whichever MPI is preferred today, and keeps each under a name with a
// suffix. Intel's mpiexec is a script around the one with a suffix.
std::string find_launcher(const char* suffix) {
  for (const std::string candidate : launcher_candidates()) {
    for (const std::string& file : {candidate + suffix, candidate}) {
      if (::access(file.c_str(), X_OK) == 0) return file;
    }
  }
  throw std::runtime_error("There is no mpiexec beside " + loaded_library().string() +
                           " or on PATH; install the launcher of " + library_version());
}

bool user_chose_transport() {
  return std::getenv("OMPI_MCA_pml") != nullptr || std::getenv("OMPI_MCA_btl") != nullptr;
}

}  // namespace

std::vector<std::string> launch_command(int nproc) {
  std::vector<std::string> command;
  const auto add = [&](std::initializer_list<std::string> words) {
    command.insert(command.end(), words);
  };
  switch (const Family family = find_family()) {
    case Family::open_mpi_4:
    case Family::open_mpi_5:
      add({find_launcher(".openmpi"), "--allow-run-as-root", "--oversubscribe", "--bind-to",
           "none"});
      // One node needs no ssh and no network, and searching for networks takes 0.2 s.
      if (family == Family::open_mpi_4) {
        add({"--mca", "plm", "isolated", "--mca", "oob_tcp_if_include", "lo", "--mca",
             "odls_base_sigkill_timeout", "0"});
      }
      if (!user_chose_transport()) {
        add({"--mca", "pml", "ob1", "--mca", "btl",
             family == Family::open_mpi_4 ? "self,vader" : "self,sm"});
      }
      break;
    case Family::mpich:
      add({find_launcher(".mpich"), "-launcher", "fork", "-localhost", "127.0.0.1"});
      break;
    case Family::intel:
      add({find_launcher(".hydra"), "-launcher", "fork", "-localhost", "127.0.0.1"});
      break;
  }
  add({"-n", std::to_string(nproc)});
  return command;
}

}  // namespace cohort::mpi
