#pragma once

#include <map>
#include <optional>
#include <string>

#include "compare/failures.hpp"
#include "compare/gradient_factors.hpp"
#include "compare/replay/step.hpp"

namespace goldshard {

/// The dumped values of a tensor as one global tensor. Of replicas, the first counts. Nothing if a
/// piece fits no placement.
[[nodiscard]] std::optional<replay::Observation> observe(const Dump& dump, const std::string& name);

/// How the dumped run is taken to compute, where it may differ from the golden one.
struct Assumptions {
  replay::Keyless keyless = replay::Keyless::zeros;
  std::optional<DType> dtype = {};
  /// Whether this is more than a trial, so that its failures need causes.
  bool diagnoses = false;
  /// As `GradientFactors` takes it.
  std::optional<std::size_t> reading = {};
};

/// Replays a step from a dump's own tensors, and judges each of them.
class Judge {
 public:
  Judge(const GoldenFolder& golden, const Dump& dump, const CompareOptions& options,
        const Assumptions& assumptions = {});
  Judge(const Judge&) = delete;
  Judge& operator=(const Judge&) = delete;

  /// In execution order.
  [[nodiscard]] std::vector<Judgement> judgements() const;
  /// A sentence for each way in which tensors were read otherwise than the golden folder has them.
  [[nodiscard]] std::vector<std::string> readings() const;
  [[nodiscard]] const GradientFactors& factors() const { return factors_; }
  /// In execution order, if it `diagnoses`.
  [[nodiscard]] std::vector<FailedTensor> failures() const { return failures_.value().all(); }

 private:
  // A tensor that failed, as one node.
  struct Interpretation {
    replay::NodeId node;
    replay::Prediction expected;
    bool is_by_data_rank = false;
    /// What the node gives with each of its mistakes that are allowed.
    std::vector<Tensor> allowed = {};
    /// Its mistakes that fail even within the tolerance.
    std::vector<Candidate> telltales = {};
  };

  // The name whose dumped values took a node's place, and those of them that did not.
  struct Adoption {
    std::string name;
    std::optional<Tensor> stray;
  };

  [[nodiscard]] std::optional<Tensor> stray_padding(const std::string& name,
                                                    const replay::Observation& observed,
                                                    const replay::Prediction& expected) const;
  [[nodiscard]] std::optional<replay::Observation> observed_as_one_mean(
      const std::string& name) const;
  [[nodiscard]] replay::Observation mended(replay::Observation observed, const Adoption& how) const;
  [[nodiscard]] std::optional<replay::Observation> judge_node(replay::Replay& run,
                                                              replay::NodeId node,
                                                              const replay::Prediction& expected);
  /// Returns whether the label's dumped values are those of its own node.
  bool judge_label(replay::Replay& run, const replay::Label& label, Interpretation own);
  [[nodiscard]] Judgement judge_interpretation(const std::string& name,
                                               const Interpretation& interpretation) const;
  [[nodiscard]] Evidence evidence(const Piece& piece, const Interpretation& interpretation) const;
  [[nodiscard]] Tensor outcome_of(const Mistake& mistake, OpCall call, const Interpretation& read,
                                  int rank = 0) const;
  [[nodiscard]] bool matches_a_mistake(const OpCall& call, const replay::Label& label,
                                       const Interpretation& interpretation) const;
  [[nodiscard]] NodeEvidence reading_of(const std::string& name,
                                        const Interpretation& interpretation) const;

  const GoldenFolder& golden_;
  const Dump& dump_;
  CompareOptions options_;
  replay::Setting setting_;
  replay::StepGraph graph_;
  GradientFactors factors_;
  /// The dumped labels. Their addresses are in execution order.
  std::multimap<replay::NodeId, const replay::Label*> labels_;
  std::map<const replay::Label*, Judgement> judgements_;
  std::map<replay::NodeId, Adoption> adopted_;
  std::map<std::string, std::vector<std::string>> interpretations_;
  std::optional<Failures> failures_;
};

}  // namespace goldshard
