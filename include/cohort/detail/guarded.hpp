// Keeps a backend's exceptions from crossing the C tables of plugin.h. This file is part of
// dist_model.hpp and accelerator.hpp; include one of those instead.
#pragma once

#include <exception>
#include <string_view>

#include "cohort/plugin.h"

namespace cohort {

/// Thrown by a backend that declares `COHORT_CHECKS_SIGNATURES` when the ranks' signatures differ.
class SignatureMismatch : public std::exception {};

namespace detail {

// Cuts off what does not fit.
inline void copy_text(std::string_view from, cohort_text& to) noexcept {
  to.text[from.copy(to.text, sizeof to.text - 1)] = '\0';
}

// Calls `fn`, and turns an exception into a `cohort_plugin_status` and a message in `error`.
template <class Fn>
int guarded(cohort_text* error, const Fn& fn) noexcept {
  try {
    fn();
    return COHORT_PLUGIN_OK;
  } catch (const cohort::SignatureMismatch&) {
    return COHORT_PLUGIN_MISMATCH;
  } catch (const std::exception& failure) {
    copy_text(failure.what(), *error);
  } catch (...) {
    copy_text("an exception that is not a std::exception", *error);
  }
  return COHORT_PLUGIN_FAILED;
}

}  // namespace detail
}  // namespace cohort
