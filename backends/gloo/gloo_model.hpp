// The backend on Gloo's TCP transport.
#pragma once

#include <memory>

#include "cohort/dist_model.hpp"

namespace cohort::gloo_backend {

class Mesh;
class Ring;

/// Gloo provides the connections and messages. Most collectives are this backend's own, since Gloo
/// lacks some, and others move more bytes than they must or leave a link idle.
class GlooModel final : public DistModel {
 public:
  explicit GlooModel(const Host& host);
  ~GlooModel() override;
  static BackendFacts probe();

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }
  /// The ring combines two operands at a time, which gives an average only if those are all.
  [[nodiscard]] bool reduces(DataType /*type*/, Op op) const override {
    return op != Op::avg || host_.world_size() <= 2;
  }
  void capabilities(cohort_capabilities& capabilities) const override;

  void barrier(const Call& call) override;
  void all_reduce(const Call& call) override;
  void reduce(const Call& call) override;
  void reduce_scatter(const Call& call) override;
  void reduce_scatter_v(const Call& call) override { reduce_scatter(call); }
  void broadcast(const Call& call) override;
  void all_gather(const Call& call) override;
  void all_gather_v(const Call& call) override { all_gather(call); }
  void gather(const Call& call) override;
  void gather_v(const Call& call) override { gather(call); }
  void scatter(const Call& call) override;
  void scatter_v(const Call& call) override { scatter(call); }
  void all_to_all(const Call& call) override;
  void all_to_all_v(const Call& call) override { all_to_all(call); }
  void send(const Call& call) override;
  void recv(const Call& call) override;
  void exchange(const Call& call) override;

  void abort() noexcept override;
  void finalize() override {}

 private:
  void transfer(const Call& call, std::uint64_t slot);

  Host host_;
  std::shared_ptr<Mesh> mesh_;
  std::unique_ptr<Ring> ring_;
};

}  // namespace cohort::gloo_backend
