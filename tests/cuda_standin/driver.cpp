// The stand-in's libcuda and libnvidia-ml: only what can be asked without starting CUDA.
#include "cuda_standin/gpu.hpp"

#pragma GCC visibility push(default)

extern "C" {

int cuDriverGetVersion(int* version) { return cudaDriverGetVersion(version); }

int cuCtxGetCurrent(void** context) {
  constexpr int not_initialized = 3;
  *context = nullptr;
  return standin::counters().started ? 0 : not_initialized;
}

int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  // NVML ignores CUDA_VISIBLE_DEVICES, but a control group hides GPUs from it too.
  *count = standin::number_from("STANDIN_CONFINED", 0) != 0
               ? standin::visible_gpus().size()
               : standin::number_from("STANDIN_GPUS", 8);
  return 0;
}
}

#pragma GCC visibility pop
