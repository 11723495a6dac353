#include "judge/sampling/claim.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/bounds/rules.hpp"
#include "judge/sampling/noise.hpp"
#include "judge/sampling/scatter.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard::sampling {
namespace {

using arrays::square;
using bounds::Rounding;

// What another algorithm may add to each element: `own` of its value, and an absolute `floor`.
struct Latitude {
  double own = 0;
  double floor = 0;
  double drift = 0;
};

// The σ that so large a share of the elements stay below, among those that have errors. Masks are
// huge numbers, whose errors say nothing about the other elements.
double quantile(const Tensor& truth, const Tensor& stddev, double share) {
  constexpr double least_mask = 8192;
  const std::int64_t count = truth.numel();
  const double* values = data_of<double>(truth);
  const double* sizes = data_of<double>(stddev);
  std::vector<double> some;
  for (std::int64_t i = 0; i < count; i += count / 8192 | 1) {
    if (sizes[i] > 0 && std::abs(values[i]) < least_mask) some.push_back(sizes[i]);
  }
  if (some.empty()) return 0;
  const auto place =
      some.begin() + static_cast<std::int64_t>(share * static_cast<double>(some.size()));
  std::nth_element(some.begin(), place, some.end());
  return *place;
}

// It may cancel terms where the reference has none, and so give any element the errors that most
// have. Where nothing is mixed, it may round each value once more.
Latitude latitude_of(const Claim& claim, const Scatter& sampled) {
  if (!claim.algorithm) return {};
  const bool is_narrow = arrays::is_narrow(*claim.algorithm);
  const Rounding step = is_narrow
                            ? bounds::storing(*claim.algorithm)
                            : Rounding{4 * bounds::operation.unit * scale_of(*claim.algorithm)};
  const double drift = is_narrow && claim.truth.numel() > 1 ? step.unit : 0;
  if (claim.cancelling == 0 || claim.truth.numel() == 1)
    return {step.error_stddev(1), step.error_stddev(0), drift};
  const double usual = quantile(claim.truth, sampled.stddev, claim.cancelling > 1 ? 0.5 : 0.1);
  return {0, std::hypot(std::sqrt(claim.cancelling) * usual, step.error_stddev(0)), drift};
}

// Jumps of opposite signs may cancel by chance, so each counts as at least those of its row.
Tensor pooled_jumps(const Claim& claim) {
  if (!claim.jumps) return {};
  const Tensor jumps =
      reshape(select(is_finite(*claim.jumps), *claim.jumps, 0), {-1, row_length(claim.truth)});
  const Tensor moved = cast(greater(jumps, 0), DType::f64);
  const Tensor usual = unsqueeze(sqrt(sum(jumps * jumps, 1) / maximum(sum(moved, 1), 1)), 1);
  if (!claim.selects) return contiguous(maximum(jumps, usual * moved));
  return contiguous(maximum(jumps, maximum(usual, unsqueeze(max(jumps, 1), 1) / 3)));
}

Expectation expectation_of(const Claim& claim, DType dtype) {
  const Shape& shape = claim.truth.shape();
  const Scatter sampled = scatter_of(claim.truth, claim.errors);
  const Latitude latitude = latitude_of(claim, sampled);
  const Tensor jumps = pooled_jumps(claim);
  // Of the ties within five σ, a kernel decides about a tenth the other way, or by chance more.
  const double flipped = claim.selects ? 1 : std::min(0.1 + 3 / std::sqrt(claim.ties), 1.0);
  const double alike = bounds::chance_of_equals(claim.truth, dtype);
  const double limit = element_limit(claim.truth.numel());
  const Rounding last_step{claim.is_exact ? 0 : bounds::operation.unit * scale_of(dtype)};
  const bool is_held =
      claim.is_exact && all(equal(cast(cast(claim.truth, dtype), DType::f64), claim.truth));
  const Rounding store = is_held ? Rounding{0} : bounds::storing(dtype);

  std::array<Fresh<double>, 5> out;
  for (Fresh<double>& field : out) field = allocate<double>(shape);
  const auto [stddev, peak, worst, in_row, in_all] =
      std::array{out[0].data, out[1].data, out[2].data, out[3].data, out[4].data};
  const auto fill = [&, stddev = stddev, peak = peak, worst = worst, in_row = in_row,
                     in_all = in_all](Range range, double of_row) {
    for_each_index(
        range,
        [=, truth = data_of<double>(claim.truth), usual = data_of<double>(sampled.stddev),
         most = data_of<double>(sampled.peak), of_all = sampled.in_all,
         moves = claim.jumps ? data_of<double>(jumps) : data_of<double>(sampled.peak),
         has_jumps = claim.jumps ? 1.0 : 0.0, ties = std::max(claim.ties, 1.0)](std::int64_t i) {
          const double value = std::abs(truth[i]) < HUGE_VAL ? truth[i] : 0;
          const double lift = std::max(square(latitude.floor) - square(usual[i]), 0.0);
          const double free = square(latitude.own * value) + lift;
          const double jump = has_jumps * square(moves[i]);
          // The terms that cancel in one element may be twice the usual ones.
          const double reach = square(most[i]) + free + 3 * lift + jump;
          const bounds::Number inner{
              value, limit * std::sqrt(reach), square(usual[i]) + free + flipped * jump,
              square(of_row * usual[i]) + free + flipped * jump,
              square(of_all * usual[i]) + square(usual_share) * free + flipped * jump / ties};
          const bounds::Number n = bounds::rounded(bounds::rounded(inner, last_step), store, alike);
          stddev[i] = std::sqrt(n.variance);
          peak[i] = std::sqrt(n.variance - inner.variance + reach);
          worst[i] = n.worst;
          in_row[i] = std::sqrt(n.in_row);
          in_all[i] = std::sqrt(n.in_all);
        });
  };
  const std::int64_t width = row_length(claim.truth);
  parallel_for(std::ssize(sampled.in_row), 1 + elementwise_grain / width, [&](Range rows) {
    for (std::int64_t row = rows.begin; row < rows.end; ++row)
      fill({row * width, (row + 1) * width}, sampled.in_row[row]);
  });
  return {claim.truth,    out[0].tensor, out[1].tensor, {{out[2].tensor, out[3].tensor}},
          latitude.drift, out[4].tensor};
}

// Errors as a common factor and the scatter about it, both as shares of the values. Each element
// counts in units of its σ.
struct Split {
  double factor;
  double scatter;
  // How many elements of equal weight would tell as much.
  double count;
};

Split split(const Tensor& errors, const Expectation& expected) {
  const Tensor held = contiguous(cast(errors, DType::f64));
  const auto terms = [error = data_of<double>(held), truth = data_of<double>(expected.value),
                      stddev = data_of<double>(expected.error_stddev)](std::int64_t i) {
    const bool counts = std::abs(error[i] / stddev[i]) < HUGE_VAL;
    const double v = counts ? truth[i] / stddev[i] : 0;
    const double e = counts && v != 0 ? error[i] / stddev[i] : 0;
    return std::array{v * v, v * e, e * e, square(v * v)};
  };
  const auto [values, lean, squares, fourths] = totals_of<4, 0>(held.numel(), terms);
  const double factor = std::abs(lean) / values;
  return {factor, std::sqrt(std::max(squares / values - square(factor), 0.0)),
          square(values) / fourths};
}

// A wider tolerance is for errors that scatter. So a common factor may be no larger than the
// kernel's own scatter about it, unless the samples have such a factor too.
Mismatch beyond_scatter(const Claim& claim, const Expectation& expected) {
  const Tensor actual = cast(claim.theirs, DType::f64);
  Tensor errors = actual - claim.truth;
  if (claim.jumps)
    errors = select(logical_or(greater(*claim.jumps, 0), equal(actual, 0)), HUGE_VAL, errors);
  const Split theirs = split(errors, expected);
  // Among few values, chance alone makes a larger factor.
  const double by_chance =
      students_limit(element_limit(1), theirs.count - 1) / std::sqrt(theirs.count);
  // The steps that scatter and the reference's own roundings err independently.
  const double tolerance = std::hypot(
      std::max(by_chance, 1.0) * theirs.scatter,
      std::max(claim.own_resolution.value_or(0), bounds::shared_roundings * expected.drift));
  double factors = 0;
  double scatters = 0;
  for (const Tensor& sample : claim.errors) {
    const Split own = split(sample, expected);
    factors += square(own.factor) / static_cast<double>(claim.errors.size());
    scatters += square(own.scatter) / static_cast<double>(claim.errors.size());
  }
  const bool is_usual = 4 * factors > scatters && 4 * std::sqrt(factors) > tolerance;
  if (!(theirs.count > 2) || is_usual) return {.resolution = HUGE_VAL};
  return {.test = Mismatch::Test::one_sided,
          .error = theirs.factor,
          .tolerance = tolerance,
          .ratio = theirs.factor / tolerance,
          .resolution = tolerance};
}

}  // namespace

OutputVerdict judge(const Claim& claim, const std::optional<Mistakes>& mistakes) {
  const std::string& name = claim.name;
  const Tensor& theirs = claim.theirs;
  const Tensor& truth = claim.truth;
  if (theirs.shape() != truth.shape())
    refuse(name, " is ", describe(theirs), ", but the reference gives ", truth.shape());
  const DType held = is_float(theirs.dtype()) ? theirs.dtype() : DType::f64;
  const DType dtype = !is_float(claim.dtype)                     ? DType::f64
                      : precision(claim.dtype) < precision(held) ? claim.dtype
                                                                 : held;
  // Where the true value is only a limit, as inf - inf is, the reference shows what to expect.
  Tensor ours = stored_like(theirs, truth, dtype);
  if (claim.reference) {
    ours = select(logical_or(is_finite(truth), equal(cast(theirs, dtype), ours)), ours,
                  cast(*claim.reference, dtype));
  }
  ours = select(equal(truth, truth), ours, cast(theirs, dtype));

  Op op{};
  op.mistakes = [&](const OpCall&, const NamedTensors&) { return mistakes.value_or(Mistakes()); };
  const OpCall call{{}, {}, 1, dtype};
  const NamedTensors none;
  OpDiagnoser diagnoser(op, call, none);
  const Expectation expected = expectation_of(claim, dtype);
  const auto tighten = [](Mismatch& found, const Mismatch& limit) {
    found.resolution = std::min(found.resolution, limit.resolution);
    if (limit.fails()) found.take_test(limit);
  };
  OutputVerdict verdict =
      judge_floats(name, theirs, ours, dtype, expected, [&](Evidence& evidence) {
        if (claim.own_resolution && !evidence.mismatch.fails())
          tighten(evidence.mismatch, beyond_scatter(claim, expected));
        if (!evidence.mismatch.fails()) return std::optional<Diagnosis>();
        return mistakes ? diagnoser.diagnose(name, evidence, dtype) : Diagnosis{cause::unknown, ""};
      });
  Mismatch& found = verdict.mismatch;
  if (is_float(claim.dtype)) demand_dtype(verdict, theirs.dtype(), claim.dtype);
  if (found.fails()) return verdict;

  if (found.status() == Status::inconclusive)
    found.is_zero = is_zero_to_rounding(expected, dtype, claim.reference, claim.uncancelled);
  if (claim.granted.empty() || found.is_zero) return verdict;
  const bool cancels =
      claim.uncancelled && arrays::norm(*claim.uncancelled) > 4 * arrays::norm(truth);
  // An overflow that was due is no loss of digits, nor is a tie that falls the other way.
  Tensor counted = select(is_finite(theirs), cast(theirs, DType::f64), truth);
  if (claim.jumps)
    counted = select(greater(reshape(pooled_jumps(claim), truth.shape()), 0), truth, counted);
  tighten(found,
          beyond_grant({no_rank, {}, counted, expected}, cancels ? *claim.uncancelled : truth));
  if (found.fails())
    verdict.diagnosis = {claim.granted, "Its error is more than reduced precision may cost."};
  return verdict;
}

}  // namespace goldshard::sampling
