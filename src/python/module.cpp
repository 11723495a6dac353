// goldshard._core. python/goldshard/_core.pyi describes it.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "kernels/op_report.hpp"
#include "python/binding.hpp"

namespace goldshard::python {
namespace {

using Words = std::map<std::string, std::string>;

OpOptions options_of(const Words& words) {
  return {words.begin(), words.end()};
}

void bind_errors(nb::module_& module) {
  const nb::exception<Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<InputError> input_error(module, "InputError",
                                              nb::make_tuple(error, nb::handle(PyExc_ValueError)));
}

void bind_verdicts(nb::module_& module) {
  nb::class_<TensorVerdict>(module, "TensorVerdict")
      .def_ro("name", &TensorVerdict::name)
      .def_ro("passed", &TensorVerdict::passed)
      .def_ro("test", &TensorVerdict::test)
      .def_ro("ratio", &TensorVerdict::ratio)
      .def_ro("resolution", &TensorVerdict::resolution)
      .def_ro("cause", &TensorVerdict::cause)
      .def_ro("explanation", &TensorVerdict::explanation);
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("tensors", &Verdict::tensors)
      .def_ro("report", &Verdict::report);

  module.def(
      "evaluate",
      [](const std::string& op, const NamedTensors& inputs, const Words& options) {
        return evaluate_op(op, inputs, options_of(options));
      },
      computes);
  module.def(
      "judge",
      [](const std::string& op, const NamedTensors& inputs, const NamedTensors& results,
         const Words& options) { return judge(op, inputs, results, options_of(options)); },
      computes);
  module.def(
      "judge_by",
      [](const std::vector<std::tuple<std::string, Tensor, Bounded>>& results) {
        OpVerdict verdict;
        for (const auto& [name, theirs, expected] : results)
          verdict.outputs.push_back(judge(name, theirs, expected));
        return summary(verdict, report(verdict, {}));
      },
      computes);
}

}  // namespace

void check_signals() {
  using Clock = std::chrono::steady_clock;
  thread_local Clock::time_point last;
  if (Clock::now() - last < std::chrono::milliseconds(100)) return;
  const nb::gil_scoped_acquire held;
  last = Clock::now();
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

}  // namespace goldshard::python

NB_MODULE(_core, module) {  // NOLINT
  using namespace goldshard::python;
  nb::set_leak_warnings(false);  // Other modules' caches may keep our objects until the very end.
  module.attr("version") = GOLDSHARD_VERSION;
  bind_errors(module);
  bind_tensor(module);
  bind_bounded(module);
  bind_verdicts(module);
  (void)goldshard::all_ops();  // So that no fork finds another thread making the table.
}
