#include "train/generate.hpp"

#include <algorithm>
#include <utility>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "train/interpreter.hpp"

namespace goldshard {
namespace {

// One rank's part of a model that predicts the token after a growing sequence.
class Decoder {
 public:
  Decoder(const ModelSource& source, const Group& world, const Layout& layout,
          const GenerateOptions& options)
      : model_(source, layout, world, options.dtype, options.quantization),
        dtype_(options.dtype),
        use_cache_(options.use_cache) {}

  // On every rank. `tokens` begins with those of the previous call.
  Tensor next_logits(const std::vector<std::int64_t>& tokens) {
    const Pass pass = pass_over(tokens);
    const Group& stages = model_.groups().pipeline;
    const int last = stages.size() - 1;

    std::optional<Variable> input;
    if (stages.rank() > 0) input = constant(receive(stages, stages.rank() - 1));
    const Tensor output = forward(model_, pass, input).value();
    if (model_.is_last()) return broadcast(last_position(output, pass), stages, {.root = last});
    send(output, stages, stages.rank() + 1);
    return broadcast(zeros({model_.graph().vocabulary()}, dtype_), stages, {.root = last});
  }

 private:
  // The batch is one sample, so every data-parallel rank but the first has none.
  Pass pass_over(const std::vector<std::int64_t>& tokens) {
    const std::int64_t length = std::ssize(tokens);
    // Where the rotary frequencies change, the cached keys are of no more use.
    if (!use_cache_ || model_.graph().long_from.contains(length - 1)) {
      cache_.clear();
      cached_ = 0;
    }
    const Range fresh{std::exchange(cached_, length), length};
    const ModelInput input{slice(Tensor::from_vector({1, length}, tokens), 1, fresh),
                           unsqueeze(arange(fresh), 0), length - 1};
    const Range samples = model_.layout().share(model_.rank(), Axis::data, 1);
    return {.input = input.rows(samples),
            .global_batch = 1,
            .samples = samples,
            .cache = use_cache_ ? &cache_ : nullptr};
  }

  // From this rank's [samples, T, some ids] to [all ids].
  [[nodiscard]] Tensor last_position(const Tensor& logits, const Pass& pass) const {
    const std::int64_t length = pass.input.ids.size(1);
    const bool is_here = model_.layout().queries(model_.rank(), length).back().contains(length - 1);
    const Tensor own = slice(logits, 1, {logits.size(1) - (is_here ? 1 : 0), logits.size(1)});
    const ParallelGroups& groups = model_.groups();
    const Tensor of_sample = gather_tensor(gather_tensor(own, groups.tensor, 2), groups.context, 1);
    return reshape(gather_tensor(of_sample, groups.samples, 0), {-1});
  }

  Stage model_;
  DType dtype_;
  bool use_cache_;
  KvCache cache_;
  std::int64_t cached_ = 0;
};

}  // namespace

void validate(const GenerateOptions& options, const ModelConfig& config) {
  if (options.quantization && config.graph->experts > 0)
    refuse("--quantize does not support models with experts");
  if (options.prompt.empty()) refuse("the prompt needs at least one token id");
  for (std::size_t i = 0; i < options.prompt.size(); ++i) {
    if (!Range{0, config.graph->vocabulary()}.contains(options.prompt[i])) {
      refuse("token id ", options.prompt[i], " at position ", i,
             " of the prompt is out of range: the model has ", config.graph->vocabulary(), " ids");
    }
  }
  // The last new token is never fed back.
  const std::optional<std::int64_t> limit = config.graph->position_limit;
  if (limit && options.new_tokens - 1 > *limit - std::ssize(options.prompt)) {
    refuse("a prompt of ", options.prompt.size(), " and ", options.new_tokens,
           " new tokens do not fit the model's ", *limit, " positions");
  }
  // The prompt's own pass sees all of it.
  const auto& window = config.cache_window;
  if (window && options.use_cache && options.new_tokens > 1 &&
      options.new_tokens - 1 >
          std::max<std::int64_t>(window->size, 0) - std::ssize(options.prompt)) {
    refuse("the config's ", window->key, " cuts transformers' KV cache to ", window->size,
           " tokens, though this architecture's attention has no window; remove that key, or give ",
           "--no-cache to attend to every token");
  }
}

std::optional<Generation> generate(const ModelSource& model, const Layout& layout,
                                   const GenerateOptions& options) {
  validate(layout, model.config);
  validate(options, model.config);
  const auto decode = [&](const Group& world) -> std::optional<Generation> {
    Decoder decoder(model, world, layout, options);
    std::vector<std::int64_t> tokens = options.prompt;
    Generation result;
    for (std::int64_t step = 0; step < options.new_tokens; ++step) {
      const Tensor logits = decoder.next_logits(tokens);
      if (!all(is_finite(logits))) {
        throw Error(text("the ", logits.dtype(), " logits of new token ", step, " hold ",
                         all(equal(logits, logits)) ? "an infinity" : "a NaN"));
      }
      tokens.push_back(static_cast<std::int64_t>(argmax(logits, 0).item()));
      if (!world.is_main()) continue;
      result.tokens.push_back(tokens.back());
      result.digest.add(text("logits.", step), logits);
      if (options.on_progress) options.on_progress(step + 1);
    }
    return world.is_main() ? std::optional(result) : std::nullopt;
  };
  return run_ranks(layout.ranks(), decode, options.run).front();
}

}  // namespace goldshard
