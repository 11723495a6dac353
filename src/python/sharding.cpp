// What `check_sharding` stands on: ranks as processes, and the search for values.

#include <nanobind/ndarray.h>

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

#include "comm/pending_call.hpp"
#include "judge/sampling/fingerprints.hpp"
#include "python/binding.hpp"

namespace goldshard::python {
namespace {

using Row = nb::ndarray<const double, nb::c_contig, nb::device::cpu>;

struct World {
  std::shared_ptr<SharedWorld> shared;
};

template <class T>
nb::object array_of(std::vector<T>& values) {
  return nb::ndarray<nb::numpy, T>(values.data(), {values.size()}).cast(nb::rv_policy::copy);
}

}  // namespace

void bind_sharding(nb::module_& module) {
  using sampling::Fingerprints;
  using Text = std::string;
  module.def("release_memory", [] {
#if defined(__GLIBC__)
    malloc_trim(0);  // It would keep what a finished run has freed, while the next one needs it.
#endif
  });
  nb::class_<World>(module, "World").def("__init__", [](World* self, int ranks) {
    new (self) World{map_shared_world(ranks)};
  });
  nb::class_<SharedBackend>(module, "Endpoint")
      .def("__init__", [](SharedBackend* self, const World& world,
                          int rank) { new (self) SharedBackend(world.shared, rank, std::chrono::years(1)); })
      .def(
          "finish", [](SharedBackend& self) { (void)self.finish(); }, computes);
  nb::class_<PendingCall>(module, "PendingCall")
      .def(nb::init<Text, Text, std::vector<int>, std::int64_t, Text, Text, Text>())
      .def("begin", &PendingCall::begin, computes)
      .def("wait", &PendingCall::wait, computes);
  nb::class_<Fingerprints>(module, "Fingerprints")
      .def("__init__", [](Fingerprints* self,
                          const Row& x) { new (self) Fingerprints({x.data(), x.size()}); })
      .def("find", [](Fingerprints& self, const Row& x, bool ratios) {
        const std::span values(x.data(), x.size());
        auto matches = ratios ? self.find_ratios(values) : self.find(values);
        return nb::make_tuple(array_of(matches.entries), array_of(matches.seen));
      });
}

}  // namespace goldshard::python
