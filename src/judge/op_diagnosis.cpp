#include "judge/op_diagnosis.hpp"

#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

// The patterns work in f32. A wrong result has been rounded, even if the right one is exact.
Evidence in_f32(Evidence evidence, DType dtype) {
  Expectation& right = evidence.expected;
  evidence.actual = cast(evidence.actual, DType::f32);
  right.value = cast(right.value, DType::f32);
  right.error_stddev = right.peak =
      maximum(arrays::hypot(right.error_stddev, right.value * 0x1p-24),
              abs(right.value) * bounds::storing(dtype).error_stddev(1));
  return evidence;
}

std::vector<Constant> constants_of(const OpCall& call) {
  std::vector<Constant> constants;
  add_both_ways(constants, call.ranks, "the number of ranks");
  for (const Constant& plain : plain_constants()) constants.push_back(plain);
  return constants;
}

}  // namespace

OpDiagnoser::OpDiagnoser(const Op& op, const OpCall& call, const NamedTensors& kernel)
    : op_(op), call_(call), kernel_(kernel) {}

std::vector<Candidate> OpDiagnoser::candidates(const std::string& name,
                                               const NamedTensors& kernel) {
  std::vector<Candidate> all;
  for (const Mistake& mistake : mistakes_of(op_, call_, kernel)) {
    const auto outcome = [this, mistake, name](const Evidence& evidence,
                                               std::optional<double> epsilon) {
      if (!wide_) wide_ = call_.in_f32();
      OpCall call = *wide_;
      if (epsilon) call.settings.eps = epsilon;
      if (!outcomes_.contains(mistake.claim)) outcomes_[mistake.claim] = mistake.outcome(*wide_);
      const NamedTensors results = epsilon ? mistake.outcome(call) : outcomes_.at(mistake.claim);
      const bool fits =
          results.contains(name) && results.at(name).shape() == evidence.actual.shape();
      return fits ? std::optional(results.at(name)) : std::nullopt;
    };
    all.push_back({mistake, outcome});
  }
  return all;
}

// The tests, with the tolerance of what the op's mistakes of these causes do.
Mismatch OpDiagnoser::allowing(const Allowed& causes, const std::string& name,
                               const Evidence& evidence) {
  std::vector<Tensor> outcomes;
  for (const auto& [mistake, outcome] : candidates(name, {})) {
    if (!causes.contains(mistake.cause)) continue;
    if (const auto found = outcome(evidence, std::nullopt)) outcomes.push_back(*found);
  }
  return outcomes.empty() ? evidence.mismatch : mismatch_allowing(evidence, outcomes);
}

std::optional<Diagnosis> OpDiagnoser::diagnose(const std::string& name, Evidence& evidence,
                                               DType dtype) {
  const Allowed& allowed = call_.settings.allowed;
  if (evidence.mismatch.fails()) evidence.mismatch = allowing(allowed, name, evidence);
  std::optional<Diagnosis> found = find_cause(name, evidence, dtype);
  if (!found) return found;
  for (const std::string& cause : lost_digits) {
    if (found->cause != cause && found->cause != cause::unknown) continue;
    Allowed more = allowed;
    more.insert(cause);
    if (allowing(more, name, evidence).status() != Status::pass) continue;
    if (found->cause != cause)
      found->explanation += text(" Its errors have the size of ", cause, "'s.");
    found->explanation += " " + advice_to_allow(cause);
    break;
  }
  return found;
}

std::optional<Diagnosis> OpDiagnoser::find_cause(const std::string& name, Evidence& evidence,
                                                 DType dtype) {
  if (evidence.actual.numel() == 0) return std::nullopt;
  const bool fails = evidence.mismatch.fails();
  std::vector<Candidate> all = candidates(name, fails ? kernel_ : NamedTensors());
  std::erase_if(all, [&](const Candidate& each) {
    return call_.settings.allowed.contains(each.mistake.cause);
  });
  if (!fails) return find_telltale(evidence, all, dtype);

  // Where nothing is rounded, a mistake gives just the kernel's values, NaNs included.
  for (const auto& [mistake, outcome] : all) {
    if (!op_.is_exact() && op_.codes.empty()) break;
    const std::optional<Tensor> values = outcome(evidence, std::nullopt);
    // Adding 0 drops the sign of a zero.
    if (values && !bitwise_mismatch(kernel_.at(name) + 0, cast(*values, dtype) + 0).fails())
      return as_mistake(mistake.cause, mistake.claim);
  }
  const Evidence bad = in_f32(evidence, dtype);
  return goldshard::diagnose({{bad}, bad.expected.value, {}, dtype}, all, constants_of(call_));
}

}  // namespace goldshard
