// The models against values that transformers computed: scripts/fixtures/make_models.py.

#include <set>

#include "io/json.hpp"
#include "io/safetensors.hpp"
#include "model/architecture.hpp"
#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/generate.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

SafetensorsReader expected_of(const std::string& name) {
  return SafetensorsReader("fixtures/models/" + name + "/expected.safetensors");
}

Tensor six_losses(const std::string& name, const Recipe& recipe,
                  const std::string& batch = "tokens") {
  Trainer trainer(fixture_job(name, recipe, batch), {}, Group());
  std::vector<double> losses(6);
  for (int step = 0; step < 6; ++step) losses[step] = trainer.step(step).loss;
  return Tensor::from_vector({6}, losses);
}

double largest_gap(const Tensor& losses, const Tensor& expected) {
  return max(abs(losses - cast(expected, DType::f64)), 0).item();
}

// Nothing else checks a model's wiring against the outside world.
TEST_CASE("every supported architecture has a fixture") {
  std::set<std::string> covered;
  for (const std::string& name : fixture_names())
    covered.insert(
        read_json("fixtures/models/" + name + "/config.json").at("model_type").get<std::string>());

  std::set<std::string> supported;
  for (const models::Architecture* architecture : models::architectures())
    supported.emplace(architecture->text_type.empty() ? architecture->type
                                                      : architecture->text_type);
  CHECK(supported == covered);
}

void check_first_step(const Job& job, const SafetensorsReader& expected) {
  Trainer trainer(job, {}, Group());
  Trace trace;
  trainer.step(0, &trace);
  std::size_t compared = 0;
  for (const Traced& record : trace) {
    if (!expected.contains(record.name)) continue;
    INFO(expected.path().string(), ": ", record.name);
    // Without rotary, a key's bias has a gradient of zero, and so no size to be relative to.
    const Tensor right = expected.read(record.name);
    const bool is_zero = all(less(abs(right), 1e-12));
    CHECK((is_zero ? all(less(abs(record.value), 1e-7))
                   : relative_error(record.value, right) < 1e-5));
    ++compared;
  }
  CHECK(compared == trainer.optimizer().state().parameters.size() + 3);
}

TEST_CASE("logits, loss and every gradient are within 1e-5 of transformers in float64") {
  for (const std::string& name : fixture_names())
    check_first_step(fixture_job(name), expected_of(name));
}

// In each of them, some expert gets no token.
TEST_CASE("so are those with the balancing loss, and six steps have its losses") {
  for (const std::string name : {"mixtral", "qwen3_moe", "gpt_oss"}) {
    const SafetensorsReader expected("fixtures/models/" + name + "/balanced.safetensors");
    const Recipe recipe{.router_loss = 0.5};
    check_first_step(fixture_job(name, recipe), expected);
    for (const std::string batch : {"tokens", "left", "right", "packed"}) {
      if (name == "qwen3_moe" && batch != "tokens") continue;
      INFO(name, " ", batch);
      CHECK(largest_gap(six_losses(name, recipe, batch), expected.read(batch + ".losses")) < 2e-5);
    }
  }
}

TEST_CASE("six AdamW steps have transformers' losses") {
  for (const std::string& name : fixture_names()) {
    CAPTURE(name);
    CHECK(largest_gap(six_losses(name, {}), expected_of(name).read("losses")) < 2e-5);
  }
}

TEST_CASE("so have those on padded and packed batches") {
  for (const std::string name : fixtures_with_batches) {
    const SafetensorsReader expected("fixtures/models/" + name + "/batches.safetensors");
    for (const std::string batch : {"left", "right", "packed"}) {
      INFO(name, " ", batch);
      const Tensor losses = six_losses(name, {}, batch);
      CHECK(largest_gap(losses, expected.read(batch + ".losses")) < 2e-5);
    }
  }
}

TEST_CASE("greedy decoding gives transformers' tokens, with and without the cache, and split") {
  int decoded = 0;
  for (const std::string& name : fixture_names()) {
    const SafetensorsReader expected = expected_of(name);
    if (!expected.contains("prompt")) continue;
    CAPTURE(name);
    const ModelSource model = open_model("fixtures/models/" + name, 0);
    const auto tokens = expected.read("greedy").to_vector<std::int64_t>();
    GenerateOptions options{expected.read("prompt").to_vector<std::int64_t>(), std::ssize(tokens)};
    const Generation dense = generate(model, {}, options).value();
    CHECK(dense.tokens == tokens);
    const Layout split{.tp = 4,
                       .pp = 2,
                       .sequence_parallel = true,
                       .zero = 3,
                       .cp = 2,
                       .ep = model.config.graph->experts > 0 ? 2 : 1};
    CHECK(generate(model, split, options).value().digest.hex() == dense.digest.hex());
    options.use_cache = false;
    CHECK(generate(model, {}, options).value().digest.hex() == dense.digest.hex());
    ++decoded;
  }
  CHECK(decoded >= 12);
}

TEST_CASE("bf16 and f16 losses are close to PyTorch's in that dtype, and differ from f32's") {
  for (const std::string& name : fixture_names()) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      INFO(name, " ", to_string(dtype));
      const Tensor losses = six_losses(name, {.dtype = dtype});
      // PyTorch rounds in other places, so allow one step of the dtype at a value of 2.
      CHECK(largest_gap(losses, expected_of(name).read("losses_" + to_string(dtype))) <
            (dtype == DType::bf16 ? 0x1p-6 : 0x1p-9));
      CHECK(largest_gap(losses, six_losses(name, {})) > 2e-5);
    }
  }
}

}  // namespace
}  // namespace goldshard::test
