#include "train/job.hpp"

#include <fnmatch.h>

#include <algorithm>

#include "core/text.hpp"

namespace goldshard {

std::string to_string(Phase phase) {
  return phase_names.at(static_cast<std::size_t>(phase));
}

bool matches(const std::string& pattern, const std::string& name) {
  return fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0;
}

std::string Recipe::precision() const {
  return text(dtype,
              linear_format ? text(" with ", to_string(*linear_format), " linear layers") : "");
}

bool Recipe::decays(const std::string& parameter) const {
  return std::none_of(no_decay.begin(), no_decay.end(),
                      [&](const std::string& pattern) { return matches(pattern, parameter); });
}

void validate(const Layout& layout, const ModelConfig& config) {
  if (layout.tp > config.graph->heads) {
    refuse("--tp ", layout.tp, " is more than the model's ", config.graph->heads,
           " query heads; each tensor-parallel rank needs at least one");
  }
  if (layout.ep > 1 && config.graph->experts == 0)
    refuse("--ep ", layout.ep, " needs a model with experts",
           config.is_cut ? " in the layers that are kept" : ", such as tiny-moe");
  check_sizes(layout);
}

}  // namespace goldshard
