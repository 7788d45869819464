// Decides whether the nccl backend can run on this node, without starting CUDA.
#include <nccl.h>

#include "backends/cuda/gpu_count.hpp"
#include "backends/cuda/runtime.hpp"
#include "backends/nccl/library.hpp"
#include "backends/nccl/nccl_model.hpp"
#include "backends/nccl/settings.hpp"

namespace cohort::nccl {
namespace {

std::string library_version() {
  const int code = loaded_version();
  std::string name = name_of_version(code);
  if (code < NCCL_VERSION(2, 18, 0)) {
    throw std::runtime_error("this process has loaded " + name + ", but 2.18 or later is needed");
  }
  return name;
}

// This asks the driver directly, because cuDriverGetVersion works without starting CUDA.
void require_driver() {
  const auto get_version = cuda::find_function<int(int*)>("libcuda.so.1", "cuDriverGetVersion");
  int version = 0;
  if (get_version == nullptr || get_version(&version) != 0) throw cuda::no_driver();
  if (version / 1000 < CUDART_VERSION / 1000) throw cuda::old_driver(version);
}

}  // namespace

BackendFacts NcclModel::probe() {
  BackendFacts facts{.version = library_version(), .settings = Settings::names};
  require_driver();
  const int gpus = cuda::visible_gpus();
  if (gpus == 0) throw cuda::no_device();
  // If the GPUs could not be counted, "auto" does not choose this backend.
  facts.priority = gpus == cuda::unknown_count ? 0 : 30;
  facts.local_rank_limit = gpus;
  return facts;
}

}  // namespace cohort::nccl
