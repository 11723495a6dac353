// The search for hard cases, for `sweep`.

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "judge/cases/search.hpp"
#include "judge/cases/values.hpp"
#include "python/binding.hpp"

namespace goldshard::python {
namespace {

using cases::Knob;
using Strings = std::vector<std::string>;

// What Python says of a case: its status, its report, and each tensor's name, status, ratio and
// cause.
using Told = std::tuple<std::string, std::string,
                        std::vector<std::tuple<std::string, std::string, double, std::string>>>;

Status parse_status(const std::string& word) {
  return status_of(word == "fail", word != "pass");
}

Verdict verdict_of(const Told& told) {
  Verdict verdict{.report = std::get<1>(told), .status = parse_status(std::get<0>(told))};
  for (const auto& [name, status, ratio, cause] : std::get<2>(told))
    verdict.tensors.push_back(
        {.name = name, .ratio = ratio, .cause = cause, .status = parse_status(status)});
  return verdict;
}

// The kernel is Python's, so this keeps the GIL.
auto sweep(const std::vector<Knob>& knobs, const std::string& choices, double seconds,
           const nb::callable& trial) {
  cases::Space space{knobs};
  space.narrow(choices);
  const auto run = [&](const cases::Case& own) {
    return verdict_of(nb::cast<Told>(trial(space.words(own), own.seed, space.line(own))));
  };
  const SuiteVerdict found = cases::search(space, run, seconds);
  return std::tuple(to_string(found.status), found.report, found.failing_case, found.passed,
                    found.uncounted);
}

}  // namespace

void bind_search(nb::module_& module) {
  nb::class_<Knob>(module, "Knob")
      .def_static("of_sizes", [](const std::string& name) { return cases::size_knob(name, 1, 1); })
      .def_static("of_options",
                  [](const std::string& name, const Strings& words) {
                    return Knob{name, Knob::Kind::option, {}, words};
                  })
      .def_static("of_values", [](const std::string& name, const Strings& words) {
        return Knob{name, Knob::Kind::values, {}, words};
      });
  module.attr("gross_ratio") = cases::gross_ratio;
  module.attr("kinds_of_floats") = cases::kinds_of_floats();
  module.def(
      "hardened",
      [](const Tensor& x, const std::string& kind, std::uint64_t seed, double least, double most) {
        return cases::hardened(x, kind, seed, {least, most});
      },
      computes);
  module.def("sweep", sweep);
}

}  // namespace goldshard::python
