#pragma once

#include <nanobind/nanobind.h>

#include "core/ieee_mode.hpp"
#include "core/parallel_for.hpp"

namespace goldshard::python {

namespace nb = nanobind;

/// Runs Python's signal handlers now and then, and throws what they raise.
void check_signals();

/// For any call that computes: other threads may run meanwhile, and Ctrl-C ends it.
struct Computing {
  nb::gil_scoped_release released;
  IeeeMode mode;
  Interruptible interruptible{check_signals};
};
inline const nb::call_guard<Computing> computes;

void bind_tensor(nb::module_& module);
void bind_search(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_sharding(nb::module_& module);

}  // namespace goldshard::python
