// openblas_job BACKEND: spawns from a process whose OpenBLAS threads are running, and uses them
// again in the workers.
#include <cblas.h>

#include <cstdio>

#include "cohort/cohort.hpp"

namespace {

float corner_of_square(float element) {
  constexpr int n = 256;
  const std::vector<float> a(n * n, element);
  std::vector<float> c(n * n);
  cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, n, n, n, 1, a.data(), n, a.data(), n, 0,
              c.data(), n);
  return c.back();
}

}  // namespace

int main(int /*argc*/, char** argv) {
  openblas_set_num_threads(2);
  const float before = corner_of_square(1);
  const auto work = [&](int rank) {
    return cohort::all_reduce_value(before + corner_of_square(static_cast<float>(rank + 1)));
  };
  const std::vector<float> sums = cohort::spawn(argv[1], work, {.nproc_per_node = 2});
  std::printf("%g %g %g\n", sums[0], sums[1], corner_of_square(3));
}
