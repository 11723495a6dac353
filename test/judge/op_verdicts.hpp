#pragma once

#include <goldshard/kernels/judge.hpp>

#include "judge/op_judge.hpp"
#include "support/files.hpp"

namespace goldshard::test {

[[nodiscard]] inline TensorSource as_source(const NamedTensors& tensors) {
  return source_of("tensors", tensors);
}

/// An op on some inputs, and verdicts on kernels for it.
class OpBench {
 public:
  OpBench(const std::string& name, const NamedTensors& inputs, const OpSettings& settings = {})
      : op_(find_op(name, settings)),
        call_(read_call(op_, as_source(inputs), settings)),
        ours_(run_op(op_, call_)) {}

  [[nodiscard]] const NamedTensors& ours() const { return ours_; }

  [[nodiscard]] OpVerdict judged(const NamedTensors& kernel) const {
    return judge(op_, call_, ours_, as_source(kernel));
  }

  /// "pass", "inconclusive", or the cause of the first failure.
  [[nodiscard]] std::string verdict(const NamedTensors& kernel) const {
    const OpVerdict found = judged(kernel);
    for (const OutputVerdict& output : found.outputs) {
      if (output.mismatch.fails()) return output.diagnosis.value().cause;
    }
    return to_string(found.status());
  }

  [[nodiscard]] std::string verdict(const Tensor& out) const {
    return verdict(NamedTensors{{"out", out}});
  }

  /// Whether the kernel's first result fails with this cause, and these words in its explanation.
  [[nodiscard]] Verdict names(const NamedTensors& kernel, const std::string& cause,
                              const std::string& words) const {
    const Diagnosis found = judged(kernel).outputs.at(0).diagnosis.value_or(Diagnosis());
    const bool fits = found.cause == cause && found.explanation.find(words) != std::string::npos;
    return {
        .report = "wanted \"" + words + "\", and found " + found.cause + ": " + found.explanation,
        .status = fits ? Status::pass : Status::fail};
  }

 private:
  Op op_;
  OpCall call_;
  NamedTensors ours_;
};

[[nodiscard]] inline Tensor out_of(const std::string& name, const NamedTensors& inputs,
                                   const OpSettings& settings = {}) {
  return OpBench(name, inputs, settings).ours().at("out");
}

[[nodiscard]] inline bool passes(const std::string& name, const NamedTensors& inputs,
                                 const NamedTensors& kernel, const OpSettings& settings = {}) {
  return OpBench(name, inputs, settings).judged(kernel).status() == Status::pass;
}

}  // namespace goldshard::test
