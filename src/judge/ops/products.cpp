// Sums of many terms, each exact and then rounded once, and the quantized forms.

#include <algorithm>
#include <array>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/nn/quantize.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/text.hpp"
#include "judge/ops/tiles.hpp"
#include "judge/statistics/narrow.hpp"

namespace goldshard {
namespace {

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

// A b without batch axes serves all of a's, which then count as rows.
Tensor as_rows_for(const Tensor& b, const Tensor& x) {
  return b.ndim() > 2 ? x : reshape(x, {numel(without_axis(x.shape(), -1)), x.size(-1)});
}

// The three products of a call and the bias's gradient, each as `compute(name, x, y)` gives x y.
template <class Result, class Compute>
std::map<std::string, Result> each_product(const OpCall& call, Compute compute) {
  const Tensor& b = call["b"];
  const Tensor a = as_rows_for(b, call["a"]);
  std::map<std::string, Result> results;
  if (call.wants("out"))
    results.emplace("out",
                    reshape(compute("out", a, b), with_size(call["a"].shape(), -1, b.size(-1))));
  if (!call.has(upstream_name)) return results;
  const Tensor dy = as_rows_for(b, call[upstream_name]);
  if (call.wants("a.grad"))
    results.emplace("a.grad", reshape(compute("a", dy, transpose(b)), call["a"].shape()));
  if (call.wants("b.grad")) results.emplace("b.grad", compute("b", transpose(a), dy));
  if (!call.has("bias") || !call.wants("bias.grad")) return results;
  const Tensor rows = as_rows_for(call["bias"], dy);
  results.emplace("bias.grad", reshape(compute("bias", ones({1, rows.size(0)}, dy.dtype()), rows),
                                       call["bias"].shape()));
  return results;
}

NamedTensors run_matmul(const OpCall& call, const Group& world) {
  return each_product<Tensor>(call, [&](const std::string& name, const Tensor& x, const Tensor& y) {
    Sum total = Sum::matmul(own_share(x, -1, world), own_share(y, -2, world)).partial_over(world);
    if (name != "out") return total.round(call[name].dtype());
    if (call.has("bias")) total += Sum(broadcast_to(call["bias"], total.shape()));
    return total.round(call.dtype);
  });
}

// A stored product lies on the dtype's grid, so how the sum rounds depends on the bias alone, and a
// whole column rounds alike.
Bounded with_bias(const Bounded& total, const OpCall& call) {
  const bounds::Rounding by = bounds::storing(call.dtype);
  const auto columns = static_cast<double>(call.columns.value_or(total.shape().back()));
  return (stored(total, call.dtype) + call.operand("bias")).carried([=](bounds::Number n) {
    const double stddev = by.error_stddev(n.value);
    n.in_all = std::min(n.in_all + stddev * stddev / columns, n.variance);
    return n;
  });
}

// `weight` is the transpose of the call's b, if that has errors.
Results product(const OpCall& call, const std::optional<Bounded>& weight) {
  constexpr std::int64_t terms_at_once = 1024;  // So that long operands are not held in f64.
  return each_product<Bounded>(call, [&](const std::string& name, const Tensor& x,
                                         const Tensor& y) {
    if (name == "bias") return sum(Bounded(y), 0);
    const auto right = [&](Range k) {
      if (!weight || name == "b") return Factor(slice(y, -2, k));
      return Factor(slice(*weight, name == "out" ? 1 : 0, k), name == "out");
    };
    const auto over = [&](Range terms) {
      const std::int64_t blocks = std::max<std::int64_t>(ceil_div(terms.size(), terms_at_once), 1);
      bounds::Product total(with_size(x.shape(), -1, y.size(-1)), blocks, call.placement.sums);
      for (std::int64_t first = terms.begin; first < terms.end;) {
        const Range k{first, std::min(first + ceil_div(terms.size(), blocks), terms.end)};
        total.add(Factor(slice(x, -1, k)), right(k));
        first = k.end;
      }
      return total.result();
    };
    Bounded total = name == "out" ? split_sum(call, x.size(-1), over) : over({0, x.size(-1)});
    // --ranks also stands for a GEMM's own split, whose cuts nobody knows.
    const DType dtype = name == "out" ? call.dtype : call[upstream_name].dtype();
    if (call.ranks > 1) total = with_cuts(total, cast(x, DType::f64), cast(y, DType::f64), dtype);
    return name == "out" && call.has("bias") ? with_bias(total, call) : total;
  });
}

// Each result is cut into rows and columns, and its sums stay whole. Each tile prepares its
// operands anew, so it is larger than others.
std::vector<Tiling> matmul_tilings(const OpCall& call, std::int64_t) {
  constexpr std::int64_t side = 256;
  constexpr std::int64_t most_prepared = 1 << 23;  // Elements of an operand.
  if (call["a"].numel() == 0 || call["b"].numel() == 0) return {};
  const bool is_batched = call["b"].ndim() > 2;
  const Shape leading = without_axis(call["a"].shape(), -1);
  const Shape batches = without_axis(leading, -1);
  OpCall flat = call;
  flat.columns = call["b"].size(-1);
  for (auto& [name, x] : flat.inputs) {
    if (name != "bias")
      x = reshape(x, is_batched ? Shape{-1, x.size(-2), x.size(-1)} : Shape{-1, x.size(-1)});
  }
  // The letters of each input's axes. B is that of batches.
  const std::map<std::string, std::string> letters{
      {"a", "BMK"}, {"b", "BKN"}, {"bias", "N"}, {upstream_name, "BMN"}};
  const auto narrowed = [letters](OpCall part, char letter, const Rows& range) {
    for (auto& [name, x] : part.inputs) {
      const std::string& own = letters.at(name);
      if (const std::size_t place = own.find(letter); place != std::string::npos)
        x = rows_of(x, x.ndim() + static_cast<int>(place) - static_cast<int>(own.size()), range);
    }
    return part;
  };
  std::vector<Tiling> all;
  // A result has the axes of `like`.
  const auto add = [&](const std::string& name, const std::string& like, const Shape& rows,
                       std::int64_t width) {
    if (!call.wants(name) || (name != "out" && !call.has(upstream_name))) return;
    flat.wanted = {name};
    const auto calls = [=, own = letters.at(like)](const Rows& range) {
      if (is_batched) return std::vector{narrowed(flat, 'B', range)};
      const OpCall strip = narrowed(flat, own[1], range);
      // Few rows get more columns, since the values of a small tile would seem to round alike.
      const std::int64_t height = strip[name == "b.grad" ? "b" : "a"].size(0);
      const std::int64_t depth =
          name == "a.grad" ? strip["b"].size(1) : strip["a"].numel() / height;
      const std::int64_t step =
          std::max(side, std::min(side * side / height, most_prepared / depth));
      std::vector<OpCall> parts;
      for (std::int64_t first = 0; first < width; first += step)
        parts.push_back(narrowed(strip, own[2], {{first, std::min(first + step, width)}}));
      return parts;
    };
    all.push_back({is_batched ? batches : rows,
                   is_batched ? ceil_div(side * side, rows.back() * width) : side, calls});
  };
  add("out", upstream_name, leading, call["b"].size(-1));
  add("b.grad", "b", {call["b"].size(-2)}, call["b"].size(-1));
  add("a.grad", "a", leading, call["a"].size(-1));
  if (!call.has("bias") || !call.has(upstream_name) || !call.wants("bias.grad")) return all;
  flat.wanted = {"bias.grad"};
  all.push_back({call["bias"].shape(), std::max(side, most_prepared / numel(leading)),
                 [=](const Rows& range) { return std::vector{narrowed(flat, 'N', range)}; }});
  return all;
}

// A loop over a sum's terms may stop before its last tile, of any usual size.
struct EarlyStop {
  std::int64_t tile;

  [[nodiscard]] std::string claim() const {
    return tile == 1 ? "the last term of each sum is left out"
                     : text("each sum stops before its last tile of up to ", tile, " terms");
  }
  [[nodiscard]] Tensor operator()(const Tensor& x, int axis) const {
    return x.size(axis) <= tile ? x : slice(x, axis, {0, (x.size(axis) - 1) / tile * tile});
  }
};
constexpr std::array<EarlyStop, 9> early_stops{
    {{1}, {2}, {4}, {8}, {16}, {32}, {64}, {128}, {256}}};

Mistakes matmul_mistakes(const OpCall& call, const NamedTensors&) {
  Mistakes all;
  // `multiply` takes the place of each product.
  const auto add = [&](const char* cause, const std::string& claim, auto multiply) {
    const auto one = [=](const OpCall& wide, const std::string& name, const Tensor& x,
                         const Tensor& y) {
      // One rounding, so that a mistake that changes no operand gives the right result.
      Sum total = multiply(x, y);
      if (name == "out" && wide.has("bias"))
        total += Sum(broadcast_to(wide["bias"], total.shape()));
      return total.round(DType::f32);
    };
    all.push_back({cause, claim, [=](const OpCall& wide) {
                     return each_product<Tensor>(wide, std::bind_front(one, wide));
                   }});
  };
  for (const NarrowOperands& narrow : NarrowOperands::likely_for(call.dtype_of("a"))) {
    add(narrow.cause, narrow.claim, [=](const Tensor& x, const Tensor& y) {
      return Sum::matmul(narrow.apply(x), narrow.apply(y));
    });
    all.back().is_telltale = true;
  }
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call.dtype_of("a"))) {
    constexpr std::int64_t most_steps = std::int64_t{1} << 31;  // About ten seconds.
    if (call.placement.dtype && call["a"].numel() * call["b"].size(-1) > most_steps) break;
    add(cause::narrow_accumulator, narrow.claim("the products"),
        [=](const Tensor& x, const Tensor& y) { return Sum(narrow.matmul(x, y)); });
  }
  const auto edited = [&](const char* cause, const char* claim, auto edit) {
    all.push_back(wrong_call(run_matmul, cause, claim, edit));
  };
  if (call.has("bias"))
    edited(cause::missing_bias, "the bias is left out", [](OpCall& c) { c.inputs.erase("bias"); });
  // Both are the plain transpose if b is square.
  edited(cause::permuted,
         "the weight is used transposed: its memory is [N, K], and is read as [K, N]",
         [](OpCall& c) { c.inputs["b"] = reshape(transpose(c["b"]), c["b"].shape()); });
  edited(cause::permuted,
         "the weight is used transposed: its memory is [K, N], and is read as [N, K]",
         [](OpCall& c) { c.inputs["b"] = transpose(reshape(c["b"], transpose(c["b"]).shape())); });
  for (const EarlyStop stop : early_stops) {
    add(cause::lost_terms, stop.claim(),
        [=](const Tensor& x, const Tensor& y) { return Sum::matmul(stop(x, -1), stop(y, -2)); });
    all.back().is_local = true;
  }
  return all;
}

NamedTensors run_sum(const OpCall& call, const Group& world) {
  const Sum share = Sum::over(own_share(call["x"], -1, world), {-1});
  return {{"out", share.partial_over(world).round(call.dtype)}};
}

Results sum_formula(const OpCall& call) {
  const Bounded x = call.operand("x");
  return {{"out", split_sum(call, x.shape().back(), [&](Range terms) {
             return sum(slice(x, -1, terms), -1, call.placement.sums);
           })}};
}

Mistakes sum_mistakes(const OpCall& call, const NamedTensors&) {
  Mistakes all;
  for (const NarrowAccumulator narrow : NarrowAccumulator::likely_for(call.dtype_of("x"))) {
    all.push_back({cause::narrow_accumulator, narrow.claim("the terms"), [=](const OpCall& wide) {
                     return NamedTensors{{"out", narrow.sum(wide["x"])}};
                   }});
  }
  for (const EarlyStop stop : early_stops) {
    all.push_back(wrong_call(run_sum, cause::lost_terms, stop.claim(),
                             [=](OpCall& c) { c.inputs["x"] = stop(c["x"], -1); }));
    all.back().is_local = true;
  }
  return all;
}

NamedTensors run_quantize(const OpCall& call, const Group& world) {
  const QuantizedTensor mine = quantize(own_share(call["w"], 0, world), call.settings.quantization);
  NamedTensors outputs{{"out", mine.codes()}, {"scales", mine.scales()}, {"biases", mine.biases()}};
  for (auto& [name, value] : outputs) value = gather_tensor(value, world, 0);
  return outputs;
}

// A call of quantized_matmul as one of matmul.
OpCall decoded(OpCall call) {
  const Quantization& format = call.settings.quantization;
  const Tensor weight = dequantize({call["w"], call["scales"], call["biases"], format});
  if (weight.size(1) != call["x"].size(1)) {
    refuse("quantized_matmul: at --bits ", format.bits, ", w stands for ", weight.shape(),
           ", which does not fit x ", call["x"].shape());
  }
  call.wanted = {"out", "a.grad"};
  call.inputs["a"] = call["x"];
  call.inputs["b"] = transpose(weight);
  return call;
}

NamedTensors run_quantized_matmul(const OpCall& call, const Group& world) {
  NamedTensors outputs = run_matmul(decoded(call), world);
  if (!call.has(upstream_name)) return outputs;
  return {{"out", outputs.at("out")}, {"x.grad", outputs.at("a.grad")}};
}

// Kernels may decode in the weight's dtype, or apply scale and bias after summing a group's codes.
// Either way the errors are relative to those two terms, which may cancel in the weight.
Results quantized_matmul_formula(const OpCall& call) {
  OpCall plain = decoded(call);
  for (auto& [name, x] : plain.inputs)
    x = name == "a" || name == upstream_name ? call.probed(x) : x;
  const Tensor weight = cast(transpose(plain["b"]), DType::f64);
  const Shape groups{weight.size(0), call["biases"].size(1), call.settings.quantization.group_size};
  const Tensor biases =
      reshape(broadcast_to(unsqueeze(cast(call["biases"], DType::f64), 2), groups), weight.shape());
  const DType dtype = call["scales"].dtype();
  Results results = product(
      plain,
      stored(stored(stored(Bounded(weight - biases), dtype) + Bounded(biases), dtype), dtype));
  if (results.contains("a.grad")) results.emplace("x.grad", results.at("a.grad"));
  return results;
}

}  // namespace

std::vector<Op> product_ops() {
  return {
      {.name = "matmul",
       .summary = "a b + bias as one sum; ranks split K",
       .inputs = {{"a", "..., M, K"},
                  {"b", "(...), K, N"},
                  optional_input("bias", "N"),
                  optional_input(upstream_name, "..., M, N")},
       .options = {"--out-dtype"},
       .run = run_matmul,
       .formula = [](const OpCall& call) { return product(call, std::nullopt); },
       .mistakes = matmul_mistakes,
       .remarks = name_tensor_cores,
       .tilings = matmul_tilings,
       .can_understate = true},
      {"sum",
       "Over the last axis, which ranks split",
       {{"x", "..., N"}},
       {"--out-dtype"},
       run_sum,
       sum_formula,
       sum_mistakes},
      {"quantize",
       "MLX's packed codes as out, with scales and biases",
       {{"w", "N, K"}},
       {"--bits", "--group-size"},
       run_quantize,
       exact},
      {.name = "quantized_matmul",
       .summary = "x times the transpose of the decoded w; ranks split K",
       .inputs = {{"x", "M, K"},
                  {"w", "N, W", OpInput::Kind::integer},
                  {"scales", "N, G"},
                  {"biases", "N, G"},
                  optional_input(upstream_name, "M, N")},
       .options = {"--bits", "--group-size", "--out-dtype"},
       .run = run_quantized_matmul,
       .formula = quantized_matmul_formula,
       .can_understate = true},
      block_quantize_op(),
      scaled_matmul_op(),
      mma_op(),
  };
}

}  // namespace goldshard
