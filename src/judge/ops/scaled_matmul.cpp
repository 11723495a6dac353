// `scaled_matmul`: a product of codes with scales, exact and rounded once.

#include <algorithm>
#include <cmath>
#include <functional>
#include <utility>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/sum.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/ops/scaled_operand.hpp"
#include "nn/block_steps.hpp"
#include "nn/tensor_core.hpp"

namespace goldshard {
namespace {

// A code times two scales has up to 52 bits, so it is the sum of up to three f32s. Infinities and
// NaNs are all in the first.
std::vector<Tensor> f32_parts(const Tensor& x) {
  std::vector<Tensor> parts{cast(x, DType::f32)};
  Tensor rest = select(is_finite(x), x - cast(parts[0], DType::f64), 0);
  while (any(not_equal(rest, 0))) {
    if (parts.size() == 3)
      refuse("scaled_matmul: a code times its scales lies beyond the range of f32; rescale them");
    rest = rest - cast(parts.emplace_back(cast(rest, DType::f32)), DType::f64);
  }
  return parts;
}

// As in `torch._scaled_mm` on CUDA, it multiplies a result in fp8, and no other.
double result_scale(const OpCall& call) {
  if (!call.has("scale_result")) return 1;
  const Tensor& scale = call["scale_result"];
  if (scale.numel() != 1 || !all(is_finite(scale)))
    refuse("scaled_matmul: scale_result must be one finite number, not ", to_string(scale));
  return is_fp8(call.dtype) ? scale.item() : 1;
}

// The same sum times an f32, as f32s again.
std::vector<Tensor> scaled_parts(const std::vector<Tensor>& parts, double scale) {
  std::vector<Tensor> all;
  for (const Tensor& part : parts) {
    for (Tensor& each : f32_parts(cast(part, DType::f64) * scale)) all.push_back(std::move(each));
  }
  return all;
}

// The hardware's tensor cores, if they keep fewer bits than `matmul` allows for.
const TensorCore* coarse_core(const OpCall& call, const ScaledOperands& operands) {
  if (!call.settings.hardware) return nullptr;
  const DType dtype = is_fp8(operands.a.dtype) ? operands.a.dtype : DType::f8e4m3;
  const TensorCore& core = tensor_core(*call.settings.hardware, dtype, DType::f32);
  return core.result_bits + 1 < precision(DType::f32) ? &core : nullptr;
}

NamedTensors run_scaled_matmul(const OpCall& call, const Group& world) {
  const ScaledOperands operands = scaled_operands(call);
  (void)coarse_core(call, operands);  // Refuses hardware without fp8.
  const double scale = result_scale(call);
  const std::vector<Tensor> left = scaled_parts(f32_parts(operands.a.decoded()), scale);
  const std::vector<Tensor> right = f32_parts(operands.b.decoded());
  Sum total = Sum::zero({left[0].size(0), right[0].size(0)});
  for (std::size_t i = 0; i < left.size(); ++i) {
    for (std::size_t j = 0; j < right.size(); ++j) {
      // An infinity must not meet the zeros among the other's later parts.
      const auto share = [&](const Tensor& part) {
        return own_share(i + j == 0 ? part : select(is_finite(part), part, 0), 1, world);
      };
      total += Sum::matmul(share(left[i]), transpose(share(right[j])));
    }
  }
  total = total.partial_over(world);
  if (call.has("bias")) {
    for (const Tensor& part : scaled_parts({call["bias"]}, scale))
      total += Sum(broadcast_to(part, total.shape()));
  }
  const Tensor out = total.round(call.dtype);
  if (!is_fp8(call.dtype)) return {{"out", out}};
  return {
      {"out", select(is_finite(out), out, saturating_cast(total.round(DType::f32), call.dtype))}};
}

// The errors of such a core in a b. Each product loses up to `unit` times the running total or the
// largest product, towards zero. So those losses lean by half of that for each sign that is not
// balanced, and scatter besides. The total is cut twice for each block, which leans too. It is
// followed through eight pieces of K, and the root of all the terms' squares covers the rest.
Bounded cuts_of(const TensorCore& core, const Tensor& a, const Tensor& b) {
  const double unit = std::ldexp(1.0, -core.aligned_bits);
  const auto signs = [](const Tensor& x) {
    return cast(greater(x, 0), DType::f64) - cast(less(x, 0), DType::f64);
  };
  const Tensor squares = matmul(a * a, b * b);
  Tensor total = zeros(squares.shape(), DType::f64);
  Tensor lean = total;
  Tensor variance = total;
  Tensor worst = total;
  const std::vector<std::int64_t> pieces = balanced_sizes(a.size(1), 8);
  for (int piece = 0; piece < std::ssize(pieces); ++piece) {
    const Tensor x = slice(a, 1, range_of(pieces, piece));
    const Tensor y = slice(b, 0, range_of(pieces, piece));
    const Tensor before = std::exchange(total, total + matmul(x, y));
    const Tensor most = unit * sqrt(maximum(before * before, total * total) + squares);
    const auto count = static_cast<double>(pieces[piece]);
    const double blocks = count / static_cast<double>(core.block) + 1.0 / 8;
    lean = lean + most * (abs(matmul(signs(x), signs(y))) / 2 + blocks);
    variance = variance + most * most * (count / 3);
    worst = worst + most * (count + 2 * blocks);
  }
  const Tensor shared = lean * lean / 9;
  return Bounded({zeros(total.shape(), DType::f64), worst, variance + shared, shared, shared});
}

// Kernels apply the scales to the codes, to parts of the sum or to all of it. The rule for sums
// covers the first two, and two operations the last.
Results scaled_matmul_formula(const OpCall& call) {
  const ScaledOperands operands = scaled_operands(call);
  const Tensor a = call.probed(operands.a.decoded());
  const Tensor b = transpose(operands.b.decoded());
  Bounded total = matmul(Factor(a), Factor(b), call.placement.sums) * 1.0 * 1.0;
  if (const TensorCore* core = coarse_core(call, operands))
    total = with_errors(total, cuts_of(*core, a, b));
  const DType between = is_fp8(call.dtype) ? DType::f32 : call.dtype;  // No kernel adds in fp8.
  if (call.ranks > 1) total = with_cuts(total, a, b, between);
  if (call.has("bias")) total = stored(total, between) + Bounded(call["bias"]);
  const double scale = result_scale(call);
  return {{"out", scale == 1 ? total : total * scale}};
}

// What that GPU gives if it moves its sum into f32 after every `length` products.
Tensor product_on(Hardware gpu, const ScaledOperands& operands, std::int64_t length) {
  const Tensor left = operands.a.factors();
  const Tensor right = transpose(operands.b.factors());
  Tensor total = zeros({left.size(0), right.size(1)}, DType::f64);
  for (std::int64_t k = 0; k < left.size(1); k += length) {
    const Range part{k, std::min(k + length, left.size(1))};
    const Tensor sums =
        tensor_core_product(tensor_core(gpu, operands.a.dtype, DType::f32),
                            cast(slice(operands.a.codes, 1, part), operands.a.dtype),
                            transpose(slice(operands.b.codes, 1, part)), zeros(total.shape()));
    total =
        total + cast(sums, DType::f64) * slice(left, 1, {k, k + 1}) * slice(right, 0, {k, k + 1});
  }
  return total;
}

struct OperandMistake {
  const char* cause;
  std::string claim;
  std::function<void(ScaledOperand&)> make;
};

std::vector<OperandMistake> operand_mistakes(bool is_swizzled) {
  return {
      {cause::scale_inverted, "the scales divide and do not multiply",
       [](ScaledOperand& x) { x.scales = 1 / x.scales; }},
      {cause::scale_inverted, "the tensor's scale divides and does not multiply",
       [](ScaledOperand& x) { x.tensor_scale = 1 / x.tensor_scale; }},
      {cause::scale_twice, "the scales are applied twice",
       [](ScaledOperand& x) { x.scales = x.scales * x.scales; }},
      {cause::scale_twice, "the tensor's scale is applied twice",
       [](ScaledOperand& x) { x.tensor_scale = x.tensor_scale * x.tensor_scale; }},
      {cause::block_axis, "the scales' axes are swapped",
       [](ScaledOperand& x) { x.scales = reshape(transpose(x.scales), x.scales.shape()); }},
      {cause::block_axis, "the scales are read as if stored by columns",
       [](ScaledOperand& x) {
         x.scales = transpose(reshape(x.scales, transpose(x.scales).shape()));
       }},
      {cause::block_axis, "the rows' scales are applied along K",
       [](ScaledOperand& x) {
         if (x.codes.size(0) != x.codes.size(1)) return;
         x.scales = transpose(x.scales);
         std::swap(x.block_rows, x.block_columns);
       }},
      {cause::swapped_nibbles, "the even index is read from the high nibble",
       [](ScaledOperand& x) {
         if (x.dtype == DType::f4e2m1x2 && x.codes.size(1) % 2 == 0)
           x.codes = with_pairs_swapped(x.codes);
       }},
      {cause::swizzled_scales,
       is_swizzled ? "swizzled scales are read as plain ones"
                   : "plain scales are read as --swizzle would",
       [=](ScaledOperand& x) {
         if (!x.scale_bytes) return;
         const Tensor bytes = reshape(*x.scale_bytes, {x.scale_bytes->numel()});
         const Shape shape = x.scales.shape();
         if (is_swizzled)
           x.scales = decode_codes(reshape(slice(bytes, 0, {0, numel(shape)}), shape));
         if (!is_swizzled && swizzle_scales(*x.scale_bytes).numel() == bytes.numel())
           x.scales = decode_codes(unswizzle_scales(bytes, shape));
       }},
  };
}

Mistakes scaled_matmul_mistakes(const OpCall& call, const NamedTensors& kernel) {
  if (kernel.empty()) return {};
  const ScaledOperands right = scaled_operands(call);
  const Tensor bias = call.has("bias") ? cast(call["bias"], DType::f64) : zeros({}, DType::f64);
  const double scale = result_scale(call);
  const auto results = [=, dtype = call.dtype](const Tensor& sum) {
    const double most = is_fp8(dtype) ? largest_finite(dtype) : HUGE_VAL;
    return NamedTensors{{"out", cast(minimum(maximum(sum * scale, -most), most), DType::f32)}};
  };
  const auto product = [](const ScaledOperands& x) {
    return matmul(x.a.decoded(), transpose(x.b.decoded()));
  };
  Mistakes all;
  for (const OperandMistake& mistake : operand_mistakes(call.settings.swizzle)) {
    for (const std::string which : {"a", "b", "a and b"}) {
      ScaledOperands wrong = right;
      if (which != "b") mistake.make(wrong.a);
      if (which != "a") mistake.make(wrong.b);
      all.push_back({mistake.cause, text(mistake.claim, ", for ", which),
                     [=](const OpCall&) { return results(product(wrong) + bias); }, false, true});
    }
  }
  if (scale != 1 && scale != 0) {
    all.push_back(
        {cause::scale_inverted,
         "scale_result divides, as in PyTorch's kernel for the CPU, and does not multiply",
         [=](const OpCall&) { return results((product(right) + bias) / (scale * scale)); }, false,
         true});
  }
  if (call.has("bias"))
    all.push_back({cause::missing_bias, "the bias is left out",
                   [=](const OpCall&) { return results(product(right)); }});

  if (call.settings.hardware || !is_fp8(right.a.dtype) || right.a.scale_bytes ||
      right.b.scale_bytes)
    return all;
  const std::int64_t longest = std::min(right.a.block_columns, right.b.block_columns);
  for (const Hardware gpu : {Hardware::h100, Hardware::ada}) {
    for (const std::int64_t length : {std::int64_t{128}, longest}) {
      all.push_back(
          {cause::narrow_accumulator,
           text("tensor cores add up ", length,
                " products with 13 fraction bits, which --hardware ", to_string(gpu), " allows"),
           [=](const OpCall&) { return results(product_on(gpu, right, length) + bias); }});
    }
  }
  return all;
}

std::vector<std::string> scaled_matmul_remarks(const OpCall& call, const NamedTensors& /*ours*/,
                                               const NamedTensors& /*kernel*/) {
  if (!call.has("scale_result") || is_fp8(call.dtype)) return {};
  return {"As in torch._scaled_mm, scale_result applies only if --out-dtype is f8e4m3 or f8e5m2."};
}

}  // namespace

Op scaled_matmul_op() {
  using enum OpInput::Kind;
  return {.name = "scaled_matmul",
          .summary = "The product of 8- or 4-bit codes with their scales; ranks split K",
          .inputs = {{"a", "M, K", any},
                     {"b", "L, N", any},
                     {"scale_a", "*", any},
                     {"scale_b", "*", any},
                     optional_input("tensor_scale_a", "*"),
                     optional_input("tensor_scale_b", "*"),
                     optional_input("bias", "C"),
                     optional_input("scale_result", "*")},
          .options = {"--out-dtype", "--format", "--swizzle", "--hardware"},
          .run = run_scaled_matmul,
          .formula = scaled_matmul_formula,
          .mistakes = scaled_matmul_mistakes,
          .dtype = DType::f32,
          .remarks = scaled_matmul_remarks,
          .can_understate = true};
}

}  // namespace goldshard
