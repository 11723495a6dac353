#include "compare/diagnosis.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "judge/statistics/arrays.hpp"

namespace goldshard {
namespace {

std::vector<Constant> constants_of(const GoldenFolder& golden, const Dump& dump) {
  const Layout& layout = golden.manifest().layout;
  const Tensor labels = golden.read("labels");
  const double valid = sum(not_equal(shifted_labels({labels, labels}), ignored_label)).item();
  const auto count = [](auto n) { return static_cast<double>(n); };
  std::vector<Constant> constants;
  const auto add = [&](double value, const std::string& meaning) {
    if (value == 1) return;
    constants.push_back({value, meaning});
    constants.push_back({1 / value, "1 over " + meaning});
  };
  std::vector<Constant> sizes{
      {count(layout.tp), "the number of tensor-parallel ranks"},
      {count(layout.dp), "the number of data-parallel ranks"},
      {count(layout.pp), "the number of stages"},
      {count(layout.micro_batches), "the number of micro-batches"},
      {count(layout.cp), "the number of context-parallel ranks"},
      {count(layout.ep), "the number of expert-parallel ranks"},
      {count(layout.replicas()), "the number of data and context ranks"},
      {count(layout.tp * layout.replicas()), "the number of ranks in a stage"},
      {count(dump.file_count()), "the number of ranks"}};
  for (Constant& size : sizes) {
    for (const Constant& other : std::span(sizes).first(6)) {
      if (&size < &other && size.value == other.value) size.meaning += ", or " + other.meaning;
    }
    add(size.value, size.meaning);
  }
  for (const Constant& size : sizes) add(std::sqrt(size.value), "the root of " + size.meaning);
  add(valid, "the number of valid tokens");
  add(valid / count(labels.numel()), "the share of all tokens that are valid");
  add(valid / count(labels.numel() - labels.size(0)), "the share of all targets that are valid");
  for (const Constant& plain : plain_constants()) constants.push_back(plain);
  return constants;
}

struct Match {
  double misfit = HUGE_VAL;
  Diagnosis diagnosis = {};
};

class Examination {
 public:
  Examination(const Hypotheses& hypotheses, const Dump& dump)
      : hypotheses_(hypotheses), dump_(dump) {}

  // The known mistake that accounts best for all of the suspect's ranks.
  [[nodiscard]] Match best_mistake(const Suspect& suspect) const {
    Match best;
    for (const Hypotheses::Hypothesis& hypothesis : hypotheses_.all()) {
      const bool is_fitted = hypothesis.cause == cause::epsilon;
      const auto with = [&](double eps) {
        return outcome(suspect, suspect.first(), hypothesis, eps);
      };
      const double epsilon = is_fitted ? best_epsilon(suspect.first(), with) : 0;
      double worst = misfit(suspect, suspect.first(), hypothesis, epsilon);
      for (const Evidence& evidence : suspect.ranks) {
        if (worst <= 1 && &evidence != &suspect.first())
          worst = std::max(worst, misfit(suspect, evidence, hypothesis, epsilon));
      }
      if (worst > 1 || worst >= best.misfit) continue;
      const std::string claim =
          is_fitted ? with_epsilon(hypothesis.claim, epsilon) : hypothesis.claim;
      best = {worst, {hypothesis.cause, explanation_of(claim, worst)}};
    }
    return best;
  }

 private:
  [[nodiscard]] Tensor outcome(const Suspect& suspect, const Evidence& evidence,
                               const Hypotheses::Hypothesis& hypothesis, double epsilon) const {
    replay::Share share = share_of(dump_, suspect.layout, evidence.rank);
    share.epsilon = epsilon;
    return cast(slice(hypotheses_.outcome(hypothesis, share), evidence.slice), DType::f32);
  }

  [[nodiscard]] double misfit(const Suspect& suspect, const Evidence& evidence,
                              const Hypotheses::Hypothesis& hypothesis, double epsilon) const {
    const Tensor candidate = outcome(suspect, evidence, hypothesis, epsilon);
    const double plain = suspect.misfit(evidence, candidate, hypothesis.cause);
    if (plain <= 1 || hypothesis.cause != cause::missing_reduce || candidate.numel() < 8)
      return plain;
    if (!mismatch(candidate, evidence.expected).fails()) return plain;  // The share is the whole.
    // A share that was meant to be averaged is larger than one that was meant to be added.
    const double factor = best_factor(evidence, candidate);
    return factor > 1 ? suspect.misfit(evidence, arrays::times(candidate, factor)) : plain;
  }

  const Hypotheses& hypotheses_;
  const Dump& dump_;
};

// These come before the patterns, whereas the other mistakes only refine "unknown".
bool is_sharding_cause(const std::string& cause) {
  return cause == cause::missing_reduce || cause == cause::bias_per_rank ||
         cause == cause::permuted || cause == cause::local_statistic ||
         cause == cause::mean_of_means || cause == cause::wrong_group ||
         cause == cause::local_positions;
}

}  // namespace

replay::Share share_of(const Dump& dump, const Layout& layout, int rank) {
  return {layout, rank % layout.ranks(),
          [&dump](const std::string& name, int peer) { return dump.locate(name, peer); }};
}

Diagnosis diagnose(const Suspect& suspect, const Hypotheses& hypotheses, const GoldenFolder& golden,
                   const Dump& dump) {
  if (suspect.first().mismatch.test == Mismatch::Test::finite) return not_finite(suspect.first());
  if (const Finding found = find_truncated(suspect)) return {cause::truncation, *found};
  const std::vector<Constant> constants = constants_of(golden, dump);
  const Suspect failing = suspect.failing_only();
  std::optional<Diagnosis> refinement;

  // An account of every rank is better than one of only those that failed.
  for (const Suspect* ranks : {&suspect, &failing}) {
    if (ranks == &failing && failing.ranks.size() == suspect.ranks.size()) break;
    const std::string note = ranks == &failing ? " Other ranks are right." : "";
    const Finding scaled = find_scaled(*ranks, constants);
    const Match match = Examination(hypotheses, dump).best_mistake(*ranks);
    const std::string& why = match.diagnosis.explanation;
    // A scalar fits a constant far more easily than a tensor does.
    if (is_sharding_cause(match.diagnosis.cause) && (!scaled || suspect.expected.ndim() == 0))
      return {match.diagnosis.cause, why + note};
    // Each of these can look like a factor.
    if ((match.diagnosis.cause == cause::epsilon ||
         match.diagnosis.cause == cause::mean_of_means) &&
        scaled && match.misfit < misfit_if_scaled(*ranks)) {
      return {match.diagnosis.cause, why + note};
    }
    if (scaled) return {cause::scaled, text(*scaled, why.empty() ? "" : " ", why, note)};
    if (const Finding found = find_unreduced(*ranks)) return {cause::missing_reduce, *found};
    if (const Finding found = find_local_norms(*ranks)) return {cause::local_statistic, *found};
    if (match.misfit <= 1 && !refinement) refinement = match.diagnosis;
  }
  if (const Finding found = find_zeroed(failing)) return {cause::zeroed, *found};
  if (const Finding found = find_repeated_shards(suspect)) return {cause::replica_as_shard, *found};
  // Values that are all nearly right are also nearly the right ones in another order.
  if (const Finding found = refinement ? Finding() : find_permuted(suspect))
    return {cause::permuted, *found};
  if (const Finding found = find_differing_replicas(suspect))
    return {cause::replicas_differ,
            refinement ? text(*found, " ", refinement->explanation) : *found};
  return refinement.value_or(unknown(suspect.first()));
}

}  // namespace goldshard
