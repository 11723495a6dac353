#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <map>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include <goldshard/nn/block_formats.hpp>

#include "compare/compare.hpp"
#include "compare/selection.hpp"
#include "core/text.hpp"
#include "golden/golden.hpp"
#include "io/safetensors.hpp"
#include "support/checks.hpp"
#include "support/files.hpp"
#include "support/jobs.hpp"
#include "train/check.hpp"

namespace goldshard::test {
namespace {

TEST_CASE("random layouts have the dense bits in each linear format") {
  // scripts/check-layouts sets this.
  const bool is_full = std::getenv("GOLDSHARD_FULL_SWEEP") != nullptr;
  std::vector<std::string> models{"tiny-llama", "tiny-gpt2", "tiny-moe"};
  for (const std::string& name : fixture_names()) models.push_back("fixtures/models/" + name);
  for (std::uint64_t seed = 0; seed < (is_full ? 100 : 3) * linear_formats.size(); ++seed) {
    std::mt19937_64 dice(seed);
    const auto up_to = [&](std::int64_t most) { return 1 + static_cast<int>(dice() % most); };
    const std::string& model = models[dice() % models.size()];
    const Recipe recipe{.dtype = std::array{DType::f32, DType::bf16, DType::f16}[up_to(3) - 1],
                        .dropout = up_to(2) == 1 ? 0 : 0.2,
                        .seed = seed,
                        .linear_format = linear_formats[seed % linear_formats.size()],
                        .scale_rule = up_to(2) == 1 ? ScaleRule::ocp : ScaleRule::nvidia};
    // Rows of several blocks, or so short that ranks are left without positions.
    const graph::Graph graph = *open_model(model, seed).config.graph;
    const std::int64_t longest = std::min(graph.position_limit.value_or(70), std::int64_t{70});
    const Job job = job_of(model, recipe,
                           {.batch = up_to(5), .seq = 1 + up_to(up_to(3) == 1 ? 6 : longest - 1)});
    Layout layout;
    do {
      layout = {.tp = up_to(std::min<std::int64_t>(graph.heads, 5)),
                .dp = up_to(3),
                .pp = up_to(3),
                .sequence_parallel = up_to(2) == 1,
                .micro_batches = up_to(3),
                .zero = up_to(4) - 1,
                .cp = up_to(3),
                .cp_order = up_to(2) == 1 ? ContextOrder::zigzag : ContextOrder::contiguous,
                .schedule = up_to(2) == 1 ? Schedule::gpipe : Schedule::one_forward_one_backward,
                .recompute = up_to(2) == 1};
    } while (layout.ranks() > (is_full ? 36 : 8));
    if (graph.experts > 0) layout.ep = std::gcd(up_to(6), layout.replicas());
    const TraceComparison found = check(job, layout, {.steps = 2}).value().comparison;
    INFO("seed ", seed, ": ", model, " on ", to_string(layout), " first differs in ",
         found.first ? found.first->tensor : "nothing");
    CHECK(found.elements > 0);
    CHECK(found.differing == 0);
    CHECK(found.sharded_digest.hex() == found.dense_digest.hex());
  }
}

TEST_CASE("no linear format hides an overflow from the loss scale") {
  for (const LinearFormat format : linear_formats) {
    CAPTURE(to_string(format));
    const Job job =
        job_of("tiny-gpt2", {.dtype = DType::f16, .loss_scale = 0x1p21, .linear_format = format},
               {.batch = 3, .seq = 6});
    const CheckResult result = check(job, {.tp = 2}, {.steps = 7}).value();
    CHECK(result.comparison.differing == 0);
    CHECK(result.losses[1] == result.losses[0]);
    CHECK(result.losses[6] < result.losses[0]);
  }
}

using Tensors = std::map<std::string, Tensor>;

// A golden folder of one block, and dumps of its global tensors.
class FormatBench {
 public:
  FormatBench(const std::string& model_type, const Recipe& recipe, const Layout& layout = {}) {
    const std::string sizes =
        model_type == "gpt2"
            ? R"("n_embd": 48, "n_layer": 1, "n_head": 6, "n_positions": 40})"
            : R"("hidden_size": 48, "intermediate_size": 72, "num_hidden_layers": 1,
                 "num_attention_heads": 6, "num_key_value_heads": 2})";
    const std::string config = text(R"({"vocab_size": 37, "initializer_range": 0.15, )",
                                    R"("model_type": ")", model_type, R"(", )", sizes);
    const Job job = job_of(scratch_.write("config.json", config), recipe, {.batch = 2, .seq = 40});
    REQUIRE(write_golden(job, layout, select_names(job), {folder(), "small", 1}).has_value());
  }

  [[nodiscard]] std::filesystem::path folder() const { return scratch_ / "golden"; }
  [[nodiscard]] Tensors dense() const { return read_safetensors(folder() / "dense.safetensors"); }

  // "pass", or the first failure.
  [[nodiscard]] std::string verdict(const Tensors& tensors) const {
    const ScratchFolder dump;
    write_safetensors(dump / "rank0.safetensors", tensors);
    const Comparison result = compare(folder(), dump.path(), {});
    return !result.failures.empty()
               ? text(result.failures[0].judgement.name, ": ", result.failures[0].cause)
               : "pass";
  }

  [[nodiscard]] std::string verdict_with(const std::string& name, const Tensor& value) const {
    Tensors tensors = dense();
    tensors.at(name) = cast(value, tensors.at(name).dtype());
    return verdict(tensors);
  }

 private:
  ScratchFolder scratch_;
};

TEST_CASE("the replay accepts every tensor of each linear format, and any subset of them") {
  const Layout layout{.tp = 3, .dp = 2, .sequence_parallel = true};
  for (const LinearFormat format : linear_formats) {
    for (int turn = static_cast<int>(format);
         const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      INFO(to_string(format), " in ", to_string(dtype));
      const FormatBench bench(++turn % 2 == 0 ? "llama" : "gpt2",
                              {.dtype = dtype, .loss_scale = 256, .linear_format = format}, layout);
      CHECK(compare(bench.folder(), bench.folder(), {.require_all = true}).failures.empty());
      Tensors some = bench.dense();
      std::erase_if(some, [i = 0](const auto&) mutable { return ++i % 3 != 0; });
      CHECK(bench.verdict(some) == "pass");
    }
  }
}

TEST_CASE("the replay leaves a mixture's router and experts as they are") {
  const ScratchFolder scratch;
  const Job job =
      job_of("tiny-moe", {.linear_format = LinearFormat::mxfp4}, {.batch = 2, .seq = 9});
  REQUIRE(
      write_golden(job, {.cp = 2, .ep = 2}, select_names(job), {scratch / "golden", "tiny-moe", 1})
          .has_value());
  CHECK(compare(scratch / "golden", scratch / "golden", {.require_all = true}).failures.empty());
}

TEST_CASE("operands that are dumped with more digits are first rounded to the run's dtype") {
  const FormatBench bench(
      "llama", {.dtype = DType::bf16, .loss_scale = 256, .linear_format = LinearFormat::mxfp4});
  Tensors tensors = bench.dense();
  for (auto& [name, x] : tensors) {
    const bool is_activation = name.find("put") != std::string::npos && x.ndim() == 3;
    // Less than half a unit in the last place, but enough to break a tie.
    if (is_activation) x = cast(x, DType::f32) * (1 + 0x1p-14);
  }
  CHECK(bench.verdict(tensors) == "pass");
}

TEST_CASE("a product may be off by far less than its operands' rounding, and fail") {
  const std::string layer = "model.layers.0.mlp.down_proj";
  for (const LinearFormat format : linear_formats) {
    CAPTURE(to_string(format));
    const FormatBench bench("llama", {.linear_format = format});
    for (const char* suffix : {".output", ".input.grad", ".weight.grad"}) {
      const std::string name = layer + suffix;
      CHECK(bench.verdict_with(name, bench.dense().at(name) * 1.0001) == name + ": scaled");
    }
  }
}

TEST_CASE("the usual mistakes of a linear format are named") {
  const std::string layer = "model.layers.0.mlp.down_proj";
  const FormatBench bench("llama", {.linear_format = LinearFormat::nvfp4},
                          {.tp = 2, .cp = 2, .cp_order = ContextOrder::contiguous});
  const Tensors dense = bench.dense();
  const auto nvfp4 = [](const Tensor& x) {
    const BlockQuantized q = block_quantize(x, BlockFormat::nvfp4);
    return q.values * q.tensor_scale;
  };
  using Quantize = std::function<Tensor(const Tensor&)>;
  const auto cause_with = [&](const Quantize& quantize, std::int64_t parts = 2) {
    std::vector<Tensor> rows;
    for (const Tensor& part : split(reshape(dense.at(layer + ".input"), {80, 72}), 0,
                                    balanced_sizes(80, static_cast<int>(parts))))
      rows.push_back(quantize(part));
    const Tensor y = matmul(concatenate(rows, 0), transpose(quantize(dense.at(layer + ".weight"))));
    const std::string verdict = bench.verdict_with(layer + ".output", reshape(y, {2, 40, 48}));
    return verdict.starts_with(layer + ".output: ") ? verdict.substr(layer.size() + 9) : verdict;
  };
  CHECK(cause_with(nvfp4) == "pass");
  CHECK(cause_with(nvfp4, 1) == "scale-rule");
  CHECK(cause_with([](const Tensor& x) { return x; }) == "not-quantized");
  CHECK(cause_with([&](const Tensor& x) { return transpose(nvfp4(transpose(x))); }) ==
        "block-axis");
  CHECK(cause_with([&](const Tensor& x) {
          return concatenate({nvfp4(slice(x, 1, {0, 36})), nvfp4(slice(x, 1, {36, 72}))}, 1);
        }) == "local-statistic");
  CHECK(cause_with(nvfp4, 4) == "local-statistic");
}

}  // namespace
}  // namespace goldshard::test
