#include "spawn/outer_job.hpp"

#include <algorithm>
#include <initializer_list>

namespace cohort::detail {
namespace {

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

}  // namespace

bool is_scheduler_variable(std::string_view name) {
  // clang-format off
  return starts_with_any(name, {
      "SLURM_", "SLURMD_",
      "SGE_", "PE_HOSTFILE",                   // Grid Engine
      "PBS_",                                  // PBS and Torque
      "LSB_", "LSF_", "JSM_", "CSM_",          // LSF and its jsrun
      "FLUX_",
      "PALS_",
      "ALPS_", "BASIL_", "BATCH_PARTITION_ID", // Cray's aprun
      "COBALT_",
      "LOADL_", "MP_CHILD",                    // LoadLeveler and its poe
      "NB_PARALLEL_JOB_HOSTS",                 // Netbatch
      "PJM_"});                                // Fujitsu
  // clang-format on
}

bool is_mpi_job_variable(std::string_view name) {
  // These describe the installation, or ask for diagnostics.
  if (starts_with_any(name, {"PMIX_MCA_", "PMIX_INSTALL_PREFIX", "PMIX_PREFIX", "PMIX_DESTDIR",
                             "HYDRA_DEBUG", "I_MPI_HYDRA_DEBUG", "I_MPI_HYDRA_TOPOLIB"})) {
    return false;
  }
  // clang-format off
  return starts_with_any(name, {
      "PMI_", "PMIX_",
      // Open MPI, and PRRTE, which is its launcher from version 5
      "OMPI_COMM_", "OMPI_UNIVERSE", "OMPI_MCA_ess", "OMPI_MCA_orte_", "OMPI_MCA_pmix",
      "OMPI_MCA_plm", "OMPI_MCA_prte_", "OMPI_MCA_ras", "OMPI_MCA_rmaps",
      "PRTE_LAUNCHED", "PRTE_MCA_ess", "PRTE_MCA_plm", "PRTE_MCA_prte_", "PRTE_MCA_ras",
      "PRTE_MCA_rmaps",
      // Hydra, the launcher of MPICH
      "HYDRA_", "HYDI_", "MPI_LOCAL",
      // Intel MPI
      "I_MPI_HYDRA_", "I_MPI_PMI", "I_MPI_PERHOST", "I_MPI_INFO_", "I_MPI_PIN_INFO",
      "I_MPI_PIN_MAPPING",
      // MVAPICH's mpirun_rsh
      "MV2_COMM_WORLD_", "MVP_COMM_WORLD_", "MPIRUN_", "MPISPAWN_"});
  // clang-format on
}

}  // namespace cohort::detail
