#include <cmath>
#include "cli/golden_run.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

double largest(const Tensor& x) {
  return max(reshape(x, {-1}), 0).item();
}

TEST_CASE("--harsh gives large scores, logits and means, tiny rows and repeated tokens") {
  const Tensors step = GoldenRun("--harsh --model tiny-gpt2").read();
  const Tensor& x = step.at("transformer.h.0.ln_1.input");
  const Tensor centre = unsqueeze(mean(x, -1), -1);
  const Tensor variance = unsqueeze(mean((x - centre) * (x - centre), -1), -1);
  CHECK(-largest(-variance) < 1e-5);
  CHECK(largest(centre * centre / variance) > 5000);
  CHECK(largest(step.at("logits")) > 89);

  const Tensor& qkv = step.at("transformer.h.2.attn.c_attn.output");
  const std::int64_t width = x.size(2);
  const auto head = [&](std::int64_t at) { return slice(qkv, 2, {at, at + width / 4}); };
  CHECK(largest(matmul(head(0), transpose(head(width)))) / std::sqrt(width / 4.0) > 89);

  const Tensor ids = reshape(step.at("input_ids"), {-1, 1});
  CHECK(largest(sum(cast(equal(ids, transpose(ids)), DType::f32), 1)) > 48);
}

Tensors harsh_forward(const std::string& sizes) {
  const ScratchFolder scratch;
  const std::string config = R"({"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 1,
      "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1, )";
  return GoldenRun(words("--harsh --until forward --model") +
                   Arguments{scratch.write("config.json", config + sizes + "}")})
      .read();
}

TEST_CASE("--harsh gives large scores through a narrow latent") {
  const Tensors step = harsh_forward(R"("model_type": "deepseek_v3", "q_lora_rank": 16,
      "kv_lora_rank": 16, "qk_nope_head_dim": 14, "qk_rope_head_dim": 2, "v_head_dim": 2)");
  const auto unturned = [&](const std::string& layer) {
    return slice(step.at("model.layers.0.self_attn." + layer + ".output"), 2, {0, 14});
  };
  CHECK(largest(matmul(unturned("q_b_proj"), transpose(unturned("kv_b_proj")))) / 4 > 89);
}

TEST_CASE("--harsh reaches a clamp's limit in the gate, and on both sides in up") {
  const Tensors step = harsh_forward(R"("model_type": "gpt_oss", "num_local_experts": 4)");
  const Tensor& bias = step.at("model.layers.0.mlp.experts.gate_up_proj_bias");
  const Tensor up = take(bias, 1, 2 * arange(8) + 1);
  for (const Tensor& x : {take(bias, 1, 2 * arange(8)), up, -up}) CHECK(largest(x) > 13);
}

TEST_CASE("no split changes a bit of a harsh run, and its checkpoint resumes as one") {
  for (const std::string model : {"tiny-llama", "fixtures/models/gemma3_text/config.json",
                                  "fixtures/models/gpt_oss/config.json"})
    run_json(words("check --harsh --tp 3 --dp 2 --dtype bf16 --seq 8 --model " + model));
  const ScratchFolder scratch;
  const Arguments train = words("train --layers 1 --seq 8 --harsh");
  run_json(train + Arguments{"--steps", "1", "--save", scratch / "one"});
  CHECK(run_json({"train", "--resume", scratch / "one", "--steps", "2"}).at("loss").back() ==
        run_json(train + words("--steps 2")).at("loss").back());
}

}  // namespace
}  // namespace goldshard::test
