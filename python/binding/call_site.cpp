#include "call_site.hpp"

#include <nanobind/stl/string.h>

#include <algorithm>
#include <deque>
#include <limits>
#include <string>
#include <vector>

#include "conversions.hpp"

namespace cohort::python {
namespace {

struct SourceFile {
  std::string path;
  int remoteness;  // 0 for the application's own.
};

// The GIL guards it. It is never destroyed, since libcohort keeps the paths until the process ends.
struct SourceFiles {
  std::vector<SourceFile> library_prefixes;
  std::deque<SourceFile> files;
  nb::dict index_by_name;
  nb::str co_filename = nb::steal<nb::str>(PyUnicode_InternFromString("co_filename"));
  nb::str f_back = nb::steal<nb::str>(PyUnicode_InternFromString("f_back"));

  const SourceFile& of_frame(nb::handle frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(
        PyFrame_GetCode(reinterpret_cast<PyFrameObject*>(frame.ptr()))));
    const nb::object name = nb::getattr(code, co_filename);
    if (PyObject* index = PyDict_GetItem(index_by_name.ptr(), name.ptr()))
      return files[nb::cast<std::size_t>(nb::handle(index))];
    const std::string path = text_of(nb::module_::import_("os").attr("fsencode")(name));
    SourceFile file{path, 0};
    for (const SourceFile& prefix : library_prefixes) {
      if (path.starts_with(prefix.path))
        file.remoteness = std::max(file.remoteness, prefix.remoteness);
    }
    index_by_name[name] = files.size();
    return files.emplace_back(std::move(file));
  }
};

SourceFiles& source_files() {
  static auto* const instance = new SourceFiles;
  return *instance;
}

}  // namespace

CallOptions options_here(std::optional<double> timeout, std::uintptr_t stream) {
  CallOptions options{.stream = reinterpret_cast<void*>(stream),  // NOLINT(*-no-int-to-ptr)
                      .file = "Python",
                      .line = 0};
  if (timeout) options.timeout = Seconds(*timeout);
  SourceFiles& known = source_files();
  nb::object chosen;
  int nearest = std::numeric_limits<int>::max();
  for (nb::object frame = nb::borrow(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
       frame.is_valid() && !frame.is_none(); frame = nb::getattr(frame, known.f_back)) {
    const SourceFile& file = known.of_frame(frame);
    if (file.remoteness >= nearest) continue;
    nearest = file.remoteness;
    options.file = file.path.c_str();
    chosen = frame;
    if (nearest == 0) break;
  }
  if (chosen.is_valid())
    options.line = PyFrame_GetLineNumber(reinterpret_cast<PyFrameObject*>(chosen.ptr()));
  return options;
}

void bind_call_sites(nb::module_& module) {
  module.def("skip_frames_in", [](const nb::bytes& prefix, int remoteness) {
    source_files().library_prefixes.push_back({text_of(prefix), remoteness});
    source_files().index_by_name.clear();
  });
}

}  // namespace cohort::python
