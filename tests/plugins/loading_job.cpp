// A job of two ranks that does some things before it loads its backend:
//
//   loading_job BACKEND [load LIBRARY | chdir FOLDER | gpu]...
//
// It uses std::cout and std::cerr, so the linker moves those objects into the program.
#include <dlfcn.h>
#include <unistd.h>

#include <iostream>

#include "cohort/device.hpp"
#include "cohort/parallel.hpp"
#include "cohort/world.hpp"

int main(int argc, char** argv) try {
  bool on_gpu = false;
  for (int i = 2; i < argc; ++i) {
    const std::string step = argv[i];
    if (step == "load" && ::dlopen(argv[++i], RTLD_NOW | RTLD_GLOBAL) == nullptr) return 2;
    if (step == "chdir" && ::chdir(argv[++i]) != 0) return 2;
    on_gpu |= step == "gpu";
  }
  cohort::Parallel parallel(argv[1], {.nproc_per_node = 2});
  const std::vector<float> sums = parallel.run([&](int rank) {
    cohort::barrier();
    const int own = on_gpu ? cohort::select_device().index : rank;
    return cohort::all_reduce_value(static_cast<float>(own + 1));
  });
  std::cout << "the sum is " << sums[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
