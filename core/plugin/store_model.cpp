// The backend "store", which moves data through the control plane's store. It is the last resort
// for the host buffers and signatures of a stream-ordered backend.
#include <fmt/format.h>

#include <vector>

#include "cohort/dist_model.hpp"
#include "plugin/loader.hpp"

namespace cohort::detail {
namespace {

// The store's waits end when the job fails, so it needs no `abort`.
class StoreModel final : public DistModel {
 public:
  explicit StoreModel(const Host& host)
      : host_(host), sent_(host.world_size()), received_(host.world_size()) {}

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }
  [[nodiscard]] bool reduces(DataType /*type*/, Op op) const override { return op != Op::avg; }
  void capabilities(cohort_capabilities& capabilities) const override {
    capabilities.max_bytes = COHORT_STORE_VALUE_LIMIT / 2;
  }

  void barrier(const Call& /*call*/) override {
    combine({}, [](const std::vector<std::string>& /*all*/) { return std::string(); });
  }

  void all_gather(const Call& call) override {
    const auto concatenate = [](const std::vector<std::string>& all) {
      std::string joined;
      for (const std::string& block : all) joined += block;
      return joined;
    };
    write(combine(call.input(), concatenate), call.output());
  }

  void all_reduce(const Call& call) override {
    const ConstBuffer in = call.input();
    const auto reduce_all = [&](const std::vector<std::string>& all) {
      std::vector<const void*> inputs;
      inputs.reserve(all.size());
      for (const std::string& block : all) {
        require_size(block, in);
        inputs.push_back(block.data());
      }
      std::string result(in.size_bytes(), '\0');
      void* const output = result.data();
      host_.reduce({&output, 1}, inputs, in.count(), in.type(), call.op());
      return result;
    };
    write(combine(in, reduce_all), call.output());
  }

  // It waits for a receipt, so that the store holds one message at a time.
  void send(const Call& call) override {
    const std::string key =
        message_key(get_rank(), call.destination(), ++sent_[call.destination()]);
    host_.store_set(key, bytes_in(call.input()));
    static_cast<void>(take(key + "/receipt", 0));
  }

  void recv(const Call& call) override {
    const std::string key = message_key(call.source(), get_rank(), ++received_[call.source()]);
    write(take(key, call.output().size_bytes()), call.output());
    host_.store_set(key + "/receipt", "");
  }

  void finalize() override {}

 private:
  static std::string_view bytes_in(ConstBuffer buffer) {
    return {static_cast<const char*>(buffer.data()), buffer.size_bytes()};
  }

  static void require_size(const std::string& bytes, ConstBuffer buffer) {
    if (bytes.size() != buffer.size_bytes()) throw std::length_error("the ranks' sizes differ");
  }

  static void write(const std::string& bytes, Buffer to) {
    require_size(bytes, to);
    bytes.copy(static_cast<char*>(to.data()), bytes.size());
  }

  static std::string message_key(int source, int destination, std::uint64_t number) {
    return fmt::format("message/{}/{}/{}", source, destination, number);
  }

  [[nodiscard]] std::string take(const std::string& key, std::size_t expected_size) const {
    std::string value = host_.store_get(key, expected_size);
    host_.store_delete(key);
    return value;
  }

  // Rank 0 applies `fn` to all ranks' blocks, and every rank gets the result.
  template <class Fn>
  std::string combine(ConstBuffer own, const Fn& fn) {
    ++round_;
    const auto key = [](std::uint64_t round, int rank) {
      return fmt::format("{}/{}", round, rank);
    };
    if (get_rank() != 0) {
      host_.store_set(key(round_, get_rank()), bytes_in(own));
      return host_.store_get(key(round_, 0));
    }
    std::vector<std::string> all{std::string(bytes_in(own))};
    for (int rank = 1; rank < get_world_size(); ++rank)
      all.push_back(take(key(round_, rank), own.size_bytes()));
    // Every rank has read the last result, or it would not be in this round.
    host_.store_delete(key(round_ - 1, 0));
    std::string result = fn(all);
    host_.store_set(key(round_, 0), result);
    return result;
  }

  Host host_;
  std::uint64_t round_ = 0;
  std::vector<std::uint64_t> sent_;  // The messages so far, by peer.
  std::vector<std::uint64_t> received_;
};

}  // namespace

cohort_plugin store_plugin() { return make_plugin<StoreModel>("store"); }

}  // namespace cohort::detail
