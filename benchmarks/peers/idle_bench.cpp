// idle_bench RANKS: on shm, rank 0 comes to a barrier a second late. Prints the largest share of a
// core that a waiting rank used, with all of its threads.
#include <algorithm>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <ctime>
#include <thread>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const auto wait = [](int rank) {
    cohort::barrier();
    const std::clock_t before = std::clock();
    if (rank == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
    cohort::barrier();
    return static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
  };
  const std::vector<double> shares =
      cohort::spawn("shm", wait, {.nproc_per_node = std::stoi(argv[1])});
  std::printf("%f\n", *std::max_element(shares.begin(), shares.end()));
}
