#include <gtest/gtest.h>

#include <cstdlib>

#include "cohort/worker.hpp"

int main(int argc, char** argv) {
  cohort::run_if_worker();

  // Open MPI stays on loopback, and runs as root and with more ranks than cores.
  ::setenv("OMPI_MCA_oob_tcp_if_include", "lo", 0);
  ::setenv("OMPI_MCA_btl_tcp_if_include", "lo", 0);
  ::setenv("OMPI_MCA_rmaps_base_oversubscribe", "1", 0);
  ::setenv("PRTE_MCA_rmaps_default_mapping_policy", ":oversubscribe", 0);
  ::setenv("OMPI_ALLOW_RUN_AS_ROOT", "1", 0);
  ::setenv("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1", 0);

  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
