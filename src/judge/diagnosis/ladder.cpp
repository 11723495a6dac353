// Finds why a tensor is wrong, by trying one explanation after another, the most specific first.
// `op` is the case of one rank.
//
// Say that a row-parallel layer's output is wrong on both of two ranks. Step 3 computes what each
// rank would hold under each known mistake: with the bias left out, with the bias added twice, with
// no all-reduce. If one of those is within the tolerance on both, it is the cause. If none is, step
// 4 may still find that the two ranks' values add up to the right ones.

#include "judge/diagnosis/ladder.hpp"

#include <algorithm>
#include <utility>

#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

struct Match {
  double misfit = HUGE_VAL;
  Diagnosis diagnosis = {};
  bool is_factor = false;
};

double misfit_on(const Suspect& suspect, const Evidence& evidence, const Candidate& candidate,
                 std::optional<double> epsilon) {
  const std::optional<Tensor> outcome = candidate.outcome(evidence, epsilon);
  if (!outcome) return HUGE_VAL;
  const Mistake& mistake = candidate.mistake;
  // One that shrinks the result would otherwise fit anything small.
  if (mistake.is_factor && !(std::abs(best_factor(evidence, *outcome) - 1) < 0.5)) return HUGE_VAL;
  const double plain = suspect.misfit(evidence, *outcome, mistake.cause);
  if (plain <= 1 || mistake.cause != cause::missing_reduce || outcome->numel() < 8) return plain;
  if (!mismatch(*outcome, evidence.expected).fails()) return plain;  // The share is the whole.
  // A share that was meant to be averaged is larger than one that was meant to be added.
  const double factor = best_factor(evidence, *outcome);
  return factor > 1 ? suspect.misfit(evidence, arrays::times(*outcome, factor)) : plain;
}

// The known mistake that accounts best for all of the suspect's ranks.
Match best_mistake(const Suspect& suspect, std::span<const Candidate> candidates) {
  const Evidence& bad = suspect.first();
  Match best;
  for (const Candidate& candidate : candidates) {
    const Mistake& mistake = candidate.mistake;
    std::optional<double> epsilon;
    if (mistake.cause == cause::epsilon && candidate.outcome(bad, std::nullopt))
      epsilon = best_epsilon(bad, [&](double eps) { return candidate.outcome(bad, eps).value(); });
    double worst = misfit_on(suspect, bad, candidate, epsilon);
    for (const Evidence& other : suspect.ranks) {
      if (worst <= 1 && &other != &bad)
        worst = std::max(worst, misfit_on(suspect, other, candidate, epsilon));
    }
    if (!(worst <= 1) || worst >= best.misfit) continue;
    best = {worst, as_mistake(mistake.cause, mistake.claim, worst, epsilon), mistake.is_factor};
  }
  return best;
}

// These explain why ranks differ, so no pattern among the ranks says more.
bool is_of_sharding(const std::string& cause) {
  return cause == cause::missing_reduce || cause == cause::bias_per_rank ||
         cause == cause::permuted || cause == cause::local_statistic ||
         cause == cause::mean_of_means || cause == cause::wrong_group ||
         cause == cause::local_positions;
}

// For a tensor that fits both the mistake and a factor.
bool beats_a_factor(const Match& match, const Suspect& suspect) {
  const std::string& cause = match.diagnosis.cause;
  // Any number is any other times a constant.
  if (match.is_factor || (is_of_sharding(cause) && suspect.expected.ndim() == 0)) return true;
  if (is_of_sharding(cause) && cause != cause::mean_of_means) return false;
  return match.misfit < misfit_if_scaled(suspect);
}

}  // namespace

std::optional<Diagnosis> find_telltale(Evidence& evidence, std::span<const Candidate> candidates,
                                       DType dtype) {
  const bool fails = evidence.mismatch.fails();
  for (const auto& [mistake, outcome_on] : candidates) {
    const auto outcome = mistake.is_telltale ? outcome_on(evidence, std::nullopt) : std::nullopt;
    if (!outcome) continue;
    const Mismatch found = likeness(evidence.actual, evidence.expected.value,
                                    without(evidence.padding, *outcome), dtype);
    if (!found.fails()) continue;
    if (fails && is_lost_digits(mistake.cause) && !scatters_like(evidence, *outcome)) continue;
    if (!fails) evidence.mismatch.take_test(found);
    return as_mistake(mistake.cause, mistake.claim);
  }
  return std::nullopt;
}

Diagnosis diagnose(Suspect suspect, std::span<const Candidate> candidates,
                   std::span<const Constant> constants) {
  // 1. Infinities and NaNs. Those that are right would spoil every norm, so they count as padding.
  if (suspect.first().mismatch.test == Mismatch::Test::finite) return not_finite(suspect.first());
  for (Evidence& rank : suspect.ranks) {
    const Tensor is_left_out = logical_not(is_finite(rank.expected.value));
    if (!any(is_left_out)) continue;
    rank.padding = rank.padding ? logical_or(*rank.padding, is_left_out) : is_left_out;
    rank.actual = without(rank.padding, rank.actual);
    rank.expected.value = without(rank.padding, rank.expected.value);
  }
  Evidence bad = suspect.first();

  // 2. Faults that are too small for a tolerance to tell apart.
  if (const auto found = find_telltale(bad, candidates, suspect.dtype)) return *found;
  if (const Finding found = find_truncated(suspect)) return {cause::truncation, *found};

  // An account of every rank is better than one of only those that failed.
  const Suspect failing = suspect.failing_only();
  std::optional<Diagnosis> mistake;
  for (const Suspect* ranks : {&std::as_const(suspect), &failing}) {
    if (ranks == &failing && failing.ranks.size() == suspect.ranks.size()) break;
    const std::string note = ranks == &failing ? " Other ranks are right." : "";

    // 3. A known mistake, or one factor for all elements.
    const Finding scaled = find_scaled(*ranks, constants);
    const Match match = best_mistake(*ranks, candidates);
    const auto& [cause, why, claim] = match.diagnosis;
    if (match.misfit <= 1 && (scaled ? beats_a_factor(match, *ranks) : is_of_sharding(cause)))
      return {cause, why + note, claim};
    if (scaled) {
      return {cause::scaled, text(*scaled, why.empty() ? "" : " ", why, note),
              "times " + brief(best_factor(bad, bad.expected.value), 2)};
    }
    if (match.misfit <= 1 && !mistake) mistake = match.diagnosis;

    // 4. Parts that the ranks never put together.
    if (const Finding found = find_unreduced(*ranks)) return {cause::missing_reduce, *found};
    if (const Finding found = find_local_norms(*ranks)) return {cause::local_statistic, *found};
  }

  // 5. Values that are lost or misplaced. These patterns are loose, so they yield to a mistake.
  if (const Finding found = mistake ? Finding() : find_zeroed(failing))
    return {cause::zeroed, *found};
  if (const Finding found = find_repeated_shards(suspect)) return {cause::replica_as_shard, *found};
  if (const Finding found = mistake ? Finding() : find_permuted(suspect))
    return {cause::permuted, *found};

  // 6. Ranks that disagree, which matters more than how one of them went wrong.
  if (const Finding found = find_differing_replicas(suspect))
    return {cause::replicas_differ, mistake ? text(*found, " ", mistake->explanation) : *found};
  return mistake.value_or(unknown(bad));
}

}  // namespace goldshard
