#pragma once

#include <optional>
#include <string>

#include "compare/dump.hpp"
#include "compare/replay/replay.hpp"

namespace goldshard {

/// Under DDP, FSDP and gradient accumulation, backward starts from the mean of a rank's or a
/// micro-batch's own tokens. The gradients of activations are then larger by a factor for each
/// sample.
class GradientFactors {
 public:
  /// With a `reading`, it takes that one of the usual loops and no other.
  explicit GradientFactors(std::optional<std::size_t> reading) : reading_(reading) {}

  /// Given the first gradient of an activation and its `right` values, takes those factors of the
  /// usual loops that bring the dump closest to them. That one is the least likely to be wrong.
  void learn(const std::string& name, const replay::Prediction& right, const GoldenFolder& golden,
             const Dump& dump, const replay::Setting& setting);

  /// What the gradients are those of, or nothing if it is the whole batch's mean.
  [[nodiscard]] const std::string& meaning() const { return meaning_; }
  /// How many readings there are, if that gradient was too noisy to choose among them, or else 0.
  [[nodiscard]] std::size_t open_readings() const { return open_; }
  [[nodiscard]] bool applies_to(const std::string& name) const;
  /// A part of a dumped tensor, as f32 and as it would be under the whole batch's mean.
  [[nodiscard]] Tensor undo(const std::string& name, const Slice& part, const Tensor& values) const;

 private:
  std::optional<std::size_t> reading_;
  std::size_t open_ = 0;
  bool is_known_ = false;
  Tensor factors_;
  std::string meaning_;
};

}  // namespace goldshard
