// The arguments of one call, as plain data on their way from the public API to a backend.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "call/traits.hpp"
#include "cohort/buffer.hpp"
#include "cohort/plugin.h"

namespace cohort::detail {

/// Which public function made a call, where its operation does not tell. `results` gathers what the
/// ranks' functions returned to `Parallel::run`, and `value` is one of the `_value` functions.
enum class Purpose : std::uint8_t { plain, list, new_group, split, allocate, results, value };

/// A signature's flags hold the `Purpose`, whether the buffers are device memory, and whether the
/// call is captured into a graph.
inline constexpr std::uint8_t purpose_mask = 0x0F;
inline constexpr std::uint8_t on_device_flag = 0x10;
inline constexpr std::uint8_t captured_flag = 0x20;
inline constexpr std::uint8_t own_accelerator_flag = 0x40;  ///< The device is not CUDA's.

/// Where a tagged receive puts the next message from a peer, which only that message can tell.
class MessageSink {
 public:
  struct Header {
    int tag;
    std::size_t count;
    DataType type;
    std::string_view file;  ///< With `line`, the call site of the send.
    int line;
  };

  /// Returns room for exactly that message. Throws `MismatchError`.
  virtual Buffer place(int peer, const Header& header) = 0;

 protected:
  ~MessageSink() = default;
};

/// It borrows everything that it points to.
struct Request {
  Operation operation;
  CallOptions options;
  ConstBuffer in{};
  Buffer out{};
  Reduction reduction{};
  int root = -1;  ///< A send or recv keeps its `peer()` here.
  /// The elements for each rank, where an uneven operation splits that buffer.
  Counts in_counts{};
  Counts out_counts{};
  Purpose purpose = Purpose::plain;
  std::span<const Buffer> list{};  ///< For Purpose::list, in place of `in` and `out`.
  std::span<const int> ranks{};    ///< For Purpose::new_group.
  /// What the buffers hold, for the ranks to compare. For Purpose::value it is the mangled name of
  /// a C++ type; otherwise it is empty or in words, such as a tensor's shape.
  std::string_view value_type{};
  std::optional<int> tag{};     ///< Only for a tagged send or recv.
  MessageSink* sink = nullptr;  ///< In place of `out`, for the next tagged message from a peer.

  // `validate` fills in the rest.

  /// What all ranks must agree on.
  cohort_signature signature{};
  /// The elements in the largest block; for all_to_all_v, in the largest that this rank sends.
  std::size_t block = 0;
  /// For a collective: how many collectives its batch has.
  std::uint32_t batch_size = 1;

  [[nodiscard]] const OperationTraits& traits() const { return traits_of(operation); }
  /// The other rank of a send or recv.
  [[nodiscard]] int peer() const { return root; }
  [[nodiscard]] bool is_on_device() const { return in.device().kind != Device::Kind::cpu; }
};

/// A request with its own copies of the counts and lists, for a call that outlasts the function
/// that made it. Reusing one for a like call allocates nothing.
class StoredRequest {
 public:
  StoredRequest() = default;
  StoredRequest(const StoredRequest&) = delete;
  StoredRequest& operator=(const StoredRequest&) = delete;

  void assign(const Request& request) {
    request_ = request;
    request_.in_counts = keep(request.in_counts, in_counts_);
    request_.out_counts = keep(request.out_counts, out_counts_);
    request_.list = keep(request.list, list_);
    request_.ranks = keep(request.ranks, ranks_);
    request_.value_type = keep(request.value_type, value_type_);
  }

  [[nodiscard]] Request& get() { return request_; }
  [[nodiscard]] const Request& get() const { return request_; }

 private:
  template <class View, class Container>
  static View keep(View view, Container& container) {
    if (view.empty()) return {};
    container.assign(view.begin(), view.end());
    return View(container.data(), container.size());
  }

  Request request_{Operation::barrier, {}};
  std::vector<std::size_t> in_counts_, out_counts_;
  std::vector<Buffer> list_;
  std::vector<int> ranks_;
  std::string value_type_;
};

}  // namespace cohort::detail
