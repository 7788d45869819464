#include "view.hpp"

#include <cstdint>
#include <string>

#include "cohort/dlpack.hpp"
#include "conversions.hpp"

namespace cohort::python {
namespace {

// With conversion, nanobind would hand over a copy, and a result would be lost in it.
template <class Array>
bool import_as_it_is(nb::handle object, Array& array) {
  return nb::try_cast(object, array, false);
}

View view_of_array(nb::handle object, bool is_written) {
  View view{{}, false, nb::borrow(object)};
  nb::ndarray<> writable;
  if (is_written && import_as_it_is(object, writable)) {
    view.exported = nb::ndarray<nb::ro>(writable);
  } else if (!import_as_it_is(object, view.exported)) {
    throw Error(std::string("a value of the type ") + nb::inst_name(object).c_str() +
                " cannot serve as an array here: it must offer numbers in this machine's byte "
                "order, through DLPack or the buffer protocol");
  } else if (is_written) {
    throw Error("the array is read-only, but this call writes to it; pass a copy");
  }

  const nb::ndarray<nb::ro>& array = view.exported;
  const nb::dlpack::dtype type = array.dtype();
  view.is_complex = type.code == kDLComplex;
  const DLTensor tensor{
      .data = const_cast<void*>(array.data()),
      .device = {static_cast<DLDeviceType>(array.device_type()), array.device_id()},
      .ndim = static_cast<int>(array.ndim()),
      .dtype = view.is_complex
                   ? DLDataType{kDLFloat, static_cast<std::uint8_t>(type.bits / 2), type.lanes}
                   : DLDataType{type.code, type.bits, type.lanes},
      .shape = const_cast<std::int64_t*>(array.shape_ptr()),
      .strides = const_cast<std::int64_t*>(array.stride_ptr()),
      .byte_offset = 0};
  view.buffer = from_dlpack(tensor);
  if (view.is_complex) view.buffer = view.buffer.slice(0, 2 * view.buffer.count());
  return view;
}

// `gpu` is -1 for host memory.
View view_of_address(nb::object owner, std::uintptr_t address, std::size_t bytes, DataType type,
                     int gpu) {
  void* data = reinterpret_cast<void*>(address);  // NOLINT(*-no-int-to-ptr)
  return {{data, bytes / size_of(type), type, gpu < 0 ? Device{} : Device::cuda(gpu)},
          false,
          std::move(owner)};
}

}  // namespace

void bind_views(nb::module_& module) {
  bind_named(module, "DataType", DataType::float64);
  nb::class_<View>(module, "View").def_ro("is_complex", &View::is_complex);
  module.def("view_of_array", view_of_array);
  module.def("view_of_address", view_of_address);
}

}  // namespace cohort::python
