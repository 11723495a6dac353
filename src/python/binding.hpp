#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>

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

/// Of an array's first element. Exchanging a small array takes longer than the work on it.
using Address = std::uintptr_t;
template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

void bind_tensor(nb::module_& module);
void bind_search(nb::module_& module);
void bind_sampling(nb::module_& module);
void bind_sharding(nb::module_& module);

}  // namespace goldshard::python
