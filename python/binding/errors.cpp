#include "errors.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <string>
#include <utility>

#include "conversions.hpp"
#include "interrupts.hpp"

namespace cohort::python {
namespace {

struct ErrorType {
  const char* name;
  bool (*describes)(const Error* error);
  std::exception_ptr (*make)(const std::string& message, int rank);
};

template <class Type>
constexpr ErrorType error_type(const char* name) {
  return {name, [](const Error* error) { return dynamic_cast<const Type*>(error) != nullptr; },
          [](const std::string& message, int rank) {
            return std::make_exception_ptr(Type(message, rank));
          }};
}

// Each comes before its base.
constexpr std::array error_types{error_type<TooFewRanksError>("TooFewRanksError"),
                                 error_type<PeerError>("PeerError"),
                                 error_type<MismatchError>("MismatchError"),
                                 error_type<TimeoutError>("TimeoutError"),
                                 error_type<LeftJob>("LeftJob"),
                                 error_type<SpawnError>("SpawnError"),
                                 error_type<Error>("Error")};

nb::object from_errors_module(const char* name) {
  return nb::module_::import_("cohort._errors").attr(name);
}

void raise_in_python(const Error& error) {
  for (const ErrorType& type : error_types) {
    if (!type.describes(&error)) continue;
    // A message may quote a file name or a setting in any encoding.
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    const nb::object python_type = from_errors_module(type.name);
    const nb::object rank = error.rank() >= 0 ? nb::cast(error.rank()) : nb::none();
    return PyErr_SetObject(python_type.ptr(), python_type(message, rank).ptr());
  }
}

std::exception_ptr substitute_for(const nb::python_error& error) {
  const std::string text = text_of(from_errors_module("describe")(error.value()));
  for (const ErrorType& type : error_types) {
    if (!error.matches(from_errors_module(type.name))) continue;
    const nb::object rank = error.value().attr("rank");
    return type.make(text, rank.is_none() ? -1 : nb::cast<int>(rank));
  }
  return std::make_exception_ptr(std::runtime_error(text));
}

}  // namespace

void rethrow_with_call_site(const Error& error, const CallOptions& call) {
  const std::string_view path = call.file;
  const std::string site =
      std::string(path.substr(path.rfind('/') + 1)) + ':' + std::to_string(call.line);
  const std::string text = error.what() + std::strlen("cohort: ");
  if (text.find(site) != std::string::npos) throw;
  const auto is_its_type = [&](const ErrorType& type) { return type.describes(&error); };
  std::rethrow_exception(std::ranges::find_if(error_types, is_its_type)
                             ->make(text + "\n  this rank's call is at " + site, error.rank()));
}

void PythonCallbacks::call(const std::function<void()>& callback) {
  const BackInPython running;
  const nb::gil_scoped_acquire gil;
  try {
    callback();
  } catch (const nb::python_error& error) {
    substitute_ = substitute_for(error);
    original_ = std::current_exception();
    std::rethrow_exception(substitute_);
  }
}

void PythonCallbacks::around(const std::function<void()>& entry) {
  try {
    entry();
  } catch (const std::exception&) {
    const bool is_substitute = std::current_exception() == std::exchange(substitute_, nullptr);
    if (const auto original = std::exchange(original_, nullptr); is_substitute)
      std::rethrow_exception(original);
    throw;
  }
  original_ = substitute_ = nullptr;
}

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& exception, void* /*unused*/) {
    try {
      std::rethrow_exception(exception);
    } catch (const Error& error) {
      raise_in_python(error);
    }
  });
}

}  // namespace cohort::python
