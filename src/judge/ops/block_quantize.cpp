// `block_quantize`. Its formula and its mistakes give codes and scales as the values that they
// stand for, which is how they are judged.

#include <cmath>

#include <goldshard/comm/collectives.hpp>
#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "judge/ops/op.hpp"
#include "nn/block_steps.hpp"

namespace goldshard {
namespace {

BlockFormat format_of(const OpCall& call) {
  if (!call.settings.format) refuse("block_quantize needs --format mxfp8, mxfp4 or nvfp4");
  return *call.settings.format;
}

// The ranks share out the rows, and agree on the tensor's largest magnitude.
NamedTensors run_block_quantize(const OpCall& call, const Group& world) {
  const BlockFormat format = format_of(call);
  if (call.has("amax") && (format != BlockFormat::nvfp4 || call["amax"].numel() != 1))
    refuse("block_quantize: amax is one number, and only nvfp4 takes it");
  const Shape& shape = call["x"].shape();
  const Tensor x =
      own_share(reshape(call["x"], {numel(without_axis(shape, -1)), shape.back()}), 0, world);
  const Tensor amax = call.has("amax")
                          ? reshape(call["amax"], {})
                          : all_reduce(maximum(max(max(abs(x), 1), 0), 0), world, {ReduceOp::max});
  const BlockQuantized mine = block_quantize(x, format, {call.settings.scale_rule, amax});
  NamedTensors outputs{
      {"out", mine.values * mine.tensor_scale}, {"codes", mine.codes}, {"scales", mine.scales}};
  for (auto& [name, rows] : outputs)
    rows = reshape(gather_tensor(rows, world, 0), with_size(shape, -1, rows.size(1)));
  if (call.settings.swizzle) outputs["scales"] = swizzle_scales(outputs["scales"]);
  if (format == BlockFormat::nvfp4) outputs["tensor_scale"] = mine.tensor_scale;
  return outputs;
}

// The right results in f32, to be taken apart and put together otherwise.
class Blocks {
 public:
  explicit Blocks(OpCall given) : call_(std::move(given)), length_(block_length(format_of(call_))) {
    OpCall plain = call_;
    plain.settings.swizzle = false;
    const NamedTensors right = run_block_quantize(plain, Group());
    stored_scales = right.at("scales");
    scales = decode_codes(stored_scales);
    codes = slice(decode_codes(right.at("codes")), -1, {0, x().size(-1)});
    whole = right.contains("tensor_scale") ? right.at("tensor_scale") : ones({});
  }

  [[nodiscard]] Tensor x() const { return cast(call_["x"], DType::f32); }
  [[nodiscard]] Tensor spread(const Tensor& of_blocks) const {
    return per_element(of_blocks, length_, x().size(-1));
  }
  [[nodiscard]] Tensor unrounded() const { return x() / whole / spread(scales); }
  [[nodiscard]] bool is_packed() const { return format_of(call_) != BlockFormat::mxfp8; }
  [[nodiscard]] Tensor rounded(const Tensor& y) const {
    return is_packed() ? nearest_e2m1(y) : decode_codes(saturating_cast(y, DType::f8e4m3));
  }

  // With the zero that fills an odd row's last byte.
  [[nodiscard]] Tensor padded(const Tensor& y) const {
    return concatenate({y, zeros(with_size(y.shape(), -1, is_packed() ? y.size(-1) % 2 : 0))}, -1);
  }
  [[nodiscard]] NamedTensors with_codes(const Tensor& other) const {
    return {{"codes", padded(other)}, {"out", other * spread(scales) * whole}};
  }
  [[nodiscard]] Tensor as_asked(const Tensor& bytes) const {
    return decode_codes(call_.settings.swizzle ? swizzle_scales(bytes) : bytes);
  }

  Tensor stored_scales;
  Tensor scales;
  Tensor codes;
  Tensor whole;

 private:
  OpCall call_;
  std::int64_t length_;
};

// MX scales are powers of two, so nothing rounds but the codes. NVFP4's quotients take up to four
// f32 operations, in an order that kernels choose, and ours cost less than a fifth. So a scale or a
// code that close to a tie may go either way.
Results block_quantize_formula(const OpCall& call) {
  if (format_of(call) != BlockFormat::nvfp4) return {};
  constexpr double slack = 5 * bounds::operation.unit;
  const Blocks right(call);
  const Tensor maxima = block_maxima(right.x(), block_length(BlockFormat::nvfp4));
  const double least_scale = call.settings.scale_rule == ScaleRule::ocp ? 0x1p-6 : 0;
  const NamedTensors ours{{"scales", right.as_asked(right.stored_scales)},
                          {"codes", right.padded(right.codes)},
                          {"out", right.codes * right.spread(right.scales)}};
  NamedTensors gaps;
  const auto grant = [&](const std::string& name, const Tensor& other) {
    gaps[name] = maximum(gaps.contains(name) ? gaps[name] : zeros({}), abs(other - ours.at(name)));
  };
  for (const double of_scale : {1 - slack, 1 + slack}) {
    const Tensor bytes = saturating_cast(
        maximum(maxima / right.whole * (of_scale / largest_e2m1), least_scale), DType::f8e4m3);
    const Tensor scales = right.spread(decode_codes(bytes));
    grant("scales", right.as_asked(bytes));
    for (const double of_code : {1 - slack, 1 + slack}) {
      const Tensor codes = nearest_e2m1(right.x() / right.whole * of_code / scales);
      grant("codes", right.padded(codes));
      grant("out", codes * scales);
    }
  }
  Results results{{"tensor_scale", Bounded(right.whole) * 1.0 * 1.0}};
  for (const auto& [name, value] : ours) {
    const Tensor gap = cast(gaps.at(name), DType::f64);
    const Tensor square = gap * gap;
    results.emplace(name, Bounded({cast(value, DType::f64), gap, square, square, square}));
  }
  results.at("out") = results.at("out") * results.at("tensor_scale") * 1.0;
  return results;
}

Mistakes block_quantize_mistakes(const OpCall& call, const NamedTensors& kernel) {
  if (kernel.empty()) return {};
  const Blocks right(call);
  const Shape scales_shape = right.as_asked(right.stored_scales).shape();
  Mistakes all;
  const auto add = [&](const char* cause, const std::string& claim, auto outcome) {
    all.push_back({cause, claim,
                   [=](const OpCall&) {
                     NamedTensors results = outcome();
                     if (results.contains("scales") &&
                         results["scales"].numel() == numel(scales_shape))
                       results["scales"] = reshape(results["scales"], scales_shape);
                     return results;
                   },
                   false, cause == cause::scale_twice || cause == cause::scale_inverted});
  };

  const bool is_ocp = call.settings.scale_rule == ScaleRule::ocp;
  add(cause::scale_rule, text("the scales follow --scale-rule ", is_ocp ? "nvidia" : "ocp"), [=] {
    OpCall changed = call;
    changed.settings.scale_rule = is_ocp ? ScaleRule::nvidia : ScaleRule::ocp;
    const Blocks other(changed);
    NamedTensors results = other.with_codes(other.codes);
    results["scales"] = other.as_asked(other.stored_scales);
    return results;
  });
  if (right.codes.ndim() > 1) {
    add(cause::block_axis, "blocks run down the columns, and not along the rows", [=] {
      OpCall transposed = call;
      transposed.inputs["x"] = transpose(call["x"]);
      const Blocks other(transposed);
      return NamedTensors{{"out", transpose(other.with_codes(other.codes).at("out"))},
                          {"codes", right.padded(transpose(other.codes))},
                          {"scales", transpose(other.scales)}};
    });
  }
  add(cause::swizzled_scales,
      call.settings.swizzle ? "the scales are not swizzled"
                            : "the scales are left swizzled, as --swizzle asks",
      [=] {
        return NamedTensors{{"scales", call.settings.swizzle
                                           ? right.scales
                                           : decode_codes(swizzle_scales(right.stored_scales))}};
      });
  if (right.is_packed()) {
    add(cause::swapped_nibbles, "the even index is in the high nibble", [=] {
      const Tensor swapped = with_pairs_swapped(right.padded(right.codes));
      NamedTensors results = right.with_codes(slice(swapped, -1, {0, right.codes.size(-1)}));
      results["codes"] = swapped;
      return results;
    });
  }

  add(cause::scale_inverted, "the scales are stored as their inverses", [=] {
    return NamedTensors{{"scales", 1 / right.as_asked(right.stored_scales)},
                        {"tensor_scale", 1 / right.whole},
                        {"out", right.codes / right.spread(right.scales) * right.whole}};
  });
  add(cause::scale_inverted, "elements are multiplied by their scale, and not divided", [=] {
    return right.with_codes(right.rounded(right.x() / right.whole * right.spread(right.scales)));
  });
  add(cause::scale_twice, "elements are divided by their scale twice", [=] {
    return right.with_codes(right.rounded(right.unrounded() / right.spread(right.scales)));
  });
  add(cause::scale_twice, "codes are multiplied by their scale twice",
      [=] { return right.with_codes(right.codes * right.spread(right.scales)); });
  add(cause::scale_twice, "the tensor's scale is applied twice",
      [=] { return right.with_codes(right.codes * right.whole); });

  const double top = right.is_packed() ? 4 : 256;  // Where the last binade starts.
  const double largest = right.is_packed() ? largest_e2m1 : largest_finite(DType::f8e4m3);
  add(cause::early_saturation, text("codes from ", top, " up all become ", largest), [=] {
    const Tensor y = right.unrounded();
    return right.with_codes(select(less(abs(y), top), right.codes, right.rounded(2 * y)));
  });
  // 240 is the largest e4m3 of IEEE's pattern, and of AMD's.
  for (const double most : {top, right.is_packed() ? 3.0 : 240.0}) {
    add(cause::early_saturation, text("codes saturate at ", most),
        [=] { return right.with_codes(maximum(minimum(right.codes, most), -most)); });
  }
  if (right.is_packed()) return all;
  add(cause::missing_saturation, "codes above 464 overflow to NaN",
      [=] { return right.with_codes(decode_codes(cast(right.unrounded(), DType::f8e4m3))); });
  return all;
}

}  // namespace

Op block_quantize_op() {
  return {.name = "block_quantize",
          .summary = "The decoded values as out, with codes and scales",
          .inputs = {{"x", "(...), K"}, optional_input("amax", "*")},
          .options = {"--format", "--scale-rule", "--swizzle"},
          .run = run_block_quantize,
          .formula = block_quantize_formula,
          .mistakes = block_quantize_mistakes,
          .dtype = DType::f32,
          .codes = {"codes", "scales"}};
}

}  // namespace goldshard
