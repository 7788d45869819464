// spawn_bench BACKEND: spawns two ranks, passes a barrier and exits. It is timed from outside.
#include <cohort/cohort.hpp>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  cohort::spawn(argv[1], [](int /*local_rank*/) { cohort::barrier(); }, {.nproc_per_node = 2});
}
