// A backend with a transport of its own: files in a folder that all ranks can see. Beyond
// plugins/template, it shows a setting, a start through the store, more reductions, and abort.
#include <atomic>
#include <cohort/dist_model.hpp>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

namespace {

namespace fs = std::filesystem;

class Mailbox final : public cohort::DistModel {
 public:
  // The setting is also read from the variable COHORT_MAILBOX_FOLDER.
  static cohort::BackendFacts probe() { return {.version = "1.0", .settings = "mailbox_folder"}; }

  explicit Mailbox(const cohort::Host& host) : host_(host) {
    if (host.rank() == 0) {
      std::random_device random;
      const fs::path parent = host.setting("mailbox_folder").value_or(fs::temp_directory_path());
      const fs::path folder =
          parent / ("mailbox-" + std::to_string(random()) + std::to_string(random()));
      fs::create_directory(folder);
      fs::permissions(folder, fs::perms::owner_all);
      host.store_set("folder", folder.native());
    }
    folder_ = host.store_get("folder");
    std::ofstream(marker()).put('\n');
    gather_bytes({}, nullptr);  // No rank may remove the folder before all markers are in it.
  }

  // The last rank to go finds the folder empty. After a failure, none waits for its letters.
  ~Mailbox() override {
    std::error_code ignored;
    if (aborted_) fs::remove_all(folder_, ignored);
    fs::remove(marker(), ignored);
    fs::remove(folder_, ignored);
  }

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }

  // The host's kernels take every type and operator.
  [[nodiscard]] bool reduces(cohort::DataType /*type*/, cohort::Op /*op*/) const override {
    return true;
  }

  void all_reduce(const cohort::Call& call) override {
    const cohort::ConstBuffer input = call.input();
    std::vector<char> all(input.size_bytes() * get_world_size());
    gather_bytes(input, all.data());
    std::vector<const void*> inputs(get_world_size());
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      inputs[rank] = &all[rank * input.size_bytes()];
    }
    void* const output = call.output().data();
    host_.reduce({&output, 1}, inputs, input.count(), input.type(), call.op());
  }

  void all_gather(const cohort::Call& call) override {
    gather_bytes(call.input(), static_cast<char*>(call.output().data()));
  }

  void barrier(const cohort::Call& /*call*/) override { gather_bytes({}, nullptr); }
  void finalize() override {}

  // Called from another thread when a rank has died or a deadline has passed.
  void abort() noexcept override { aborted_ = true; }

 private:
  void gather_bytes(cohort::ConstBuffer mine, char* all) {
    const auto size = static_cast<std::streamsize>(mine.size_bytes());
    const fs::path draft = letter(get_rank(), -1);
    std::ofstream out(draft, std::ios::binary);
    if (!out.write(static_cast<const char*>(mine.data()), size).flush()) {
      throw std::runtime_error("cannot write " + draft.native());
    }
    // A link appears at once and whole, and each reader can delete its own.
    for (int to = 0; to < get_world_size(); ++to) {
      fs::create_hard_link(draft, letter(get_rank(), to));
    }
    fs::remove(draft);

    for (int from = 0; from < get_world_size(); ++from) {
      const fs::path path = letter(from, get_rank());
      while (!fs::exists(path)) {
        if (aborted_) throw std::runtime_error("aborted");
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      }
      if (!std::ifstream(path, std::ios::binary).read(all + (from * size), size)) {
        throw std::runtime_error("cannot read " + path.native());
      }
      fs::remove(path);
    }
    ++round_;
  }

  [[nodiscard]] fs::path marker() const { return folder_ / ("rank" + std::to_string(get_rank())); }

  [[nodiscard]] fs::path letter(int from, int to) const {
    return folder_ /
           (std::to_string(round_) + '.' + std::to_string(from) + '.' + std::to_string(to));
  }

  cohort::Host host_;
  fs::path folder_;
  std::uint64_t round_ = 0;
  std::atomic<bool> aborted_ = false;
};

}  // namespace

COHORT_EXPORT_BACKEND("mailbox", Mailbox)
