// Runs on a backend that was built apart from cohort and is shipped with this program.
#include <cohort/cohort.hpp>
#include <cstdio>
#include <filesystem>

int main() try {
  const auto backends = std::filesystem::read_symlink("/proc/self/exe").parent_path() / "backends";
  cohort::Parallel parallel("mailbox",
                            {.nproc_per_node = 3, .settings = {{"plugin_path", backends}}});
  parallel.run([](int local_rank) {
    const int sum = cohort::all_reduce_value(local_rank + 1);
    if (cohort::is_main_process()) {
      std::printf("the sum on %s is %d\n", cohort::backend().c_str(), sum);
    }
  });
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
