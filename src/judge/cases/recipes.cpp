// Each op's own corners: the options that its suite varies, and the inputs that must fit each
// other. An op whose inputs are all floats of free sizes needs no recipe.

#include "judge/cases/recipes.hpp"

#include <algorithm>
#include <cmath>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/random.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/flags.hpp"
#include "core/text.hpp"

namespace goldshard::cases {
namespace {

Knob usually(const std::string& input) {
  return closed_knob("with_" + input, {"1", "0"});
}

Knob ids_knob(std::string name) {
  return {std::move(name), Knob::Kind::values, {}, {"normal", "repeated", "ends"}};
}

// True in about that share of its places.
Tensor some(const Draft& draft, const std::string& name, const Shape& shape, double share) {
  return less(uniform(shape, {draft.seed, name}), share);
}

// Where each of `groups` groups of the `total` ends.
std::vector<std::int64_t> ends_of(const Draft& draft, std::int64_t groups, std::int64_t total) {
  auto ends = random_integers({groups}, total + 1, {draft.seed, "ends"}).to_vector<std::int64_t>();
  ends.back() = total;
  std::sort(ends.begin(), ends.end());
  return ends;
}

Recipe matmul() {
  return {.knobs = {closed_knob("batched", {"none", "a", "both"})},
          .derived = {"rows"},
          .bind = [](Draft& d) {
            const std::string& batched = d.choice("batched", {"none", "a", "both"});
            d.runs["..."] = batched == "none" ? Shape() : Shape{3};
            d.runs["(...)"] = batched == "both" ? Shape{3} : Shape();
          }};
}

// Places that are -inf. A whole first tile of them makes a careless running maximum give NaN.
Tensor masked_places(const Draft& d, const Shape& shape) {
  const std::string& masked = d.choice("masked", {"none", "some", "start"});
  const std::int64_t end = (shape.back() - 1) * (masked == "some" ? 4 : 3) / 4;
  return logical_and(some(d, "masked", shape,
                          masked == "none"   ? 0
                          : masked == "some" ? 0.5
                                             : 1),
                     less(arange(shape.back()), static_cast<double>(end)));
}

Recipe softmax() {
  return {.knobs = {option_knob("masked", {"none", "some", "start"})}, .finish = [](Draft& d) {
            Tensor& x = d.inputs["x"];
            x = select(masked_places(d, x.shape()), -HUGE_VAL, x);
          }};
}

Recipe rotary() {
  return {
      .knobs = {size_knob("B", 1, 3), size_knob("T", 1, longest_axis), size_knob("H", 1, 9),
                size_knob("D", 2, 256, 2), closed_knob("theta", {"10000", "500000"}),
                closed_knob("position", {"0", "1", "4000", "100000"}),
                closed_knob("pairs", {"halves", "interleaved"})},
      .derived = {"P", "frequencies"},
      .bind = [](Draft& d) { d.sizes["P"] = d.sizes["D"] / 2 - d.seed % 2 * (d.sizes["D"] / 4); },
      .finish =
          [](Draft& d) {
            if (d.has("positions")) {
              d.inputs["positions"] =
                  random_integers({d.sizes["B"], d.sizes["T"]}, 40'000, {d.seed, "positions"});
            }
            if (d.has("frequencies"))
              d.inputs["frequencies"] = rotary_frequencies(2 * d.sizes["P"], 30'000);
          }};
}

void bind_attention(Draft& d) {
  auto& sizes = d.sizes;
  const std::string& keys = d.choice("keys", {"same", "more", "free"});
  if (keys == "more") sizes["S"] = std::max(sizes["S"], sizes["T"]);
  if (keys == "same" || d.has("cu_seqlens")) sizes["S"] = sizes["T"];
  if (d.has("cu_seqlens")) sizes["B"] = 1;
  sizes["H"] = sizes["KV"] * sizes["group"];
  sizes["E"] = d.words["E"] == "D" ? sizes["D"] : parse_integer(d.words["E"], {1, 4096});
  sizes["L"] = 2 + static_cast<std::int64_t>(d.seed % 5);
  if (d.words["mask"] == "none") d.options.erase("window");
}

void finish_attention(Draft& d) {
  if (d.has("cu_seqlens")) {
    std::vector<std::int64_t> starts = ends_of(d, d.sizes["L"], d.sizes["T"]);
    starts[0] = 0;
    d.inputs["cu_seqlens"] = cast(Tensor::from_vector({d.sizes["L"]}, starts), DType::i32);
  }
  if (!d.has("mask")) return;
  // Single keys, the first keys of a row, and whole rows.
  const Shape shape{d.sizes["B"], 1, d.sizes["T"], d.sizes["S"]};
  const double keys = static_cast<double>(d.sizes["S"]);
  const Tensor start = (uniform({shape[0], 1, shape[2], 1}, {d.seed, "start"}) * 2 - 0.875) * keys;
  const Tensor seen =
      logical_and(some(d, "mask", shape, 0.8), less_equal(start, arange(d.sizes["S"], DType::f32)));
  const Tensor added = cast(normal(shape, {d.seed, "added"}), d.inputs["q"].dtype());
  d.inputs["mask"] = d.words["with_mask"] == "float" ? select(seen, added, -HUGE_VAL) : seen;
}

Recipe attention() {
  return {
      {size_knob("B", 1, 3), size_knob("T", 1, longest_axis), size_knob("S", 1, longest_axis),
       size_knob("KV", 1, 3), size_knob("group", 1, 4), size_knob("D", 1, 256),
       option_knob("keys", {"free", "more", "same"}), closed_knob("E", {"D", "8", "72"}),
       closed_knob("mask", {"causal", "none", "top-left"}),
       closed_knob("window", {"off", "1", "7", "64", "200"}), closed_knob("scale", {"off", "0.3"}),
       closed_knob("softcap", {"off", "5", "50"}), closed_knob("layout", {"bthd", "bhtd"}),
       closed_knob("with_mask", {"0", "bool", "float"})},
      {"H", "L"},
      bind_attention,
      finish_attention};
}

Recipe embedding() {
  return {.knobs = {ids_knob("ids")}, .finish = [](Draft& d) {
            d.inputs["ids"] = d.integers("ids", {d.sizes["rows"]}, d.sizes["V"]);
          }};
}

Recipe cross_entropy() {
  return {.knobs = {ids_knob("labels"), option_knob("ignored", {"0", "1"}),
                    option_knob("masked", {"none", "some", "start"}),
                    closed_knob("label_smoothing", {"0", "0.1"})},
          .finish = [](Draft& d) {
            const Tensor labels = d.integers("labels", {d.sizes["rows"]}, d.sizes["V"]);
            d.inputs[upstream_name] = cast(d.inputs[upstream_name], DType::f32);
            Tensor& x = d.inputs["logits"];
            const Tensor is_other = not_equal(unsqueeze(labels, 1), arange(d.sizes["V"]));
            // With smoothing, the loss would be infinite.
            if (parse_decimal(d.words["label_smoothing"]) == 0)
              x = select(logical_and(masked_places(d, x.shape()), is_other), -HUGE_VAL, x);
            const double share = d.choice("ignored", {"0", "1"}) == "1" ? 0.3 : 0;
            d.inputs["labels"] = select(some(d, "ignored", labels.shape(), share), -100, labels);
          }};
}

Recipe adamw() {
  return {.knobs = {usually("exp_avg"), usually("exp_avg_sq"),
                    option_knob("step", {"1", "2", "10", "1000"}),
                    closed_knob("lr", {"0.001", "0.1"}), closed_knob("eps", {"1e-8", "1e-3"}),
                    closed_knob("betas", {"0.9,0.999", "0.8,0.95"}),
                    closed_knob("weight_decay", {"0.01", "0", "0.5"})},
          .finish = [](Draft& d) {
            if (d.has("exp_avg")) d.inputs["exp_avg"] = cast(d.inputs["exp_avg"], DType::f32);
            if (!d.has("exp_avg_sq")) return;
            const Tensor root = cast(d.inputs["exp_avg_sq"], DType::f32);
            d.inputs["exp_avg_sq"] = root * root;
          }};
}

Recipe grouped_matmul() {
  return {.knobs = {size_knob("G", 1, 40),
                    {"offsets", Knob::Kind::values, {}, {"normal", "empty_groups"}}},
          .finish = [](Draft& d) {
            const auto ends =
                Tensor::from_vector({d.sizes["G"]}, ends_of(d, d.sizes["G"], d.sizes["M"]));
            d.inputs["offsets"] = cast(hardened(ends, d.words["offsets"], d.seed), DType::i32);
          }};
}

Recipe experts() {
  return {.knobs = {size_knob("E", 1, 40), size_knob("k", 1, 4), size_knob("D", 1, 4200),
                    size_knob("F", 1, 4200), ids_knob("indices")},
          .derived = {"2F"},
          .bind =
              [](Draft& d) {
                d.sizes["2F"] = 2 * d.sizes["F"];
                d.sizes["k"] = std::min(d.sizes["k"], d.sizes["E"]);
              },
          .finish =
              [](Draft& d) {
                // As a top-k gives them, a token's experts differ.
                const auto count = static_cast<double>(d.sizes["E"]);
                const Tensor ids =
                    d.integers("indices", {d.sizes["N"], 1}, d.sizes["E"]) + arange(d.sizes["k"]);
                d.inputs["indices"] = select(less(ids, count), ids, ids - count);
                d.inputs["gate_up"] = d.inputs["gate_up"] / std::sqrt(d.sizes["D"]);
                d.inputs["down"] = d.inputs["down"] / std::sqrt(d.sizes["F"]);
              }};
}

Recipe quantized(bool is_product) {
  Recipe recipe{{size_knob("G", 1, 70),
                 closed_knob("bits", {"4", "2", "3", "5", "6", "8"}),
                 closed_knob("group_size", {"64", "32", "128"}),
                 {"w", Knob::Kind::values, {}, kinds_of_floats()}},
                {"K", "W", "scales", "biases"},
                [](Draft& d) {
                  d.sizes["K"] = d.sizes["G"] * parse_integer(d.words["group_size"], {1, 128});
                  d.sizes["W"] = d.sizes["K"] * parse_integer(d.words["bits"], {1, 8}) / 32;
                }};
  if (!is_product) return recipe;
  recipe.finish = [](Draft& d) {
    const NamedTensors packed =
        evaluate_op("quantize", {{"w", d.floats("w", {d.sizes["N"], d.sizes["K"]})}},
                    {{"bits", d.words["bits"]}, {"group_size", d.words["group_size"]}});
    for (const auto& [name, x] : packed) d.inputs[name == "out" ? "w" : name] = x;
  };
  return recipe;
}

// Codes of e4m3, with a scale for each tensor.
Recipe scaled_matmul() {
  return {
      .knobs = {closed_knob("with_scale_result", {"0"}), closed_knob("with_tensor_scale_a", {"0"}),
                closed_knob("with_tensor_scale_b", {"0"})},
      .derived = {"L", "C"},
      .bind =
          [](Draft& d) {
            d.sizes["L"] = d.sizes["K"];
            d.sizes["C"] = d.sizes["N"];
          },
      .finish =
          [](Draft& d) {
            for (const std::string name : {"a", "b"}) {
              d.inputs[name] = saturating_cast(d.inputs[name], DType::f8e4m3);
              d.inputs["scale_" + name] = uniform(Shape(), {d.seed, name}) + 0.25;
            }
          }};
}

Recipe collective(const Op& op) {
  Recipe recipe{{size_knob("R", 1, 8)}};
  if (op.inputs[0].shape == "R, N, ...")
    recipe.bind = [](Draft& d) { d.sizes["N"] *= d.sizes["R"]; };
  return recipe;
}

}  // namespace

Recipe recipe_of(const std::string& op) {
  if (op == "matmul") return matmul();
  if (op == "softmax") return softmax();
  if (op == "rotary") return rotary();
  if (op == "attention") return attention();
  if (op == "embedding") return embedding();
  if (op == "cross_entropy") return cross_entropy();
  if (op == "adamw") return adamw();
  if (op == "grouped_matmul") return grouped_matmul();
  if (op == "experts") return experts();
  if (op == "scaled_matmul") return scaled_matmul();
  if (op.starts_with("quantize")) return quantized(op != "quantize");
  if (op == "rms_norm") return {{usually("weight"), closed_knob("eps", {"1e-6", "1e-5", "0.01"})}};
  if (op == "layer_norm")
    return {{usually("weight"), usually("bias"), closed_knob("eps", {"1e-5", "1e-6", "0.01"})}};
  if (op == "cast") return {{closed_knob("out_dtype", {"bf16", "f16", "f8e4m3", "f8e5m2"})}};
  if (op == "block_quantize") {
    return {{size_knob("K", 32, longest_axis, 32), closed_knob("with_amax", {"0"}),
             closed_knob("format", {"mxfp8", "mxfp4", "nvfp4"})}};
  }
  if (op == "mma") {
    return {
        {closed_knob("dtype", {"f16", "bf16"}), closed_knob("hardware", {"h100", "a100", "b200"}),
         closed_knob("batched", {"none", "a", "both"})},
        matmul().derived,
        matmul().bind,
        [](Draft& d) {
          if (d.has("c")) d.inputs["c"] = cast(d.inputs["c"], DType::f32);
        }};
  }
  if (op == "log" || op == "sqrt")
    return {.finish = [](Draft& d) { d.inputs["x"] = d.floats("x", {d.sizes["rows"]}, {0}); }};
  const Op entry = find_op(op);
  return entry.inputs[0].shape.starts_with("R,") ? collective(entry) : Recipe();
}

}  // namespace goldshard::cases
