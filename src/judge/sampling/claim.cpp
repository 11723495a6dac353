#include "judge/sampling/claim.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/bounds/rules.hpp"
#include "judge/sampling/noise.hpp"
#include "judge/sampling/scatter.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/examination.hpp"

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

// The tolerances of a claim, for any run of its elements.
class Tolerances {
 public:
  Tolerances(const Claim& claim, DType dtype)
      : claim_(claim),
        truth_(reshape(claim.truth, {claim.truth.numel()})),
        sampled_(scatter_of(claim.truth, claim.errors)),
        latitude_(latitude_of(claim, sampled_)),
        jumps_(pooled_jumps(claim)),
        alike_(bounds::chance_of_equals(claim.truth, dtype)),
        last_step_{claim.is_exact ? 0 : bounds::operation.unit * scale_of(dtype)} {
    const bool is_held =
        claim.is_exact && all(equal(cast(cast(claim.truth, dtype), DType::f64), claim.truth));
    if (!is_held) store_ = bounds::storing(dtype);
  }

  [[nodiscard]] Expectation whole() const { return of({0, truth_.numel()}, claim_.truth.shape()); }

  // The tests, on a few rows at a time. Rows that have the bits of `ours` are right, so a pass
  // needs only a sample of them, for its resolution.
  [[nodiscard]] Mismatch mismatch_of(const Tensor& theirs,
                                     const std::optional<Tensor>& ours) const {
    constexpr std::int64_t one_in = 16;
    const auto flat = [](const Tensor& x) { return reshape(x, {x.numel()}); };
    const Tensor actual = flat(theirs);
    const std::int64_t width = theirs.ndim() < 2 ? 1 : row_length(theirs);
    const std::int64_t run = width * ceil_div(elementwise_grain / 4, width);
    const bool may_skip = ours && actual.numel() >= std::max(least_sampled, one_in * run);
    const Tensor rounded = may_skip ? flat(*ours) : actual;
    std::atomic<bool> has_skipped = false;
    Examination tests(theirs.shape(), latitude_.drift, true);
    in_order(actual.numel(), run, [&](Range part) -> Later {
      const Tensor own = slice(actual, 0, part);
      if (!may_skip || part.begin / run % one_in == 0 || !same_bits(own, slice(rounded, 0, part)))
        return tests.measure(part.begin, own, of(part, {part.size()}));
      has_skipped = true;
      return [] {};
    });
    Mismatch found = tests.finish();
    const bool stands = found.status() == Status::pass && found.resolution > 0;
    return has_skipped && !stands ? mismatch_of(theirs, std::nullopt) : found;
  }

 private:
  [[nodiscard]] Expectation of(Range part, const Shape& shape) const {
    std::array<Fresh<double>, 5> out;
    for (Fresh<double>& field : out) field = allocate<double>(shape);
    const std::int64_t width = row_length(claim_.truth);
    parallel_for(part.size(), elementwise_grain, [&](Range some) {
      for (std::int64_t i = some.begin; i < some.end;) {
        const std::int64_t row = (part.begin + i) / width;
        const Range run{i, std::min(some.end, (row + 1) * width - part.begin)};
        const std::array to{out[0].data, out[1].data, out[2].data, out[3].data, out[4].data};
        if (claim_.algorithm || claim_.jumps) {
          fill<true>(to, run, part.begin, sampled_.in_row[row]);
        } else {
          fill<false>(to, run, part.begin, sampled_.in_row[row]);
        }
        i = run.end;
      }
    });
    return {reshape(slice(truth_, 0, part), shape), out[0].tensor,   out[1].tensor,
            {{out[2].tensor, out[3].tensor}},       latitude_.drift, out[4].tensor};
  }

  // Element i of each field is that of the claim's element `first` + i. Roots are slow, and
  // two are known unless the tolerance `is_widened`.
  template <bool is_widened>
  void fill(std::array<double*, 5> out, Range run, std::int64_t first, double of_row) const {
    const auto from = [first](const Tensor& x) { return data_of<double>(x) + first; };
    // Of the ties within five σ, a kernel decides about a tenth the other way, or by chance more.
    const double flipped = claim_.selects ? 1 : std::min(0.1 + 3 / std::sqrt(claim_.ties), 1.0);
    for_each_index(
        run, [=, truth = from(truth_), usual = from(sampled_.stddev), most = from(sampled_.peak),
              of_all = sampled_.in_all, moves = from(claim_.jumps ? jumps_ : sampled_.peak),
              has_jumps = claim_.jumps ? 1.0 : 0.0, per_tie = 1 / std::max(claim_.ties, 1.0),
              latitude = latitude_, limit = limit_, last_step = last_step_, store = store_,
              alike = alike_](std::int64_t i) {
          const double value = std::abs(truth[i]) < HUGE_VAL ? truth[i] : 0;
          const double lift =
              is_widened ? bounds::at_least(square(latitude.floor) - square(usual[i]), 0) : 0;
          const double free = is_widened ? square(latitude.own * value) + lift : 0;
          const double jump = is_widened ? has_jumps * square(moves[i]) : 0;
          // The terms that cancel in one element may be twice the usual ones.
          const double reach = square(most[i]) + free + 3 * lift + jump;
          const bounds::Number inner{
              value, limit * (is_widened ? std::sqrt(reach) : most[i]),
              square(usual[i]) + free + flipped * jump,
              square(of_row * usual[i]) + free + flipped * jump,
              square(of_all * usual[i]) + square(usual_share) * free + flipped * jump * per_tie};
          const bounds::Number n = bounds::rounded(bounds::rounded(inner, last_step), store, alike);
          out[0][i] = std::sqrt(n.variance);
          out[1][i] = std::sqrt(n.variance - inner.variance + reach);
          out[2][i] = n.worst;
          out[3][i] = is_widened ? std::sqrt(n.in_row) : of_row * usual[i];
          out[4][i] = std::sqrt(n.in_all);
        });
  }

  const Claim& claim_;
  Tensor truth_;
  Scatter sampled_;
  Latitude latitude_;
  Tensor jumps_;
  double alike_;
  double limit_ = element_limit(truth_.numel());
  Rounding last_step_;
  Rounding store_{0};
};

// A failure may turn on where our own value is the kernel's too, which needs the whole evidence.
bool is_settled(const Mismatch& found, DType dtype) {
  const bool only_leans = found.test == Mismatch::Test::one_sided && found.outliers == 0;
  return !found.fails() || (found.test != Mismatch::Test::finite && !only_leans && !is_fp8(dtype));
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
  const Reader reader(errors);
  Chunk<double> scratch;
  std::array<double, 4> totals{};
  for_each_chunk({0, errors.numel()}, [&](Range range) {
    const auto terms =
        [error = reader.read(range, scratch), truth = data_of<double>(expected.value) + range.begin,
         stddev = data_of<double>(expected.error_stddev) + range.begin](std::int64_t i) {
          const double own = error[i] / stddev[i];
          const double size = truth[i] / stddev[i];
          const double v = std::abs(own) < HUGE_VAL ? size : 0;
          const double e = v != 0 ? own : 0;
          return std::array{v * v, v * e, e * e, square(v * v)};
        };
    const auto more = totals_of<4, 0>(range.size(), terms);
    for (std::size_t k = 0; k < more.size(); ++k) totals[k] += more[k];
  });
  const auto [values, lean, squares, fourths] = totals;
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

Tensor error_of(const Claim& claim, const Tensor& noisy) {
  // σ needs only two digits, but the errors of f64 may be too small for bf16.
  if (claim.dtype == DType::f64) return noisy - claim.truth;
  const Fresh<BFloat16> out = allocate<BFloat16>(claim.truth.shape(), DType::bf16);
  const Reader reader(broadcast_to(noisy, claim.truth.shape()));
  parallel_for(claim.truth.numel(), elementwise_grain, [&](Range part) {
    Chunk<double> scratch;
    for_each_chunk(part, [&](Range range) {
      for_each_index({0, range.size()},
                     [x = reader.read(range, scratch), to = out.data + range.begin,
                      truth = data_of<double>(claim.truth) + range.begin](std::int64_t i) {
                       to[i] = round_to<BFloat16>(static_cast<float>(x[i] - truth[i]));
                     });
    });
  });
  return out.tensor;
}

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
  if (arrays::has_nan(truth)) ours = select(equal(truth, truth), ours, cast(theirs, dtype));

  Op op{};
  op.mistakes = [&](const OpCall&, const NamedTensors&) { return mistakes.value_or(Mistakes()); };
  const OpCall call{{}, {}, 1, dtype};
  const NamedTensors none;
  OpDiagnoser diagnoser(op, call, none);
  const Tolerances tolerances(claim, dtype);
  std::optional<Expectation> whole;
  const auto expected = [&]() -> const Expectation& {
    return whole ? *whole : whole.emplace(tolerances.whole());
  };
  const auto tighten = [](Mismatch& found, const Mismatch& limit) {
    found.resolution = std::min(found.resolution, limit.resolution);
    if (limit.fails()) found.take_test(limit);
  };
  const auto diagnose = [&](Evidence& evidence) {
    if (claim.own_resolution && !evidence.mismatch.fails())
      tighten(evidence.mismatch, beyond_scatter(claim, expected()));
    if (!evidence.mismatch.fails()) return std::optional<Diagnosis>();
    return mistakes ? diagnoser.diagnose(name, evidence, dtype) : Diagnosis{cause::unknown, ""};
  };
  const auto first_verdict = [&] {
    if (!mistakes) {
      const Mismatch found = stored_as(tolerances.mismatch_of(theirs, ours), dtype);
      Evidence brief{no_rank, {}, theirs, {}, unless_cut(found, theirs, truth, dtype)};
      if (is_settled(brief.mismatch, dtype)) {
        const std::optional<Diagnosis> diagnosis = diagnose(brief);
        return verdict_on(name, theirs, ours, dtype, brief.mismatch, diagnosis);
      }
    }
    return judge_floats(name, theirs, ours, dtype, expected(), diagnose);
  };
  OutputVerdict verdict = first_verdict();
  Mismatch& found = verdict.mismatch;
  if (is_float(claim.dtype)) demand_dtype(verdict, theirs.dtype(), claim.dtype);
  if (found.fails()) return verdict;

  if (found.status() == Status::inconclusive)
    found.is_zero = is_zero_to_rounding(expected(), dtype, claim.reference, claim.uncancelled);
  if (claim.granted.empty() || found.is_zero) return verdict;
  const bool cancels =
      claim.uncancelled && arrays::norm(*claim.uncancelled) > 4 * arrays::norm(truth);
  // An overflow that was due is no loss of digits, nor is a tie that falls the other way.
  Tensor counted = select(is_finite(theirs), cast(theirs, DType::f64), truth);
  if (claim.jumps)
    counted = select(greater(reshape(pooled_jumps(claim), truth.shape()), 0), truth, counted);
  tighten(found,
          beyond_grant({no_rank, {}, counted, expected()}, cancels ? *claim.uncancelled : truth));
  if (found.fails())
    verdict.diagnosis = {claim.granted, "Its error is more than reduced precision may cost."};
  return verdict;
}

}  // namespace goldshard::sampling
