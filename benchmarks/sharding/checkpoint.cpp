// Usage: bench_checkpoint FOLDER [RANKS]
// Times save_sharded and load_sharded beside plain writes and reads of the same bytes, in turns.
// Each rank has its rows of 24 matrices of 3072 by 2048 floats, which are 604 MB in all.
#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <map>

#include "measure.hpp"

namespace {

namespace fs = std::filesystem;

constexpr std::size_t matrices = 24;
constexpr std::size_t rows = 3072;
constexpr std::size_t columns = 2048;

void require(bool holds, const char* what) {
  if (!holds) throw std::runtime_error(what);
}

std::vector<cohort::Shard> cut(std::vector<float>& memory, bool by_columns) {
  const std::size_t count = memory.size() / matrices;
  std::vector<std::size_t> shape{rows, columns};
  std::vector<std::size_t> offsets{0, 0};
  shape[by_columns] /= cohort::get_world_size();
  offsets[by_columns] = shape[by_columns] * cohort::get_rank();
  std::vector<cohort::Shard> shards;
  shards.reserve(matrices);
  for (std::size_t i = 0; i < matrices; ++i) {
    shards.push_back(
        {"w" + std::to_string(i), {&memory[i * count], count}, shape, {rows, columns}, offsets});
  }
  return shards;
}

void write_plainly(const fs::path& path, const std::vector<cohort::Shard>& shards, bool syncs) {
  const int file = open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL, 0666);
  for (const cohort::Shard& shard : shards) {
    const auto bytes = static_cast<ssize_t>(shard.data.size_bytes());
    require(write(file, shard.data.data(), bytes) == bytes, "cannot write");
  }
  require((!syncs || fsync(file) == 0) && close(file) == 0, "cannot write");
}

void read_plainly(const fs::path& path, const std::vector<cohort::Shard>& shards) {
  const int file = open(path.c_str(), O_RDONLY);
  for (const cohort::Shard& shard : shards) {
    const auto bytes = static_cast<ssize_t>(shard.data.size_bytes());
    require(read(file, shard.data.data(), bytes) == bytes, "cannot read");
  }
  close(file);
}

void measure(const fs::path& root) {
  require(1024 % cohort::get_world_size() == 0, "the number of ranks must be a power of 2");
  std::vector<float> memory(matrices * rows * columns / cohort::get_world_size(), 1);
  const auto by_rows = cut(memory, false);
  const auto by_columns = cut(memory, true);
  const double before = bench::peak_mib();
  const fs::path plain = root / ("plain" + std::to_string(cohort::get_rank()));
  const fs::path folder = root / "sharded";
  std::map<std::string, std::vector<double>> times;
  const auto time = [&](const char* name, const std::function<void()>& action) {
    times[name].push_back(bench::seconds_of(action));
  };
  const auto remove = [&](const fs::path& path) {
    if (path == plain || cohort::is_main_process()) fs::remove_all(path);
    sync();
  };
  for (int round = 0; round < 9; ++round) {
    time("write", [&] { write_plainly(plain, by_rows, false); });
    remove(plain);
    time("write and fsync", [&] { write_plainly(plain, by_rows, true); });
    time("read", [&] { read_plainly(plain, by_rows); });
    remove(plain);
    time("save", [&] { cohort::save_sharded(folder, by_rows); });
    time("load", [&] { cohort::load_sharded(folder, by_rows); });
    time("load by columns", [&] { cohort::load_sharded(folder, by_columns); });
    remove(folder);
  }
  const double extra = bench::peak_mib() - before;
  for (int round = 0; round < 9; ++round) {
    cohort::PendingSave pending;
    time("start in the background", [&] { pending = cohort::save_sharded_async(folder, by_rows); });
    pending.wait();
    remove(folder);
  }
  if (!cohort::is_main_process()) return;
  for (const auto& [own, peer] : {std::pair("save", "write and fsync"),
                                  {"save", "write"},
                                  {"start in the background", "write"},
                                  {"load", "read"},
                                  {"load by columns", "read"}}) {
    const double ours = bench::median(times[own]);
    const double theirs = bench::median(times[peer]);
    std::printf("%-24s %.3f s  %.2fx the time of %s (%.3f s)\n", own, ours, ours / theirs, peer,
                theirs);
  }
  std::printf("further memory without the background: %.1f MiB\n", extra);
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc > 1, "usage: bench_checkpoint FOLDER [RANKS]");
  const fs::path root = fs::path(argv[1]) / ("bench_checkpoint." + std::to_string(getpid()));
  fs::create_directories(root);
  cohort::spawn("shm", [&](int) { measure(root); },
                {.nproc_per_node = argc > 2 ? std::stoi(argv[2]) : 2});
  fs::remove_all(root);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
