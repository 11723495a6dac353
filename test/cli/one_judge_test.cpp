// `op` and `compare` are shown the same tensors of a golden folder.

#include <algorithm>

#include <goldshard/nn/attention.hpp>
#include <goldshard/tensor/reductions.hpp>

#include "cli/golden_run.hpp"
#include "core/text.hpp"
#include "judge/op_verdicts.hpp"
#include "judge/statistics/arrays.hpp"
#include "train/batches.hpp"

namespace goldshard::test {
namespace {

// A result of one call in a step, and the dump's name for it.
struct Site {
  std::string op;
  NamedTensors inputs;
  std::string dumped;
  std::string result = "out";
  OpSettings settings = {};
  // From that result to the dumped tensor, if more than its shape differs.
  std::function<Tensor(const OpCall&, const Mistake&)> onward = {};
};

class Bench {
 public:
  Bench(const std::string& model, DType dtype)
      : dtype_(dtype),
        golden_(text("--model fixtures/dumps/", model, ".json --batch 2 --seq 40 --dtype ", dtype)),
        right_(golden_.read()) {}

  [[nodiscard]] const Tensor& operator[](const std::string& name) const { return right_.at(name); }
  [[nodiscard]] Tensor weight(const std::string& name) const { return cast((*this)[name], dtype_); }

  // Returns the causes that both name. `compare` also allows for the rounding of a call's inputs,
  // so what only just fails in `op` may pass there.
  [[nodiscard]] std::set<std::string> causes(const Site& site) const {
    const Op op = find_op(site.op);
    const OpCall call = read_call(op, as_source(site.inputs), site.settings);
    const OpBench bench(site.op, site.inputs, site.settings);
    const Tensor& ours = bench.ours().at(site.result);
    const OpCall wide = call.in_f32();
    std::set<std::string> found;
    for (const Mistake& mistake : mistakes_of(op, call, {})) {
      OpCall mistaken = wide;
      if (mistake.cause == cause::epsilon) mistaken.settings.eps = 0.1;
      const NamedTensors outcome = mistake.outcome(mistaken);
      if (!outcome.contains(site.result)) continue;
      const Tensor wrong = cast(outcome.at(site.result), ours.dtype());
      const Mismatch by_op = bench.judged({{site.result, wrong}}).outputs.at(0).mismatch;
      if (by_op.fails() && by_op.ratio < 4 && by_op.test != Mismatch::Test::likeness) continue;
      const Tensor dumped = site.onward ? site.onward(wide, mistake) : wrong;
      const std::string cause = bench.verdict({{site.result, wrong}});
      INFO(site.op, " in ", dtype_, ", at ", site.dumped, ": ", mistake.claim);
      const std::string by_compare = verdict_on(site.dumped, dumped);
      // A short sum in 16 bits loses about as much as the rounding of its terms. And attention does
      // not see where positions start.
      const bool may_pass = mistake.cause == cause::narrow_accumulator ||
                            has(mistake.claim, "positions are one ahead");
      if (may_pass && by_compare == "pass") continue;
      CHECK(by_compare == cause);
      found.insert(cause);
    }
    found.erase("pass");
    return found;
  }

  // Also holds the causes to those that are `wanted` in any dtype.
  void check(const Site& site, const std::vector<std::string>& wanted) const {
    const std::set<std::string> found = causes(site);
    CHECK(!found.contains(cause::unknown));
    for (const std::string& each : wanted) CHECK_MESSAGE(found.contains(each), site.op, ": ", each);
  }

 private:
  // Of that tensor alone, since those that are computed from it no longer fit.
  [[nodiscard]] std::string verdict_on(const std::string& name, const Tensor& value) const {
    Tensors dump = right_;
    dump[name] = reshape(value, dump.at(name).shape());
    const auto result = run_program(golden_.compare(dump) + Arguments{"--json"}).json();
    for (const auto& failure : result.at("failures")) {
      if (failure.at("tensor") == name) return failure.value("cause", "follows");
    }
    return "pass";
  }

  DType dtype_;
  GoldenRun golden_;
  Tensors right_;
};

Tensor in_heads(const Tensor& x, std::int64_t width) {
  return reshape(x, {x.size(0), x.size(1), -1, width});
}

TEST_CASE("each mistake of an entry in GPT-2 gets the same verdict and cause from both") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Bench at("gpt2-long", dtype);
    const std::string block = "transformer.h.0.";
    const std::string norm = block + "ln_2.";
    NamedTensors inputs{{"x", at[norm + "input"]},
                        {"weight", at.weight(norm + "weight")},
                        {"bias", at.weight(norm + "bias")}};
    at.check({"layer_norm", inputs, norm + "output"},
             {"epsilon", "missing-bias", "missing-offset", "unchanged"});
    inputs["out.grad"] = at[norm + "output.grad"];
    at.check({"layer_norm", inputs, norm + "weight.grad", "weight.grad"}, {});

    const std::string linear = block + "mlp.c_fc.";
    at.check({"matmul",
              {{"a", at[linear + "input"]},
               {"b", at.weight(linear + "weight")},
               {"bias", at.weight(linear + "bias")}},
              linear + "output"},
             {"missing-bias", "permuted", "lost-terms"});
    at.check({"sum",
              {{"x", transpose(arrays::as_matrix(at[linear + "output.grad"]))}},
              linear + "bias.grad"},
             {"lost-terms"});
    at.check({"gelu_tanh", {{"x", at[linear + "output"]}}, block + "mlp.c_proj.input"},
             {"other-activation", "unchanged"});

    const Tensor& fused = at[block + "attn.c_attn.output"];
    const std::int64_t width = fused.size(2) / 3;
    const std::vector<Tensor> qkv = split(fused, 2, {width, width, width});
    at.check({"attention",
              {{"q", in_heads(qkv[0], 4)}, {"k", in_heads(qkv[1], 4)}, {"v", in_heads(qkv[2], 4)}},
              block + "attn.c_proj.input"},
             {"attention-mask", "attention-scale", "lost-keys"});
  }
}

TEST_CASE("each mistake of an entry in Llama gets the same verdict and cause from both") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    const Bench at("llama", dtype);
    const std::string block = "model.layers.0.";
    const std::string norm = block + "input_layernorm.";
    at.check({"rms_norm",
              {{"x", at[norm + "input"]}, {"weight", at.weight(norm + "weight")}},
              norm + "output"},
             {"epsilon", "missing-offset", "unchanged"});
    at.check(
        {"swiglu",
         {{"gate", at[block + "mlp.gate_proj.output"]}, {"up", at[block + "mlp.up_proj.output"]}},
         block + "mlp.down_proj.input"},
        {"permuted", "other-activation"});

    // No dump has the rotated tensors, so `compare` sees them in attention's result.
    const auto heads = [&](const char* name) {
      return cast(in_heads(at[text(block, "self_attn.", name, "_proj.output")], 4), DType::f32);
    };
    const auto attended = [&](OpCall call, const Mistake& mistake) {
      const Variable q(mistake.outcome(call).at("out"));
      call.inputs["x"] = heads("k");
      const Variable k(mistake.outcome(call).at("out"));
      return cast(attention(q, k, Variable(heads("v"))).value(), dtype);
    };
    if (dtype == DType::f32) {
      const Site rotary{"rotary", {{"x", heads("q")}}, block + "self_attn.o_proj.input", "out", {},
                        attended};
      at.check(rotary, {"rotary-pairs", "rotary-precision", "rotary-table", "unchanged"});
    }

    const Tensor targets = shifted_labels({at["labels"], at["labels"]});
    const Tensor counts = cast(greater_equal(targets, 0), DType::f32);
    at.check({"cross_entropy",
              {{"logits", at["logits"]}, {"labels", targets}, {"out.grad", counts / sum(counts)}},
              "logits.grad",
              "logits.grad"},
             {"double-counted", "padded-vocabulary"});

    const std::string weight = block + "mlp.up_proj.weight";
    const double clipped = std::min(1.0, 1 / (at["grad_norm"].item() + 1e-6));
    at.check({"adamw",
              {{"weight", at[weight]}, {"grad", at[weight + ".grad"] * clipped}},
              weight + ".updated"},
             {"not-updated", "weight-decay", "step-count", "epsilon"});
  }
}

TEST_CASE("both name a 16-bit accumulator in attention over many keys") {
  const GoldenRun golden(
      "--model fixtures/dumps/llama.json --batch 1 --seq 1024 --dtype bf16 "
      "--only model.layers.0.self_attn.o_proj.input");
  const Tensors right = golden.read();
  const std::string layer = "model.layers.0.self_attn.";
  NamedTensors inputs;
  for (const std::string name : {"q", "k", "v"}) {
    const Tensor x = in_heads(right.at(text(layer, name, "_proj.output")), 4);
    inputs[name] = name == "v" ? x : out_of("rotary", {{"x", x}});
  }
  const Op op = find_op("attention");
  const OpCall call = read_call(op, as_source(inputs), {});
  const Mistakes all = mistakes_of(op, call, {});
  const auto narrow = std::find_if(all.begin(), all.end(), [](const Mistake& mistake) {
    return mistake.cause == cause::narrow_accumulator;
  });
  const Tensor wrong = cast(narrow->outcome(call).at("out"), DType::bf16);
  CHECK(OpBench("attention", inputs).verdict(wrong) == "narrow-accumulator");
  CHECK(golden.cause(layer + "o_proj.input", reshape(wrong, {1, 1024, -1})) ==
        "narrow-accumulator");
}

TEST_CASE("compare sees 0.8% in a bf16 norm or linear layer") {
  const GoldenRun golden("--dtype bf16");
  const Tensors right = golden.read();
  for (const char* name : {"input_layernorm.output", "self_attn.q_proj.output",
                           "mlp.down_proj.output", "mlp.down_proj.input.grad",
                           "mlp.up_proj.weight.grad", "post_attention_layernorm.input.grad"}) {
    const std::string whole = text("model.layers.1.", name);
    const Tensor& x = right.at(whole);
    CAPTURE(whole);
    CHECK(golden.cause(whole, cast(cast(x, DType::f32) * 1.008, x.dtype())) == "scaled");
  }
}

TEST_CASE("each independent failure has its cause, and the others say what they follow from") {
  const GoldenRun golden("--model tiny-gpt2 --batch 2 --seq 16");
  Tensors dump = golden.read();
  const std::string early = "transformer.h.0.mlp.c_fc.output";
  const std::string late = "transformer.h.2.attn.c_proj.output";
  const std::string gradient = "transformer.h.1.ln_1.weight.grad";
  dump[early] = dump[early] * 2;
  dump[late] = dump[late] - dump["transformer.h.2.attn.c_proj.bias"];
  dump[gradient] = dump[gradient] * 3;
  const auto result = run_json(golden.compare(dump), 1);
  std::map<std::string, std::string> causes;
  std::set<std::string> followed;
  for (const auto& failure : result.at("failures")) {
    if (failure.contains("cause")) causes[failure.at("tensor")] = failure.at("cause");
    if (failure.contains("follows")) followed.insert(failure.at("follows").get<std::string>());
  }
  CHECK(causes ==
        decltype(causes){{early, "scaled"}, {late, "missing-bias"}, {gradient, "scaled"}});
  CHECK(followed == std::set{early, late, gradient});
  const std::string report = result.at("report");
  CHECK(has(report, "Another mismatch: " + late + " on rank 0 (missing-bias)"));
  CHECK(has(report, "Another mismatch: " + gradient + " on rank 0 (scaled)"));
}

TEST_CASE("in a dump of gradients alone, only those that are wrong in the same way follow") {
  const GoldenRun golden("--layers 1 --batch 2 --seq 6");
  const std::string other = "model.layers.0.input_layernorm.weight.grad";
  Tensors dump;
  for (const auto& [name, x] : golden.read()) {
    if (name.ends_with(".grad") && graph::parameter_of(name))
      dump[name] = x * (name == other ? 0.1 : 2);
  }
  const auto result = run_json(golden.compare(dump), 1);
  std::vector<std::string> independent;
  for (const auto& failure : result.at("failures")) {
    if (failure.contains("cause")) independent.push_back(failure.at("tensor"));
  }
  CHECK(independent == std::vector<std::string>{"lm_head.weight.grad", other});
}

TEST_CASE("a golden folder passes whatever Adam's betas are") {
  for (const char* betas : {"0,0", "0.005,0.5", "0.3,0.02"}) {
    const GoldenRun golden(text("--layers 1 --batch 2 --seq 6 --steps 2 --betas ", betas));
    CHECK(run_json({"compare", golden.folder(), golden.folder()}).at("verdict") == "pass");
  }
}

}  // namespace
}  // namespace goldshard::test
