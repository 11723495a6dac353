#include "judge/claim.hpp"

#include <algorithm>

#include <goldshard/tensor/elementwise.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

// f64 has 29 bits more than the f32 that formulas reckon with. Two are given back, since the true
// values have been rounded too.
Expectation in_f64(Fields sizes) {
  for (Tensor& error : std::span(sizes).subspan(1)) error = error * 0x1p-27;
  return expectation_of(sizes);
}

}  // namespace

OutputVerdict judge(const Claim& claim) {
  const auto& [name, theirs, formula, least, reference, without_cancelling, granted, before] =
      claim;
  if (theirs.shape() != formula.shape())
    refuse(name, " is ", describe(theirs), ", but its formula gives ", formula.shape());
  const DType dtype = is_float(theirs.dtype()) ? theirs.dtype() : DType::f64;
  const Tensor value = formula.value();
  // Where the true value is only a limit, as inf - inf is, the reference shows what to expect.
  Tensor ours = stored_like(theirs, value, dtype);
  if (reference)
    ours = select(logical_or(is_finite(value), equal(cast(theirs, dtype), ours)), ours,
                  cast(*reference, dtype));
  ours = select(equal(value, value), ours, cast(theirs, dtype));

  Op unknown_op{};
  unknown_op.mistakes = [&claim](const OpCall&, const NamedTensors&) {
    if (!claim.before) return Mistakes();
    const NamedTensors same{{claim.name, cast(*claim.before, DType::f32)}};
    return Mistakes{left_unchanged("the op", [=](const OpCall&) { return same; })};
  };
  const OpCall call{{}, {}, 1, dtype};
  const NamedTensors none;
  OpDiagnoser diagnoser(unknown_op, call, none);
  const Fields sizes = sizes_of(formula);
  const Expectation expected = expectation_of(sizes);
  OutputVerdict verdict = judge_floats(name, theirs, ours, dtype, expected, diagnoser);
  Mismatch& found = verdict.mismatch;
  if (is_float(least)) demand_dtype(verdict, theirs.dtype(), least);
  if (found.fails()) return verdict;

  if (found.status() == Status::inconclusive)
    found.is_zero = is_zero_to_rounding(expected, dtype, reference, without_cancelling);
  if (!granted.empty() && !found.is_zero) {
    const bool cancels =
        without_cancelling && arrays::norm(*without_cancelling) > 4 * arrays::norm(value);
    const Mismatch limit =
        beyond_grant({no_rank, {}, theirs, expected}, cancels ? *without_cancelling : value);
    found.resolution = std::min(found.resolution, limit.resolution);
    if (limit.fails()) {
      found.take_test(limit);
      verdict.diagnosis = {granted, "Its error is too large to be granted."};
    }
  }
  if (least == DType::f64 && evidence_of(theirs, ours, in_f64(sizes), dtype).mismatch.fails()) {
    verdict.gap = text(name,
                       " is f64, but was shown right only to the precision of f32. If no more is "
                       "needed, test in f32.");
  }
  return verdict;
}

}  // namespace goldshard
