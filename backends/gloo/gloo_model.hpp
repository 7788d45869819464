// The backend on Gloo's TCP transport.
#pragma once

#include <memory>
#include <vector>

#include "cohort/dist_model.hpp"

namespace cohort::gloo_backend {

class Mesh;

/// Gloo has no reduce_scatter, and no uneven gather or scatter; core derives them from `exchange`.
class GlooModel final : public DistModel {
 public:
  explicit GlooModel(const Host& host);
  static BackendFacts probe();

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }
  [[nodiscard]] bool reduces(DataType /*type*/, Op op) const override { return op != Op::avg; }
  void capabilities(cohort_capabilities& capabilities) const override;

  void barrier(const Call& call) override;
  void all_reduce(const Call& call) override;
  void reduce(const Call& call) override;
  void broadcast(const Call& call) override;
  void all_gather(const Call& call) override;
  void all_gather_v(const Call& call) override;
  void gather(const Call& call) override;
  void scatter(const Call& call) override;
  void all_to_all(const Call& call) override;
  void all_to_all_v(const Call& call) override;
  void send(const Call& call) override;
  void recv(const Call& call) override;
  void exchange(const Call& call) override;

  void abort() noexcept override;
  void finalize() override {}

 private:
  void transfer(const Call& call, std::uint8_t slot_prefix);
  template <class Options>
  void set_reduction(Options& options, ConstBuffer in, void* out, Op op) const;

  Host host_;
  std::shared_ptr<Mesh> mesh_;
  std::vector<std::byte> scratch_;
};

}  // namespace cohort::gloo_backend
