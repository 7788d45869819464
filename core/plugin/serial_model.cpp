// The backend "serial", which serves a process outside any scope.
#include <cstring>

#include "cohort/dist_model.hpp"
#include "os/system.hpp"
#include "plugin/loader.hpp"

namespace cohort::detail {
namespace {

class SerialModel final : public DistModel {
 public:
  explicit SerialModel(const Host& host) {
    if (host.world_size() == 1) return;
    throw std::runtime_error("it is a world of one, but this job has " +
                             std::to_string(host.world_size()) + " ranks; choose another backend");
  }

  static BackendFacts probe() {
    return {.version = "cohort " + library_version(), .local_rank_limit = 1};
  }

  [[nodiscard]] int get_rank() const override { return 0; }
  [[nodiscard]] int get_local_rank() const override { return 0; }
  [[nodiscard]] int get_world_size() const override { return 1; }
  [[nodiscard]] bool reduces(DataType /*type*/, Op /*op*/) const override { return true; }
  void all_reduce(const Call& call) override { all_gather(call); }
  void all_gather(const Call& call) override {
    std::memmove(call.output().data(), call.input().data(), call.input().size_bytes());
  }
  void barrier(const Call& /*call*/) override {}
  void finalize() override {}
};

}  // namespace

cohort_plugin serial_plugin() { return make_plugin<SerialModel>("serial"); }

}  // namespace cohort::detail
