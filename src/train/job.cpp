#include "train/job.hpp"

#include "core/text.hpp"

namespace goldshard {

void validate(const Layout& layout, const ModelConfig& config) {
  if (layout.tp > config.heads) {
    refuse("--tp ", layout.tp, " is more than the model's ", config.heads,
           " query heads; each tensor-parallel rank needs at least one");
  }
}

}  // namespace goldshard
