#include "judge/output_judge.hpp"

#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/views.hpp>
#include <goldshard/testing/same_bits.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"

namespace goldshard {
namespace {

void count_ulps(OutputVerdict& verdict, const Tensor& theirs, const Tensor& ours) {
  const auto plain = [&](const Tensor& x) {
    return select(equal(x, x), cast(x, verdict.dtype), std::nan(""));
  };
  BitComparison bits = same_bits(cast(theirs, verdict.dtype), cast(ours, verdict.dtype));
  if (bits.max_ulps == UINT64_MAX) bits = same_bits(plain(theirs), plain(ours));
  verdict.differing = bits.differing;
  verdict.max_ulps = bits.max_ulps;
  if (ours.numel() == 0) return;
  const std::int64_t i = verdict.mismatch.worst;
  const auto at = [&](const Tensor& x) { return slice(reshape(x, {-1}), 0, {i, i + 1}).item(); };
  verdict.worst = {coordinates(ours.shape(), i), at(theirs), at(ours)};
}

// Our own value always passes, which settles infinities and NaNs.
Evidence evidence_of(const Tensor& theirs, const Tensor& ours, const Expectation& expected,
                     DType dtype) {
  Mismatch found = mismatch(theirs, expected, dtype);
  if (!found.fails()) return {no_rank, Slice(theirs.shape()), theirs, expected, found};
  const Tensor kernel = cast(theirs, DType::f64);
  const Tensor worst = expected.detail.value().worst;
  const Tensor actual = with_ours_as_true(kernel, ours, expected);
  if (!same_bits(actual, kernel)) found = mismatch(actual, expected, dtype);
  // Even exact rounding may lean one way, as when a moment decays by less than its last place.
  if (found.fails() && found.test == Mismatch::Test::one_sided && found.outliers == 0) {
    const Tensor gap = kernel - cast(ours, DType::f64);
    const Tensor beyond_ours = select(equal(gap, gap), minimum(maximum(gap, -worst), worst), 0);
    const Mismatch second = mismatch(expected.value + beyond_ours * (1 - 0x1p-20), expected);
    if (!second.fails()) found.take_test(second);
  }
  return {no_rank, Slice(kernel.shape()), actual, expected, found};
}

}  // namespace

OutputVerdict refuted(const std::string& name, Diagnosis why) {
  return {.name = name,
          .dtype = DType::f32,
          .mismatch = {Mismatch::Test::bits, HUGE_VAL, 0, HUGE_VAL},
          .diagnosis = std::move(why)};
}

Fields sizes_of(const Bounded& x, DType dtype) {
  return bounds::stored_with_stddevs(x, dtype).fields();
}

Expectation expectation_of(const Fields& sizes) {
  return {.value = sizes[0],
          .error_stddev = sizes[2],
          .peak = sizes[2],
          .detail = Expectation::Detail{.worst = sizes[1], .in_row = sizes[3]},
          .in_all = sizes[4]};
}

Tensor stored_like(const Tensor& theirs, const Tensor& value, DType dtype) {
  if (!is_fp8(dtype) || value.dtype() == dtype) return cast(value, dtype);
  const Tensor saturated = saturating_cast(value, dtype);
  return select(equal(cast(theirs, dtype), saturated), saturated, cast(value, dtype));
}

OutputVerdict judge_integers(const std::string& name, const Tensor& theirs, const Tensor& ours) {
  // Packed codes may come as signed words, but a wider integer must not wrap to the right one.
  const DType dtype =
      size_of(theirs.dtype()) > size_of(ours.dtype()) ? theirs.dtype() : ours.dtype();
  const BitComparison bits = same_bits(cast(theirs, dtype), cast(ours, dtype));
  OutputVerdict verdict{name,           ours.dtype(),  bits.elements,
                        bits.differing, bits.max_ulps, {Mismatch::Test::bits}};
  if (ours.numel() == 0) verdict.mismatch.resolution = HUGE_VAL;
  if (!bits.first) return verdict;
  const auto ulps = static_cast<double>(bits.first->ulps);
  verdict.mismatch = {Mismatch::Test::bits, ulps,           0,   HUGE_VAL,
                      bits.first->index,    bits.differing, ulps};
  verdict.worst = {coordinates(ours.shape(), bits.first->index), bits.first->actual,
                   bits.first->expected};
  verdict.diagnosis = {cause::unknown, "Integers must be equal."};
  return verdict;
}

OutputVerdict judge_floats(const std::string& name, const Tensor& theirs,
                           const std::optional<Tensor>& reference, DType dtype,
                           const Expectation& expected, const Diagnose& diagnose) {
  const Tensor ours = reference ? stored_like(theirs, *reference, dtype)
                                : select(is_finite(expected.value), cast(expected.value, dtype),
                                         cast(theirs, dtype));
  Evidence evidence = evidence_of(theirs, ours, expected, dtype);
  const std::optional<Diagnosis> diagnosis = diagnose(evidence);
  return verdict_on(name, theirs, ours, dtype, evidence.mismatch, diagnosis);
}

OutputVerdict verdict_on(const std::string& name, const Tensor& theirs, const Tensor& ours,
                         DType dtype, const Mismatch& found,
                         const std::optional<Diagnosis>& diagnosis) {
  OutputVerdict verdict{.name = name,
                        .dtype = dtype,
                        .elements = ours.numel(),
                        .mismatch = found,
                        .diagnosis = diagnosis};
  count_ulps(verdict, theirs, ours);
  return verdict;
}

void demand_bits(OutputVerdict& verdict, const Tensor& theirs, const Tensor& ours) {
  const Mismatch found = bitwise_mismatch(theirs, cast(ours, verdict.dtype));
  if (verdict.mismatch.fails() || !found.fails()) return verdict.mismatch.take_test(found);
  verdict.mismatch = found;
  verdict.diagnosis = {cause::unknown, "A zero has the other sign."};
  count_ulps(verdict, theirs, ours);
}

void demand_dtype(OutputVerdict& verdict, DType theirs, DType least) {
  if (verdict.mismatch.fails() || !is_float(theirs) || precision(theirs) >= precision(least))
    return;
  verdict.mismatch = {Mismatch::Test::dtype, HUGE_VAL, 0, HUGE_VAL};
  verdict.worst.reset();
  verdict.diagnosis = {cause::narrow_result,
                       text("It is stored as ", theirs, ", which has fewer digits than ", least,
                            ". ", advice_to_allow(cause::narrow_result))};
}

}  // namespace goldshard
