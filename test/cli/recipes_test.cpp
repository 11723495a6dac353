// Dumps as ordinary training loops leave them. Each rank's, or micro-batch's, comes from a dense
// run on its own rows, as under DDP.

#include "cli/golden_run.hpp"
#include "support/plain_kernels.hpp"

namespace goldshard::test {
namespace {

const std::string model = "--model fixtures/dumps/llama.json";

bool is_parameter(const std::string& name) {
  return name.find(".weight") != std::string::npos || name.find(".bias") != std::string::npos;
}

bool has_note(const nlohmann::json& result, const std::string& words) {
  return result.at("notes").dump().find(words) != std::string::npos;
}

// Two ranks with two rows each.
class Loop {
 public:
  Loop(const std::vector<double>& lengths, int micro_batches, const std::string& options)
      : ids_(random_integers({4, 9}, 19, {})),
        labels_(select(less(arange(9), Tensor({4, 1}, lengths, DType::i64)), ids_, -100)),
        golden_(model + " --dp 2 " + options, batch({0, 4})) {
    const std::int64_t rows = 2 / micro_batches;
    for (std::int64_t first = 0; first < 4; first += rows) {
      for (const auto& [name, x] : GoldenRun(model, batch({first, first + rows})).read())
        add(ranks_[first / 2], name,
            name.ends_with(".grad") || name == "loss" ? x / micro_batches : x);
    }
  }

  // With each rank's parameter gradients as `own` times its own, plus `other` times the other's.
  [[nodiscard]] nlohmann::json judged(double own = 0.5, double other = 0.5,
                                      bool has_loss = true) const {
    std::vector<Tensors> dump = ranks_;
    for (const int rank : {0, 1}) {
      if (!has_loss) dump[rank].erase("loss");
      for (auto& [name, x] : dump[rank]) {
        if (is_parameter(name)) x = own * x + other * ranks_[1 - rank].at(name);
      }
    }
    return run_program(golden_.compare_ranks(dump) + Arguments{"--json"}).json();
  }

 private:
  static void add(Tensors& rank, const std::string& name, const Tensor& x) {
    if (name == "grad_norm" || (is_parameter(name) && !name.ends_with(".grad"))) return;
    const auto [entry, is_new] = rank.try_emplace(name, x);
    if (is_new) return;
    Tensor& all = entry->second;
    all = is_parameter(name) || name == "loss" ? all + x : concatenate({all, x}, 0);
  }

  [[nodiscard]] Tensors batch(Range rows) const {
    return {{"input_ids", slice(ids_, 0, rows)}, {"labels", slice(labels_, 0, rows)}};
  }

  Tensor ids_;
  Tensor labels_;
  GoldenRun golden_;
  std::vector<Tensors> ranks_{2};
};

void check_first(const nlohmann::json& result, const char* tensor, const char* cause) {
  REQUIRE(result.contains("first"));
  CHECK(result.at("first").at("tensor") == tensor);
  CHECK(result.at("first").at("cause") == cause);
}

TEST_CASE("each rank may take its own mean, but must average the parameters' gradients") {
  for (const auto& [count, options] : {std::pair{1, ""}, {2, ""}, {2, "--micro-batches 2"}}) {
    const Loop loop({9, 9, 9, 9}, count, options);
    const auto result = loop.judged();
    CHECK(result.at("verdict") == "pass");
    CHECK(has_note(result, "read as those of each rank's own mean"));
    CHECK(has_note(result, "each rank's own mean: loss"));
    check_first(loop.judged(1, 1), "lm_head.weight.grad", "scaled");
    check_first(loop.judged(1, 0), "lm_head.weight.grad", "missing-reduce");
  }
}

TEST_CASE("a mean of means over unequal counts fails by name") {
  check_first(Loop({9, 8, 5, 4}, 1, "").judged(), "lm_head.weight.grad", "mean-of-means");
  CHECK(Loop({9, 4, 5, 8}, 1, "").judged().at("verdict") == "pass");
  for (const char* options : {"", "--micro-batches 2"}) {
    const Loop loop({9, 4, 5, 8}, 2, options);
    check_first(loop.judged(), "loss", "mean-of-means");
    check_first(loop.judged(0.5, 0.5, false), "lm_head.weight.grad", "mean-of-means");
  }
}

TEST_CASE("an f32 golden folder tells a dump with fewer digits from a bug") {
  const GoldenRun golden(model);
  const auto judged = [&](const Tensors& dump) { return run_json(golden.compare(dump), 1); };
  for (const auto& [dtype, words] :
       {std::pair{"bf16", "errors of bf16"}, {"f16", "errors of TF32"}}) {
    Tensors dump = GoldenRun(model + " --dtype " + dtype).read();
    for (auto& [name, x] : dump) x = is_float(x.dtype()) ? wide(x) : x;
    CHECK(has_note(judged(dump), words));
  }
  Tensors dump = golden.read();
  const Tensors narrow{{"logits", cast(dump.at("logits"), DType::bf16)}};
  CHECK(has_note(run_json(golden.compare(narrow)), "the dump holds bf16"));
  CHECK(!has_note(run_json(golden.compare(dump)), "The golden folder is f32"));
  dump.at("logits") = dump.at("logits") + 1e-4 * noise(dump.at("logits").shape(), "error");
  CHECK(!has_note(judged(dump), "errors of"));
}

TEST_CASE("in f16, a second moment that is kept in f32 is judged finely") {
  const GoldenRun golden(model + " --dtype f16 --batch 2 --seq 8");
  const std::string name = "model.norm.weight.exp_avg_sq";
  CHECK(golden.cause(name, golden.read().at(name) * 1.05) != "pass");
}

TEST_CASE("compare's resolution is the least factor that fails, and its coverage a share") {
  const GoldenRun golden("--model fixtures/dumps/gpt2.json --dtype bf16 --batch 2 --seq 6");
  const Tensors right = golden.read();
  const auto whole = run_json(golden.compare(right));
  CHECK(whole.at("coverage") == 1);
  for (const auto& entry : whole.at("tensors")) {
    const std::string name = entry.at("tensor");
    if (name.find("h.0.attn.c_proj") == std::string::npos || !name.ends_with(".grad")) continue;
    const double resolution = entry.at("resolution");
    const auto fails = [&](double share) {
      Tensors dump = right;
      dump.at(name) = wide(dump.at(name)) * (1 + share);
      const auto result = run_program(golden.compare(dump) + words("--json")).json();
      return result.contains("first") && result.at("first").at("tensor") == name;
    };
    INFO(name, " at ", resolution);
    CHECK_FALSE(fails(resolution / 2));
    CHECK(fails(resolution * 1.5));
  }
  const Arguments one = golden.compare({{"logits", right.at("logits")}});
  CHECK(run_json(one).at("coverage") == 1.0 / static_cast<double>(whole.at("tensors").size()));
  CHECK(run_program(one).out.find("rounding. The resolution is ") != std::string::npos);
}

TEST_CASE("compare says so where a gradient is nothing but rounding") {
  // Softmax ignores what a key's bias adds to a whole row of scores.
  const GoldenRun golden("--model fixtures/models/smollm3-listed --layers 1 --dtype bf16 --seq 8");
  const auto result = run_json(golden.compare(golden.read()));
  CHECK(result.at("report").dump().find("whose true values are zero") != std::string::npos);
}

}  // namespace
}  // namespace goldshard::test
