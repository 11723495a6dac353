// Each wrong tensor is computed here, from the library's ops, and put into a dump that is right.

#include <cmath>

#include <goldshard/nn/attention.hpp>

#include "cli/golden_run.hpp"
#include "support/checks.hpp"
#include "support/plain_kernels.hpp"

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
  const Tensor ahead = less_equal(arange(6), unsqueeze(arange(6), 1) + 1);
  CHECK(cause_of(attention(q, k, v, {.causal = false, .mask = ahead})) == "attention-mask");
  const Tensor coarse = cast(cast(rotary_frequencies(4), DType::bf16), DType::f32);
  CHECK(cause_of(attention(rotary(heads("q"), coarse), rotary(heads("k"), coarse), v)) ==
        "rotary-precision");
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

  const auto cause_with = [&](double step, double decay, double eps = 1e-8) {
    const Tensor m = right.at(name + ".exp_avg") / (1 - std::pow(0.9, step));
    const Tensor v = right.at(name + ".exp_avg_sq") / (1 - std::pow(0.999, step));
    return golden.cause(name + ".updated", weight * (1 - 0.1 * decay) - 0.1 * m / (sqrt(v) + eps));
  };
  CHECK(cause_with(2, 0.1) == "pass");
  CHECK(cause_with(2, 0) == "weight-decay");
  for (const double step : {1.0, 3.0, HUGE_VAL}) CHECK(cause_with(step, 0.1) == "step-count");
  CHECK(golden.cause(name + ".updated", weight) == "not-updated");
  CHECK(cause_with(2, 0.1, 1e-6) == "epsilon");
}

TEST_CASE("a norm's wrong epsilon is named with its value; in bf16 only harsh inputs show it") {
  const std::string norm = "model.layers.0.input_layernorm";
  const auto with = [&](const GoldenRun& golden, double eps) {
    const Tensors right = golden.read();
    const Tensor& x = right.at(norm + ".input");
    const Tensor y = plain_rms_norm(wide(x), right.at(norm + ".weight"), eps);
    return run_program(
               golden.compare({{norm + ".input", x}, {norm + ".output", cast(y, x.dtype())}}))
        .out;
  };
  for (const char* options : {"--layers 1", "--layers 1 --dtype bf16 --harsh"}) {
    const GoldenRun golden(options);
    CHECK(with(golden, 1e-5).find("PASS") != std::string::npos);
    CHECK(with(golden, 1e-6)
              .find("(epsilon)\n  It matches what you get if the norm's epsilon is 1e-06,") !=
          std::string::npos);
  }
  CHECK(with(GoldenRun("--layers 1 --dtype bf16"), 1e-6).find("PASS") != std::string::npos);
}

TEST_CASE("an embedding's gradient may add a few tokens in bf16, but may not stall") {
  const std::string name = "model.embed_tokens";
  for (const auto& [rows, wanted] : {std::pair{1, "pass"}, {32, "narrow-accumulator"}}) {
    const Tensor ids = random_integers({rows, 64}, 2, {});
    const GoldenRun golden("--layers 1 --dtype bf16", {{"input_ids", ids}});
    const Tensors right = golden.read();
    const Tensor dy = reshape(right.at(name + ".output.grad"), {ids.numel(), -1});
    const Tensor table = unsqueeze(arange(right.at(name + ".weight").size(0)), 1);
    const Tensor total = running_sum(ids.numel(), DType::bf16, [&](std::int64_t i) {
      return select(equal(table, slice(reshape(ids, {-1}), 0, {i, i + 1})),
                    slice(dy, 0, {i, i + 1}), 0);
    });
    const auto result =
        run_program(golden.partial({{name + ".output.grad", right.at(name + ".output.grad")},
                                    {name + ".weight.grad", total}}) +
                    Arguments{"--json"})
            .json();
    CHECK((result.contains("first") ? result.at("first").at("cause") : result.at("verdict")) ==
          wanted);
  }
}

TEST_CASE("products with too few digits, and results that are cut off, are named") {
  const std::string layer = "model.layers.0.mlp.down_proj";
  const auto cause_of = [&](const char* dtype, auto multiply) {
    const GoldenRun golden(std::string("--layers 1 --batch 2 --dtype ") + dtype);
    const Tensors right = golden.read();
    const Tensor& x = right.at(layer + ".input");
    const auto as_used = [&](const char* name) {
      return wide(cast(right.at(layer + name), x.dtype()));
    };
    const Tensor y =
        multiply(wide(reshape(x, {64, -1})), transpose(as_used(".weight")), as_used(".bias"));
    return golden.cause(layer + ".output", reshape(cast(y, x.dtype()), {2, 32, -1}));
  };
  using In = const Tensor&;
  CHECK(cause_of("f32", [](In a, In b, In c) { return matmul(cut(a, 13), cut(b, 13)) + c; }) ==
        "tf32");
  CHECK(cause_of("bf16", [](In a, In b, In c) { return matmul(a, b) + c; }) == "pass");
  CHECK(cause_of("bf16", [](In a, In b, In c) { return cut(matmul(a, b) + c, 16); }) ==
        "truncation");
  CHECK(cause_of("bf16", [](In a, In b, In c) {
          const auto term = [&](std::int64_t k) {
            return slice(a, 1, {k, k + 1}) * slice(b, 0, {k, k + 1});
          };
          return wide(running_sum(a.size(1), DType::bf16, term)) + c;
        }) == "narrow-accumulator");
}

TEST_CASE("a lost tile of keys is named") {
  const GoldenRun golden("--model fixtures/dumps/llama.json --batch 1 --seq 40");
  const Tensors right = golden.read();
  const std::string layer = "model.layers.0.self_attn.";
  const auto heads = [&](const char* name) {
    return constant(reshape(right.at(layer + name + "_proj.output"), {1, 40, -1, 4}));
  };
  const Variable y = attention(rotary(heads("q"), rotary_frequencies(4)),
                               rotary(heads("k"), rotary_frequencies(4)), heads("v"),
                               {.mask = less(arange(40), 32)});
  CHECK(golden.cause(layer + "o_proj.input", reshape(y.value(), {1, 40, -1})) == "lost-keys");
}

TEST_CASE_FIXTURE(Step, "a replica that is taken for a shard is named") {
  const Tensor& gain = right.at("model.norm.weight");
  CHECK(golden.cause("model.norm.weight", concatenate({gain, gain}, 0)) == "replica-as-shard");
  CHECK(golden.cause("model.norm.weight", concatenate({gain, -gain}, 0)) == "shape");

  const std::string name = "model.layers.0.self_attn.q_proj.output";
  const Tensors first{{name, golden.read("rank0.safetensors").at(name)}};
  CHECK(run_json(golden.compare_ranks({first, first}), 1).at("first").at("cause") ==
        "replica-as-shard");
}

}  // namespace
}  // namespace goldshard::test
