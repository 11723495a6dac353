#include "judge/op_diagnosis.hpp"

#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

// The patterns work in f32. A wrong result has been rounded, even if the right one is exact.
Evidence narrowed(Evidence evidence, DType dtype) {
  Expectation& right = evidence.expected;
  evidence.actual = cast(evidence.actual, DType::f32);
  right.value = cast(right.value, DType::f32);
  right.error_stddev = right.peak =
      maximum(arrays::hypot(right.error_stddev, right.value * 0x1p-24),
              abs(right.value) * bounds::storing(dtype).error_stddev(1));
  return evidence;
}

std::vector<Constant> constants_of(const OpCall& call) {
  std::vector<Constant> constants = plain_constants();
  if (call.ranks == 1) return constants;
  constants.insert(constants.begin(), {{1.0 * call.ranks, "the number of ranks"},
                                       {1.0 / call.ranks, "1 over the number of ranks"}});
  return constants;
}

}  // namespace

OpDiagnoser::OpDiagnoser(const Op& op, const OpCall& call, const NamedTensors& kernel)
    : op_(op), call_(call), kernel_(kernel), wide_(call) {
  wide_.dtype = DType::f32;
  wide_.ranks = 1;
  if (op.mistakes == nullptr) return;
  for (auto& [name, x] : wide_.inputs) x = is_float(x.dtype()) ? cast(x, DType::f32) : x;
}

std::optional<Tensor> OpDiagnoser::outcome(const OpMistake& mistake, const std::string& name,
                                           const Shape& shape) {
  if (!outcomes_.contains(mistake.claim)) outcomes_[mistake.claim] = mistake.outcome(wide_);
  const NamedTensors& results = outcomes_.at(mistake.claim);
  if (!results.contains(name) || results.at(name).shape() != shape) return std::nullopt;
  return results.at(name);
}

// The mistake that gives just these values, NaNs included.
std::optional<Diagnosis> OpDiagnoser::identify(const std::string& name, const Tensor& actual,
                                               DType dtype) {
  for (const OpMistake& mistake : op_.mistakes(call_, kernel_)) {
    const std::optional<Tensor> candidate = outcome(mistake, name, actual.shape());
    // Adding 0 drops the sign of a zero.
    if (candidate && !bitwise_mismatch(actual + 0, cast(*candidate, dtype) + 0).fails())
      return Diagnosis{mistake.cause, text("It is what results if ", mistake.claim, ".")};
  }
  return std::nullopt;
}

OpDiagnoser::Match OpDiagnoser::match(const OpMistake& mistake, const std::string& name,
                                      const Suspect& suspect) {
  const Evidence& bad = suspect.first();
  std::optional<Tensor> candidate = outcome(mistake, name, bad.actual.shape());
  if (!candidate) return {};
  // One that shrinks the result would otherwise fit anything small.
  if (mistake.is_factor && !(std::abs(best_factor(bad, *candidate) - 1) < 0.5)) return {};
  std::string claim = mistake.claim;
  if (mistake.cause == cause::epsilon) {
    const auto with = [&](double epsilon) {
      OpCall other = wide_;
      other.settings.eps = epsilon;
      return mistake.outcome(other).at(name);
    };
    const double epsilon = best_epsilon(bad, with);
    candidate = with(epsilon);
    claim = with_epsilon(claim, epsilon);
  }
  const double misfit = suspect.misfit(bad, *candidate, mistake.cause);
  return {misfit, {mistake.cause, explanation_of(claim, misfit)}, mistake.is_factor};
}

// The tests, with the tolerance of what the op's mistakes of these causes do.
Mismatch OpDiagnoser::allowing(const Allowed& causes, const std::string& name,
                               const Evidence& evidence) {
  if (op_.mistakes == nullptr) return evidence.mismatch;
  std::vector<Tensor> outcomes;
  for (const OpMistake& mistake : op_.mistakes(call_, {})) {
    if (!causes.contains(mistake.cause)) continue;
    if (const auto found = outcome(mistake, name, evidence.actual.shape()))
      outcomes.push_back(*found);
  }
  return mismatch_allowing(evidence, outcomes);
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
  const bool fails = evidence.mismatch.fails();
  if (evidence.actual.numel() == 0) return std::nullopt;
  if (fails && op_.mistakes != nullptr && (op_.formula == exact || !op_.codes.empty())) {
    if (auto found = identify(name, kernel_.at(name), dtype)) return found;
  }
  if (evidence.mismatch.test == Mismatch::Test::finite)
    return not_finite(narrowed(evidence, dtype));
  // Some mistakes are sought in the kernel's results, which a pass does not need.
  const OpMistakes mistakes = op_.mistakes == nullptr
                                  ? OpMistakes()
                                  : op_.mistakes(call_, fails ? kernel_ : NamedTensors());
  for (const OpMistake& mistake : mistakes) {
    if (!mistake.is_telltale || call_.settings.allowed.contains(mistake.cause)) continue;
    const auto candidate = outcome(mistake, name, evidence.actual.shape());
    if (!candidate) continue;
    const Mismatch found = likeness(evidence.actual, evidence.expected.value, *candidate, dtype);
    if (!found.fails()) continue;
    if (fails && is_lost_digits(mistake.cause) && !scatters_like(evidence, *candidate)) continue;
    if (!fails) evidence.mismatch.take_test(found);
    return Diagnosis{mistake.cause, text("It is what results if ", mistake.claim, ".")};
  }
  if (!fails) return std::nullopt;

  const Evidence bad = narrowed(evidence, dtype);
  const Suspect suspect{{bad}, bad.expected.value, {}, dtype};
  if (const Finding found = find_truncated(suspect)) return Diagnosis{cause::truncation, *found};
  Match best;
  for (const OpMistake& mistake : mistakes) {
    if (call_.settings.allowed.contains(mistake.cause)) continue;
    if (const Match found = match(mistake, name, suspect); found.misfit < best.misfit) best = found;
  }
  const Finding scaled = find_scaled(suspect, constants_of(call_));
  if (best.misfit <= 1 && (!scaled || best.is_factor || best.misfit < misfit_if_scaled(suspect)))
    return best.diagnosis;
  if (scaled) return Diagnosis{cause::scaled, *scaled};
  if (const Finding found = find_zeroed(suspect)) return Diagnosis{cause::zeroed, *found};
  if (const Finding found = find_permuted(suspect)) return Diagnosis{cause::permuted, *found};
  return unknown(bad);
}

}  // namespace goldshard
