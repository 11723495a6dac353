#include "judge/op_judge.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/ops/tiles.hpp"
#include "judge/screen.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/names.hpp"
#include "judge/statistics/resolution.hpp"
#include "nn/block_steps.hpp"

namespace goldshard {
namespace {

DType coarser(DType a, DType b) {
  return precision(a) < precision(b) ? a : b;
}

// A kernel may answer in the dtype of its inputs, unless it was asked for more.
DType least_dtype(const OpCall& call, const std::string& name, DType ours) {
  if (name == "out" && call.settings.out_dtype) return ours;
  for (const auto& [input, x] : call.inputs) {
    if (input != "mask" && is_float(x.dtype()) && !is_opaque(x.dtype()))
      ours = coarser(x.dtype(), ours);
  }
  return ours;
}

// The result if the terms of its sums did not cancel. A gradient is linear in the upstream one.
Tensor uncancelled(const Op& op, OpCall call, const std::string& name) {
  Tensor& x = call.inputs.at(name.ends_with(".grad") ? upstream_name : op.inputs[0].name);
  if (is_working_float(x.dtype()))
    x = select(less(uniform(x.shape(), {.name = "signs"}), 0.5), x, -x);
  return run_op(op, call).at(name);
}

// A kernel's file may hold its inputs too, as they were after the call.
void check_inputs(const OpCall& call, const NamedTensors& outputs, const TensorSource& kernel,
                  OpVerdict& verdict) {
  if (call.settings.allowed.contains(cause::overwrite)) return;
  for (const auto& [name, before] : call.inputs) {
    if (outputs.contains(name) || !kernel.contains(name)) continue;
    const Tensor after = kernel.read(name);
    if (after.shape() == before.shape() && (is_opaque(after.dtype()) || is_opaque(before.dtype())
                                                ? static_cast<bool>(same_bits(after, before))
                                                : !bitwise_mismatch(after, before).fails()))
      continue;
    verdict.outputs.push_back(
        refuted(name, {cause::overwrite, "This input is among the results, and has changed. " +
                                             advice_to_allow(cause::overwrite)}));
  }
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
  OpVerdict verdict{.advice = op.advice};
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
  for (const std::string& name : verdict.unknown) {
    if (!name.ends_with(".grad")) continue;
    refuse(kernel.name, ": ", excerpt(name), " would go unjudged: ", op.name,
           " gives the gradients of its float inputs only, and only if the inputs have ",
           upstream_name);
  }
  refuse_misnamed(kernel.name, unread, missing);
  return verdict;
}

}  // namespace

std::vector<Mismatch> OpVerdict::mismatches() const {
  std::vector<Mismatch> all;
  all.reserve(outputs.size());
  for (const OutputVerdict& output : outputs) all.push_back(output.mismatch);
  return all;
}

std::vector<std::string> OpVerdict::all_gaps() const {
  // Results that are rightly zero do not count, but they cannot carry a pass alone.
  const bool shows_none = !shows_something(mismatches());
  std::vector<std::string> all = gaps;
  std::vector<std::string> blind;
  for (const OutputVerdict& output : outputs) {
    if (!output.gap.empty()) all.push_back(output.gap);
    if (shows_none || output.mismatch.status() == Status::inconclusive)
      blind.push_back(output.name);
  }
  if (shows_none || !blind.empty()) {
    all.push_back(text("Could not verify ",
                       blind.empty() ? "any result" : listed(blind, {}, most_listed),
                       ": the true values are empty or NaN, or the tolerance is so wide that zeros "
                       "would pass. To show more, use ",
                       advice, "."));
  }
  return all;
}

Status OpVerdict::status() const {
  const auto fails = [](const OutputVerdict& output) { return output.mismatch.fails(); };
  return status_of(std::any_of(outputs.begin(), outputs.end(), fails), !all_gaps().empty());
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
  if (op.clear_unspecified != nullptr) op.clear_unspecified(call, theirs);
  for (const std::string& name : op.extras) {
    if (kernel.contains(name)) theirs[*call.extras.insert(name).first] = kernel.read(name);
  }
  call.has_narrow_out = !theirs.contains("out") || call.dtype == DType::f32 ||
                        is_opaque(call.dtype) ||
                        (theirs.at("out").dtype() == call.dtype && arrays::is_narrow(call.dtype)) ||
                        arrays::fits_in(cast(theirs.at("out"), DType::f32), call.dtype);
  const auto dtype_of_verdict = [&](const std::string& name) {
    const DType ours = outputs.contains(name) ? outputs.at(name).dtype() : DType::f32;
    return theirs.contains(name) && is_float(theirs.at(name).dtype())
               ? coarser(theirs.at(name).dtype(), ours)
               : ours;
  };
  OpCall rest = call;
  for (const auto& [name, x] : theirs) rest.wanted.insert(name);
  Screened screened = screen(op, rest, theirs, outputs, dtype_of_verdict);
  std::map<std::string, Fields> formulas = std::move(screened.sizes);
  std::erase_if(rest.wanted, [&](const std::string& name) {
    return screened.passed.contains(name) || formulas.contains(name);
  });
  if (!rest.wanted.empty()) {
    formulas.merge(formula_in_tiles(op, rest, [&](const std::string& name, const Bounded& x) {
      return sizes_of(x, dtype_of_verdict(name));
    }));
  }
  for (const std::string& name : op.extras) {
    if (!kernel.contains(name)) continue;
    if (!formulas.contains(name))
      refuse(kernel.name, ": on these inputs, ", op.name, " gives no ", name);
    Tensor like = zeros(formulas.at(name)[0].shape());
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
    const auto whole = [&, &own = name, &values = x] {
      Fields sizes = formulas.contains(own) ? formulas.extract(own).mapped()
                                            : Bounded(cast(ours.value(), dtype)).fields();
      for (Tensor& field : sizes) field = reshape(field, values.shape());
      const Expectation expected = expectation_of(sizes);
      OutputVerdict found = judge_floats(
          own, values, ours, dtype, expected,
          [&](Evidence& evidence) { return diagnoser.diagnose(own, evidence, dtype); });
      if (found.mismatch.status() == Status::inconclusive) {
        found.mismatch.is_zero = is_zero_to_rounding(
            expected, dtype, ours, ours ? std::optional(uncancelled(op, call, own)) : std::nullopt);
      }
      return found;
    };
    OutputVerdict& found = verdict.outputs.emplace_back(
        screened.passed.contains(name) ? verdict_on(name, x, stored_like(x, ours.value(), dtype),
                                                    dtype, screened.passed.at(name))
                                       : whole());
    found.mismatch.resolution =
        std::max(found.mismatch.resolution, screened.least_resolutions[name]);
    if (op.demands_bits) demand_bits(found, x, ours.value());
    if (!call.settings.allowed.contains(cause::narrow_result))
      demand_dtype(found, x.dtype(), least_dtype(call, name, ours ? ours->dtype() : DType::f32));
  }
  check_inputs(call, outputs, kernel, verdict);
  if (op.remarks != nullptr) verdict.remarks = op.remarks(call, outputs, theirs);
  return verdict;
}

}  // namespace goldshard
