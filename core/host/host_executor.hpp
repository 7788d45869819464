// Carries out calls on host memory: natively where the backend can, and otherwise from the calls
// that it has.
//
// Every choice depends only on what the signature covers and on capabilities that all ranks share,
// so all ranks make the same calls to the backend.
#pragma once

#include <vector>

#include "host/data_movement.hpp"
#include "host/executor.hpp"
#include "host/signature_check.hpp"

namespace cohort::detail {

class HostExecutor final : public Executor {
 public:
  /// `checks` is the setting of that name.
  HostExecutor(const Transport& transport, bool checks)
      : transport_(transport), check_(transport, checks), movement_(transport, check_) {}

  void run(const Request& request, const Execution& execution) override;
  DeviceWork::Ptr copy_locally(Request& send, Request& recv) override;

  /// Only compares the ranks' arguments, for a collective whose data goes another way. Returns the
  /// number of elements in the largest block of any rank.
  std::size_t compare(const Request& request, const Execution& execution);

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
  bool try_native_partial_result(const Request& request, const ConstBuffer& in, const Buffer& out,
                                 const Reduction& reduction);
  void all_reduce_keeping(const ConstBuffer& in, std::size_t first, const Buffer& out,
                          const Reduction& reduction);

  const Transport& transport_;
  SignatureCheck check_;
  DataMovement movement_;
  // Derived reductions call each other, and each level needs its own memory.
  Scratch scratch_, widened_, gathered_;
  std::vector<const void*> operands_;
  std::vector<std::size_t> announced_counts_;
};

}  // namespace cohort::detail
