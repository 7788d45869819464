#include "backends/mpi/mpiexec.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <sstream>
#include <stdexcept>

#include "backends/mpi/runtime.hpp"

namespace cohort::mpi {
namespace {

namespace fs = std::filesystem;

// The entries of a list that is separated by colons.
std::vector<fs::path> split_paths(const char* list) {
  std::vector<fs::path> paths;
  std::istringstream entries(list != nullptr ? list : "");
  for (std::string entry; std::getline(entries, entry, ':');) {
    if (!entry.empty()) paths.emplace_back(entry);
  }
  return paths;
}

// The file of the loaded MPI library, with its links resolved; empty if it is unknown.
fs::path loaded_library() {
  const char* path = library_path();
  std::error_code ignored;
  return path != nullptr ? fs::canonical(path, ignored) : fs::path();
}

// Whether this is the library that the plugin was built with. Another of the same ABI may be
// loaded.
bool is_the_configured_library([[maybe_unused]] const fs::path& library) {
#ifdef COHORT_MPI_LIBRARIES
  return std::ranges::any_of(split_paths(COHORT_MPI_LIBRARIES), [&](const fs::path& configured) {
    std::error_code ignored;
    return fs::equivalent(configured, library, ignored);
  });
#else
  return true;
#endif
}

// Where to look, in order: the mpiexec that the build configured, the one that is installed with
// the loaded library, and those on PATH. If the loaded library is not the configured one, the first
// two swap. MPI has no call that names its launcher, so this goes by the usual layout of the files.
std::vector<fs::path> mpiexec_candidates() {
  const fs::path library = loaded_library();
  std::vector<fs::path> candidates;
  // The library lies in <prefix>/lib, or up to two folders below that.
  fs::path prefix = library.parent_path();
  for (int depth = 0; depth < 3 && prefix.has_relative_path(); ++depth) {
    prefix = prefix.parent_path();
    candidates.push_back(prefix / "bin/mpiexec");
  }
  candidates.insert(is_the_configured_library(library) ? candidates.begin() : candidates.end(),
                    COHORT_MPIEXEC);
  for (const fs::path& folder : split_paths(std::getenv("PATH"))) {
    candidates.push_back(folder / "mpiexec");
  }
  return candidates;
}

// A name with the vendor's suffix is preferred. On Debian, plain mpiexec is a link to whichever MPI
// is the system's default. Intel's is a script around mpiexec.hydra.
std::string find_mpiexec(const char* suffix) {
  for (const std::string candidate : mpiexec_candidates()) {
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

#ifdef OPEN_MPI
constexpr bool is_open_mpi_4 = OMPI_MAJOR_VERSION < 5;
#else
constexpr bool is_open_mpi_4 = false;  // It does not have the standard ABI.
#endif

std::vector<std::string> open_mpi_command() {
  std::vector<std::string> command{find_mpiexec(".openmpi"), "--allow-run-as-root",
                                   "--oversubscribe", "--bind-to", "none"};
  const auto set = [&](const char* parameter, const char* value) {
    command.insert(command.end(), {"--mca", parameter, value});
  };
  // One node needs no ssh and no network, and searching for networks takes 0.2 s.
  if (is_open_mpi_4) {
    set("plm", "isolated");
    set("oob_tcp_if_include", "lo");
    set("odls_base_sigkill_timeout", "0");
  }
  if (!user_chose_transport()) {
    set("pml", "ob1");
    set("btl", is_open_mpi_4 ? "self,vader" : "self,sm");
  }
  return command;
}

// Hydra is the launcher of MPICH and Intel MPI.
std::vector<std::string> hydra_command(Vendor vendor) {
  return {find_mpiexec(vendor == Vendor::intel ? ".hydra" : ".mpich"), "-launcher", "fork",
          "-localhost", "127.0.0.1"};
}

}  // namespace

std::vector<std::string> launch_command(int nproc) {
  const Vendor vendor = has_open_mpi_abi ? Vendor::open_mpi : loaded_vendor();
  if (vendor == Vendor::cray)
    throw std::runtime_error("Cray MPICH starts only through the system's mpiexec, aprun or srun");
  std::vector<std::string> command =
      vendor == Vendor::open_mpi ? open_mpi_command() : hydra_command(vendor);
  command.insert(command.end(), {"-n", std::to_string(nproc)});
  return command;
}

}  // namespace cohort::mpi
