#include "train/generate.hpp"

#include "core/text.hpp"
#include "support/checks.hpp"
#include "train/interpreter.hpp"

namespace goldshard {
namespace {

const std::vector<std::int64_t> prompt{5, 255, 0, 17};

std::string digest_of(const ModelSource& model, const Layout& layout, GenerateOptions options) {
  options.prompt = prompt;
  options.new_tokens = 4;
  return generate(model, layout, options).value().digest.hex();
}

// The model with each matrix of its blocks quantized whole, and decoded again.
ModelSource dequantized(const ModelSource& model, const Quantization& format, DType dtype) {
  const int in_axis = model.config.graph->block_prefix == "transformer.h." ? 0 : 1;
  return {model.config, [=](const std::string& name, const Slice& part) {
            const bool in_block =
                name.starts_with("transformer.h.") || name.starts_with("model.layers.");
            if (!in_block || part.global_shape().size() != 2) return model.read(name, part);
            const Tensor whole = cast(model.read(name, Slice(part.global_shape())), dtype);
            const Tensor decoded = dequantize(quantize(transpose(whole, in_axis, 1), format));
            return cast(slice(transpose(decoded, in_axis, 1), part), DType::f32);
          }};
}

TEST_CASE("cached decoding has the bits of one forward pass over the finished text") {
  for (const char* name : {"tiny-gpt2", "tiny-llama"}) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      INFO(text(name, " in ", dtype));
      const ModelSource model = open_model(name, 1);
      const Generation cached =
          generate(model, {}, {.prompt = prompt, .new_tokens = 12, .dtype = dtype}).value();

      std::vector<std::int64_t> ids = prompt;
      ids.insert(ids.end(), cached.tokens.begin(), cached.tokens.end());
      const Pass pass{model_input({Tensor::from_vector({1, 16}, ids), {}}), 1, {0, 1}};
      const Tensor all_logits = forward(Stage(model, {}, Group(), dtype), pass).value();
      const Tensor logits = reshape(slice(all_logits, 1, {3, 15}), {12, 256});
      Digest expected;
      for (std::int64_t step = 0; step < 12; ++step) {
        expected.add(text("logits.", step), reshape(slice(logits, 0, {step, step + 1}), {-1}));
      }
      CHECK(cached.digest.hex() == expected.hex());
      CHECK(cached.tokens == argmax(logits, 1).to_vector<std::int64_t>());
    }
  }
}

TEST_CASE("decoding depends on no layout and not on the cache, unless sums are rounded") {
  for (const char* name : {"tiny-gpt2", "tiny-llama"}) {
    const ModelSource model = open_model(name, 2);
    const std::string dense = digest_of(model, {}, {});
    for (const Layout& layout : {Layout{.tp = 2},
                                 {.tp = 3},
                                 {.tp = 8},
                                 {.pp = 4},
                                 {.tp = 3, .dp = 2, .pp = 2, .sequence_parallel = true}}) {
      INFO(text(name, " at ", to_string(layout)));
      CHECK(digest_of(model, layout, {}) == dense);
    }
    CHECK(digest_of(model, {.tp = 3}, {.use_cache = false}) == dense);
    CHECK(digest_of(model, {.tp = 3, .reduction = Reduction::rounded}, {}) != dense);
  }
}

TEST_CASE("a quantized model equals a plain one on the decoded weights, where splits cut groups") {
  for (const char* name : {"tiny-gpt2", "tiny-llama"}) {
    const ModelSource model = open_model(name, 3);
    for (const GenerateOptions& options :
         {GenerateOptions{.quantization = Quantization{.bits = 4}},
          {.dtype = DType::bf16, .quantization = Quantization{.bits = 5, .group_size = 32}}}) {
      const GenerateOptions plain{.dtype = options.dtype};
      const std::string expected =
          digest_of(dequantized(model, *options.quantization, options.dtype), {}, plain);
      CHECK(expected != digest_of(model, {}, plain));
      for (const int tp : {1, 3, 8}) {
        INFO(text(name, " in ", options.dtype, " at tp ", tp));
        CHECK(digest_of(model, {.tp = tp}, options) == expected);
      }
    }
  }
}

TEST_CASE("generate refuses what it cannot decode") {
  const ModelSource model = open_model("tiny-gpt2", 0);
  CHECK_REFUSES(generate(model, {}, {}), "at least one token id");
  CHECK_REFUSES(generate(model, {}, {.prompt = {1, 256}}), "token id 256 at position 1");
  CHECK_REFUSES(generate(model, {.tp = 9}, {.prompt = {1}}), "query heads");
  CHECK_REFUSES(generate(model, {.tp = 2}, {.prompt = {1}, .quantization = Quantization{4, 128}}),
                "c_attn.weight in groups of 128: it has 64 input features");

  const std::vector<std::int64_t> full_window(256, 7);
  CHECK(generate(model, {}, {.prompt = full_window, .new_tokens = 1})->tokens.size() == 1);
  CHECK_REFUSES(generate(model, {}, {.prompt = full_window, .new_tokens = 2}), "256 positions");
}

}  // namespace
}  // namespace goldshard
