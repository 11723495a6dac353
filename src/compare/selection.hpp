#pragma once

#include "golden/selection.hpp"

namespace goldshard {

/// The tensors that the step makes before it stops, in execution order.
[[nodiscard]] std::vector<std::string> names_made(Phase until, const ModelConfig& config,
                                                  const Recipe& recipe);

/// Keeps the tensors that match, and what `compare` needs to judge them: the nearest ones that each
/// is computed from, and the tokens and masks. A weight has to match. Throws InputError if a
/// pattern matches nothing.
[[nodiscard]] SelectedNames select_names(const Job& job, const Selection& selection = {});

}  // namespace goldshard
