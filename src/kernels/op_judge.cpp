#include "kernels/op_judge.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/indexing.hpp"

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/arrays.hpp"
#include "judge/names.hpp"
#include "kernels/op_diagnosis.hpp"
#include "nn/block_steps.hpp"
#include "ops/tiles.hpp"

namespace goldshard {
namespace {

OutputVerdict judge_integers(const std::string& name, const Tensor& theirs, const Tensor& ours) {
  // Packed codes may come as signed words, but a wider integer must not wrap to the right one.
  const DType dtype =
      size_of(theirs.dtype()) > size_of(ours.dtype()) ? theirs.dtype() : ours.dtype();
  const BitComparison bits = same_bits(cast(theirs, dtype), cast(ours, dtype));
  OutputVerdict verdict{name,           ours.dtype(),  bits.elements,
                        bits.differing, bits.max_ulps, {Departure::Test::bits}};
  if (!bits.first) return verdict;
  const auto ulps = static_cast<double>(bits.first->ulps);
  verdict.departure = {Departure::Test::bits, ulps,           0,   HUGE_VAL,
                       bits.first->index,     bits.differing, ulps};
  verdict.worst = {coordinates(ours.shape(), bits.first->index), bits.first->actual,
                   bits.first->expected};
  verdict.diagnosis = {cause::unknown, "Integers must be equal."};
  return verdict;
}

DType coarser(DType a, DType b) {
  return precision(a) < precision(b) ? a : b;
}

// With standard deviations in place of variances. Where infinities met, nothing is known, and so
// nothing is granted.
Bounded as_sizes(const Bounded& x) {
  const auto known = [](double error) { return std::isnan(error) ? 0 : error; };
  return x.map([=](const bounds::Number& n) {
    return bounds::Number{n.value, known(n.worst), known(std::sqrt(n.variance)),
                          known(std::sqrt(n.in_row)), known(std::sqrt(n.in_all))};
  });
}

Expectation expectation_of(const Bounded& sizes) {
  return {sizes.value(), sizes.variance(), sizes.variance(),
          Expectation::Detail{sizes.worst(), sizes.in_row(), sizes.in_all()}};
}

// Our own value always passes, which settles infinities and NaNs.
Evidence evidence_of(const Tensor& theirs, const Tensor& reference, const Expectation& expected,
                     DType dtype) {
  const Tensor kernel = cast(theirs, DType::f64);
  const Tensor ours = cast(reference, DType::f64);
  const Tensor is_ours = logical_or(equal(kernel, ours),
                                    logical_and(not_equal(kernel, kernel), not_equal(ours, ours)));
  const Tensor is_near = less_equal(abs(kernel - expected.value), expected.detail.value().worst);
  const Tensor actual = select(is_near, kernel, select(is_ours, expected.value, kernel));
  Departure found = departure(actual, expected, dtype);
  // Even exact rounding may lean one way, as when a moment decays by less than its last place.
  if (found.fails() && found.test == Departure::Test::one_sided) {
    const Tensor worst = expected.detail.value().worst;
    const Tensor beyond_ours = select(is_ours, 0, minimum(maximum(kernel - ours, -worst), worst));
    const Departure second = departure(expected.value + beyond_ours * (1 - 0x1p-20), expected);
    if (!second.fails() && found.outliers == 0) found.take_test(second);
  }
  return {0, Slice(actual.shape()), actual, expected, found};
}

void count_ulps(OutputVerdict& verdict, const Tensor& theirs, const Tensor& ours) {
  const auto plain = [&](const Tensor& x) {
    return select(equal(x, x), cast(x, verdict.dtype), std::nan(""));
  };
  const BitComparison bits = same_bits(plain(theirs), plain(ours));
  verdict.differing = bits.differing;
  verdict.max_ulps = bits.max_ulps;
  if (ours.numel() == 0) return;
  const std::int64_t i = verdict.departure.worst;
  const auto at = [&](const Tensor& x) { return slice(reshape(x, {-1}), 0, {i, i + 1}).item(); };
  verdict.worst = {coordinates(ours.shape(), i), at(theirs), at(ours)};
}

// Kernels saturate what they store as fp8, and most libraries do not. Only `cast` is told which.
Tensor stored_like(const Tensor& theirs, const Tensor& value, DType dtype) {
  if (!is_fp8(dtype) || value.dtype() == dtype) return cast(value, dtype);
  const Tensor saturated = saturating_cast(value, dtype);
  return select(equal(cast(theirs, dtype), saturated), saturated, cast(value, dtype));
}

// Without a `reference`, only the formula gives this result, and a NaN of it stands for anything.
OutputVerdict judge_floats(const std::string& name, const Tensor& theirs,
                           const std::optional<Tensor>& reference, DType dtype,
                           const Expectation& expected, OpDiagnoser& diagnoser) {
  const Tensor ours = reference ? stored_like(theirs, *reference, dtype)
                                : select(is_finite(expected.value), cast(expected.value, dtype),
                                         cast(theirs, dtype));
  Evidence evidence = evidence_of(theirs, ours, expected, dtype);
  OutputVerdict verdict{name, dtype, ours.numel()};
  verdict.diagnosis = diagnoser.diagnose(name, evidence, dtype);
  verdict.departure = evidence.departure;
  count_ulps(verdict, theirs, ours);
  return verdict;
}

void demand_bits(OutputVerdict& verdict, const Tensor& theirs, const Tensor& ours) {
  const Departure found = bitwise_departure(theirs, cast(ours, verdict.dtype));
  if (verdict.departure.fails() || !found.fails()) return verdict.departure.take_test(found);
  verdict.departure = found;
  verdict.diagnosis = {cause::unknown, "A zero has the other sign."};
  count_ulps(verdict, theirs, ours);
}

// Turns both into the values that they stand for, if the kernel's codes can be read as ours.
bool decode_alike(Tensor& theirs, Tensor& ours) {
  if (theirs.dtype() != ours.dtype() && theirs.dtype() != DType::u8) return false;
  if (theirs.numel() != ours.numel()) return false;
  theirs = decode_codes(reshape(viewed_as(theirs, ours.dtype()), ours.shape()));
  ours = decode_codes(ours);
  return true;
}

// A verdict that has only the names that do not match.
OpVerdict take_stock(const Op& op, const NamedTensors& outputs, const TensorSource& kernel) {
  OpVerdict verdict;
  std::vector<NamedShape> missing;
  for (const auto& [name, ours] : outputs) {
    if (!kernel.contains(name))
      missing.push_back({verdict.missing.emplace_back(name), ours.shape()});
  }
  const auto is_there = [&](const std::string& name) { return kernel.contains(name); };
  if (missing.size() == outputs.size() &&
      std::none_of(op.extras.begin(), op.extras.end(), is_there)) {
    refuse(kernel.name, ": holds no result of ", op.name, "; name the tensor \"out\"");
  }
  std::vector<NamedShape> unread;
  for (const std::string& name : names_in(kernel.shapes)) {
    const auto is_named_so = [&](const OpInput& input) { return input.name == name; };
    if (!outputs.contains(name) && std::count(op.extras.begin(), op.extras.end(), name) == 0 &&
        std::none_of(op.inputs.begin(), op.inputs.end(), is_named_so))
      unread.push_back({verdict.unknown.emplace_back(name), kernel.shapes.at(name)});
  }
  refuse_misnamed(kernel.name, unread, missing);
  return verdict;
}

}  // namespace

bool OpVerdict::passes() const {
  return std::all_of(outputs.begin(), outputs.end(),
                     [](const OutputVerdict& output) { return !output.departure.fails(); });
}

OpVerdict judge(const Op& op, OpCall call, NamedTensors outputs, const TensorSource& kernel) {
  OpVerdict verdict = take_stock(op, outputs, kernel);
  if (op.formula == nullptr) throw Error(op.name + " has no formula, and is not declared exact");
  NamedTensors theirs;
  const auto read = [&](const std::string& name, Tensor& like) {
    Tensor& x = theirs[name] = kernel.read(name);
    const bool are_codes = std::count(op.codes.begin(), op.codes.end(), name) > 0;
    if (are_codes ? decode_alike(x, like)
                  : x.shape() == like.shape() && is_float(x.dtype()) == is_float(like.dtype()))
      return;
    refuse(kernel.name, ": ", name, " is ", describe(x), ", but ", op.name, " gives ",
           describe(like));
  };
  for (auto& [name, ours] : outputs) {
    if (kernel.contains(name)) read(name, ours);
  }
  for (const std::string& name : op.extras) {
    if (kernel.contains(name)) theirs[name] = kernel.read(name);
  }
  call.has_narrow_out = !theirs.contains("out") || call.dtype == DType::f32 ||
                        is_opaque(call.dtype) ||
                        arrays::fits_in(cast(theirs.at("out"), DType::f32), call.dtype);
  const auto dtype_of_verdict = [&](const std::string& name) {
    const DType ours = outputs.contains(name) ? outputs.at(name).dtype() : DType::f32;
    return theirs.contains(name) && is_float(theirs.at(name).dtype())
               ? coarser(theirs.at(name).dtype(), ours)
               : ours;
  };
  Results formulas = formula_in_tiles(op, call, [&](const std::string& name, const Bounded& x) {
    return as_sizes(stored(x, dtype_of_verdict(name)));
  });
  for (const std::string& name : op.extras) {
    if (theirs.erase(name) == 0 || !formulas.contains(name)) continue;
    Tensor like = zeros(formulas.at(name).shape());
    read(name, like);
  }

  OpDiagnoser diagnoser(op, call, theirs);
  for (const auto& [name, x] : theirs) {
    const auto ours = outputs.contains(name) ? std::optional(outputs.at(name)) : std::nullopt;
    if (!is_float(x.dtype())) {
      verdict.outputs.push_back(judge_integers(name, x, ours.value()));
      continue;
    }
    const DType dtype = dtype_of_verdict(name);
    const Expectation expected =
        expectation_of(formulas.contains(name) ? reshape(formulas.extract(name).mapped(), x.shape())
                                               : Bounded(cast(ours.value(), dtype)));
    verdict.outputs.push_back(judge_floats(name, x, ours, dtype, expected, diagnoser));
    if (op.demands_bits) demand_bits(verdict.outputs.back(), x, ours.value());
  }
  if (op.remarks != nullptr) verdict.remarks = op.remarks(call, outputs, theirs);
  return verdict;
}

OutputVerdict judge(const std::string& name, const Tensor& theirs, const Bounded& expected) {
  if (theirs.shape() != expected.shape())
    refuse(name, " is ", describe(theirs), ", but its formula gives ", expected.shape());
  const DType dtype = is_float(theirs.dtype()) ? theirs.dtype() : DType::f64;
  const Tensor value = expected.value();
  const Tensor reference =
      select(equal(value, value), stored_like(theirs, value, dtype), cast(theirs, dtype));
  const Op unknown_op{};
  const OpCall call{{}, {}, 1, dtype};
  const NamedTensors none;
  OpDiagnoser diagnoser(unknown_op, call, none);
  return judge_floats(name, theirs, reference, dtype, expectation_of(as_sizes(expected)),
                      diagnoser);
}

}  // namespace goldshard
