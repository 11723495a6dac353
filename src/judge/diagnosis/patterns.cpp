#include "judge/diagnosis/patterns.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <set>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/bounds/roundings.hpp"
#include "judge/statistics/arrays.hpp"
#include "judge/statistics/grants.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard {
namespace {

using namespace arrays;
using bounds::Rounding;

std::string ranks_of(const std::vector<int>& ranks) {
  std::string out = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < ranks.size(); ++i)
    out += text(i == 0 ? "" : i + 1 == ranks.size() ? " and " : ", ", ranks[i]);
  return out;
}

// The start of a sentence about one rank's values, or about a kernel's.
std::string on_rank(const Evidence& evidence) {
  return evidence.rank == no_rank ? "" : text("On rank ", evidence.rank, ", ");
}

std::string holder(const Evidence& evidence) {
  return evidence.rank == no_rank ? "It" : text("Rank ", evidence.rank);
}

// ", all within [0:2, 5:6]": the smallest box that holds the flagged elements, if there are any.
std::string all_within(const Tensor& flags, const Slice& slice) {
  if (flags.ndim() == 0 || !any(flags)) return "";
  std::string out;
  for (int axis = 0; axis < flags.ndim(); ++axis) {
    const Tensor along =
        reshape(transpose(cast(flags, DType::f32), 0, axis), {flags.size(axis), -1});
    const std::vector<double> hit = max(along, 1).to_vector();
    Range extent{slice.global_shape()[axis], 0};
    auto flag = hit.begin();
    for (const Range range : slice.ranges(axis)) {
      for (std::int64_t index = range.begin; index < range.end; ++index) {
        if (*flag++ != 0) extent = {std::min(extent.begin, index), std::max(extent.end, index + 1)};
      }
    }
    out += text(axis == 0 ? "" : ", ", extent.begin, ":", extent.end);
  }
  return text(", all within [", out, "]");
}

bool all_fit(const Suspect& suspect, const std::function<Tensor(const Evidence&)>& candidate) {
  return std::all_of(suspect.ranks.begin(), suspect.ranks.end(), [&](const Evidence& evidence) {
    return suspect.misfit(evidence, candidate(evidence)) <= 1;
  });
}

// A tensor that only just failed would fit almost any hypothesis that changes little.
bool is_much_closer(const Evidence& evidence, const Tensor& remaining_error) {
  const double gain = remaining_error.numel() == 1 ? 8 : 2;
  return gain * norm(remaining_error) < norm(evidence.actual - evidence.expected.value);
}

// Whether the first rank that failed would have been right with these values.
bool is_remedy(const Suspect& suspect, const Tensor& values) {
  const Evidence& bad = suspect.first();
  return is_much_closer(bad, values - bad.expected.value) &&
         suspect.misfit({bad.rank, bad.slice, values, bad.expected}, bad.expected.value) <= 1;
}

// Each group of the first rank that failed, and the world.
std::vector<std::function<bool(int)>> groups_of_first(const Suspect& suspect) {
  const auto along = [&](Axis axis) {
    return [axis, &layout = suspect.layout, bad = suspect.first().rank](int rank) {
      return layout.peer(rank, axis, 0) == layout.peer(bad, axis, 0);
    };
  };
  return {along(Axis::tensor), along(Axis::data), along(Axis::context), along(Axis::pipeline),
          [](int) { return true; }};
}

// Whether the replicas on these ranks add up, or average, to the right value.
Finding find_unreduced_among(const Suspect& suspect, const std::function<bool(int)>& belongs) {
  std::vector<Shard> values;
  std::vector<Shard> counts;
  std::vector<int> ranks;
  for (const Evidence& evidence : suspect.ranks) {
    if (!belongs(evidence.rank)) continue;
    values.push_back({evidence.actual, evidence.slice});
    counts.push_back({ones(evidence.actual.shape()), evidence.slice});
    if (evidence.slice == suspect.first().slice) ranks.push_back(evidence.rank);
  }
  if (values.size() < 2) return std::nullopt;
  const Slice& place = suspect.first().slice;
  const Tensor total = slice(added_up(values), place);
  const std::string who = ranks.size() > 1 ? ranks_of(ranks) : "the ranks that share it";
  if (is_remedy(suspect, total))
    return text("The values on ", who, " add up to the right one, so each is only a partial sum.");
  if (total.ndim() == 0 || !is_remedy(suspect, total / slice(added_up(counts), place)))
    return std::nullopt;
  return text("The values on ", who, " average to the right one, so they were never reduced.");
}

// Sorting makes any two large samples of one distribution look alike. Sums of odd powers do not:
// they agree to within rounding only if the values are the same.
bool same_odd_moments(const std::vector<float>& a, const std::vector<float>& b, double error_stddev,
                      double unit) {
  for (const bool squared : {false, true}) {
    double difference = 0;
    double total = 0;
    double slopes = 0;
    for (std::size_t i = 0; i < a.size(); ++i) {
      const auto power = [=](double x) { return squared ? x * std::abs(x) : x; };
      difference += power(a[i]) - power(b[i]);
      total += power(b[i]);
      slopes += squared ? square(2.0 * b[i]) : 1;
    }
    if (std::abs(difference) > 4 * (error_stddev * std::sqrt(slopes) + unit * std::abs(total)))
      return false;
  }
  return true;
}

// Whether these ranks together hold the values that they should, in any order.
bool same_values(const std::vector<const Evidence*>& ranks, DType dtype) {
  std::vector<Tensor> actual;
  std::vector<Tensor> expected;
  double error_stddevs = 0;
  for (const Evidence* evidence : ranks) {
    actual.push_back(reshape(evidence->actual, {-1}));
    expected.push_back(reshape(evidence->expected.value, {-1}));
    error_stddevs = in_quadrature(error_stddevs, norm(evidence->expected.error_stddev));
  }
  const Tensor has = concatenate(actual, 0);
  const Tensor wants = concatenate(expected, 0);
  // Values that were only a little off would also come closer by sorting.
  if (has.numel() < 2 || !all(is_finite(wants)) || norm(has - wants) < 8 * error_stddevs)
    return false;
  std::vector<float> a = has.to_vector<float>();
  std::vector<float> b = wants.to_vector<float>();
  const double error_stddev = error_stddevs / std::sqrt(static_cast<double>(a.size()));
  const Rounding precision = bounds::computing_in(dtype);
  if (!same_odd_moments(a, b, error_stddev, precision.unit)) return false;
  std::sort(a.begin(), a.end());
  std::sort(b.begin(), b.end());
  const Tensor sorted = Tensor::from_vector(has.shape(), b);
  const Tensor allowed = pointwise(
      [&](double x) {
        return in_quadrature(precision.error_stddev(x, error_stddev == 0 ? 0 : 4), error_stddev);
      },
      sorted);
  return !mismatch(Tensor::from_vector(has.shape(), a), {sorted, allowed, allowed}).fails();
}

Finding find_moved(const Suspect& suspect) {
  const Evidence& bad = suspect.first();
  const auto fits = [&](const Tensor& candidate) {
    return candidate.numel() == bad.actual.numel() &&
           suspect.misfit(bad, reshape(candidate, bad.actual.shape())) <= 1;
  };
  for (const Evidence& other : suspect.ranks) {
    if (other.rank != bad.rank && fits(other.expected.value))
      return text("Rank ", bad.rank, " holds the shard that belongs on rank ", other.rank, ".");
  }
  for (int axis = 0; axis < bad.actual.ndim(); ++axis) {
    const std::int64_t size = bad.actual.size(axis);
    const std::int64_t whole = suspect.expected.size(axis);
    for (std::int64_t at = 0; size > 0 && size < whole && at + size <= whole; at += size) {
      if (!fits(slice(suspect.expected, bad.slice.with(axis, Range{at, at + size})))) continue;
      return text("Rank ", bad.rank, " holds indices ", Range{at, at + size}, " of axis ", axis,
                  " in place of its own, ", to_string(bad.slice), ".");
    }
    if (axis > 0 && fits(transpose(bad.expected.value, axis - 1, axis)))
      return text("It has the right values, with axes ", axis - 1, " and ", axis, " swapped.");
  }
  return std::nullopt;
}

}  // namespace

const Evidence& Suspect::first() const {
  return *std::find_if(ranks.begin(), ranks.end(),
                       [](const Evidence& evidence) { return evidence.mismatch.fails(); });
}

Suspect Suspect::failing_only() const {
  Suspect fewer = *this;
  std::erase_if(fewer.ranks, [](const Evidence& evidence) { return !evidence.mismatch.fails(); });
  return fewer;
}

double Suspect::misfit(const Evidence& evidence, Tensor candidate) const {
  candidate = without(evidence.padding, candidate);
  if (evidence.mismatch.fails() && !is_much_closer(evidence, evidence.actual - candidate))
    return HUGE_VAL;
  // The candidate's own rounding is not known, so the right value's is carried over to its sizes.
  const Expectation& right = evidence.expected;
  const double size = norm(right.value);
  const double growth = size == 0 ? 1 : norm(candidate) / size;
  const double relative = size == 0 ? 0 : norm(right.error_stddev) / size;
  const auto adapted = [&](const Tensor& error_stddev) {
    const auto of_element = [=](double own, double usual, double value) {
      return std::max(std::max(own, usual) * std::max(growth, 0.25), relative * std::abs(value));
    };
    return pointwise(of_element, error_stddev, typical_size(error_stddev), candidate);
  };
  const Expectation supposed{
      candidate,
      adapted(right.error_stddev),
      adapted(right.peak),
      {},
      right.drift,
      right.detail ? zeros({}) : broadcast_to(right.in_all, candidate.shape()) * growth};
  return mismatch(evidence.actual, supposed).ratio;
}

double Suspect::misfit(const Evidence& evidence, const Tensor& candidate,
                       std::string_view cause) const {
  const double strict = misfit(evidence, candidate);
  // A mistake that shrinks the result would otherwise fit anything small, zeros included.
  const double size = norm(without(evidence.padding, candidate));
  if (evidence.mismatch.fails() && norm(evidence.actual) < size / 4) return HUGE_VAL;
  if (cause == cause::wrong_group && strict != HUGE_VAL) {
    // Each part has the rounding of other parts too, which may be far larger than its own.
    const double relative = norm(evidence.expected.error_stddev) / norm(evidence.expected.value);
    return std::min(strict, norm(evidence.actual - candidate) / (relative * norm(candidate)));
  }
  if (!is_lost_digits(cause)) return strict;
  if (!scatters_like(evidence, candidate)) return HUGE_VAL;
  const double left = norm(evidence.actual - without(evidence.padding, candidate));
  return std::min(strict, left / norm(evidence.actual - evidence.expected.value) / 0.6);
}

double best_factor(const Evidence& evidence, const Tensor& candidate) {
  // Least squares, by way of norms: a·b = (|a + b|² - |a - b|²) / 4.
  const double size = norm(candidate);
  const double own = norm(evidence.actual);
  if (size == 0 || own == 0) return 0;
  const Tensor matched = times(candidate, own / size);
  return (square(norm(evidence.actual + matched)) - square(norm(evidence.actual - matched))) /
         (4 * own * size);
}

double best_epsilon(const Evidence& evidence, const std::function<Tensor(double)>& outcome) {
  double low = -14;  // Powers of ten.
  double high = 0;
  const auto at = [&](double power) {
    return without(evidence.padding, cast(outcome(std::pow(10, power)), DType::f32));
  };
  for (int step = 0; step < 14; ++step) {
    const double middle = (low + high) / 2;
    const Tensor here = at(middle);
    const bool is_higher = sum((evidence.actual - here) * (at(middle + 0.5) - here)).item() > 0;
    (is_higher ? low : high) = middle;
  }
  // People choose round numbers.
  const double found = (low + high) / 2;
  const double error = norm(evidence.actual - at(found));
  const auto with_digits = [&](int digits) {
    return parse_decimal(brief(std::pow(10, found), digits)).value();
  };
  for (const double plain : {0.0, with_digits(1)}) {
    if (norm(evidence.actual - at(std::log10(plain))) <= 1.25 * error) return plain;
  }
  return with_digits(3);
}

void add_both_ways(std::vector<Constant>& constants, double value, const std::string& meaning) {
  if (value != 1)
    constants.insert(constants.end(), {{value, meaning}, {1 / value, "1 over " + meaning}});
}

std::vector<Constant> plain_constants() {
  std::vector<Constant> constants;
  const auto add = std::bind_front(add_both_ways, std::ref(constants));
  for (int power = 1; power <= 24; ++power) add(std::ldexp(1, power), "a power of two");
  for (const int whole : {3, 5, 6, 7}) add(whole, "a whole number");
  return constants;
}

double misfit_if_scaled(const Suspect& suspect) {
  const Evidence& bad = suspect.first();
  return suspect.misfit(bad, times(bad.expected.value, best_factor(bad, bad.expected.value)));
}

Diagnosis as_mistake(const std::string& cause, const std::string& claim,
                     std::optional<double> misfit, std::optional<double> epsilon) {
  std::string words = claim;
  if (epsilon) words.replace(words.find("{}"), 2, brief(*epsilon));
  if (misfit) words += text(" (the remaining error is ", brief(*misfit, 2), " of the tolerance)");
  return {cause, text("It matches what you get if ", words, "."), claim};
}

Finding find_scaled(const Suspect& suspect, std::span<const Constant> constants) {
  const Evidence& bad = suspect.first();
  const double factor = best_factor(bad, bad.expected.value);
  const auto fits = [&](double by) {
    return all_fit(suspect, [=](const Evidence& each) { return times(each.expected.value, by); });
  };
  if (factor == 0 || !fits(factor)) return std::nullopt;
  const std::string sentence =
      text("It is the right value times ", brief(factor, std::abs(factor - 1) < 0.01 ? 7 : 4));
  const Constant* nearest = nullptr;
  for (const Constant& constant : constants) {
    if (!nearest || std::abs(constant.value - factor) < std::abs(nearest->value - factor))
      nearest = &constant;
  }
  if (nearest && fits(nearest->value)) return text(sentence, ", which is ", nearest->meaning, ".");
  // Any number is any other times a constant.
  return bad.actual.numel() > 1 ? Finding(sentence + ".") : std::nullopt;
}

Finding find_unreduced(const Suspect& suspect) {
  if (suspect.ranks.size() < 2) return std::nullopt;
  for (const auto& group : groups_of_first(suspect)) {
    if (Finding found = find_unreduced_among(suspect, group)) return found;
  }
  return std::nullopt;
}

Finding find_local_norms(const Suspect& suspect) {
  if (suspect.expected.ndim() > 0 || suspect.ranks.size() < 2) return std::nullopt;
  for (const auto& belongs : groups_of_first(suspect)) {
    Tensor total = zeros({});
    std::vector<int> ranks;
    for (const Evidence& evidence : suspect.ranks) {
      if (!belongs(evidence.rank)) continue;
      total = hypot(total, evidence.actual);
      ranks.push_back(evidence.rank);
    }
    if (ranks.size() > 1 && is_remedy(suspect, total))
      return text("The squares on ", ranks_of(ranks),
                  " add up to the right one's, so each is a norm of its own part.");
  }
  return std::nullopt;
}

// Cutting loses half a last place on average, which is ln 2 · u of a value if all binades count
// alike.
Finding find_truncated(const Suspect& suspect) {
  const Evidence& bad = suspect.first();
  if (suspect.dtype != DType::f16 && suspect.dtype != DType::bf16) return std::nullopt;
  const std::string cut = text("cut off to ", suspect.dtype, " instead of being rounded");
  const Tensor& right = bad.expected.value;
  if (likeness(bad.actual, right, truncated(right, suspect.dtype), suspect.dtype).fails())
    return text("It holds the right values, ", cut, ".");
  const double lost = 1 - best_factor(bad, right);
  const double usual = std::numbers::ln2 * bounds::storing(suspect.dtype).unit;
  if (bad.mismatch.test != Mismatch::Test::one_sided || !(std::abs(lost / usual - 1) <= 0.15))
    return std::nullopt;
  return text("Its values are too small by ", brief(100 * lost, 2),
              "% on average, as when they are ", cut, ".");
}

Finding find_repeated_shards(const Suspect& suspect) {
  const Evidence& bad = suspect.first();
  const auto is_twin = [&](const Evidence& other) {
    return other.slice != bad.slice && other.actual.shape() == bad.actual.shape() &&
           all(equal(other.actual, bad.actual));
  };
  const auto twin = std::find_if(suspect.ranks.begin(), suspect.ranks.end(), is_twin);
  if (twin == suspect.ranks.end() || bad.actual.numel() < 2 || norm(bad.actual) == 0)
    return std::nullopt;
  return text("Ranks ", bad.rank, " and ", twin->rank,
              " hold the very same values, where one should hold ", to_string(bad.slice),
              " and the other ", to_string(twin->slice), ".");
}

Finding find_copies(const Tensor& stored, const Shape& shape) {
  if (stored.ndim() != std::ssize(shape) || numel(shape) < 2) return std::nullopt;
  for (int axis = 0; axis < stored.ndim(); ++axis) {
    const std::int64_t copies = stored.size(axis) / shape[axis];
    if (copies < 2 || stored.shape() != with_size(shape, axis, copies * shape[axis])) continue;
    const Tensor first = slice(stored, axis, {0, shape[axis]});
    if (!all(equal(concatenate(std::vector(copies, first), axis), stored))) continue;
    return text("Its shape is ", stored.shape(), ": ", copies,
                " equal tensors of the global shape, ", "joined along axis ", axis,
                " as if they were shards.");
  }
  return std::nullopt;
}

Finding find_zeroed(const Suspect& suspect) {
  const auto with_its_zeros = [](const Evidence& evidence) {
    return select(equal(evidence.actual, 0), 0, evidence.expected.value);
  };
  const Evidence& bad = suspect.first();
  const Tensor lost = logical_and(equal(bad.actual, 0), not_equal(bad.expected.value, 0));
  const double count = sum(cast(lost, DType::i64)).item();
  if (count < std::min(2.0, static_cast<double>(lost.numel())) || !all_fit(suspect, with_its_zeros))
    return std::nullopt;
  return text(on_rank(bad), static_cast<std::int64_t>(count), " of ", lost.numel(),
              " elements are zero where values belong", all_within(lost, bad.slice),
              any(not_equal(bad.actual, 0)) ? ". The others are right." : ".");
}

Finding find_permuted(const Suspect& suspect) {
  if (Finding found = find_moved(suspect)) return found;
  const Evidence& bad = suspect.first();
  if (same_values({&bad}, suspect.dtype))
    return text(holder(bad), " holds the right values in another order.");
  std::set<std::string> seen{to_string(bad.slice)};
  std::vector<const Evidence*> distinct{&bad};
  for (const Evidence& evidence : suspect.ranks) {
    if (seen.insert(to_string(evidence.slice)).second) distinct.push_back(&evidence);
  }
  if (distinct.size() == 1 || !same_values(distinct, suspect.dtype)) return std::nullopt;
  return "Together the ranks hold the right values, but in other places, as when a fused weight is "
         "split without regard to its parts.";
}

Finding find_differing_replicas(const Suspect& suspect) {
  const Evidence& bad = suspect.first();
  for (const Evidence& other : suspect.ranks) {
    if (&other == &bad) continue;
    const auto here = [&](const Tensor& x) {
      return slice(added_up({{x, other.slice}}), bad.slice);
    };
    const Tensor theirs =
        select(equal(here(ones(other.actual.shape())), 0), bad.actual, here(other.actual));
    const Mismatch between =
        mismatch(bad.actual, {theirs, bad.expected.error_stddev, bad.expected.peak});
    if (!between.fails() && (other.mismatch.fails() || between.error == 0)) continue;
    return text("Ranks ", bad.rank, " and ", other.rank,
                " should hold the same values, but differ by ", brief(between.error), ". Rank ",
                other.rank, " is ", other.mismatch.fails() ? "wrong too." : "right.");
  }
  return std::nullopt;
}

Diagnosis not_finite(const Evidence& bad) {
  const Tensor& right = bad.expected.value;
  const Tensor is_number = logical_or(equal(bad.actual, bad.actual), equal(right, right));
  const Tensor flags = select(is_finite(bad.actual - right), 0,
                              logical_and(is_number, not_equal(bad.actual, right)));
  return {cause::non_finite,
          text(on_rank(bad), bad.mismatch.outliers, " of ", flags.numel(),
               " elements are wrongly infinite or NaN", all_within(flags, bad.slice), ".")};
}

Diagnosis unknown(const Evidence& bad) {
  const Expectation& right = bad.expected;
  std::string sentence = "No known bug explains it.";
  if (const double size = norm(right.value); size > 0) {
    sentence += text(" ", holder(bad), " is off by ",
                     brief(100 * norm(bad.actual - right.value) / size), "% in norm.");
  }
  if (bad.mismatch.outliers > 0 && bad.actual.ndim() > 0) {
    Tensor allowed = right.peak * element_limit(bad.actual.numel());
    if (right.detail) allowed = minimum(allowed, cast(right.detail->worst, DType::f32));
    const Tensor flags = greater(abs(bad.actual - right.value), allowed);
    sentence += text(" ", bad.mismatch.outliers, " of ", flags.numel(),
                     " elements are beyond their tolerance", all_within(flags, bad.slice), ".");
  }
  return {cause::unknown, sentence};
}

Tensor added_up(const std::vector<Shard>& shards) {
  const Fresh<float> total = allocate<float>(shards.at(0).slice.global_shape());
  std::fill_n(total.data, total.tensor.numel(), 0.0F);
  for (const Shard& shard : shards) {
    const Tensor held = floats(shard.value, shard.value.shape());
    const float* values = data_of<float>(held);
    for_each_element(shard.slice,
                     [&](auto local, auto global) { total.data[global] += values[local]; });
  }
  return total.tensor;
}

}  // namespace goldshard
