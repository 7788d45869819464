// A complete backend with only the seven mandatory methods. Core derives all other collectives,
// types and operators from them, as well as async calls and groups.
//
// It moves its data through core's key-value store, which is slow but reaches every rank. A
// real backend uses the store only to exchange addresses, and replaces `exchange_chunks`.
#include <algorithm>
#include <cohort/dist_model.hpp>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace {

// A chunk is well below the store's limit for one value, and holds whole elements of any type.
constexpr std::size_t chunk_bytes = COHORT_STORE_VALUE_LIMIT / 8;

class TemplateModel final : public cohort::DistModel {
 public:
  // Runs on every rank of a new communicator, be it the world or a group. Connect here.
  explicit TemplateModel(const cohort::Host& host) : host_(host) {}

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }

  // Gets only float32 sums until `reduces` is overridden. The output may be the input.
  void all_reduce(const cohort::Call& call) override {
    const cohort::ConstBuffer input = call.input();
    const std::size_t chunk_count = chunk_bytes / cohort::size_of(input.type());
    for (std::size_t first = 0; first < input.count(); first += chunk_count) {
      const std::size_t count = std::min(chunk_count, input.count() - first);
      const std::vector<std::string> chunks = exchange_chunks(input.slice(first, count));

      // Every rank combines the chunks in the same order, and so gets the same bits.
      std::vector<const void*> inputs;
      inputs.reserve(chunks.size());
      for (const std::string& chunk : chunks) inputs.push_back(chunk.data());
      void* const output = call.output().slice(first, count).data();
      host_.reduce({&output, 1}, inputs, count, input.type(), call.op());
    }
  }

  // Gets bytes. The input may be this rank's block of the output.
  void all_gather(const cohort::Call& call) override {
    const std::size_t block = call.input().count();
    for (std::size_t first = 0; first < block; first += chunk_bytes) {
      const std::size_t count = std::min(chunk_bytes, block - first);
      const std::vector<std::string> chunks = exchange_chunks(call.input().slice(first, count));
      for (std::size_t rank = 0; rank < chunks.size(); ++rank) {
        const cohort::Buffer destination = call.output().slice((rank * block) + first, count);
        std::memcpy(destination.data(), chunks[rank].data(), count);
      }
    }
  }

  void barrier(const cohort::Call& /*call*/) override { exchange_chunks({}); }

  // Flush and disconnect here. Core clears the store.
  void finalize() override {}

 private:
  // Returns every rank's chunk, in rank order. The store's calls throw once the job has failed, so
  // this backend needs no `abort` to be woken.
  std::vector<std::string> exchange_chunks(cohort::ConstBuffer chunk) {
    const std::string_view mine(static_cast<const char*>(chunk.data()), chunk.size_bytes());
    host_.store_set(key(round_, get_rank()), mine);

    std::vector<std::string> chunks;
    chunks.reserve(get_world_size());
    for (int rank = 0; rank < get_world_size(); ++rank) {
      chunks.push_back(rank == get_rank() ? std::string(mine)
                                          : host_.store_get(key(round_, rank), mine.size()));
      if (chunks.back().size() != mine.size()) {
        // Core adds the backend, the rank and the call, and ends the job on all ranks.
        throw std::runtime_error("rank " + std::to_string(rank) + " sent another size");
      }
    }

    // All ranks have begun this round, so none is still reading the previous one.
    if (round_ > 0) host_.store_delete(key(round_ - 1, get_rank()));
    ++round_;
    return chunks;
  }

  static std::string key(std::uint64_t round, int rank) {
    return std::to_string(round) + '/' + std::to_string(rank);
  }

  cohort::Host host_;
  std::uint64_t round_ = 0;  // Needs no lock, since collectives on one instance never overlap.
};

}  // namespace

COHORT_EXPORT_BACKEND("template", TemplateModel)
