// Conventions that differ between frameworks, in cases small enough to work out by hand: what the
// models make of a checkpoint, and what `compare` says of a dump that has the other convention.

#include <cmath>

#include <goldshard/nn/attention.hpp>

#include "compare/compare.hpp"
#include "compare/selection.hpp"
#include "golden/golden.hpp"
#include "io/safetensors.hpp"
#include "model/weights/model_folder.hpp"
#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/jobs.hpp"

namespace goldshard::test {
namespace {

using Tensors = std::map<std::string, Tensor>;

// One step of a one-layer model that was loaded from a folder, with `chosen` among its weights.
class Golden {
 public:
  explicit Golden(const std::string& config, const Tensors& chosen = {},
                  const Layout& layout = {}) {
    const ModelSource random = with_random_weights(parse_config(config, "config"), 1);
    const auto read = [&](const std::string& name, const Slice& part) {
      return chosen.contains(name) ? chosen.at(name) : random.read(name, part);
    };
    write_model_folder(scratch_ / "model", {random.config, read});
    const Job job = job_of(scratch_ / "model", {}, {.batch = 1, .seq = 4});
    REQUIRE(write_golden(job, layout, select_names(job), {folder(), "small"}).has_value());
  }

  [[nodiscard]] std::filesystem::path folder() const { return scratch_ / "golden"; }
  [[nodiscard]] Tensor operator[](const std::string& name) const {
    return SafetensorsReader(folder() / "dense.safetensors").read(name);
  }

  [[nodiscard]] std::string verdict_on(const Tensors& tensors) const {
    const ScratchFolder dump;
    write_safetensors(dump / rank_file_name(0), tensors);
    const Comparison result = compare(folder(), dump.path());
    return !result.failures.empty() ? result.failures[0].cause : "pass";
  }

 private:
  ScratchFolder scratch_;
};

const std::string gpt2 = R"({"model_type": "gpt2", "vocab_size": 5, "n_embd": 2, "n_layer": 1,
  "n_head": 1, "n_positions": 4, "initializer_range": 0.5})";

std::string llama(int head_dim) {
  return R"({"model_type": "llama", "vocab_size": 11, "hidden_size": 8, "intermediate_size": 5,
    "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.5, "head_dim": )" +
         std::to_string(head_dim) + "}";
}

// Turns neighbouring features of x [1, T, H, D], as Meta's Llama does.
Tensor rotate_neighbours(const Tensor& x) {
  const std::int64_t width = x.size(3);
  std::vector<double> values = x.to_vector();
  for (std::int64_t i = 0; i < x.numel(); i += 2) {
    const std::int64_t position = i / (x.size(2) * width);
    const double angle = double(position) * std::pow(1e4, -double(i % width) / double(width));
    const double a = values[i];
    const double b = values[i + 1];
    values[i] = a * std::cos(angle) - b * std::sin(angle);
    values[i + 1] = b * std::cos(angle) + a * std::sin(angle);
  }
  return {x.shape(), values};
}

// The attention's output and the logits of such a Llama, with the weights and ids of `golden`.
std::pair<Tensor, Tensor> interleaved_llama(const Golden& golden, double scale) {
  const std::string layer = "model.layers.0.";
  const auto linear = [&](const std::string& name, const Tensor& x) {
    return matmul(x, transpose(golden[name + ".weight"]));
  };
  const auto norm = [&](const std::string& name, const Tensor& x) {
    return rms_norm(constant(x), constant(golden[name + ".weight"]), 1e-6).value();
  };
  Tensor x = take(golden["model.embed_tokens.weight"], 0, reshape(golden["input_ids"], {4}));
  const auto heads = [&](const char* name) {
    return reshape(linear(layer + name, norm(layer + "input_layernorm", x)), {1, 4, 2, -1});
  };
  const Tensor attended = attention(constant(rotate_neighbours(heads("self_attn.q_proj"))),
                                    constant(rotate_neighbours(heads("self_attn.k_proj"))),
                                    constant(heads("self_attn.v_proj")), {.scale = scale})
                              .value();
  x = x + linear(layer + "self_attn.o_proj", reshape(attended, {4, -1}));
  const Tensor h = norm(layer + "post_attention_layernorm", x);
  const Tensor gate = silu(constant(linear(layer + "mlp.gate_proj", h))).value();
  x = x + linear(layer + "mlp.down_proj", gate * linear(layer + "mlp.up_proj", h));
  return {reshape(attended, {1, 4, -1}), unsqueeze(linear("lm_head", norm("model.norm", x)), 0)};
}

// The rows of q and k in each head, even ones first, as transformers' converter leaves them.
Tensors permuted_per_head(const Golden& golden) {
  Tensors weights;
  for (const std::string kind : {"q", "k"}) {
    const std::string name = "model.layers.0.self_attn." + kind + "_proj.weight";
    weights[name] = reshape(transpose(reshape(golden[name], {2, -1, 2, 8}), 1, 2), {-1, 8});
  }
  return weights;
}

TEST_CASE("GPT-2's weights are [in, out], and compare tries the transpose of a square one") {
  const std::string attn = "transformer.h.0.attn.";
  const Tensor weight({2, 2}, {1, 2, 3, 4});
  // Every value is [1, 0], and so is what attention makes of them.
  const Golden golden(gpt2, {{attn + "c_attn.weight", zeros({2, 6})},
                             {attn + "c_attn.bias", Tensor({6}, {0, 0, 0, 0, 1, 0})},
                             {attn + "c_proj.weight", weight},
                             {attn + "c_proj.bias", zeros({2})}});
  const auto rows = [](double a, double b) { return broadcast_to(Tensor({2}, {a, b}), {1, 4, 2}); };
  CHECK(same_bits(golden[attn + "c_proj.input"], rows(1, 0)));
  CHECK(same_bits(golden[attn + "c_proj.output"], rows(1, 2)));

  CHECK(golden.verdict_on({{attn + "c_proj.output", rows(1, 2)}}) == "pass");
  CHECK(golden.verdict_on({{attn + "c_proj.output", rows(1, 3)}}) == "permuted");
  CHECK(golden.verdict_on({{attn + "c_proj.weight", transpose(weight)}}) == "permuted");
}

TEST_CASE("rotary pairs are half a head apart; neighbours agree once q and k are permuted") {
  const Tensor q = broadcast_to(Tensor({4}, {1, 0, 0, 0}), {1, 2, 1, 4});
  const auto rotated = [](const std::vector<double>& second) {
    return concatenate({Tensor({1, 1, 1, 4}, {1, 0, 0, 0}), Tensor({1, 1, 1, 4}, second)}, 1);
  };
  const ModelConfig config = parse_config(llama(4), "config");
  const graph::Call* attention = config.graph->find("model.layers.0.self_attn.o_proj.input");
  const Tensor frequencies =
      std::get<graph::Attention>(attention->op).rope.value().frequencies(false);
  CHECK(relative_error(rotary(constant(q), frequencies).value(),
                       rotated({.540302, 0, .841471, 0})) < 1e-6);
  CHECK(relative_error(rotate_neighbours(q), rotated({.540302, .841471, 0, 0})) < 1e-6);

  const Golden golden(llama(4));
  const auto [attended, logits] = interleaved_llama(golden, 0.5);
  const auto error_at = [&, theirs = logits](std::int64_t position) {
    const Range one{position, position + 1};
    return relative_error(slice(golden["logits"], 1, one), slice(theirs, 1, one));
  };
  CHECK(error_at(0) < 1e-5);
  CHECK(error_at(1) > 1e-3);
  CHECK(golden.verdict_on({{"model.layers.0.self_attn.o_proj.input", attended}}) == "rotary-pairs");

  const Golden converted(llama(4), permuted_per_head(golden));
  CHECK(relative_error(converted["logits"], logits) < 1e-5);
  CHECK(converted.verdict_on({{"logits", logits}}) == "pass");
}

TEST_CASE("an explicit head_dim sets the scale of attention, and the rotary frequencies") {
  const Golden golden(llama(6));
  const Tensor logits = Golden(llama(6), permuted_per_head(golden))["logits"];
  CHECK(relative_error(logits, interleaved_llama(golden, 1 / std::sqrt(6)).second) < 1e-5);
  CHECK(relative_error(logits, interleaved_llama(golden, 1 / std::sqrt(4)).second) > 1e-3);
}

TEST_CASE("compare fails when no name matches, and gives the prefix") {
  const Golden golden(gpt2);
  const std::string name = "transformer.h.0.mlp.c_fc.weight";
  for (const std::string prefix :
       {"module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module.", "model._orig_mod."}) {
    check_refused(
        [&] {
          (void)golden.verdict_on({{prefix + name, golden[name]}});
        },
        {"nothing to compare", "without the prefix \"" + prefix + '"'});
  }
  check_refused(
      [&] {
        (void)golden.verdict_on({{"h.0.mlp.c_fc.weight", golden[name]}});
      },
      {"nothing to compare", "with the prefix \"transformer.\""});
}

TEST_CASE("a scalar is on every rank, and empty tensors compare without NaN") {
  const Golden golden(gpt2, {}, {.dp = 2});  // The one sample is rank 0's.
  const SafetensorsReader idle(golden.folder() / rank_file_name(1));
  CHECK(idle.shape("logits") == Shape{0, 4, 5});
  CHECK(idle.shape("loss").empty());
  CHECK(same_bits(idle.read("loss"), golden["loss"]));
  for (const bool exact : {false, true}) {
    const Comparison result = compare(golden.folder(), golden.folder(), {.exact = exact});
    CHECK(result.failures.empty());
    for (const Judgement& judgement : result.tensors)
      CHECK(std::isfinite(judgement.mismatch.error));
  }
}

}  // namespace
}  // namespace goldshard::test
