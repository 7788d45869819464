// Carries out calls on host memory: natively where the backend can, and otherwise from the calls
// that it has.
//
// Every choice depends only on what the signature covers and on capabilities that all ranks share,
// so all ranks make the same calls to the backend.
#pragma once

#include <optional>
#include <vector>

#include "host/block_chunks.hpp"
#include "host/data_movement.hpp"
#include "host/executor.hpp"
#include "host/owner_reduction.hpp"
#include "host/signature_check.hpp"

namespace cohort::detail {

class HostExecutor final : public Executor {
 public:
  /// `checks` is the setting of that name.
  HostExecutor(const Transport& transport, bool checks)
      : transport_(transport),
        check_(transport, checks),
        movement_(transport, check_),
        owners_(transport) {}

  void run(const Request& request, const Execution& execution) override;
  DeviceWork::Ptr copy_locally(Request& send, Request& recv) override;

  /// Only compares the ranks' arguments, for a collective whose data goes another way. Returns the
  /// number of elements in the largest block of any rank.
  std::size_t compare(const Request& request, const Execution& execution);

  /// Runs a collective that does not reduce, and whose arguments the ranks have compared. `block`
  /// is the number of elements in the largest block of any rank.
  void move(const Request& request, std::size_t block, std::int64_t timeout_ns);

  /// For when no more calls will come.
  void free_scratch();

 private:
  std::size_t compare_counts(const Request& request);

  void reduce(const Request& request);
  void all_reduce(const ConstBuffer& in, const Buffer& out, Op op);
  void all_reduce_scaled(const ConstBuffer& in, const Buffer& out, const Reduction& reduction);
  void reduce_in_chunks(Operation operation, const ConstBuffer& in, const Buffer& out, Op op,
                        int root);
  void average_as_float32(const ConstBuffer& in, const Buffer& out);
  void all_reduce_by_all_gather(const ConstBuffer& in, const Buffer& out, Op op);
  [[nodiscard]] bool suits_owners(std::size_t bytes) const;
  void reduce_by_owners(const Request& request);

  [[nodiscard]] std::optional<Op> native_operator(Operation operation, DataType type, Op op) const;
  bool try_partial_result(const Request& request, const ConstBuffer& in, const Buffer& out,
                          const Reduction& reduction);
  void reduce_partially(const Request& request);
  void reduce_partially_in_scratch(const Request& request);
  void all_reduce_keeping(const ConstBuffer& in, std::size_t first, const Buffer& out,
                          const Reduction& reduction);

  const Transport& transport_;
  SignatureCheck check_;
  DataMovement movement_;
  OwnerReduction owners_;
  // Derived reductions call each other, and each level needs its own memory.
  Scratch scratch_, widened_, gathered_;
  std::vector<const void*> operands_;
  std::vector<std::size_t> announced_counts_;
  // Kept between calls of `reduce_partially_in_scratch`, so that they allocate nothing.
  std::vector<std::size_t> scaled_counts_;
  BlockChunks scaled_chunks_;
};

}  // namespace cohort::detail
