#include "models/job.hpp"

#include "core/text.hpp"

namespace goldshard {

std::string to_string(const Layout& layout) {
  std::string out;
  const auto mention = [&](bool unusual, const std::string& words) {
    if (unusual) out += (out.empty() ? "" : ", ") + words;
  };
  mention(layout.tp > 1, text("tp ", layout.tp));
  mention(layout.sequence_parallel, "sp");
  mention(layout.dp > 1, text("dp ", layout.dp));
  mention(layout.dp > 1 && !layout.zero, "zero 0");
  mention(layout.pp > 1, text("pp ", layout.pp));
  mention(layout.micro_batches > 1, text(layout.micro_batches, " micro-batches"));
  mention(layout.reduction == Reduction::rounded, "rounded");
  return out.empty() ? "one rank" : out;
}

void validate(const Layout& layout, const ModelConfig& config) {
  if (layout.tp > config.heads) {
    refuse("--tp ", layout.tp, " is more than the model's ", config.heads,
           " query heads; each tensor-parallel rank needs at least one");
  }
}

}  // namespace goldshard
