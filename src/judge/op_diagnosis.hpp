#pragma once

#include "judge/diagnosis/ladder.hpp"

namespace goldshard {

/// Brings a kernel's results to the ladder of diagnosis, and applies what the user allows. It
/// computes each of the op's mistakes at most once.
class OpDiagnoser {
 public:
  OpDiagnoser(const Op& op, const OpCall& call, const NamedTensors& kernel);

  /// Nothing if that result is right. Its mismatch changes if it is just like a telltale mistake,
  /// which fails, or if an allowed one explains it.
  [[nodiscard]] std::optional<Diagnosis> diagnose(const std::string& name, Evidence& evidence,
                                                  DType dtype);

 private:
  /// For that result. Some mistakes are sought in the kernel's results, which a pass does not need.
  [[nodiscard]] std::vector<Candidate> candidates(const std::string& name,
                                                  const NamedTensors& kernel);
  [[nodiscard]] Mismatch allowing(const Allowed& causes, const std::string& name,
                                  const Evidence& evidence);
  [[nodiscard]] std::optional<Diagnosis> find_cause(const std::string& name, Evidence& evidence,
                                                    DType dtype);

  const Op& op_;
  const OpCall& call_;
  const NamedTensors& kernel_;
  std::optional<OpCall> wide_;
  std::map<std::string, NamedTensors> outcomes_;  // By claim.
};

}  // namespace goldshard
