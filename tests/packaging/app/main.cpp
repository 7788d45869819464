// An application from outside the checkout. It prints the sum of 1, 2 and 3 on a backend.
#include <cohort/cohort.hpp>
#include <cstdio>

int main(int argc, char** argv) try {
  cohort::Parallel parallel(argc > 1 ? argv[1] : "auto", {.nproc_per_node = 3});
  const auto sums = parallel.run([](int rank) { return cohort::all_reduce_value(rank + 1); });
  std::printf("%d %d %d\n", sums.at(0), sums.at(1), sums.at(2));
} catch (const cohort::Error& error) {
  std::printf("%s\n", error.what());
  return 1;
}
