// What judges a kernel by runs of its reference: the noise, the claims and the table's mistakes.

#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "judge/op_report.hpp"
#include "judge/ops/options.hpp"
#include "judge/sampling/claim.hpp"
#include "judge/sampling/noise.hpp"
#include "judge/sampling/scatter.hpp"
#include "python/binding.hpp"

namespace goldshard::python {
namespace {

using namespace nb::literals;
using sampling::Claim;
using sampling::Source;
using Name = const std::string&;
using Epsilon = std::optional<double>;
// A cause, a claim, and the results that follow from it.
using Hypothesis = std::tuple<std::string, std::string, std::function<NamedTensors(Epsilon)>>;

struct Errors {
  std::vector<sampling::Error> each;
};

void bind_noise(nb::module_& module) {
  nb::enum_<Source>(module, "Source")
      .value("storing", Source::storing)
      .value("constant", Source::constant)
      .value("argument", Source::argument)
      .value("near_one", Source::near_one)
      .value("terms", Source::terms)
      .value("total", Source::total)
      .value("product", Source::product)
      .value("algorithm", Source::algorithm)
      .value("tf32", Source::tf32);
  nb::class_<Errors>(module, "Errors")
      .def("__init__",
           [](Errors* self, const std::vector<std::tuple<Source, std::string, double>>& all) {
             new (self) Errors;
             for (const auto& [source, dtype, terms] : all)
               self->each.push_back({source, parse_dtype(dtype), terms});
           })
      .def("add", [](const Errors& self, Address from, Address to, std::size_t count,
                     std::uint32_t first, std::uint32_t seed) {
        const Computing computing;
        perturb({{at<double>(from), count}, at<double>(to), first}, self.each, seed);
      });
  module.attr("full_samples") = sampling::full_samples;
}

void bind_claim(nb::module_& module) {
  nb::class_<Claim>(module, "Claim")
      .def("__init__",
           [](Claim* self, Name name, const Tensor& theirs, const Tensor& truth, Name dtype) {
             new (self) Claim{name, theirs, truth, parse_dtype(dtype)};
           })
      .def(
          "may_use",
          [](Claim& self, const std::optional<std::string>& dtype) {
            self.algorithm = dtype ? std::optional(parse_dtype(*dtype)) : std::nullopt;
          },
          nb::arg().none())
      .def("error_of", sampling::error_of, computes)
      .def_rw("is_exact", &Claim::is_exact)
      .def_rw("errors", &Claim::errors)
      .def_rw("jumps", &Claim::jumps)
      .def_rw("ties", &Claim::ties)
      .def_rw("selects", &Claim::selects)
      .def_rw("cancelling", &Claim::cancelling)
      .def_rw("own_resolution", &Claim::own_resolution)
      .def_rw("granted", &Claim::granted)
      .def_rw("reference", &Claim::reference)
      .def_rw("uncancelled", &Claim::uncancelled)
      .def(
          "judge", [](const Claim& self) { return judge(self); }, computes)
      .def("diagnose", [](const Claim& self, const std::vector<Hypothesis>& hypotheses) {
        Mistakes mistakes;
        for (const Hypothesis& each : hypotheses) {
          mistakes.push_back({std::get<0>(each), std::get<1>(each), [&each](const OpCall& call) {
                                return std::get<2>(each)(call.settings.eps);
                              }});
        }
        const Computing computing;
        return judge(self, mistakes);
      });
  nb::class_<OutputVerdict>(module, "Finding")
      .def_prop_ro("status", [](const OutputVerdict& own) { return to_string(own.status()); })
      .def_prop_ro("test", [](const OutputVerdict& own) { return to_string(own.mismatch.test); })
      .def_prop_ro("lean", [](const OutputVerdict& own) { return own.mismatch.lean; })
      .def_prop_ro("ratio", [](const OutputVerdict& own) { return own.mismatch.ratio; })
      .def_prop_rw(
          "resolution", [](const OutputVerdict& own) { return own.mismatch.resolution; },
          [](OutputVerdict& own, double coarser) { own.mismatch.resolution = coarser; })
      .def_prop_ro(
          "cause",
          [](const OutputVerdict& own) { return own.diagnosis ? own.diagnosis->cause : ""; })
      .def_rw("gap", &OutputVerdict::gap);
}

Verdict verdict_of(const std::vector<OutputVerdict>& findings,
                   const std::vector<std::tuple<std::string, std::string, std::string>>& faults,
                   const std::vector<std::string>& gaps) {
  OpVerdict verdict{.advice = Op().advice, .gaps = gaps};
  for (const auto& [name, cause, explanation] : faults)
    verdict.outputs.push_back(refuted(name, {cause, explanation}));
  verdict.outputs.insert(verdict.outputs.end(), findings.begin(), findings.end());
  return summary(verdict, report(verdict, {}));
}

std::vector<Hypothesis> mistakes(Name name, const NamedTensors& inputs,
                                 const std::map<std::string, std::string>& words) {
  const OpSettings settings = settings_for(name, {words.begin(), words.end()});
  const Op op = find_op(name, settings);
  const OpCall call = read_call(op, source_of("inputs", inputs), settings);
  std::vector<Hypothesis> all;
  for (const Mistake& mistake : mistakes_of(op, call, {})) {
    if (is_lost_digits(mistake.cause)) continue;
    all.emplace_back(mistake.cause, mistake.claim, [mistake, call](Epsilon epsilon) {
      const Computing computing;
      OpCall changed = call;
      if (epsilon) changed.settings.eps = epsilon;
      return mistake.outcome(changed);
    });
  }
  return all;
}

}  // namespace

void bind_sampling(nb::module_& module) {
  bind_noise(module);
  bind_claim(module);
  module.def("verdict_of", verdict_of, "findings"_a, "faults"_a = nb::list(),
             "gaps"_a = nb::list());
  module.def("mistakes", mistakes, computes);
}

}  // namespace goldshard::python
