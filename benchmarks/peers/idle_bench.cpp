// idle_bench RANKS: on shm, rank 0 comes a second late to a barrier, to its sends, and to an async
// barrier. Prints the largest share of a core that a waiting rank used, with all of its threads.
#include <algorithm>
#include <cohort/cohort.hpp>
#include <cstdio>
#include <ctime>
#include <thread>

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const auto wait = [](int rank) {
    const auto share_in = [rank](const auto& call) {
      cohort::barrier();
      const std::clock_t before = std::clock();
      if (rank == 0) std::this_thread::sleep_for(std::chrono::seconds(1));
      call();
      return static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC;
    };
    const auto receive = [rank] {
      std::array message{0};
      for (int peer = 1; rank == 0 && peer < cohort::get_world_size(); ++peer)
        cohort::send(message, peer);
      if (rank != 0) cohort::recv_async(message, 0).wait();
    };
    return std::max({share_in([] { cohort::barrier(); }), share_in(receive),
                     share_in([] { cohort::barrier_async().wait(); })});
  };
  const std::vector<double> shares =
      cohort::spawn("shm", wait, {.nproc_per_node = std::stoi(argv[1])});
  std::printf("%f\n", *std::max_element(shares.begin(), shares.end()));
}
