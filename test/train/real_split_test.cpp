// Doing nothing would also give the dense run's bits. These tests show that the work is split.

#include <algorithm>

#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/check.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

// Of the built-in models and the default batch.
constexpr std::int64_t layers = 3;
constexpr std::int64_t tokens = 6 * 32;
constexpr std::int64_t activation_bytes = tokens * 64 * 4;

std::vector<RankUsage> usage_of(const std::string& model, const Layout& layout) {
  return check(job_of(model), layout, {.steps = 1}).value().ranks;
}

TEST_CASE("at tp 2 and dp 2 a rank has about half the weights and a quarter of the rest") {
  for (const std::string model : {"tiny-llama", "tiny-gpt2"}) {
    const CheckResult result = check(job_of(model), {.tp = 2, .dp = 2}, {.steps = 1}).value();
    std::int64_t flops = 0;
    for (const RankUsage& rank : result.ranks) {
      CHECK(rank.parameter_bytes * 100 <= result.dense.parameter_bytes * 60);
      CHECK(rank.optimizer_bytes * 100 <= result.dense.optimizer_bytes * 35);
      CHECK(rank.matmul_flops * 100 <= result.dense.matmul_flops * 35);
      flops += rank.matmul_flops;
    }
    CHECK(flops == result.dense.matmul_flops);
  }
}

TEST_CASE("sent bytes follow the textbook formulas") {
  // A ring all-reduce sends 2(n - 1)/n of a tensor, and an all-gather or reduce-scatter half that.
  // There are four in a layer, one for the embedding and one for the output layer, and the loss has
  // three with one number for each token. Scalars add a few bytes.
  const auto near = [](std::int64_t sent, std::int64_t formula) {
    return sent >= formula && sent <= formula + 16;
  };
  const std::int64_t tensor_bytes = (4 * layers + 2) * activation_bytes + 3 * tokens * 4;
  CHECK(near(usage_of("tiny-gpt2", {.tp = 2})[0].sent_bytes, tensor_bytes));
  CHECK(near(usage_of("tiny-gpt2", {.tp = 4})[1].sent_bytes, tensor_bytes * 3 / 2));
  // Sequence parallelism sends the same, and adds up the norms' gradients.
  CHECK(near(usage_of("tiny-llama", {.tp = 2, .sequence_parallel = true})[0].sent_bytes,
             tensor_bytes + (2 * layers + 1) * 64 * 4));

  const auto stages = usage_of("tiny-llama", {.pp = 3, .micro_batches = 2});
  CHECK(near(stages[0].sent_bytes, activation_bytes));
  CHECK(near(stages[1].sent_bytes, 2 * activation_bytes));
  CHECK(near(stages[2].sent_bytes, activation_bytes));
  for (const int zero : {0, 1}) {
    const RankUsage rank = usage_of("tiny-llama", {.dp = 2, .zero = zero})[0];
    CHECK(near(rank.sent_bytes, rank.parameter_bytes));
  }
}

// bench/splits.py has the figures at larger sizes.
std::int64_t peak_of(const std::string& model, const BatchOptions& batch, const Layout& layout) {
  std::int64_t most = 0;
  const CheckResult result = check(job_of(model, {}, batch), layout, {.steps = 1}).value();
  for (const RankUsage& rank : result.ranks) most = std::max(most, rank.peak_bytes);
  return most;
}

TEST_CASE("context ranks share the work and the memory, and expert ranks the experts") {
  const CheckResult result =
      check(job_of("tiny-llama", {}, {.batch = 1, .seq = 256}), {.cp = 4}, {.steps = 1}).value();
  for (const RankUsage& rank : result.ranks) {
    CHECK(rank.matmul_flops * 4 == result.dense.matmul_flops);
    CHECK(rank.peak_bytes * 2 < result.dense.peak_bytes);
  }
  constexpr std::int64_t expert_bytes = layers * 3 * 64 * 64 * 4;
  const std::int64_t all = usage_of("tiny-moe", {})[0].parameter_bytes;
  const auto ranks = usage_of("tiny-moe", {.dp = 3, .ep = 3});
  CHECK(ranks[0].parameter_bytes == all - 5 * expert_bytes);
  CHECK(ranks[2].parameter_bytes == all - 6 * expert_bytes);
}

TEST_CASE("1F1B, recomputation, ZeRO-2 and ZeRO-3 each lower the peak") {
  const auto saves = [](const std::string& model, const BatchOptions& batch, Layout layout,
                        const auto& change) {
    const std::int64_t before = peak_of(model, batch, layout);
    change(layout);
    return peak_of(model, batch, layout) * 100 < before * 85;
  };
  const Layout stages{.pp = 2, .micro_batches = 6};
  CHECK(saves("tiny-llama", {}, stages,
              [](Layout& l) { l.schedule = Schedule::one_forward_one_backward; }));
  CHECK(saves("tiny-llama", {}, stages, [](Layout& l) { l.recompute = true; }));
  CHECK(saves("tiny-llama", {.batch = 32, .seq = 32}, {.dp = 4, .micro_batches = 8},
              [](Layout& l) { l.zero = 2; }));
  CHECK(saves("tiny-llama", {.batch = 4, .seq = 2}, {.dp = 4, .zero = 2},
              [](Layout& l) { l.zero = 3; }));
}

TEST_CASE("the peak stops growing with the micro-batches") {
  const auto peak = [](int count) {
    return peak_of("fixtures/models/llama", {.batch = count, .seq = 16}, {.micro_batches = count});
  };
  CHECK(peak(200) * 2 < peak(20) * 3);
}

TEST_CASE("a pipeline stage holds only its own blocks") {
  const Job job = job_of("tiny-gpt2");
  const auto held = run_ranks(2, [&](const Group& world) {
    const Trainer trainer(job, {.pp = 2}, world);
    std::string parts;
    for (const std::string part : {"wte", "wpe", "h.0", "h.1", "h.2", "ln_f"}) {
      const auto is_in_part = [&](const Parameter& p) {
        return p.name().starts_with("transformer." + part);
      };
      if (std::any_of(trainer.parameters().begin(), trainer.parameters().end(), is_in_part))
        parts += part + " ";
    }
    return parts;
  });
  CHECK(held == std::vector<std::string>{"wte wpe h.0 h.1 ", "wte h.2 ln_f "});
}

TEST_CASE("under sequence parallelism the activations between blocks are split") {
  const Job job = job_of("tiny-llama");
  const auto shapes = run_ranks(3, [&](const Group& world) {
    Trace trace;
    Trainer(job, {.tp = 3, .sequence_parallel = true}, world).step(0, &trace);
    std::vector<Shape> found;
    for (const Traced& record : trace) {
      if (record.name.starts_with("model.layers.1.output")) found.push_back(record.value.shape());
    }
    return found;
  });
  for (int rank = 0; rank < 3; ++rank)
    CHECK(shapes[rank] == std::vector(2, Shape{6, rank < 2 ? 11 : 10, 64}));
}

}  // namespace
}  // namespace goldshard::test
