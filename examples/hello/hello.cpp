// Usage: hello [BACKEND]. Four ranks add up their numbers.
#include <cohort/cohort.hpp>
#include <iostream>

int main(int argc, char** argv) {
  cohort::Parallel parallel(argc > 1 ? argv[1] : "auto", {.nproc_per_node = 4});
  const auto greetings = parallel.run([](int /*local_rank*/) {
    const int rank = cohort::get_rank();
    const int sum = cohort::all_reduce_value(rank);
    return "rank " + std::to_string(rank) + " on " + cohort::backend() + ": the ranks add up to " +
           std::to_string(sum);
  });
  for (const std::string& greeting : greetings) std::cout << greeting << '\n';
}
