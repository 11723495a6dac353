// goldshard._core. python/goldshard/_core.pyi describes it.

#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <chrono>

#include "core/table.hpp"
#include "io/memory_limit.hpp"
#include "io/status_line.hpp"
#include "judge/memory_estimate.hpp"
#include "judge/op_report.hpp"
#include "judge/ops/options.hpp"
#include "judge/progress.hpp"
#include "judge/screen.hpp"
#include "python/binding.hpp"

namespace goldshard::python {
namespace {

using Words = std::map<std::string, std::string>;

using Name = const std::string&;

// Asking the system takes longer than a small call does.
void require_memory(double bytes, Name work) {
  const auto limit = bytes > 0x1p28 ? system_memory_limit() : std::nullopt;
  if (!limit || bytes <= limit->bytes) return;
  refuse(work, " needs about ", fixed(bytes / 0x1p30, 1), " GiB of memory, but the limit is ",
         fixed(limit->bytes / 0x1p30, 1), " GiB (", limit->source, "); use smaller inputs");
}

// Once the call is known to fit in memory.
OpOptions options_of(Name op, const NamedTensors& inputs, const Words& words, OpWork work) {
  OpOptions options(words.begin(), words.end());
  const OpSettings settings = settings_for(op, options);
  require_memory(estimate_op(find_op(op, settings), source_of("inputs", inputs), settings, work),
                 op);
  return options;
}

// Messages quote the user's names.
void bind_errors(nb::module_& module) {
  static const nb::handle error =
      nb::exception<Error>(module, "Error", PyExc_RuntimeError).release();
  static const nb::handle input_error =
      nb::exception<InputError>(module, "InputError",
                                nb::make_tuple(error, nb::handle(PyExc_ValueError)))
          .release();
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InputError& what) {
      PyErr_SetString(input_error.ptr(), without_controls(what.what()).c_str());
    } catch (const Error& what) {
      PyErr_SetString(error.ptr(), without_controls(what.what()).c_str());
    } catch (const std::bad_alloc&) {
      PyErr_SetString(PyExc_MemoryError, "goldshard ran out of memory; use smaller inputs");
    }
  });
  module.def("printable", without_controls).def("require_memory", require_memory);
}

void bind_verdicts(nb::module_& module) {
  nb::class_<TensorVerdict>(module, "TensorVerdict")
      .def_ro("name", &TensorVerdict::name)
      .def_prop_ro("status", [](const TensorVerdict& own) { return to_string(own.status); })
      .def_ro("test", &TensorVerdict::test)
      .def_ro("ratio", &TensorVerdict::ratio)
      .def_ro("resolution", &TensorVerdict::resolution)
      .def_ro("cause", &TensorVerdict::cause)
      .def_ro("explanation", &TensorVerdict::explanation);
  nb::class_<Verdict>(module, "Verdict")
      .def_ro("tensors", &Verdict::tensors)
      .def_prop_ro("status", [](const Verdict& own) { return to_string(own.status); })
      .def_ro("report", &Verdict::report);

  module.def(
      "evaluate",
      [](const std::string& op, const NamedTensors& inputs, const Words& options) {
        return evaluate_op(op, inputs, options_of(op, inputs, options, OpWork::run));
      },
      computes);
  module.def(
      "judge",
      [](const std::string& op, const NamedTensors& inputs, const NamedTensors& results,
         const Words& options) {
        StatusLine status;
        const Progress progress(std::bind_front(&StatusLine::count_if_due, &status));
        return judge(op, inputs, results, options_of(op, inputs, options, OpWork::judge));
      },
      computes);
  module.def(
      "plainly_passes",
      [](const std::string& name, const NamedTensors& inputs, const Tensor& out,
         const Words& words) {
        const OpSettings settings =
            settings_for(name, options_of(name, inputs, words, OpWork::judge));
        const Op op = find_op(name, settings);
        return plainly_passes(op, read_call(op, source_of("inputs", inputs), settings), out);
      },
      computes);
  nb::class_<StatusLine>(module, "StatusLine")
      .def(nb::init<>())
      .def("is_due", &StatusLine::is_due)
      .def("show", &StatusLine::show);
  module.def("advice_to_allow", advice_to_allow);
  module.attr("allowable") = allowable;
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
  bind_verdicts(module);
  bind_search(module);
  bind_sampling(module);
  bind_sharding(module);
  (void)goldshard::all_ops();  // So that no fork finds another thread making the table.
}
