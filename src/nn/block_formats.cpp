#include <goldshard/nn/block_formats.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include <goldshard/tensor/elementwise.hpp>
#include <goldshard/tensor/reductions.hpp>
#include <goldshard/tensor/views.hpp>

#include "core/indexing.hpp"
#include "core/parallel_for.hpp"
#include "core/rounding.hpp"
#include "core/text.hpp"
#include "core/vectorized.hpp"
#include "nn/block_steps.hpp"
#include "tensor/map.hpp"
#include "tensor/strided.hpp"

namespace goldshard {
namespace {

struct FormatFacts {
  const char* name;
  std::int64_t length;
  DType codes;
  double largest;
};

const FormatFacts& facts_of(BlockFormat format) {
  // In the order of the enum.
  static constexpr std::array<FormatFacts, 5> all{{{"fp8_e4m3", 1, DType::f8e4m3, 448},
                                                   {"fp8_e5m2", 1, DType::f8e5m2, 57344},
                                                   {"mxfp8", 32, DType::f8e4m3, 448},
                                                   {"mxfp4", 32, DType::f4e2m1x2, largest_e2m1},
                                                   {"nvfp4", 16, DType::f4e2m1x2, largest_e2m1}}};
  return all.at(static_cast<std::size_t>(format));
}

// [..., K] as [..., blocks, length], with zeros after the end.
Tensor in_blocks_of(const Tensor& x, std::int64_t length) {
  Shape shape = with_size(x.shape(), -1, ceil_div(x.size(-1), length));
  const Tensor padding = zeros(with_size(shape, -1, shape.back() * length - x.size(-1)), x.dtype());
  shape.push_back(length);
  return reshape(padding.numel() == 0 ? x : concatenate({x, padding}, -1), shape);
}

Tensor packed_e2m1(const Tensor& values) {
  const Tensor pairs = in_blocks_of(values, 2);
  const auto nibble = [](float value) {
    const float size = std::abs(value);
    return static_cast<int>(std::min({2 * size, size + 2, size / 2 + 4})) +
           (std::signbit(value) ? 8 : 0);
  };
  const Tensor bytes = map<float>(
      slice(pairs, -1, {0, 1}), slice(pairs, -1, {1, 2}), DType::u8,
      [=](float low, float high) -> std::int64_t { return nibble(low) + 16 * nibble(high); });
  return viewed_as(reshape(bytes, without_axis(pairs.shape(), -1)), DType::f4e2m1x2);
}

// What a format makes of the maxima, in f32 and in the order of operations that defines it.
struct Scaling {
  Tensor scales;
  Tensor tensor_scale;
  // For each block, what turns its elements into unrounded codes.
  Tensor factors;
};

Tensor without_overflow(const Tensor& x) {
  return minimum(x, largest_finite(DType::f32));
}

Scaling current_scaling(const Tensor& amax, double largest) {
  const Tensor is_usable = logical_and(greater(amax, 0), is_finite(amax));
  const Tensor factor = select(is_usable, without_overflow(largest / amax), 1);
  return {{}, 1 / factor, factor};
}

Scaling mx_scaling(const Tensor& maxima, double largest, ScaleRule rule) {
  const Tensor bytes = map<float>(maxima, DType::u8, [=](float most) -> std::int64_t {
    if (!std::isfinite(most)) return rule == ScaleRule::nvidia && std::isinf(most) ? 0xfe : 0xff;
    if (rule == ScaleRule::ocp)
      return std::max(static_cast<int>(bits_of(most) >> 23) - std::ilogb(largest), 0);
    const float least_scale = most * (1 / static_cast<float>(largest));
    return least_scale <= 0x1p-127F ? 0 : (bits_of(least_scale) + 0x7fffffU) >> 23;
  });
  const Tensor scales = viewed_as(bytes, DType::f8e8m0);
  return {scales, ones({}), 1 / decode_codes(scales)};
}

Scaling nvfp4_scaling(const Tensor& maxima, const Tensor& given, ScaleRule rule) {
  constexpr double range = largest_e2m1 * largest_finite(DType::f8e4m3);
  const Tensor amax = select(is_finite(given), select(equal(given, 0), range, given), NAN);
  if (rule == ScaleRule::ocp) {
    const Tensor whole = maximum(amax / range, 0x1p-120);  // So that the factors stay finite.
    const Tensor scales =
        saturating_cast(maximum(maxima / largest_e2m1 / whole, 0x1p-6), DType::f8e4m3);
    return {scales, whole, 1 / whole / decode_codes(scales)};
  }
  const Tensor inverse = without_overflow(range / amax);
  const Tensor scales = saturating_cast(maxima * (inverse * (1 / largest_e2m1)), DType::f8e4m3);
  return {scales, 1 / inverse, without_overflow(1 / (decode_codes(scales) * (1 / inverse)))};
}

Tensor amax_for(const Tensor& x, const std::optional<Tensor>& given) {
  if (!given) return maximum(max(reshape(abs(x), {x.numel()}), 0), 0);
  const Shape rows = with_size(x.shape(), -1, 1);
  if (!is_working_float(given->dtype()) ||
      broadcast_shapes("block_quantize's amax", given->shape(), rows) != rows) {
    refuse("block_quantize: amax must be f32, f16 or bf16 and broadcast to ", rows, ", but is ",
           describe(*given));
  }
  if (any(less(*given, 0)))
    refuse("block_quantize: amax is a magnitude, but is ", to_string(*given));
  return cast(*given, DType::f32);
}

}  // namespace

std::string to_string(BlockFormat format) {
  return facts_of(format).name;
}

std::int64_t block_length(BlockFormat format) {
  return facts_of(format).length;
}

Tensor nearest_e2m1(const Tensor& x) {
  const auto nearest = []<class T>(T value) {
    const T size = std::min<T>(std::abs(value), largest_e2m1);
    // Floats next to the pivot are as far apart as the codes are, so adding it rounds.
    const T pivot = (size < 2   ? T{0.5}
                     : size < 4 ? T{1}
                                : T{2}) /
                    std::numeric_limits<T>::epsilon();
    return std::isnan(value) ? 0 : std::copysign((size + pivot) - pivot, value);
  };
  return x.dtype() == DType::f64 ? map<double>(x, DType::f32, nearest)
                                 : map<float>(x, DType::f32, nearest);
}

Tensor block_maxima(const Tensor& x, std::int64_t length, int axis) {
  axis = checked_axis("block_maxima", x.shape(), axis);
  const AroundAxis parts = around_axis(x.shape(), axis);
  const std::int64_t blocks = ceil_div(parts.size, length);
  const Tensor plain = contiguous(x);
  const auto out = allocate<float>(with_size(x.shape(), axis, blocks));
  // Magnitudes have the order of their bits, and NaN comes last.
  const auto larger = [](float a, float b) {
    return std::bit_cast<float>(std::max(bits_of(a), bits_of(b) & 0x7fffffffU));
  };
  parallel_for(parts.outer, 1 + elementwise_grain / (parts.size * parts.inner + 1),
               [&](Range range) {
                 vectorized([&] {
                   const std::int64_t inner = parts.inner;
                   const float* from = data_of<float>(plain) + range.begin * parts.size * inner;
                   float* most = out.data + range.begin * blocks * inner;
                   for (std::int64_t outer = range.begin; outer < range.end; ++outer) {
                     for (std::int64_t left = parts.size; left > 0; left -= length, most += inner) {
                       const std::int64_t count = std::min(left, length);
                       if (inner == 1) {
                         std::uint32_t top = 0;
                         for (std::int64_t k = 0; k < count; ++k)
                           top = std::max(top, bits_of(from[k]) & 0x7fffffffU);
                         *most = std::bit_cast<float>(top);
                       } else {
                         std::fill_n(most, inner, 0.0F);
                         for (std::int64_t k = 0; k < count; ++k) {
                           for (std::int64_t i = 0; i < inner; ++i)
                             most[i] = larger(most[i], from[k * inner + i]);
                         }
                       }
                       from += count * inner;
                     }
                   }
                 });
               });
  return map<float>(out.tensor, DType::f32, [](float most) { return canonical(most); });
}

Tensor per_element(const Tensor& of_blocks, std::int64_t length, std::int64_t size, int axis) {
  axis = checked_axis("per_element", of_blocks.shape(), axis);
  const Tensor once = unsqueeze(of_blocks, axis + 1);
  const Tensor copies = broadcast_to(once, with_size(once.shape(), axis + 1, length));
  return slice(reshape(copies, with_size(of_blocks.shape(), axis, of_blocks.size(axis) * length)),
               axis, {0, size});
}

BlockQuantized quantize_blocks(const Tensor& x, BlockFormat format, const BlockOptions& options,
                               const Tensor& maxima,
                               const std::function<Tensor(const Tensor&)>& spread) {
  const FormatFacts& facts = facts_of(format);
  const Scaling scaling = format == BlockFormat::nvfp4
                              ? nvfp4_scaling(maxima, amax_for(x, options.amax), options.rule)
                              : mx_scaling(maxima, facts.largest, options.rule);
  const Tensor unrounded = x * spread(scaling.factors);
  const Tensor codes = facts.codes == DType::f4e2m1x2 ? nearest_e2m1(unrounded)
                                                      : saturating_cast(unrounded, facts.codes);
  return {codes, scaling.scales, decode_codes(codes) * spread(decode_codes(scaling.scales)),
          scaling.tensor_scale};
}

Tensor training_values(const BlockQuantized& x, const BlockOptions& options) {
  if (!options.amax) return x.values * x.tensor_scale;
  return x.values * select(is_finite(*options.amax), x.tensor_scale, NAN);
}

BlockQuantized block_quantize(const Tensor& x, BlockFormat format, const BlockOptions& options) {
  if (!is_working_float(x.dtype()) || x.ndim() == 0)
    refuse("block_quantize: needs f32, f16 or bf16 [..., K], not ", describe(x));
  const FormatFacts& facts = facts_of(format);
  const Tensor wide = cast(x, DType::f32);
  if (facts.length == 1) {
    const Scaling scaling = current_scaling(amax_for(wide, options.amax), facts.largest);
    const Tensor codes = saturating_cast(wide * scaling.factors, facts.codes);
    return {codes, scaling.scales, decode_codes(codes), scaling.tensor_scale};
  }

  BlockQuantized result = quantize_blocks(
      wide, format, options, block_maxima(wide, facts.length),
      [&](const Tensor& of_blocks) { return per_element(of_blocks, facts.length, x.size(-1)); });
  if (facts.codes == DType::f4e2m1x2) result.codes = packed_e2m1(result.codes);
  return result;
}

}  // namespace goldshard
