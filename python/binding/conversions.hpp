// Conversions between Python's values and libcohort's that several parts of the module need.
#pragma once

#include <string>
#include <string_view>

#include "binding.hpp"

namespace cohort::python {

/// The contents of a `bytes` object.
inline std::string text_of(nb::handle bytes) {
  const auto typed = nb::cast<nb::bytes>(bytes);
  return {typed.c_str(), typed.size()};
}

inline nb::bytes bytes_of(std::string_view text) { return nb::bytes(text.data(), text.size()); }

/// Defines an enumeration with the values from 0 to `last`, under the names that messages use.
template <class Enum>
void bind_named(nb::module_& module, const char* name, Enum last) {
  nb::enum_<Enum> values(module, name);
  for (int value = 0; value <= static_cast<int>(last); ++value)
    values.value(std::string(name_of(static_cast<Enum>(value))).c_str(), static_cast<Enum>(value));
}

}  // namespace cohort::python
