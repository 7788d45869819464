// A job of two ranks that does some things before it loads its backend:
//
//   loading_job BACKEND [load LIBRARY | chdir FOLDER | chdir_later FOLDER | fresh | gpu]...
//
// It uses std::cout and std::cerr, so the linker moves those objects into the program.
#include <dlfcn.h>
#include <unistd.h>

#include <iostream>

#include "cohort/device.hpp"
#include "cohort/parallel.hpp"
#include "cohort/world.hpp"

namespace {

float add_up(int rank, bool on_gpu) {
  cohort::barrier();
  const int own = on_gpu ? cohort::select_device().index : rank;
  return cohort::all_reduce_value(static_cast<float>(own + 1));
}

const cohort::Worker worker("add_up", add_up);

}  // namespace

int main(int argc, char** argv) try {
  cohort::run_if_worker();
  bool on_gpu = false;
  bool fresh = false;
  const char* later_folder = ".";
  for (int i = 2; i < argc; ++i) {
    const std::string step = argv[i];
    if (step == "load" && ::dlopen(argv[++i], RTLD_NOW | RTLD_GLOBAL) == nullptr) return 2;
    if (step == "chdir" && ::chdir(argv[++i]) != 0) return 2;
    if (step == "chdir_later") later_folder = argv[++i];
    on_gpu |= step == "gpu";
    fresh |= step == "fresh";
  }
  cohort::Parallel parallel(argv[1], {.nproc_per_node = 2});
  if (::chdir(later_folder) != 0) return 2;
  const std::vector<float> sums =
      fresh ? parallel.run(worker, on_gpu) : parallel.run(add_up, on_gpu);
  std::cout << "the sum is " << sums[0] << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
