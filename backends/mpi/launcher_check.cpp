#include "backends/mpi/launcher_check.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "backends/mpi/runtime.hpp"

namespace cohort::mpi {
namespace {

// Core passes a size of 1 both for a job of one and for a launcher that announces no size. A plugin
// cannot see core's table of launchers, so the variables that tell the two apart are listed here.
//
// The launchers that set these sizes may run inside any other, so a size of 1 in one of them is
// final.
constexpr std::array inner_size_variables{"WORLD_SIZE", "HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE",
                                          "PMI_SIZE"};
constexpr std::array size_variables{"MV2_COMM_WORLD_SIZE", "MVP_COMM_WORLD_SIZE",
                                    "JSM_NAMESPACE_SIZE", "FLUX_JOB_SIZE"};
constexpr std::array rank_variables{"MV2_COMM_WORLD_RANK",
                                    "MVP_COMM_WORLD_RANK",
                                    "JSM_NAMESPACE_RANK",
                                    "FLUX_TASK_RANK",
                                    "PALS_RANKID",
                                    "ALPS_APP_PE",
                                    "PMI_RANK",
                                    "PMI_ID",
                                    "PMIX_RANK"};

std::string value_of(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

bool is_one(const char* variable) { return value_of(variable) == "1"; }

// Open MPI 4 sets this variable when it starts without a launcher, and may then set PMIX_RANK too.
bool is_open_mpi_singleton() { return value_of("OMPI_MCA_ess") == "singleton"; }

// A variable which suggests that a launcher has started several ranks.
struct Evidence {
  std::string text;       // "NAME is VALUE", or empty if there is no such variable.
  bool is_proof = false;  // If false, it only shows that this is rank 0 of a job of unknown size.
};

Evidence find_evidence() {
  const auto cite = [](const char* variable, bool is_proof) {
    return Evidence{std::string(variable) + " is " + value_of(variable), is_proof};
  };
  if (std::ranges::any_of(inner_size_variables, is_one)) return {};
  for (const char* variable : size_variables) {
    if (!value_of(variable).empty() && !is_one(variable)) return cite(variable, true);
  }
  Evidence evidence;
  for (const char* variable : rank_variables) {
    if (value_of(variable).empty()) continue;
    evidence = cite(variable, value_of(variable) != "0");
    if (evidence.is_proof) return evidence;
  }
  const bool is_alone = std::ranges::any_of(size_variables, is_one) ||
                        is_one("SLURM_STEP_NUM_TASKS") || is_open_mpi_singleton();
  return is_alone ? Evidence{} : evidence;
}

const Evidence& evidence() {
  static const Evidence found = find_evidence();
  return found;
}

// Whether MPI has connected to a launcher, so that its world of one is the whole job.
bool has_reached_launcher() {
  if (loaded_vendor() == Vendor::open_mpi)
    return !value_of("PMIX_NAMESPACE").empty() && !is_open_mpi_singleton();
  // MPICH and its relatives have this attribute only from a launcher.
  int* number = nullptr;
  int is_set = 0;
  check(MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, static_cast<void*>(&number), &is_set),
        "MPI_Comm_get_attr");
  return is_set != 0;
}

[[noreturn]] void throw_mismatch(const std::string& finding) {
  throw std::runtime_error(finding +
                           ": the launcher and the plugin are from mismatched MPI builds. Use that "
                           "library's own mpirun, or rebuild the plugin");
}

}  // namespace

void read_launcher_variables() { evidence(); }

void require_matching_launcher(int mpi_size, int announced_size) {
  if (mpi_size < announced_size) {
    throw_mismatch("the launcher started " + std::to_string(announced_size) + " ranks, but " +
                   library_version() + " sees " + std::to_string(mpi_size));
  }
  if (mpi_size != 1 || announced_size != 1) return;
  if (evidence().text.empty() || (!evidence().is_proof && has_reached_launcher())) return;
  throw_mismatch(evidence().text + ", so a launcher started this process, but " +
                 library_version() + " cannot reach it and sees a world of one");
}

}  // namespace cohort::mpi
