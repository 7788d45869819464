// What each rank passes to an operation and what it must get back, from plain arithmetic in one
// process. Nothing here communicates or shares code with core's kernels.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cohort/types.hpp"

namespace cohort::check {

/// The floating-point inputs of a reduction. Integers always span their whole range.
enum class Values : std::uint8_t {
  exact,    ///< The result does not depend on the order of the ranks.
  special,  ///< Also NaN, infinities, both zeros, subnormals and the largest finite value.
  rounded,  ///< Sums that round, and so match only within their error bound.
};

/// Whether the output shares the input's memory, where the operation allows that.
enum class Form : std::uint8_t { separate, in_place, in_place_on_odd_ranks };

/// Which buffers come from `Communicator::allocate`, or on a device from `allocate_device`.
enum class Allocated : std::uint8_t { none, all, on_even_ranks, inputs };

/// One call, the same on all ranks.
struct Case {
  Operation operation = Operation::all_reduce;
  DataType type = DataType::float32;
  std::size_t count = 0;  ///< Of one block. Uneven calls vary their blocks around it.
  Reduction reduction{};
  int root = 0;  ///< For send and recv, the sender. For send_recv, the distance around the ring.
  Form form = Form::separate;
  bool async = false;
  Allocated allocated = Allocated::none;
  Values values = Values::exact;
  int list = 0;  ///< Makes an all_reduce an all_reduce_list of so many buffers.
  std::uint64_t seed = 0;
};

[[nodiscard]] bool is_reduction(Operation operation);
[[nodiscard]] bool is_uneven(Operation operation);
[[nodiscard]] bool is_point_to_point(Operation operation);
/// Whether the operator is defined for the type.
[[nodiscard]] bool is_defined(DataType type, Op op);
/// Such as "reduce_async of 9 int8 (max), root 1, in place".
[[nodiscard]] std::string describe(const Case& call);

/// Scrambles numbers into one.
[[nodiscard]] std::uint64_t mix(std::uint64_t a, std::uint64_t b, std::uint64_t c = 0);

/// An endless sequence of elements. It repeats after a prime number of them, so that gigabytes are
/// written and compared at the speed of memory.
class Sequence {
 public:
  /// The input of `rank`, from element `first` on, for at most `count` elements.
  static Sequence input(const Case& call, int ranks, int rank, std::size_t first,
                        std::size_t count);
  /// The reduction of all ranks' inputs, likewise.
  static Sequence reduced(const Case& call, int ranks, std::size_t first, std::size_t count);

  void write(std::byte* to, std::size_t count) const;

  struct Difference {
    std::size_t index;
    std::string actual;
    std::string expected;
  };
  [[nodiscard]] std::optional<Difference> compare(const std::byte* actual, std::size_t count) const;

 private:
  explicit Sequence(DataType type) : type_(type) {}
  void append(std::uint64_t bits);
  [[nodiscard]] bool accepts(std::size_t index, std::uint64_t bits) const;

  DataType type_;
  std::vector<std::byte> period_;
  std::vector<double> slack_;  // Per element of a floating-point reduction; negative: equal bits.
};

}  // namespace cohort::check
