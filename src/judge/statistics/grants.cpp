// A kernel that loses digits does not repeat the errors of any one simulation of that, since it
// adds in its own order. So each simulated outcome is split into a factor for each row, as when a
// 16-bit sum stalls, and the scatter that is left. The kernel may have any factor between those and
// 1, and as much scatter as the worst of them.

#include "judge/statistics/grants.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "judge/bounds/roundings.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

// In a shorter row, chance alone makes much of a factor or of a root mean square.
constexpr std::int64_t least_row = 32;

bool has_long_rows(const Tensor& x) {
  return x.ndim() > 1 && x.size(-1) >= least_row;
}

// In f64, with zeros where the true value is not finite.
Tensor where_finite(const Tensor& right, const Tensor& x) {
  return select(is_finite(right), cast(broadcast_to(x, right.shape()), DType::f64), 0);
}

// Least squares, for each row or for the whole.
Tensor factors_on(const Tensor& right, const Tensor& x) {
  const auto total = [](const Tensor& terms) {
    return has_long_rows(terms) ? unsqueeze(sum(terms, -1), -1) : sum(terms);
  };
  const Tensor squares = total(right * right);
  return select(greater(squares, 0), total(x * right) / squares, 1);
}

Tensor scatter_about(const Tensor& right, const Tensor& x) {
  return x - right * factors_on(right, x);
}

// A short row or column may be small by chance, so then the other axis sets the least size.
Tensor size_of_scatter(const Tensor& x) {
  Tensor typical = arrays::typical_size(x);
  if (x.ndim() < 2 || x.numel() == 0 || (has_long_rows(x) && x.numel() / x.size(-1) >= least_row))
    return typical;
  const Tensor squares = has_long_rows(x) ? unsqueeze(mean(x * x, -1), -1) : mean(x * x);
  return maximum(typical, cast(sqrt(squares), typical.dtype()));
}

}  // namespace

bool is_lost_digits(std::string_view cause) {
  return std::find(lost_digits.begin(), lost_digits.end(), cause) != lost_digits.end();
}

Allowed parse_allowed(const std::string& list) {
  Allowed allowed;
  for (const std::string& name : list.empty() ? std::vector<std::string>() : split_list(list)) {
    if (std::find(allowable.begin(), allowable.end(), name) == allowable.end())
      refuse("takes ", listed(allowable, {}, most_listed), ", not ", excerpt(name));
    allowed.insert(name);
  }
  return allowed;
}

void declare_allowed(Flags& flags, Allowed& allowed) {
  flags.add({"--allow", "NAME,NAME",
             text("Accept these behaviours of a kernel, from ", listed(allowable, {}, most_listed)),
             [&allowed](const std::string& list) { allowed = parse_allowed(list); }});
}

std::string advice_to_allow(const std::string& cause) {
  return text("If that is meant, it passes with --allow ", cause, ", or allow=[\"", cause, "\"].");
}

bool scatters_like(const Evidence& evidence, const Tensor& outcome) {
  const Expectation& expected = evidence.expected;
  const auto finite = [&](const Tensor& x) { return where_finite(expected.value, x); };
  const auto scatter = [&](const Tensor& x) {
    return arrays::norm(scatter_about(finite(expected.value), finite(x)));
  };
  const double all = arrays::norm(finite(expected.error_stddev));
  const double shared = arrays::norm(finite(expected.in_all));
  // Storing rounds each element, whatever the formula says that they may share.
  const double own = std::sqrt(std::max(all * all - shared * shared, all * all / 1024));
  return scatter(evidence.actual) <=
         3 * arrays::in_quadrature(scatter(without(evidence.padding, outcome)), own);
}

Mismatch mismatch_allowing(const Evidence& evidence, const std::vector<Tensor>& outcomes) {
  const auto finite = [&](const Tensor& x) { return where_finite(evidence.expected.value, x); };
  const Tensor right = finite(evidence.expected.value);
  Tensor least = ones({}, DType::f64);
  Tensor most = least;
  Tensor spread = zeros({});
  bool is_alike = false;
  for (const Tensor& each : outcomes) {
    const Tensor outcome = finite(without(evidence.padding, each));
    if (!all(is_finite(outcome))) continue;
    const Tensor factors = factors_on(right, outcome);
    least = minimum(least, factors);
    most = maximum(most, factors);
    spread = maximum(spread, size_of_scatter(scatter_about(right, outcome)));
    is_alike = is_alike || scatters_like(evidence, each);
  }
  if (!is_alike || evidence.mismatch.test == Mismatch::Test::finite) return evidence.mismatch;

  // A few simulations understate the worst: a quarter more of the factor, and half more scatter.
  const auto further = [](const Tensor& factor) { return factor * sqrt(sqrt(abs(factor))); };
  const auto widened = [&](const Tensor& error_stddev, double share = 1) {
    return arrays::hypot(finite(error_stddev), spread * (1.5 * share));
  };
  Expectation wider{right,
                    widened(evidence.expected.error_stddev),
                    widened(evidence.expected.peak),
                    evidence.expected.detail,
                    evidence.expected.drift,
                    widened(evidence.expected.in_all, usual_share)};
  if (const auto& known = evidence.expected.detail)
    wider.detail = {full({}, HUGE_VAL), widened(known->in_row)};
  const auto test = [&](const Tensor& actual) {
    wider.value =
        right * minimum(maximum(factors_on(right, actual), further(least)), further(most));
    return mismatch(actual, wider);
  };
  Mismatch found = test(finite(evidence.actual));
  if (found.fails()) return evidence.mismatch;
  if (!test(right * 0).fails()) found.resolution = HUGE_VAL;
  return found;
}

Mismatch beyond_grant(const Evidence& evidence, const Tensor& size) {
  const auto finite = [&](const Tensor& x) { return where_finite(evidence.expected.value, x); };
  const Tensor right = finite(evidence.expected.value);
  const Tensor error = finite(evidence.actual) - right;
  const double whole = arrays::norm(finite(size));
  if (whole == 0) return {.resolution = HUGE_VAL};
  double share = arrays::norm(error) / whole;
  if (has_long_rows(right)) {
    // A row that is small by chance is measured against the usual one.
    const double usual = whole / std::sqrt(static_cast<double>(right.numel()));
    share = std::max(share, arrays::largest(arrays::row_rms(error) /
                                            maximum(arrays::row_rms(finite(size)), usual)));
  }
  return {.test = Mismatch::Test::grant,
          .error = share,
          .tolerance = most_granted,
          .ratio = share / most_granted,
          .resolution = most_granted * whole / arrays::norm(right)};
}

// A tolerance that is large beside the values says that either they vanish, or it has blown up.
bool is_zero_to_rounding(const Expectation& expected, DType dtype,
                         const std::optional<Tensor>& reference,
                         const std::optional<Tensor>& uncancelled) {
  const double size = arrays::norm(expected.value);
  const double noise = arrays::norm(broadcast_to(expected.error_stddev, expected.value.shape()));
  if (!std::isfinite(size + noise) || expected.value.numel() == 0) return false;
  // They underflow.
  if (arrays::largest(expected.value) <= 8 * bounds::storing(dtype).floor) return true;
  // They are a tiny part of what their terms usually come to, and so is the tolerance.
  if (uncancelled && std::max(size, noise) <= most_granted * arrays::norm(*uncancelled))
    return true;
  // They are only the rounding of the f64 that they were computed in, and no result is near them.
  return size <= 0x1p-20 * noise &&
         (!reference ||
          2 * arrays::norm(cast(*reference, DType::f64) - cast(expected.value, DType::f64)) >=
              size);
}

}  // namespace goldshard
