#include "train/generate.hpp"

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "core/text.hpp"
#include "train/kv_cache.hpp"
#include "train/transformer.hpp"

namespace goldshard {
namespace {

// One rank's part of a model that predicts the token after a growing sequence.
class Decoder {
 public:
  Decoder(const ModelSource& source, const Group& world, const Layout& layout,
          const GenerateOptions& options)
      : groups_(make_parallel_groups(world, {layout.tp, layout.dp, layout.pp})),
        model_options_{options.dtype, layout.sequence_parallel, options.quantization},
        model_(source, groups_, model_options_),
        vocabulary_(source.config.vocab_size),
        use_cache_(options.use_cache) {}

  // On every rank. `tokens` begins with those of the previous call.
  Tensor next_logits(const std::vector<std::int64_t>& tokens) {
    const Pass pass = pass_over({tokens.begin() + cached_, tokens.end()});
    if (use_cache_) cached_ = std::ssize(tokens);

    const Group& stages = groups_.pipeline;
    const int last = stages.size() - 1;
    std::optional<Variable> input;
    if (stages.rank() > 0) input = constant(receive(stages, stages.rank() - 1));
    const Tensor output = model_.forward(pass, input).value();
    if (stages.rank() == last) return broadcast(last_position(output), stages, {.root = last});
    send(output, stages, stages.rank() + 1);
    return broadcast(zeros({vocabulary_}, model_options_.dtype), stages, {.root = last});
  }

 private:
  // The batch is one sample, so every data-parallel rank but the first has none.
  Pass pass_over(const std::vector<std::int64_t>& fresh) {
    const std::int64_t length = std::ssize(fresh);
    const Range samples = balanced_range(1, groups_.data.size(), groups_.data.rank());
    return {.input_ids = slice(Tensor::from_vector({1, length}, fresh), 0, samples),
            .global_batch = 1,
            .samples = samples,
            .positions = model_options_.sequence_parallel
                             ? balanced_range(length, groups_.tensor.size(), groups_.tensor.rank())
                             : Range{0, length},
            .cache = use_cache_ ? &cache_ : nullptr,
            .first_position = cached_};
  }

  // From this rank's [samples, T, some ids] to [all ids].
  [[nodiscard]] Tensor last_position(const Tensor& logits) const {
    const Tensor own = slice(logits, 1, {logits.size(1) - 1, logits.size(1)});
    return reshape(gather_tensor(gather_tensor(own, groups_.tensor, 2), groups_.data, 0), {-1});
  }

  ParallelGroups groups_;
  ModelOptions model_options_;
  Transformer model_;
  std::int64_t vocabulary_;
  bool use_cache_;
  KvCache cache_;
  std::int64_t cached_ = 0;
};

}  // namespace

void validate(const GenerateOptions& options, const ModelConfig& config) {
  if (options.prompt.empty()) refuse("the prompt needs at least one token id");
  for (std::size_t i = 0; i < options.prompt.size(); ++i) {
    if (!Range{0, config.vocab_size}.contains(options.prompt[i])) {
      refuse("token id ", options.prompt[i], " at position ", i,
             " of the prompt is out of range: the model has ", config.vocab_size, " ids");
    }
  }
  // Llama computes its positions, and has no limit. The last new token is never fed back.
  if (config.architecture == Architecture::gpt2 &&
      options.new_tokens - 1 > config.max_positions - std::ssize(options.prompt)) {
    refuse("a prompt of ", options.prompt.size(), " and ", options.new_tokens,
           " new tokens do not fit the model's ", config.max_positions, " positions");
  }
}

std::optional<Generation> generate(const ModelSource& model, const Layout& layout,
                                   const GenerateOptions& options) {
  validate(layout, model.config);
  validate(options, model.config);
  const auto decode = [&](const Group& world) -> std::optional<Generation> {
    Decoder decoder(model, world.with_reduction(layout.reduction), layout, options);
    std::vector<std::int64_t> tokens = options.prompt;
    Generation result;
    for (std::int64_t step = 0; step < options.new_tokens; ++step) {
      const Tensor logits = decoder.next_logits(tokens);
      if (!all(equal(logits, logits))) {
        throw Error(text("the ", logits.dtype(), " logits of new token ", step, " hold a NaN"));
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
