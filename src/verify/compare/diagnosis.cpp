#include "verify/compare/diagnosis.hpp"

#include <algorithm>
#include <cmath>
#include <span>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "verify/replay/arrays.hpp"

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
  std::vector<Constant> sizes{{count(layout.tp), "the number of tensor-parallel ranks"},
                              {count(layout.dp), "the number of data-parallel ranks"},
                              {count(layout.pp), "the number of stages"},
                              {count(layout.micro_batches), "the number of micro-batches"},
                              {count(layout.tp * layout.dp), "the number of ranks in a stage"},
                              {count(dump.file_count()), "the number of ranks"}};
  for (Constant& size : sizes) {
    for (const Constant& other : std::span(sizes).first(4)) {
      if (&size < &other && size.value == other.value) size.meaning += ", or " + other.meaning;
    }
    add(size.value, size.meaning);
  }
  for (const Constant& size : sizes) add(std::sqrt(size.value), "the root of " + size.meaning);
  add(valid, "the number of valid tokens");
  add(valid / count(labels.numel()), "the share of all tokens that are valid");
  add(valid / count(labels.numel() - labels.size(0)), "the share of all targets that are valid");
  for (int power = 1; power <= 24; ++power) add(std::ldexp(1, power), "a power of two");
  for (const int whole : {3, 5, 6, 7}) add(whole, "a whole number");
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
      double worst = misfit(suspect, suspect.first(), hypothesis);
      for (const Evidence& evidence : suspect.ranks) {
        if (worst <= 1 && &evidence != &suspect.first())
          worst = std::max(worst, misfit(suspect, evidence, hypothesis));
      }
      if (worst > 1 || worst >= best.misfit) continue;
      best = {worst,
              {hypothesis.cause,
               text("It is what results if ", hypothesis.claim, ": against that, the error is ",
                    brief(worst, 2), " of the tolerance.")}};
    }
    return best;
  }

 private:
  [[nodiscard]] double misfit(const Suspect& suspect, const Evidence& evidence,
                              const Hypotheses::Hypothesis& hypothesis) const {
    const replay::Share share = share_of(dump_, suspect.layout, evidence.rank);
    const Tensor candidate =
        cast(slice(hypotheses_.outcome(hypothesis, share), evidence.slice), DType::f32);
    const double plain = suspect.misfit(evidence, candidate);
    if (plain <= 1 || hypothesis.cause != "missing-reduce" || candidate.numel() < 8) return plain;
    // A share that was meant to be averaged is larger than one that was meant to be added.
    const double factor = best_factor(evidence, candidate);
    return factor > 1 ? suspect.misfit(evidence, replay::times(candidate, factor)) : plain;
  }

  const Hypotheses& hypotheses_;
  const Dump& dump_;
};

// These come before the patterns, whereas the other mistakes only refine "unknown".
bool is_sharding_cause(const std::string& cause) {
  return cause == "missing-reduce" || cause == "bias-per-rank" || cause == "permuted" ||
         cause == "local-statistic" || cause == "mean-of-means";
}

Diagnosis not_finite(const Evidence& bad) {
  const Tensor flags = not_equal(is_finite(bad.actual), is_finite(bad.expected.value));
  return {"non-finite",
          text("On rank ", bad.rank, ", ", bad.departure.outliers, " of ", flags.numel(),
               " elements are wrongly infinite or NaN",
               flags.ndim() == 0 ? "" : ", all within " + extent_of(flags, bad.slice), ".")};
}

Diagnosis unknown(const Evidence& bad) {
  const replay::Expectation& right = bad.expected;
  std::string sentence = "No known fault accounts for it.";
  if (const double size = replay::norm(right.value); size > 0) {
    sentence += text(" On rank ", bad.rank, " it is off by ",
                     brief(100 * replay::norm(bad.actual - right.value) / size), "% in norm.");
  }
  if (bad.departure.outliers > 0 && bad.actual.ndim() > 0) {
    const Tensor flags =
        greater(abs(bad.actual - right.value), right.peak * element_limit(bad.actual.numel()));
    sentence +=
        text(" ", bad.departure.outliers, " of ", flags.numel(),
             " elements are beyond their tolerance, all within ", extent_of(flags, bad.slice), ".");
  }
  return {"unknown", sentence};
}

}  // namespace

replay::Share share_of(const Dump& dump, const Layout& layout, int rank) {
  return {layout, rank % layout.ranks(),
          [&dump](const std::string& name, int peer) { return dump.locate(name, peer); }};
}

Diagnosis diagnose(const Suspect& suspect, const Hypotheses& hypotheses, const GoldenFolder& golden,
                   const Dump& dump) {
  if (suspect.first().departure.test == Departure::Test::finite) return not_finite(suspect.first());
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
    if (scaled) return {"scaled", text(*scaled, why.empty() ? "" : " ", why, note)};
    if (const Finding found = find_unreduced(*ranks)) return {"missing-reduce", *found};
    if (const Finding found = find_local_norms(*ranks)) return {"local-statistic", *found};
    if (match.misfit <= 1 && !refinement) refinement = match.diagnosis;
  }
  if (const Finding found = find_zeroed(failing)) return {"zeroed", *found};
  if (const Finding found = find_permuted(suspect)) return {"permuted", *found};
  if (const Finding found = find_differing_replicas(suspect))
    return {"replicas-differ", refinement ? text(*found, " ", refinement->explanation) : *found};
  return refinement.value_or(unknown(suspect.first()));
}

}  // namespace goldshard
