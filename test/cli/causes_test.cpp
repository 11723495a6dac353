// Each wrong tensor is computed here, from the library's ops, and put into a dump that is right.

#include <cmath>

#include <goldshard/nn/attention.hpp>

#include "cli/golden_run.hpp"
#include "support/checks.hpp"

namespace goldshard::test {
namespace {

// The second step of a Llama with 4 query heads and 2 kv heads of 4 features, and 19 ids.
struct Step {
  GoldenRun golden{
      "--model fixtures/dumps/llama.json --tp 2 --batch 2 --seq 6 --steps 2 "
      "--lr 0.1 --weight-decay 0.1 --clip 0.25"};
  Tensors right = golden.read();
};

TEST_CASE_FIXTURE(Step, "mistakes in attention are named") {
  const std::string layer = "model.layers.0.self_attn.";
  const auto heads = [&](const char* name) {
    return constant(reshape(right.at(layer + name + "_proj.output"), {2, 6, -1, 4}));
  };
  const Variable q = rotary(heads("q"), rotary_frequencies(4));
  const Variable k = rotary(heads("k"), rotary_frequencies(4));
  const Variable v = heads("v");
  const auto cause_of = [&](const Variable& attended) {
    return golden.cause(layer + "o_proj.input", reshape(attended.value(), {2, 6, -1}));
  };
  const auto tiled = [](const Variable& x) {
    return constant(concatenate({x.value(), x.value()}, 2));
  };
  CHECK(cause_of(attention(q, k, v)) == "pass");
  CHECK(cause_of(attention(q, k, v, {.causal = false})) == "attention-mask");
  CHECK(cause_of(attention(q, tiled(k), tiled(v))) == "kv-heads");
  for (const double width : {1, 8, 16})  // None, a rank's heads, and all heads.
    CHECK(cause_of(attention(q, k, v, {.scale = 1 / std::sqrt(width)})) == "attention-scale");
}

TEST_CASE_FIXTURE(Step, "a bias that was left out is named") {
  for (const std::string layer :
       {"model.layers.0.self_attn.v_proj", "model.layers.0.mlp.down_proj"}) {
    const std::string name = layer + ".output";
    CHECK(golden.cause(name, right.at(name) - right.at(layer + ".bias")) == "missing-bias");
  }
}

TEST_CASE_FIXTURE(Step, "a norm over each rank's features is named") {
  const auto normed_in = [&](std::int64_t parts) {
    const Tensor x = reshape(right.at("model.norm.input"), {2, 6, parts, -1});
    const Tensor normed = x / sqrt(unsqueeze(mean(x * x, -1), -1) + 1e-6);
    return reshape(normed, {2, 6, -1}) * right.at("model.norm.weight");
  };
  CHECK(golden.cause("model.norm.output", normed_in(1)) == "pass");
  CHECK(golden.cause("model.norm.output", normed_in(2)) == "local-statistic");
}

TEST_CASE_FIXTURE(Step, "a softmax that counts padding is named") {
  const Tensor counts = cast(greater(sum(abs(right.at("logits.grad")), -1), 0), DType::f32);
  const Tensor total = sum(exp(right.at("logits")), -1);
  for (const double padded : {20, 32, 128}) {
    const Tensor extra = sum(counts * log((total + (padded - 19)) / total)) / sum(counts);
    CHECK(golden.cause("loss", right.at("loss") + extra) == "padded-vocabulary");
  }
}

TEST_CASE_FIXTURE(Step, "a gradient norm over too few or too many shards is named") {
  const auto squares_in = [&](const std::string& file) {
    Tensor total = zeros({});
    for (const auto& [name, value] : golden.read(file)) {
      if (name.ends_with(".weight.grad") || name.ends_with(".bias.grad"))
        total = total + sum(value * value);
    }
    return total;
  };
  const Tensor own = squares_in("rank0.safetensors");
  CHECK(golden.cause("grad_norm", sqrt(squares_in("dense.safetensors"))) == "pass");
  CHECK(golden.cause("grad_norm", sqrt(own)) == "local-statistic");
  CHECK(golden.cause("grad_norm", sqrt(own + squares_in("rank1.safetensors"))) == "double-counted");
}

TEST_CASE_FIXTURE(Step, "mistakes in AdamW are named") {
  const std::string name = "lm_head.weight";
  const Tensor& weight = right.at(name);
  const auto moment = [&](const Tensor& gradient) {
    return 0.9 * golden.read("optimizer.safetensors").at(name + ".exp_avg") + 0.1 * gradient;
  };
  const Tensor& gradient = right.at(name + ".grad");
  CHECK(golden.cause(name + ".exp_avg", moment(gradient * 0.25 / right.at("grad_norm"))) == "pass");
  CHECK(golden.cause(name + ".exp_avg", moment(gradient)) == "not-clipped");

  const auto cause_with = [&](double step, double decay) {
    const Tensor m = right.at(name + ".exp_avg") / (1 - std::pow(0.9, step));
    const Tensor v = right.at(name + ".exp_avg_sq") / (1 - std::pow(0.999, step));
    return golden.cause(name + ".updated", weight * (1 - 0.1 * decay) - 0.1 * m / (sqrt(v) + 1e-8));
  };
  CHECK(cause_with(2, 0.1) == "pass");
  CHECK(cause_with(2, 0) == "weight-decay");
  for (const double step : {1.0, 3.0, HUGE_VAL}) CHECK(cause_with(step, 0.1) == "step-count");
  CHECK(golden.cause(name + ".updated", weight) == "not-updated");
}

}  // namespace
}  // namespace goldshard::test
