// The models against values that transformers computed: scripts/fixtures/make_models.py.

#include <array>
#include <set>
#include <sstream>

#include "io/json.hpp"
#include "io/safetensors.hpp"
#include "support/checks.hpp"
#include "support/jobs.hpp"
#include "train/trainer.hpp"

namespace goldshard::test {
namespace {

constexpr std::array fixtures{"gpt2",         "gpt2-variant", "llama",
                              "llama-biased", "llama3",       "llama-padded"};

SafetensorsReader expected_of(const std::string& name) {
  return SafetensorsReader("fixtures/models/" + name + "/expected.safetensors");
}

Tensor six_losses(const std::string& name, DType dtype) {
  Trainer trainer(fixture_job(name, {.dtype = dtype}), {}, Group());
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
  for (const std::string name : fixtures)
    covered.insert(
        read_json("fixtures/models/" + name + "/config.json").at("model_type").get<std::string>());

  std::set<std::string> supported;
  try {
    (void)parse_config(R"({"model_type": "other"})", "config");
  } catch (const InputError& refusal) {
    const std::string message = refusal.what();
    std::istringstream list(message.substr(message.find("supported models")));
    for (std::string type; std::getline(list, type, '"') && std::getline(list, type, '"');)
      supported.insert(type);
  }
  CHECK(supported == covered);
}

TEST_CASE("logits, loss and every gradient are within 1e-5 of transformers in float64") {
  for (const std::string name : fixtures) {
    const SafetensorsReader expected = expected_of(name);
    Trainer trainer(fixture_job(name), {}, Group());
    Trace trace;
    trainer.step(0, &trace);
    std::size_t compared = 0;
    for (const Traced& record : trace) {
      if (!expected.contains(record.name)) continue;
      INFO(name, ": ", record.name);
      CHECK(relative_error(record.value, expected.read(record.name)) < 1e-5);
      ++compared;
    }
    CHECK(compared == trainer.parameters().size() + 3);
  }
}

TEST_CASE("six AdamW steps have transformers' losses") {
  for (const std::string name : fixtures) {
    CAPTURE(name);
    CHECK(largest_gap(six_losses(name, DType::f32), expected_of(name).read("losses")) < 2e-5);
  }
}

TEST_CASE("bf16 and f16 losses are close to PyTorch's in that dtype, and differ from f32's") {
  for (const std::string name : fixtures) {
    for (const DType dtype : {DType::bf16, DType::f16}) {
      INFO(name, " ", to_string(dtype));
      const Tensor losses = six_losses(name, dtype);
      // PyTorch rounds in other places, so allow one step of the dtype at a value of 2.
      CHECK(largest_gap(losses, expected_of(name).read("losses_" + to_string(dtype))) <
            (dtype == DType::bf16 ? 0x1p-6 : 0x1p-9));
      CHECK(largest_gap(losses, six_losses(name, DType::f32)) > 2e-5);
    }
  }
}

}  // namespace
}  // namespace goldshard::test
