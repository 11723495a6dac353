#include "train/transformer.hpp"

#include "core/text.hpp"
#include "train/blueprint.hpp"

namespace goldshard {

Transformer::Transformer(const ModelSource& source, const ParallelGroups& groups,
                         const ModelOptions& options) {
  const ModelConfig& config = source.config;
  const Blueprint blueprint =
      config.architecture == Architecture::gpt2 ? gpt2_blueprint() : llama_blueprint();
  const int stage = groups.pipeline.rank();
  Builder build(source, groups, options);

  if (stage == 0) embedding_ = blueprint.embedding(build);
  const Range layers = balanced_range(config.layers, groups.pipeline.size(), stage);
  for (std::int64_t layer = layers.begin; layer < layers.end; ++layer) {
    const std::string name = text(blueprint.block_prefix, layer);
    modules_.emplace_back(
        [name, block = blueprint.block(build, name, layer)](const Pass& pass, const Variable& x) {
          return pass.record(name + ".output", block(pass, pass.record(name + ".input", x)));
        });
  }
  if (stage + 1 == groups.pipeline.size()) {
    modules_.push_back(blueprint.final_norm(build));
    modules_.emplace_back([enter = build.entry(), head = build.head(blueprint.token_embedding),
                           tokens = build.vocabulary()](const Pass& pass, const Variable& x) {
      return pass.record("logits", head(pass, enter(x)), pass.inside_region(tokens));
    });
  }
  parameters_ = build.parameters();
}

Variable Transformer::forward(const Pass& pass, const std::optional<Variable>& input) const {
  Variable x = embedding_ ? embedding_(pass) : input.value();
  for (const Module& module : modules_) {
    x = module(pass, x);
    // Decoding has no backward pass, so the tape need not keep activations or decoded weights.
    if (pass.cache != nullptr) x = constant(x.value());
  }
  return x;
}

}  // namespace goldshard
