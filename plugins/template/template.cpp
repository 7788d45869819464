// A complete backend with only the seven mandatory methods. Core derives all other collectives,
// types and operators from them, as well as async calls and groups.
//
// It moves its data through the host's key-value store, which is slow but reaches every rank. A
// real backend uses the store only to exchange addresses, and replaces `exchange_pieces`.
#include <algorithm>
#include <cohort/dist_model.hpp>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

namespace {

// Well below the store's limit for one value, and a whole number of elements of any type.
constexpr std::size_t piece_bytes = COHORT_STORE_VALUE_LIMIT / 8;

class TemplateModel final : public cohort::DistModel {
 public:
  // Runs on every rank of a new communicator: the world, or a group. This is the place to connect.
  explicit TemplateModel(const cohort::Host& host) : host_(host) {}

  [[nodiscard]] int get_rank() const override { return host_.rank(); }
  [[nodiscard]] int get_local_rank() const override { return host_.local_rank(); }
  [[nodiscard]] int get_world_size() const override { return host_.world_size(); }

  // Gets only float32 sums until `reduces` is overridden. The output may be the input.
  void all_reduce(const cohort::Call& call) override {
    const cohort::ConstBuffer input = call.input();
    const std::size_t piece_count = piece_bytes / cohort::size_of(input.type());
    for (std::size_t first = 0; first < input.count(); first += piece_count) {
      const std::size_t count = std::min(piece_count, input.count() - first);
      const std::vector<std::string> pieces = exchange_pieces(input.slice(first, count));

      // Every rank combines them in the same order, and so gets the same bits.
      std::vector<const void*> inputs;
      inputs.reserve(pieces.size());
      for (const std::string& piece : pieces) inputs.push_back(piece.data());
      void* const output = call.output().slice(first, count).data();
      host_.reduce({&output, 1}, inputs, count, input.type(), call.op());
    }
  }

  // Gets bytes. The input may be this rank's block of the output.
  void all_gather(const cohort::Call& call) override {
    const std::size_t block = call.input().count();
    for (std::size_t first = 0; first < block; first += piece_bytes) {
      const std::size_t count = std::min(piece_bytes, block - first);
      const std::vector<std::string> pieces = exchange_pieces(call.input().slice(first, count));
      for (std::size_t rank = 0; rank < pieces.size(); ++rank) {
        const cohort::Buffer place = call.output().slice((rank * block) + first, count);
        std::memcpy(place.data(), pieces[rank].data(), count);
      }
    }
  }

  void barrier(const cohort::Call& /*call*/) override { exchange_pieces({}); }

  // The place to flush and disconnect. Core clears the store.
  void finalize() override {}

 private:
  // Every rank's piece, in rank order. The store's calls throw once the job has failed, so this
  // backend needs no `abort` to be woken.
  std::vector<std::string> exchange_pieces(cohort::ConstBuffer piece) {
    const std::string_view mine(static_cast<const char*>(piece.data()), piece.size_bytes());
    host_.store_set(key(round_, get_rank()), mine);

    std::vector<std::string> pieces;
    pieces.reserve(get_world_size());
    for (int rank = 0; rank < get_world_size(); ++rank) {
      pieces.push_back(rank == get_rank() ? std::string(mine)
                                          : host_.store_get(key(round_, rank), mine.size()));
      if (pieces.back().size() != mine.size()) {
        // Core adds the backend, the rank and the call, and ends the job on all ranks.
        throw std::runtime_error("rank " + std::to_string(rank) + " sent another size");
      }
    }

    // All ranks have begun this round, so none still reads the one before.
    if (round_ > 0) host_.store_delete(key(round_ - 1, get_rank()));
    ++round_;
    return pieces;
  }

  static std::string key(std::uint64_t round, int rank) {
    return std::to_string(round) + '/' + std::to_string(rank);
  }

  cohort::Host host_;
  std::uint64_t round_ = 0;  // Core never overlaps collectives on one instance, so no lock.
};

}  // namespace

COHORT_EXPORT_BACKEND("template", TemplateModel)
