// The commonest call of torch.distributed, which the interpreter would take longer to prepare than
// cohort takes to make it. It reads PyTorch's objects through their Python attributes.
#include <nanobind/stl/optional.h>

#include "call_site.hpp"
#include "handle.hpp"

namespace cohort::python {
namespace {

class QuickAllReduce {
 public:
  QuickAllReduce(nb::dict types, nb::dict ops, nb::object sum, nb::object strided)
      : types_(std::move(types)),
        ops_(std::move(ops)),
        sum_(std::move(sum)),
        strided_(std::move(strided)) {}

  bool operator()(const Handle& comm, nb::handle tensor, nb::handle options,
                  std::optional<double> timeout) const {
    if (nb::getattr(options, async_op_).is(Py_True)) return false;
    const nb::handle type = PyDict_GetItem(types_.ptr(), nb::getattr(tensor, dtype_).ptr());
    if (!type.is_valid() || !nb::getattr(tensor, is_cpu_).is(Py_True) ||
        !nb::getattr(tensor, layout_).is(strided_) || !tensor.attr(is_contiguous_)().is(Py_True) ||
        tensor.attr(is_neg_)().is(Py_True)) {
      return false;
    }
    Op op = Op::sum;
    if (const nb::object wanted = nb::getattr(options, reduce_op_); !wanted.equal(sum_)) {
      const nb::object value = wanted.attr("op").attr("value");
      if (!ops_.contains(value)) return false;
      op = nb::cast<Op>(ops_[value]);
    }
    const auto element = nb::cast<DataType>(type);
    const Buffer data(PyLong_AsVoidPtr(tensor.attr(data_ptr_)().ptr()),
                      nb::cast<std::size_t>(nb::getattr(tensor, nbytes_)) / size_of(element),
                      element);
    const CallOptions here = options_here(timeout);
    without_gil(here, [&] { comm->all_reduce(data, op, here); });
    return true;
  }

 private:
  static nb::object interned(const char* name) {
    return nb::steal(PyUnicode_InternFromString(name));
  }

  nb::dict types_, ops_;
  nb::object sum_, strided_;
  nb::object async_op_ = interned("asyncOp"), data_ptr_ = interned("data_ptr"),
             dtype_ = interned("dtype"), is_contiguous_ = interned("is_contiguous"),
             is_cpu_ = interned("is_cpu"), is_neg_ = interned("is_neg"),
             layout_ = interned("layout"), nbytes_ = interned("nbytes"),
             reduce_op_ = interned("reduceOp");
};

}  // namespace

void bind_quick_all_reduce(nb::module_& module) {
  nb::class_<QuickAllReduce>(module, "QuickAllReduce")
      .def(nb::init<nb::dict, nb::dict, nb::object, nb::object>())
      .def("attempt", &QuickAllReduce::operator());
}

}  // namespace cohort::python
