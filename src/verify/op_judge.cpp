#include "verify/op_judge.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/testing/same_bits.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "verify/names.hpp"

namespace goldshard {
namespace {

OutputVerdict judge_integers(const std::string& name, const Tensor& theirs, const Tensor& ours) {
  // Packed codes may come as signed words, but a wider integer must not wrap to the right one.
  const DType dtype =
      size_of(theirs.dtype()) > size_of(ours.dtype()) ? theirs.dtype() : ours.dtype();
  const BitComparison bits = same_bits(cast(theirs, dtype), cast(ours, dtype));
  OutputVerdict verdict{name,           ours.dtype(),  bits.elements,
                        bits.differing, bits.max_ulps, bits.differing};
  if (bits.first) {
    verdict.worst = {Slice(ours.shape()).global_coordinates(bits.first->index), bits.first->actual,
                     bits.first->expected, static_cast<double>(bits.first->ulps)};
  }
  return verdict;
}

DType coarser(DType a, DType b) {
  return precision(a) < precision(b) ? a : b;
}

// Our own value always passes, which settles infinities and NaNs.
WorstElement judge_element(double kernel, double reference, double truth, double allowance) {
  if (kernel == reference || (std::isnan(kernel) && std::isnan(reference))) return {};
  const double error = std::abs(kernel - truth);
  if (!std::isfinite(error)) return {{}, kernel, reference, HUGE_VAL, 0};
  return {{}, kernel, reference, error, std::isnan(allowance) ? 0 : allowance};
}

OutputVerdict judge_floats(const std::string& name, const Tensor& theirs, const Tensor& ours,
                           const Results& formulas) {
  OutputVerdict verdict{name, coarser(theirs.dtype(), ours.dtype()), ours.numel()};
  const bounds::Bounded bounded = formulas.contains(name)
                                      ? bounds::stored(formulas.at(name), verdict.dtype)
                                      : bounds::Bounded(ours);
  const std::vector<double> kernel = theirs.to_vector();
  const std::vector<double> reference = cast(ours, verdict.dtype).to_vector();
  const std::vector<double> truth = bounded.value.to_vector();
  const std::vector<double> allowance = bounded.error.to_vector();
  for (std::int64_t i = 0; i < verdict.elements; ++i) {
    const std::uint64_t ulps =
        ulp_distance(canonical(kernel[i]), canonical(reference[i]), verdict.dtype);
    verdict.differing += ulps > 0 ? 1 : 0;
    verdict.max_ulps = std::max(verdict.max_ulps, ulps);
    const WorstElement element =
        judge_element(kernel[i], reference[i], truth.at(i), allowance.at(i));
    verdict.beyond_allowance += element.ratio() > 1 ? 1 : 0;
    if (element.ratio() > verdict.worst.ratio()) {
      verdict.worst = element;
      verdict.worst.index = Slice(ours.shape()).global_coordinates(i);
    }
  }
  return verdict;
}

// A verdict that has only the names that do not match.
OpVerdict take_stock(const Op& op, const NamedTensors& outputs, const SafetensorsReader& kernel) {
  OpVerdict verdict;
  std::vector<NamedShape> missing;
  for (const auto& [name, ours] : outputs) {
    if (!kernel.contains(name))
      missing.push_back({verdict.missing.emplace_back(name), ours.shape()});
  }
  if (missing.size() == outputs.size()) {
    refuse(kernel.path().string(), ": holds no result of ", op.name, "; name the tensor \"out\"");
  }
  std::vector<NamedShape> unread;
  for (const std::string& name : kernel.names()) {
    const auto is_named_so = [&](const OpInput& input) { return input.name == name; };
    if (!outputs.contains(name) && std::none_of(op.inputs.begin(), op.inputs.end(), is_named_so))
      unread.push_back({verdict.unknown.emplace_back(name), kernel.shape(name)});
  }
  refuse_misnamed(kernel.path().string(), unread, missing);
  return verdict;
}

}  // namespace

bool OpVerdict::passes() const {
  return std::all_of(outputs.begin(), outputs.end(),
                     [](const OutputVerdict& output) { return output.beyond_allowance == 0; });
}

OpVerdict judge(const Op& op, const OpCall& call, const NamedTensors& outputs,
                const SafetensorsReader& kernel) {
  OpVerdict verdict = take_stock(op, outputs, kernel);
  if (op.formula == nullptr) throw Error(op.name + " has no formula, and is not declared exact");
  const Results formulas = op.formula(call);
  for (const auto& [name, ours] : outputs) {
    if (!kernel.contains(name)) continue;
    const Tensor theirs = kernel.read(name);
    if (theirs.shape() != ours.shape() || is_float(theirs.dtype()) != is_float(ours.dtype())) {
      refuse(kernel.path().string(), ": ", name, " is ", describe(theirs), ", but ", op.name,
             " gives ", describe(ours));
    }
    verdict.outputs.push_back(is_float(ours.dtype()) ? judge_floats(name, theirs, ours, formulas)
                                                     : judge_integers(name, theirs, ours));
  }
  return verdict;
}

}  // namespace goldshard
