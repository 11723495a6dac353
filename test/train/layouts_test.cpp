#include <algorithm>
#include <array>
#include <cstdlib>
#include <random>

#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/check.hpp"
#include "train/train.hpp"

namespace goldshard::test {
namespace {

// scripts/check-layouts sets this, and then the sweeps run in full.
bool is_full_sweep() {
  return std::getenv("GOLDSHARD_FULL_SWEEP") != nullptr;
}

std::string check_identical(const Job& job, const Layout& layout, std::int64_t steps) {
  const TraceComparison comparison = check(job, layout, {.steps = steps}).value().comparison;
  INFO(to_string(layout), ": first difference in ",
       comparison.first ? comparison.first->tensor : "nothing");
  CHECK(comparison.elements > 0);
  CHECK(comparison.differing == 0);
  CHECK(comparison.sharded_digest.hex() == comparison.dense_digest.hex());
  return comparison.sharded_digest.hex();
}

TEST_CASE("every tensor and data layout of a built-in model has one digest") {
  const bool full = is_full_sweep();
  for (const std::string model : {"tiny-llama", "tiny-gpt2"}) {
    CAPTURE(model);
    const Job job = job_of(model, {}, full ? BatchOptions{} : BatchOptions{.batch = 4, .seq = 6});
    const std::int64_t steps = full ? 3 : 2;
    const std::string digest = check_identical(job, {}, steps);
    int number = 0;
    for (int tp = 1; tp <= 6; ++tp) {
      for (const int dp : {1, 2, 3, 5}) {
        for (const int zero : {0, 1}) {
          if (full || ++number % 7 == 0)
            CHECK(check_identical(job, {.tp = tp, .dp = dp, .zero = zero}, steps) == digest);
        }
      }
    }
  }
}

// Rows of several documents, whose lengths are drawn too.
Batches packed(const Batches& plain, std::mt19937_64& dice) {
  TokenBatch batch = plain(0);
  std::vector<std::int64_t> positions(batch.input_ids.numel());
  for (std::size_t i = 0; i < positions.size(); ++i) {
    const bool goes_on = i % batch.input_ids.size(1) != 0 && dice() % 4 != 0;
    positions[i] = goes_on ? positions[i - 1] + 1 : 0;
  }
  batch.position_ids = Tensor::from_vector(batch.input_ids.shape(), positions);
  return [=](std::int64_t) { return batch; };
}

void check_random_mix(const std::string& model, std::uint64_t seed) {
  std::mt19937_64 dice(seed);
  const auto up_to = [&](std::int64_t most) { return 1 + static_cast<int>(dice() % most); };
  const auto coin = [&] { return up_to(2) == 1; };
  const Recipe recipe{.dtype = std::array{DType::f32, DType::bf16, DType::f16}[up_to(3) - 1],
                      .dropout = coin() ? 0 : 0.2,
                      .loss_scale = up_to(3) == 1 ? std::optional(0x1p-8) : std::nullopt,
                      .seed = seed};
  // Small batches leave ranks and micro-batches without samples, or without positions.
  Job job = job_of(model, recipe, {.batch = up_to(7), .seq = 1 + up_to(12)});
  if (coin()) job.batches = packed(job.batches, dice);
  const graph::Graph& graph = *job.model.config.graph;
  if (graph.can_balance && coin()) job.recipe.router_loss = 0.1;
  Layout layout;
  do {
    layout = {.tp = up_to(std::min<std::int64_t>(graph.heads, 5)),
              .dp = up_to(3),
              .pp = up_to(4),
              .sequence_parallel = coin(),
              .micro_batches = up_to(4),
              .zero = up_to(4) - 1,
              .cp = up_to(3),
              .cp_order = coin() ? ContextOrder::zigzag : ContextOrder::contiguous,
              .ep = graph.experts > 0 ? up_to(9) : 1,
              .schedule = coin() ? Schedule::gpipe : Schedule::one_forward_one_backward,
              .recompute = coin()};
  } while (layout.ranks() > (is_full_sweep() ? 48 : 18) || layout.replicas() % layout.ep != 0);
  INFO("seed ", seed, ": ", model, " in ", to_string(recipe.dtype));
  check_identical(job, layout, 2);
}

TEST_CASE("random mixes of all axes, dtypes, dropout and packing have the dense bits") {
  const std::vector<std::string> with_experts{"tiny-moe", "fixtures/models/mixtral",
                                              "fixtures/models/qwen3_moe"};
  std::vector<std::string> models{"tiny-llama", "tiny-gpt2"};
  for (const std::string& name : fixture_names()) models.push_back("fixtures/models/" + name);
  for (std::uint64_t seed = 0; seed < (is_full_sweep() ? 600 : 24); ++seed)
    check_random_mix(seed % 2 == 0 ? models[seed / 2 % models.size()] : with_experts[seed % 3],
                     seed);
}

TEST_CASE("so have sinks, latent attention and their experts") {
  std::uint64_t seed = 1000;
  for (const std::string name : {"gpt_oss", "deepseek_v3", "deepseek_v3-variant"}) {
    for (int i = 0; i < (is_full_sweep() ? 50 : 4); ++i)
      check_random_mix("fixtures/models/" + name, seed++);
  }
}

TEST_CASE("so have rows that attention takes in blocks, and gradients that are folded or travel") {
  const Recipe recipe{.dtype = DType::bf16, .dropout = 0.1};
  check_identical(job_of("fixtures/models/mistral", recipe, {.batch = 1, .seq = 801}), {.cp = 3},
                  1);
  for (const std::string name : {"gpt_oss", "deepseek_v3-variant"}) {
    if (!is_full_sweep()) break;
    check_identical(job_of("fixtures/models/" + name, recipe, {.batch = 1, .seq = 801}),
                    {.tp = 2, .cp = 3}, 1);
  }
  const Job job = job_of("fixtures/models/mixtral", {.router_loss = 0.1}, {.batch = 48, .seq = 20});
  for (const int zero : {1, 2, 3})
    check_identical(job,
                    {.tp = 2,
                     .dp = 2,
                     .micro_batches = 6,
                     .zero = zero,
                     .cp = 2,
                     .ep = 2,
                     .recompute = zero == 3},
                    1);
}

TEST_CASE("a key's gradient that underflows to -0 stays so when it joins a fused projection's") {
  const Recipe recipe{.dtype = DType::f16, .loss_scale = 0x1p-10};
  check_identical(fixture_job("gpt2", recipe), {.cp = 2}, 1);
  check_identical(fixture_job("phi3", recipe), {.tp = 3}, 1);
  check_identical(fixture_job("phi3", recipe), {.tp = 3, .sequence_parallel = true, .cp = 2}, 1);
}

// Tracing rounds the gradients of views on the side, so a run without it takes another path.
std::string untraced_weights(const Job& job, const Layout& layout) {
  return train(job, layout, {.steps = 2}).value().digest.hex();
}

TEST_CASE("each fixture and batch has the dense bits on an uneven layout of all axes") {
  std::vector<std::pair<std::string, std::string>> cases;
  for (const std::string& name : fixture_names()) cases.emplace_back(name, "tokens");
  for (const char* name : fixtures_with_batches) {
    for (const char* batch : {"left", "right", "packed"}) cases.emplace_back(name, batch);
  }
  int number = 0;
  for (const auto& entry : cases) {
    const DType in_turn = std::array{DType::f32, DType::bf16, DType::f16}[number++ % 3];
    const auto& name = entry.first;
    const auto& batch = entry.second;
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      if (!is_full_sweep() && dtype != in_turn) continue;
      INFO(name, " on ", batch, " in ", to_string(dtype));
      const Job job =
          fixture_job(name, {.dtype = dtype, .loss_scale = 64, .no_decay = {"*norm*"}}, batch);
      const int tp = job.model.config.graph->heads == 6 ? 4 : 3;
      const Layout layout{.tp = tp, .dp = 3, .pp = 2, .sequence_parallel = true};
      check_identical(job, layout, 1);
      if (dtype == DType::bf16) CHECK(untraced_weights(job, layout) == untraced_weights(job, {}));
    }
  }
}

TEST_CASE("steps that overflow f16 are skipped alike") {
  const Job job =
      job_of("tiny-gpt2", {.dtype = DType::f16, .loss_scale = 0x1p21}, {.batch = 3, .seq = 6});
  const CheckResult result =
      check(job, {.tp = 3, .dp = 2, .pp = 2, .sequence_parallel = true}, {.steps = 7}).value();
  CHECK(result.comparison.differing == 0);
  CHECK(result.losses[1] == result.losses[0]);
  CHECK(result.losses[6] < result.losses[0]);
}

TEST_CASE("ordinary reductions are caught at the first sum across ranks") {
  const CheckResult result =
      check(job_of("tiny-llama"), {.tp = 2, .reduction = Reduction::rounded}, {.steps = 1}).value();
  REQUIRE(result.comparison.first);
  CHECK(result.comparison.first->tensor == "model.layers.0.self_attn.o_proj.output");
  CHECK(result.comparison.first->ulps > 0);
  CHECK(result.comparison.sharded_digest.hex() != result.comparison.dense_digest.hex());
}

TEST_CASE("a wrong replica and a missing shard are differences") {
  const Tensor x = arange(4, DType::f32);
  const Trace dense{{"x", x, Slice({4})}};
  const auto compare = [&](const Trace& mine) {
    TraceComparison comparison;
    comparison.add_step(dense, mine, Group());
    return comparison;
  };
  const Slice upper = Slice({4}).with(0, Range{2, 4});
  const Slice lower = Slice({4}).with(0, Range{0, 2});
  const TraceComparison wrong = compare({{"x", slice(x, lower), lower},
                                         {"x", slice(x, upper), upper},
                                         {"x", Tensor({2}, {2, 9}), upper}});
  CHECK(wrong.differing == 1);
  CHECK(wrong.first.value().index == Shape{3});
  CHECK(compare({{"x", slice(x, lower), lower}}).first.value().problem ==
        "the ranks hold 2 of its 4 elements");
}

}  // namespace
}  // namespace goldshard::test
