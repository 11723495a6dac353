// The golden run is a correct run, so `compare` may never fail its files.

#include <array>
#include <cstdlib>
#include <random>

#include "compare/compare.hpp"
#include "compare/selection.hpp"
#include "core/text.hpp"
#include "golden/golden.hpp"
#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/jobs.hpp"

namespace goldshard::test {
namespace {

// Nothing if the job is refused, as one that diverges is.
std::optional<Comparison> judged_by_itself(const Job& job, const Layout& layout,
                                           const Selection& selection, std::int64_t steps = 1) {
  const ScratchFolder scratch;
  try {
    (void)write_golden(job, layout, select_names(job, selection),
                       {scratch / "golden", "random", steps, {}, selection});
  } catch (const InputError&) {
    return std::nullopt;
  }
  Comparison result = compare(scratch / "golden", scratch / "golden");
  if (!result.failures.empty())
    FAIL_CHECK(result.failures[0].judgement.name, ": ", result.failures[0].explanation);
  return result;
}

Job job_on(const std::string& config, const std::string& tokens, const Recipe& recipe, bool harsh) {
  const ScratchFolder scratch;
  const ModelSource model =
      open_model(scratch.write("config.json", config), recipe.seed, {}, harsh);
  const BatchOptions batch{.tokens = scratch.write("tokens.json", tokens)};
  return {model, open_batches(batch, model.config, recipe.seed), recipe};
}

TEST_CASE("f16 jobs whose noise overflows, or whose factors are subnormal, do not fail") {
  const Selection updates{.only = {"*.updated"}};
  CHECK(judged_by_itself(
      job_of("tiny-llama", {.dtype = DType::f16, .seed = 2, .linear_format = LinearFormat::nvfp4},
             {.batch = 2, .seq = 8}),
      {}, updates));
  CHECK(judged_by_itself(
      job_on(R"({"model_type": "gemma2", "vocab_size": 3, "hidden_size": 18, "head_dim": 2,
        "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 2,
        "intermediate_size": 1, "sliding_window": 2})",
             "[[1, 1]]", {.dtype = DType::f16, .linear_format = LinearFormat::mxfp4}, false),
      {}, updates));
  CHECK(judged_by_itself(
      job_on(R"({"model_type": "mixtral", "vocab_size": 2, "hidden_size": 72, "pad_token_id": 0,
        "num_attention_heads": 9, "num_key_value_heads": 3, "num_hidden_layers": 2,
        "intermediate_size": 40, "tie_word_embeddings": true, "initializer_range": 1.0,
        "num_local_experts": 7, "num_experts_per_tok": 7})",
             R"({"input_ids": [[1, 1], [1, 1]], "position_ids": [[0, 1], [2, 3]]})",
             {.dtype = DType::f16, .seed = 1387, .router_loss = 0.01}, true),
      {}, {.until = Phase::backward}));
}

// GOLDSHARD_JOBS makes the search longer.
TEST_CASE("no random job fails, and a whole one on mild inputs passes") {
  const char* wanted = std::getenv("GOLDSHARD_JOBS");
  const std::uint64_t jobs = wanted != nullptr ? std::strtoull(wanted, nullptr, 10) : 30;
  const std::set<std::string> names = fixture_names();
  std::uint64_t judged = 0;
  for (std::uint64_t seed = 0; seed < jobs; ++seed) {
    std::mt19937_64 dice(seed);
    const auto below = [&](std::size_t count) { return static_cast<int>(dice() % count); };
    const std::string name = *std::next(names.begin(), below(names.size()));
    Recipe recipe{.dtype = std::array{DType::f32, DType::bf16, DType::f16, DType::f16}[below(4)],
                  .dropout = below(4) == 0 ? 0.2 : 0,
                  .seed = seed};
    if (below(3) == 0) recipe.linear_format = linear_formats[below(linear_formats.size())];
    const bool is_harsh = below(3) == 0;
    const ModelSource model =
        open_model("fixtures/models/" + name + "/config.json", seed, {}, is_harsh);
    if (model.config.graph->can_balance && below(2) == 0) recipe.router_loss = 0.01;
    const BatchOptions batch{.batch = 1 + below(4), .seq = 2 + below(10), .harsh = is_harsh};
    const Layout layout{.tp = 1 + below(2), .dp = 1 + below(2), .micro_batches = 1 + below(2)};
    const std::array<Selection, 5> selections{
        {{}, {}, {.until = Phase::backward}, {.only = {"*.updated"}}, {.only = {"*.weight.grad"}}}};
    const Selection& selection = selections[below(selections.size())];
    INFO("seed ", seed, ": ", name, " in ", recipe.precision(),
         std::string(is_harsh ? ", harsh" : ""));
    const auto result = judged_by_itself({model, open_batches(batch, model.config, seed), recipe},
                                         layout, selection, 1 + below(2));
    judged += result ? 1 : 0;
    if (result && !is_harsh && selection.only.empty()) CHECK(listed(result->gaps) == "");
  }
  CHECK(10 * judged >= 9 * jobs);
}

}  // namespace
}  // namespace goldshard::test
