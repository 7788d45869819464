// A `Codec` for tensors, so that `broadcast_value` and `all_gather_value` can send them, and
// spawned workers can take and return them.
#pragma once

#include <c10/util/safe_numerics.h>
#include <torch/types.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <numeric>
#include <span>
#include <vector>

#include "cohort/codec.hpp"
#include "cohort/torch/elements.hpp"

namespace cohort {
namespace detail {

// A tensor is encoded as its `Form`, followed by the dense tensors and numbers of that form.
class TensorCodec {
 public:
  static void encode(Encoder& out, const at::Tensor& given) {
    if (!given.defined()) return out.put(Form::undefined);
    if (given.is_nested() || given.is_meta()) {
      throw Error("a nested or meta tensor cannot be sent as a value");
    }
    const at::Tensor tensor = given.detach().cpu();
    if (tensor.is_quantized()) return put_quantized(out, tensor);
    if (tensor.layout() == at::kStrided || tensor.is_mkldnn()) {
      out.put(Form::dense);
      return put_dense(out, tensor.is_mkldnn() ? tensor.to_dense() : tensor);
    }
    if (tensor.is_sparse()) {
      out.put(Form::coordinates, tensor.sizes().vec(), tensor.is_coalesced());
      put_dense(out, tensor._indices());
      return put_dense(out, tensor._values());
    }
    const bool by_rows = tensor.layout() == at::kSparseCsr || tensor.layout() == at::kSparseBsr;
    out.put(Form::compressed, tensor.sizes().vec(), tensor.layout());
    put_dense(out, by_rows ? tensor.crow_indices() : tensor.ccol_indices());
    put_dense(out, by_rows ? tensor.col_indices() : tensor.row_indices());
    put_dense(out, tensor.values());
  }

  static at::Tensor decode(Decoder& in) try {
    switch (const auto form = in.get<Form>()) {
      case Form::undefined:
        return {};
      case Form::dense:
        return get_dense(in);
      case Form::coordinates:
        return get_coordinates(in);
      case Form::compressed:
        return get_compressed(in);
      case Form::quantized:
      case Form::quantized_by_channel:
        return get_quantized(in, form);
    }
    throw undecodable("its layout is unknown");
  } catch (const c10::Error& error) {
    throw undecodable(error.what_without_backtrace());
  }

 private:
  enum class Form : std::uint8_t {
    undefined,
    dense,
    coordinates,
    compressed,
    quantized,
    quantized_by_channel,
  };
  using Numbers = std::vector<std::int64_t>;

  static Error undecodable(const std::string& reason) {
    return Error("a tensor does not decode: " + reason);
  }

  // The elements go in the order in which they lie in memory, which keeps the memory format.
  static void put_dense(Encoder& out, const at::Tensor& tensor) {
    Numbers order(tensor.dim());
    std::iota(order.begin(), order.end(), 0);
    if (!tensor.is_contiguous() && tensor.is_non_overlapping_and_dense()) {
      std::ranges::sort(order, std::greater(),
                        [&](std::int64_t dim) { return tensor.stride(dim); });
    }
    const at::Tensor contiguous = contiguous_form(tensor.permute(order));
    out.put(tensor.scalar_type(), tensor.sizes().vec(), order, std::uint64_t{contiguous.nbytes()});
    out.write(contiguous.data_ptr(), contiguous.nbytes());
  }

  // Nothing is allocated until the bytes for it are known to follow.
  static at::Tensor get_dense(Decoder& in) {
    const auto type = in.get<at::ScalarType>();
    const auto shape = in.get<Numbers>();
    const auto order = in.get<Numbers>();
    const std::size_t bytes = in.get_count(1);
    if (static_cast<std::uint8_t>(type) >= static_cast<std::uint8_t>(at::ScalarType::Undefined) ||
        c10::isQIntType(type)) {
      throw undecodable("its type is unknown");
    }
    std::uint64_t needed = std::ranges::count(shape, 0) == 0 ? c10::elementSize(type) : 0;
    bool is_possible = true;
    for (const std::int64_t length : shape) {
      is_possible = is_possible && length >= 0 &&
                    !c10::mul_overflows(needed, static_cast<std::uint64_t>(length), &needed);
    }
    if (!is_possible || needed != bytes) throw undecodable("its shape does not fit its bytes");

    at::Tensor tensor = at::empty_permuted(shape, order, at::dtype(type));
    in.read(tensor.data_ptr(), bytes);
    const std::span memory(static_cast<const std::uint8_t*>(tensor.data_ptr()), bytes);
    if (type == at::kBool && bytes != 0 && std::ranges::max(memory) > 1) {
      throw undecodable("a bool is neither true nor false");
    }
    return tensor;
  }

  static at::Tensor get_coordinates(Decoder& in) {
    const auto shape = in.get<Numbers>();
    const auto is_coalesced = in.get<bool>();
    const at::Tensor indices = get_dense(in);
    const at::Tensor values = get_dense(in);
    at::_validate_sparse_coo_tensor_args(indices, values, shape, is_coalesced);
    return at::_sparse_coo_tensor_unsafe(indices, values, shape,
                                         values.options().layout(at::kSparse), is_coalesced);
  }

  static at::Tensor get_compressed(Decoder& in) {
    const auto shape = in.get<Numbers>();
    const auto layout = in.get<at::Layout>();
    const at::Tensor starts = get_dense(in);
    const at::Tensor indices = get_dense(in);
    const at::Tensor values = get_dense(in);
    if (layout != at::kSparseCsr && layout != at::kSparseCsc && layout != at::kSparseBsr &&
        layout != at::kSparseBsc) {
      throw undecodable("its layout is unknown");
    }
    // libtorch's check reads the indices that `starts` points at, so its range is checked first.
    if ((starts.lt(0) | starts.gt(indices.size(-1))).any().item<bool>()) {
      throw undecodable("its compressed indices are out of range");
    }
    at::_validate_sparse_compressed_tensor_args(starts, indices, values, shape, layout);
    return at::_sparse_compressed_tensor_unsafe(starts, indices, values, shape,
                                                values.options().layout(layout));
  }

  static void put_quantized(Encoder& out, const at::Tensor& tensor) {
    const at::ScalarType type = tensor.scalar_type();
    if (type != at::kQInt8 && type != at::kQUInt8 && type != at::kQInt32) {
      throw Error(c10::str("a tensor of type ", type, " cannot be sent as a value"));
    }
    if (tensor.qscheme() == at::kPerTensorAffine) {
      out.put(Form::quantized);
      put_dense(out, tensor.int_repr());
      return out.put(tensor.q_scale(), tensor.q_zero_point());
    }
    out.put(Form::quantized_by_channel);
    put_dense(out, tensor.int_repr());
    put_dense(out, tensor.q_per_channel_scales());
    put_dense(out, tensor.q_per_channel_zero_points());
    out.put(tensor.q_per_channel_axis());
  }

  static at::Tensor get_quantized(Decoder& in, Form form) {
    const at::Tensor integers = get_dense(in);
    if (form == Form::quantized) {
      const auto scale = in.get<double>();
      return at::_make_per_tensor_quantized_tensor(integers, scale, in.get<std::int64_t>());
    }
    const at::Tensor scales = get_dense(in);
    const at::Tensor zero_points = get_dense(in);
    const auto axis = in.get<std::int64_t>();
    if (scales.numel() != integers.size(axis)) throw undecodable("its scales do not fit its shape");
    return at::_make_per_channel_quantized_tensor(integers, scales, zero_points, axis);
  }
};

}  // namespace detail

/// A tensor keeps its type, shape, values, memory format and sparse layout; an undefined one stays
/// so. It arrives on the CPU, in memory of its own, and needs no gradient. One on a device is
/// read on the current stream, for which the host waits. Throws `Error` for a
/// nested or meta tensor, and for bytes that are not a tensor's.
///
/// The specialisation is partial so that an application's own `Codec<at::Tensor>` takes its place.
template <std::same_as<at::Tensor> T>
struct Codec<T> : detail::TensorCodec {};

}  // namespace cohort
