#pragma once

#include "judge/diagnosis/patterns.hpp"
#include "judge/ops/op.hpp"

namespace goldshard {

/// Finds why a kernel's results are wrong. It computes each of the op's mistakes at most once.
class OpDiagnoser {
 public:
  OpDiagnoser(const Op& op, const OpCall& call, const NamedTensors& kernel);

  /// Nothing if that result is right. Its mismatch changes if it is just like a telltale mistake,
  /// which fails, or if an allowed one explains it.
  [[nodiscard]] std::optional<Diagnosis> diagnose(const std::string& name, Evidence& evidence,
                                                  DType dtype);

 private:
  struct Match {
    double misfit = HUGE_VAL;
    Diagnosis diagnosis = {};
    bool is_factor = false;
  };

  [[nodiscard]] std::optional<Tensor> outcome(const OpMistake& mistake, const std::string& name,
                                              const Shape& shape);
  [[nodiscard]] std::optional<Diagnosis> identify(const std::string& name, const Tensor& actual,
                                                  DType dtype);
  [[nodiscard]] Mismatch allowing(const Allowed& causes, const std::string& name,
                                  const Evidence& evidence);
  [[nodiscard]] std::optional<Diagnosis> find_cause(const std::string& name, Evidence& evidence,
                                                    DType dtype);
  [[nodiscard]] Match match(const OpMistake& mistake, const std::string& name,
                            const Suspect& suspect);

  const Op& op_;
  const OpCall& call_;
  const NamedTensors& kernel_;
  OpCall wide_;
  std::map<std::string, NamedTensors> outcomes_;  // By claim.
};

}  // namespace goldshard
