// Dumps made by editing a golden folder's own rank files.

#include "compare/compare.hpp"
#include "compare/selection.hpp"

#include <algorithm>

#include <doctest/doctest.h>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/text.hpp"
#include "golden/golden.hpp"
#include "io/safetensors.hpp"
#include "support/checks.hpp"
#include "support/files.hpp"

namespace goldshard {
namespace {

using Tensors = std::map<std::string, Tensor>;
using Edit = std::function<void(Tensors&, int rank, Metadata&)>;

constexpr std::string_view llama = R"({"model_type": "llama", "vocab_size": 37, "hidden_size": 24,
  "intermediate_size": 20, "num_hidden_layers": 2, "num_attention_heads": 6, "mlp_bias": true,
  "num_key_value_heads": 2, "initializer_range": 0.15})";
constexpr std::string_view gpt2 = R"({"model_type": "gpt2", "vocab_size": 37, "n_embd": 24,
  "n_layer": 2, "n_head": 6, "n_positions": 16, "initializer_range": 0.15})";

class Bench {
 public:
  Bench(std::string_view config, const Layout& layout, const Recipe& recipe, std::int64_t steps = 1)
      : ranks_(layout.ranks()) {
    Job job{.model = open_model(scratch_.write("config.json", config), 1), .recipe = recipe};
    job.batches = open_batches({.batch = 4, .seq = 9}, job.model.config, 1);
    REQUIRE(write_golden(job, layout, select_names(job), {folder(), "small", steps}).has_value());
  }

  [[nodiscard]] std::filesystem::path folder() const { return scratch_ / "golden"; }
  [[nodiscard]] Tensor dense(const std::string& name) const {
    return SafetensorsReader(folder() / "dense.safetensors").read(name);
  }

  [[nodiscard]] Comparison edited(const Edit& edit, const CompareOptions& options = {}) const {
    const test::ScratchFolder dump;
    for (int rank = 0; rank < ranks_; ++rank) {
      Tensors tensors = read_safetensors(folder() / rank_file_name(rank));
      Metadata metadata;
      edit(tensors, rank, metadata);
      write_safetensors(dump / rank_file_name(rank), tensors, metadata);
    }
    return compare(folder(), dump.path(), options);
  }

  // "cause on rank", for a dump in which `change` was applied to one tensor.
  [[nodiscard]] std::string diagnosis(const std::string& name,
                                      const std::function<Tensor(Tensor, int rank)>& change,
                                      const CompareOptions& options = {}) const {
    const auto edit = [&](Tensors& tensors, int rank, Metadata&) {
      tensors.at(name) = change(tensors.at(name), rank);
    };
    const Comparison result = edited(edit, options);
    if (result.failures.empty()) return to_string(result.status());
    CHECK(result.failures[0].judgement.name == name);
    return text(result.failures[0].cause, " on ", result.failures[0].judgement.rank);
  }

 private:
  test::ScratchFolder scratch_;
  int ranks_;
};

std::string first_of(const Comparison& result) {
  return !result.failures.empty()
             ? text(result.failures[0].judgement.name, ": ", result.failures[0].cause)
             : to_string(result.status());
}

Edit keeping(const std::function<bool(const std::string&)>& keep) {
  return [=](Tensors& tensors, int, Metadata&) {
    std::erase_if(tensors, [&](const auto& entry) { return !keep(entry.first); });
  };
}

TEST_CASE("the replay, which shares no layer with the models, accepts their every tensor") {
  const Layout layout{.tp = 3, .dp = 2, .pp = 2, .sequence_parallel = true, .micro_batches = 2};
  for (const std::string_view config : {llama, gpt2}) {
    for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
      CAPTURE(to_string(dtype));
      const Bench bench(config, layout, {.dtype = dtype, .dropout = 0.1}, 2);
      for (const bool exact : {false, true}) {
        CHECK(first_of(compare(bench.folder(), bench.folder(),
                               {.exact = exact, .require_all = true})) == "pass");
      }
    }
  }
}

TEST_CASE("ordinary reductions are rounding, and any subset of names passes") {
  const Bench bench(gpt2, {.tp = 4, .dp = 2, .reduction = Reduction::rounded},
                    {.dtype = DType::bf16});
  CHECK(first_of(compare(bench.folder(), bench.folder(), {.exact = true})) == "pass");
  for (const std::size_t one_in : {1, 2, 3, 7, 20}) {
    CAPTURE(one_in);
    const Comparison result = bench.edited(keeping([=](const std::string& name) {
                                             return std::hash<std::string>()(name) % one_in == 0;
                                           }),
                                           {.partial = true});
    CHECK(first_of(result) == "pass");
    CHECK(std::any_of(result.tensors.begin(), result.tensors.end(),
                      [](const Judgement& each) { return each.weak; }) == (one_in > 1));
  }
}

TEST_CASE("any float dtype may hold a dump, but the run's dtype sets the tolerance") {
  const Bench bench(llama, {.tp = 2}, {});
  for (const DType stored : {DType::f64, DType::bf16, DType::f16}) {
    CAPTURE(to_string(stored));
    CHECK(first_of(bench.edited([=](Tensors& tensors, int, Metadata&) {
            for (auto& [name, value] : tensors) value = cast(value, stored);
          })) == "pass");
  }
  CHECK(bench.diagnosis("logits", [](Tensor x, int) { return x * 1.0001; }) == "scaled on 0");
  CHECK_REFUSES(bench.diagnosis("logits", [](Tensor x, int) { return cast(x, DType::f8e4m3); }),
                "f8e4m3");
}

TEST_CASE("a tensor may be global, or have declared ranges with padding") {
  const Bench bench(llama, {.tp = 2}, {});
  const auto padded = [&](const char* second_ranges) {
    return bench.edited([&](Tensors& tensors, int rank, Metadata& metadata) {
      tensors.at("lm_head.weight.grad") = bench.dense("lm_head.weight.grad");
      for (const char* name : {"logits", "logits.grad"}) {
        const Tensor wide = concatenate({bench.dense(name), full({4, 9, 11}, -HUGE_VAL)}, 2);
        tensors.at(name) = split(wide, 2, {24, 24})[rank];
      }
      metadata["logits"] = rank == 0 ? "[null, null, [0, 24]]" : second_ranges;
    });
  };
  CHECK(first_of(padded("[null, [0, 9], [[24, 48]]]")) == "pass");
  CHECK(first_of(padded("[null, null, [24, 37]]")) == "logits: shape");
  test::check_refused([&] { (void)padded("[[24, 48]]"); }, {"rank1", "logits", "each axis"});
  test::check_refused([&] { (void)padded("[null, null, [[0, 12], [0, 12]]]"); }, {"overlap"});
}

TEST_CASE("faults that show in the tensor itself are named") {
  const Bench bench(llama, {.tp = 2, .dp = 2}, {.dtype = DType::bf16});
  const std::string sharded = "model.layers.1.mlp.up_proj.weight.grad";
  const std::string replicated = "model.layers.1.mlp.down_proj.output";
  const auto noise = [](const Tensor& x, int seed) {
    return cast(normal(x.shape(), {.step = seed}), x.dtype());
  };
  using T = const Tensor&;
  CHECK(bench.diagnosis(sharded, [](T x, int) { return x / 2; }) == "scaled on 0");
  CHECK(bench.diagnosis("loss", [](T x, int) { return x * 2; }) == "scaled on 0");
  CHECK(bench.diagnosis("loss", [](T x, int) { return x * 1.37; }) == "unknown on 0");
  CHECK(bench.diagnosis(sharded, [](T x, int) { return transpose(x); }) == "shape on 0");
  CHECK(bench.diagnosis(sharded, [](T x, int rank) { return rank == 3 ? x / 0 : x; }) ==
        "non-finite on 3");
  CHECK(bench.diagnosis(sharded, [](T x, int) { return reshape(transpose(x), x.shape()); }) ==
        "permuted on 0");
  CHECK(bench.diagnosis(sharded, [](T x, int rank) {
    return rank % 2 == 1 ? select(less(arange(24), 20), x, 0) : x;
  }) == "zeroed on 1");
  CHECK(bench.diagnosis(replicated, [&](T x, int rank) {
    return rank % 2 == 0 ? x / 2 + noise(x, 0) / 8 : x / 2 - noise(x, 0) / 8;
  }) == "missing-reduce on 0");
  CHECK(bench.diagnosis(replicated, [&](T x, int rank) {
    return rank == 2 ? x + noise(x, 0) / 16 : x;
  }) == "replicas-differ on 2");
  CHECK(bench.diagnosis(replicated, [&](T x, int) { return x + noise(x, 0) / 16; }) ==
        "unknown on 0");

  const auto one_ulp_or_two = [](T x, int) { return x * (1 + 0x1p-23); };
  CHECK(bench.diagnosis(sharded, one_ulp_or_two) == "pass");
  CHECK(bench.diagnosis(sharded, one_ulp_or_two, {.exact = true}) == "rounding on 0");
}

TEST_CASE("AdamW may hold its betas as f32, as fused kernels do") {
  const Bench bench(gpt2, {}, {});
  const std::string name = "transformer.h.0.mlp.c_fc.bias";  // It starts at 0.
  // In the first step, the error of 1 - beta2 scales the second moment and cancels in the weight.
  const auto with_beta2 = [&](double beta2) {
    return first_of(bench.edited([&](Tensors& tensors, int, Metadata&) {
      Tensor& moment = tensors.at(name + ".exp_avg_sq");
      moment = moment * ((1 - beta2) / (1 - 0.999));
    }));
  };
  CHECK(with_beta2(0.999F) == "pass");
  CHECK(with_beta2(0.9990002) == name + ".exp_avg_sq: scaled");
}

TEST_CASE("a mistake is recognised through layers that were not dumped") {
  const Bench bench(llama, {.tp = 2}, {.dtype = DType::bf16});
  const Comparison result = bench.edited([&](Tensors& tensors, int, Metadata&) {
    const Tensor bias = cast(bench.dense("model.layers.1.mlp.down_proj.bias"), DType::bf16);
    tensors = {{"model.layers.1.output", tensors.at("model.layers.1.output") + bias}};
  });
  CHECK(first_of(result) == "model.layers.1.output: bias-per-rank");
}

}  // namespace
}  // namespace goldshard
