// The collectives that do arithmetic: natively where the backend can, and from what it has
// otherwise.
//
// Every choice here depends only on what the signature covers and on shared capabilities, so all
// ranks make the same calls.
#pragma once

#include <vector>

#include "call/request.hpp"
#include "host/wire.hpp"

namespace cohort::detail {

/// The type and operator that stand for a pair at the backend: bool is reduced as uint8.
std::pair<DataType, Op> lowered(DataType type, Op op);

class Reductions {
 public:
  explicit Reductions(Wire& wire) : wire_(wire) {}

  void run(const Request& request);

  /// For any type but bool and byte.
  void all_reduce(const ConstBuffer& in, const Buffer& out, Op op);

 private:
  void all_reduce_scaled(const ConstBuffer& in, const Buffer& out, const Reduction& reduction);
  void all_reduce_list(std::span<const Buffer> buffers, DataType type, const Reduction& reduction);
  void average_widened(const ConstBuffer& in, const Buffer& out);
  void all_reduce_gathered(const ConstBuffer& in, const Buffer& out, Op op);
  void in_pieces(int operation, const ConstBuffer& in, const Buffer& out, Op op, int root);
  bool try_native(const Request& request, const ConstBuffer& in, const Buffer& out,
                  const Reduction& reduction);
  void all_reduce_keeping(const ConstBuffer& in, std::size_t first, const Buffer& out,
                          const Reduction& reduction);

  Wire& wire_;
  Scratch staged_;
  Scratch widened_;
  Scratch gathered_;
  std::vector<const void*> operands_;
};

}  // namespace cohort::detail
