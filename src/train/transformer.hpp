#pragma once

#include <optional>
#include <string>
#include <vector>

#include "train/modules.hpp"

namespace goldshard {

/// One rank's part of a model: its slice of the layers of its pipeline stage.
class Transformer {
 public:
  Transformer(const ModelSource& source, const ParallelGroups& groups, const ModelOptions& options);

  /// The first stage starts from the pass's tokens, and the others from `input`. The last returns
  /// its share of the logits, and the others the next stage's input.
  [[nodiscard]] Variable forward(const Pass& pass, const std::optional<Variable>& input = {}) const;

  [[nodiscard]] const Parameters& parameters() const { return parameters_; }

 private:
  Lookup embedding_;  // Empty after the first stage.
  std::vector<Module> modules_;
  Parameters parameters_;
};

}  // namespace goldshard
