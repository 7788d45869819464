// The memory of a Python array or tensor, which stays alive as long as the view.
#pragma once

#include <nanobind/ndarray.h>

#include "binding.hpp"
#include "cohort/buffer.hpp"

namespace cohort::python {

struct View {
  Buffer buffer;
  bool is_complex = false;  ///< The buffer has two real elements for each of the array's.
  nb::object owner{};
  nb::ndarray<nb::ro> exported{};  ///< It keeps an exporter from moving the memory.
};

}  // namespace cohort::python
