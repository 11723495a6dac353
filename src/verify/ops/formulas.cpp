// The textbook formula of each op. `stored` marks where unfused kernels write to memory.

#include "verify/ops/formulas.hpp"

#include <cmath>
#include <numbers>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"

namespace goldshard::bounds {
namespace {

constexpr double sqrt_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;

// Each rank sums its range of `size` terms, and the rounded parts are added.
template <class Part>
Bounded split_sum(const OpCall& call, std::int64_t size, Part part) {
  if (call.ranks == 1) return part(Range{0, size});
  const std::vector<std::int64_t> sizes = balanced_sizes(size, call.ranks);
  std::vector<Bounded> parts;
  parts.reserve(call.ranks);
  for (int rank = 0; rank < call.ranks; ++rank) {
    parts.push_back(stored(part(range_of(sizes, rank)), call.dtype));
  }
  return add_stored(parts, call.dtype);
}

Results product(const OpCall& call, const Bounded& a, const Bounded& b) {
  Bounded out = split_sum(call, a.value.size(1), [&](Range k) {
    return matmul(a.viewed([=](const Tensor& t) { return slice(t, 1, k); }),
                  b.viewed([=](const Tensor& t) { return slice(t, 0, k); }));
  });
  // --ranks also stands for a GEMM's own split, whose cuts nobody knows.
  const auto cut = [&](Bounded result, const Bounded& x, const Bounded& y, DType dtype) {
    if (call.ranks > 1)
      result.error = result.error + split_error(result.value, x.value, y.value, dtype);
    return result;
  };
  out = cut(out, a, b, call.dtype);
  if (call.has("bias")) out = stored(out, call.dtype) + Bounded(call["bias"]);
  if (!call.has(upstream_name)) return {{"out", out}};
  const Bounded dy(call[upstream_name]);
  const auto gradient = [&](const Bounded& x, const Bounded& y) {
    return cut(matmul(x, y), x, y, call[upstream_name].dtype());
  };
  return {{"out", out},
          {"a.grad", gradient(dy, transpose(b))},
          {"b.grad", gradient(transpose(a), dy)},
          {"bias.grad", sum(dy, 0)}};
}

// Kernels may decode in the weight's dtype, or apply scale and bias after summing a group's codes.
// Either way the errors are relative to those two terms, which may cancel in the weight.
Results quantized_product(const OpCall& call) {
  const Tensor weight = cast(decoded(call)["b"], DType::f64);
  const Tensor groups =
      arange(weight.size(0)) / static_cast<double>(call.settings.quantization.group_size);
  const Tensor biases = cast(take(goldshard::transpose(call["biases"]), 0, groups), DType::f64);
  const DType dtype = call["scales"].dtype();
  Results results = product(
      call, Bounded(call["x"]),
      stored(stored(stored(Bounded(weight - biases), dtype) + Bounded(biases), dtype), dtype));
  if (results.contains("a.grad")) results.emplace("x.grad", results.at("a.grad"));
  return results;
}

Results last_axis_sum(const OpCall& call) {
  const Tensor& x = call["x"];
  return {{"out", split_sum(call, x.size(-1),
                            [&](Range n) { return sum(Bounded(slice(x, -1, n)), -1); })}};
}

Results reduction(const OpCall& call) {
  const ReduceOp op = call.settings.reduce;
  if (op == ReduceOp::min || op == ReduceOp::max || !is_float(call["x"].dtype())) return {};
  const DType dtype = call["x"].dtype();
  std::vector<Bounded> rows;
  for (const Tensor& row : split(call["x"], 0, std::vector<std::int64_t>(call.ranks, 1))) {
    const Bounded x(row);
    rows.push_back(op == ReduceOp::avg ? stored(x / call.ranks, call.dtype) : x);
  }
  if (op != ReduceOp::prod) return {{"out", add_stored(rows, call.dtype)}};
  Bounded total = 1.0;
  for (const Bounded& row : rows) total = stored(total * row, dtype);
  return {{"out", total}};
}

template <Bounded (*function)(const Bounded&)>
Results elementary(const OpCall& call) {
  return {{"out", function(Bounded(call["x"]))}};
}

Results with_slope(const OpCall& call, const Bounded& out, const Bounded& slope) {
  if (!call.has(upstream_name)) return {{"out", out}};
  return {{"out", out}, {"x.grad", Bounded(call[upstream_name]) * slope}};
}

Results sigmoid(const OpCall& call) {
  const Bounded s = 1 / (1 + exp(-Bounded(call["x"])));
  const Bounded kept = stored(s, call.dtype);
  return with_slope(call, s, stored(kept * stored(1 - kept, call.dtype), call.dtype));
}

Results silu(const OpCall& call) {
  const Bounded x(call["x"]);
  const Bounded s = 1 / (1 + exp(-x));
  return with_slope(call, x * s, s * (1 + x * (1 - s)));
}

Results gelu(const OpCall& call) {
  const Bounded x(call["x"]);
  const Bounded cdf = 0.5 * (1 + erf(x * (std::numbers::sqrt2 / 2)));
  return with_slope(call, x * cdf, cdf + x * (sqrt_two_over_pi / 2 * exp(-0.5 * (x * x))));
}

Results gelu_tanh(const OpCall& call) {
  constexpr double cubic = 0.044715;
  const Bounded x(call["x"]);
  const Bounded t = tanh(sqrt_two_over_pi * (x + cubic * (x * x * x)));
  const Bounded inner_slope = sqrt_two_over_pi * (1 + 3 * cubic * (x * x));
  return with_slope(call, 0.5 * x * (1 + t), 0.5 * ((1 + t) + x * (1 - t * t) * inner_slope));
}

// Any shift gives the same softmax, so the maximum's own error does not count.
Bounded shifted(const Bounded& x) {
  return x - Bounded(unsqueeze(max(x.value, -1), -1));
}

Bounded probabilities(const Bounded& x) {
  return softmax_of_shifted(shifted(x));
}

Results softmax(const OpCall& call) {
  const Bounded p = probabilities(Bounded(call["x"]));
  if (!call.has(upstream_name)) return {{"out", p}};
  const Bounded kept = stored(p, call.dtype);
  const Bounded weighted = stored(kept * Bounded(call[upstream_name]), call.dtype);
  return {{"out", p}, {"x.grad", weighted - kept * row_sum(weighted)}};
}

Bounded sum_of_rows(const Bounded& x) {
  const Shape& shape = x.value.shape();
  return sum(reshape(x, {numel(without_axis(shape, -1)), shape.back()}), 0);
}

enum class Centering { none, mean };

Results normalization(const OpCall& call, Centering centering, double default_eps) {
  const double eps = call.settings.eps.value_or(default_eps);
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const auto center = [&](const Bounded& x) {
    return centering == Centering::mean ? row_mean(x) : Bounded(0.0);
  };
  const Bounded x(call["x"]);
  const Bounded w = call.has("weight") ? Bounded(call["weight"]) : 1.0;
  const Bounded mean = center(x);
  const Bounded centered = x - mean;
  const Bounded r = inverse_root(row_mean(centered * centered) + eps, eps);
  Bounded out = keep(centered * r) * w;
  if (call.has("bias")) out = keep(out) + Bounded(call["bias"]);
  if (!call.has(upstream_name)) return {{"out", out}};

  const Bounded dy(call[upstream_name]);
  const Bounded h = keep((x - keep(mean)) * keep(r));
  const Bounded g = keep(dy * w);
  return {{"out", out},
          {"x.grad", keep(r) * (g - center(g) - h * row_mean(g * h))},
          {"weight.grad", sum_of_rows(keep(dy * h))},
          {"bias.grad", sum_of_rows(dy)}};
}

Results rotary(const OpCall& call) {
  const auto keep = [&](const Bounded& x) { return stored(x, call.dtype); };
  const std::int64_t length = call["x"].size(1);
  const std::int64_t half = call["x"].size(3) / 2;
  const Bounded pairs(concatenate({arange(half), arange(half)}, 0));
  const Bounded frequencies =
      exp(-(pairs / static_cast<double>(half)) * std::log(call.settings.theta));
  const Range positions{call.settings.position, call.settings.position + length};
  const Bounded angles = reshape(Bounded(arange(positions)), {length, 1, 1}) * frequencies;
  const Bounded cosines = keep(cos(angles));
  const Bounded sines = keep(sin(angles));
  const auto turn = [&](const Tensor& x, const Bounded& sine) {
    const std::vector<Tensor> halves = split(x, 3, {half, half});
    return keep(Bounded(x) * cosines) +
           keep(Bounded(concatenate({-halves[1], halves[0]}, 3)) * sine);
  };
  if (!call.has(upstream_name)) return {{"out", turn(call["x"], sines)}};
  return {{"out", turn(call["x"], sines)}, {"x.grad", turn(call[upstream_name], -sines)}};
}

// Inside, tensors are [B, H, T or S, D].
Results attention(const OpCall& call) {
  const auto keep = [&](const Bounded& x) { return stored(x, call["q"].dtype()); };
  const Shape& shape = call["k"].shape();
  const std::int64_t queries = call["q"].size(1);
  const std::int64_t heads = call["q"].size(2);
  if (call["q"].numel() == 0) return {};
  const Tensor owners =
      arange(heads) / static_cast<double>(heads / shape[2]);  // NOLINT(*-division)
  const Bounded q = transpose(Bounded(call["q"]), 1, 2);
  const Bounded k = transpose(Bounded(take(call["k"], 2, owners)), 1, 2);
  const Bounded v = transpose(Bounded(take(call["v"], 2, owners)), 1, 2);
  const double scale = call.settings.scale.value_or(1 / std::sqrt(static_cast<double>(shape[3])));
  const Tensor visible =
      call.settings.causal
          ? less_equal(arange(shape[1]), unsqueeze(arange({shape[1] - queries, shape[1]}), 1))
          : ones({queries, shape[1]}, DType::boolean);
  const Bounded products = matmul(q, transpose(k));
  const Bounded scores = keep(keep(products) * scale);
  Bounded p = keep(probabilities(select(visible, scores, -HUGE_VAL)));
  const Bounded out = matmul(p, v);
  if (!call.has(upstream_name)) return {{"out", transpose(out, 1, 2)}};

  // Fused kernels compute the scores again, but divide by the forward pass's sum.
  const Bounded again = products * scale;
  p = p * exp(again - again);  // NOLINT(misc-redundant-expression)
  const Bounded dy = transpose(Bounded(call[upstream_name]), 1, 2);
  const Bounded dp = keep(matmul(dy, transpose(v)));
  const Bounded weighted = keep(p * dp);
  // Fused kernels get the sum of p · dp from the stored result, as the sum of dy · out.
  const Bounded eager = row_sum(weighted);
  const Bounded shift{eager.value, maximum(eager.error, row_sum(dy * keep(out)).error)};
  const Bounded ds = keep(keep(weighted - p * shift) * scale);
  const auto by_owner = [&](const Bounded& x) {
    const Shape grouped{shape[0], shape[1], shape[2], heads / shape[2], shape[3]};
    return sum(reshape(transpose(keep(x), 1, 2), grouped), 3);
  };
  return {{"out", transpose(out, 1, 2)},
          {"q.grad", transpose(matmul(ds, k), 1, 2)},
          {"k.grad", by_owner(matmul(transpose(ds), q))},
          {"v.grad", by_owner(matmul(transpose(p), dy))}};
}

Results cross_entropy(const OpCall& call) {
  const std::int64_t classes = call["logits"].size(-1);
  const double smoothing = call.settings.label_smoothing;
  const Tensor labels = unsqueeze(cast(call["labels"], DType::i64), -1);
  const Tensor valid = greater_equal(labels, 0);
  const Tensor is_label = equal(arange(classes), labels);
  const Bounded x(call["logits"]);
  // Kernels often subtract the logit from the whole log-sum-exp, its shift included.
  const Bounded surprise =
      Bounded(unsqueeze(max(x.value, -1), -1)) + log(row_sum(exp(shifted(x)))) - x;
  const Bounded at_label = select(is_label, surprise, 0.0).viewed([](const Tensor& t) {
    return unsqueeze(goldshard::sum(t, -1), -1);
  });
  const Bounded loss =
      smoothing == 0 ? at_label : (1 - smoothing) * at_label + smoothing * row_mean(surprise);
  if (!call.has(upstream_name)) return {{"out", select(valid, loss, 0.0)}};

  const double spread = smoothing / static_cast<double>(classes);
  const Bounded target = select(is_label, Bounded(1 - smoothing + spread), spread);
  const Bounded dy(unsqueeze(call[upstream_name], -1));
  // The backward of an unfused log-softmax adds up the targets, though they come to 1.
  const Bounded p = smoothing == 0 ? exp(-surprise) : exp(-surprise) * row_sum(target);
  return {{"out", select(valid, loss, 0.0)},
          {"logits.grad", select(valid, (p - target) * dy, 0.0)}};
}

// Kernels may take 1 - β and its powers in f32, which loses digits.
Results adamw(const OpCall& call) {
  const AdamW rule = call.settings.adamw_rule();
  const auto moment = [&](const char* name) { return call.has(name) ? Bounded(call[name]) : 0.0; };
  const auto correction = [step = static_cast<double>(call.settings.step)](double beta) {
    const Tensor power = full({}, std::pow(beta, step), DType::f64);
    return 1 - Bounded(power, power * ((step + 1) * 0x1p-24));
  };
  const Bounded g(call["grad"]);
  const Bounded m = rule.beta1 * moment("exp_avg") + (1 - Bounded(rule.beta1)) * g;
  const Bounded v = rule.beta2 * moment("exp_avg_sq") + (1 - Bounded(rule.beta2)) * g * g;
  const Bounded direction =
      m / correction(rule.beta1) / (sqrt(v / correction(rule.beta2)) + rule.eps);
  const Bounded decayed = Bounded(call["weight"]) * (1 - rule.lr * rule.weight_decay);
  return {{"out", stored(decayed, call.dtype) - rule.lr * direction},
          {"exp_avg", m},
          {"exp_avg_sq", v}};
}

Results exact(const OpCall& /*call*/) {
  return {};
}

}  // namespace

Results evaluate(const Op& op, const OpCall& call) {
  const std::map<std::string, Results (*)(const OpCall&)> formulas{
      {"matmul", [](const OpCall& c) { return product(c, Bounded(c["a"]), Bounded(c["b"])); }},
      {"quantized_matmul", quantized_product},
      {"sum", last_axis_sum},
      {"exp", elementary<exp>},
      {"log", elementary<log>},
      {"tanh", elementary<tanh>},
      {"erf", elementary<erf>},
      {"sin", elementary<sin>},
      {"cos", elementary<cos>},
      {"sqrt", elementary<sqrt>},
      {"all_reduce", reduction},
      {"reduce", reduction},
      {"reduce_scatter", reduction},
      {"sigmoid", sigmoid},
      {"silu", silu},
      {"gelu", gelu},
      {"gelu_tanh", gelu_tanh},
      {"softmax", softmax},
      {"layer_norm",
       [](const OpCall& c) { return normalization(c, Centering::mean, layer_norm_eps); }},
      {"rms_norm", [](const OpCall& c) { return normalization(c, Centering::none, rms_norm_eps); }},
      {"rotary", rotary},
      {"attention", attention},
      {"cross_entropy", cross_entropy},
      {"adamw", adamw},
      {"cast", exact},
      {"quantize", exact},
      {"relu", exact},
      {"all_gather", exact},
      {"gather", exact},
      {"broadcast", exact},
      {"scatter", exact},
      {"all_to_all", exact}};
  const auto found = formulas.find(op.name);
  if (found == formulas.end()) throw Error(op.name + " has no formula, and is not declared exact");
  return found->second(call);
}

}  // namespace goldshard::bounds
