// cohort._core.Elastic.
#include "cohort/elastic.hpp"

#include <nanobind/stl/string.h>

#include <utility>
#include <vector>

#include "call_site.hpp"
#include "conversions.hpp"
#include "errors.hpp"
#include "interrupts.hpp"
#include "view.hpp"

namespace cohort::python {
namespace {

// State that two Python functions turn into bytes and back.
class TrackedObject final : public detail::Tracked {
 public:
  TrackedObject(PythonCallbacks& callbacks, std::string kind, nb::object save, nb::object load)
      : callbacks_(callbacks),
        kind_(std::move(kind)),
        save_(std::move(save)),
        load_(std::move(load)) {}

  [[nodiscard]] std::string describe() const override { return kind_; }

  [[nodiscard]] std::string save() override {
    std::string saved;
    callbacks_.call([&] { saved = text_of(save_()); });
    return saved;
  }

  void load(std::string_view bytes) override {
    callbacks_.call([&] { load_(bytes_of(bytes)); });
  }

 private:
  PythonCallbacks& callbacks_;
  std::string kind_;
  nb::object save_, load_;
};

class ElasticInPython {
 public:
  explicit ElasticInPython(std::uint64_t first_step) : elastic_(first_step) {}

  void track_array(const std::string& name, const View& view) {
    elastic_.track(name, view.buffer);
    arrays_.push_back(view);
  }

  void track_object(const std::string& name, std::string kind, nb::object save, nb::object load) {
    detail::track(elastic_, name,
                  std::make_unique<TrackedObject>(callbacks_, std::move(kind), std::move(save),
                                                  std::move(load)));
  }

  void run(nb::handle body, std::uintptr_t stream) {
    const CallOptions options = options_here({}, stream);
    callbacks_.around([&] {
      without_gil([&] { elastic_.run([&] { callbacks_.call([&] { body(); }); }, options); });
    });
  }

  void commit(nb::handle apply) {
    PythonCallbacks own;
    own.around([&] { without_gil([&] { elastic_.commit([&] { own.call([&] { apply(); }); }); }); });
  }

  [[nodiscard]] std::uint64_t step() const { return elastic_.step(); }

 private:
  PythonCallbacks callbacks_;
  std::vector<View> arrays_;
  Elastic elastic_;
};

}  // namespace

void bind_elastic(nb::module_& module) {
  nb::class_<ElasticInPython>(module, "Elastic")
      .def(nb::init<std::uint64_t>())
      .def("track_array", &ElasticInPython::track_array)
      .def("track_object", &ElasticInPython::track_object)
      .def("run", &ElasticInPython::run)
      .def("commit", &ElasticInPython::commit)
      .def("step", &ElasticInPython::step);
}

}  // namespace cohort::python
